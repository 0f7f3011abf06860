"""The Chamfer distance: as a loss, and for scoring many pairs."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mlpcm_jax.ops import cpu, shapes
from mlpcm_jax.ops.batching import over_batch
from mlpcm_jax.ops.dispatch import Implementation, Kernel
from mlpcm_jax.ops.neighbours import differentiable, distances_only, out_of_reach
from mlpcm_jax.ops.rows import is_finite, within, without_padding

_NEAREST = Kernel(
    "chamfer", "nearest_both_ways", lambda found, a, b: (distances_only(found[0], a, b), distances_only(found[1], b, a))
)
_DISTANCES = Kernel("chamfer", "nearest_distances")


def safe_root(squares: Array) -> Array:
    """A square root whose gradient at 0 is 0, where the true slope is infinite."""
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def chamfer(
    a: ArrayLike,
    b: ArrayLike,
    lengths: Sequence[ArrayLike | None] | None = None,
    *,
    squared: bool = True,
    implementation: Implementation = "auto",
) -> Array:
    """(..., N, 3), (..., M, 3) -> (...,): the mean squared distance to the nearest point each way, added.

    With `squared=False` the distances are plain. `lengths` is a pair, with how many rows (...,) of each cloud count.
    An empty cloud gives NaN, and so does a counted point that is not finite, so that a diverged network shows.
    """
    clouds, counts = shapes.padded_clouds({"a": a, "b": b}, shapes.pair(lengths))
    return _chamfer(*clouds, *counts, squared, implementation)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _chamfer(
    a: Array, b: Array, a_lengths: Array | None, b_lengths: Array | None, squared: bool, implementation: Implementation
) -> Array:
    def both_ways(a: Array, b: Array, *lengths: Array | None) -> Array:
        clouds = [without_padding(*pair) for pair in zip((a, b), lengths, strict=True)]
        counts = [
            jnp.full(len(cloud), cloud.shape[1]) if count is None else jnp.clip(count, 0, cloud.shape[1])
            for cloud, count in zip(clouds, lengths, strict=True)
        ]
        return _of_batch(*clouds, *counts, squared, implementation)

    return over_batch(both_ways, a=(a, 2), b=(b, 2), a_lengths=(a_lengths, 0), b_lengths=(b_lengths, 0))


def _through_indices(
    implementation: Implementation, a: Array, b: Array, a_lengths: Array, b_lengths: Array, squared: bool
) -> Array:
    def all_pairs(a: Array, b: Array) -> tuple[tuple[Array, Array], ...]:
        # At opposite infinities, two missing points are infinitely far apart and not NaN.
        return _NEAREST(implementation, out_of_reach(a), -out_of_reach(-b))

    def one_way(found: tuple[Array, Array], queries: Array, points: Array, lengths: Array) -> Array:
        counted = within(queries, lengths)
        distances = jnp.where(counted, differentiable(*found, queries, points)[..., 0], 0)
        mean = (distances if squared else safe_root(distances)).sum(1) / jnp.maximum(lengths, 1)
        return jnp.where((is_finite(queries) == counted).all(1) & (lengths > 0), mean, np.nan)

    forward, backward = cpu.kernel_or(
        implementation, "chamfer.cpu.nearest_both_ways", all_pairs, *stop_gradient((a, b))
    )
    return one_way(forward, a, b, a_lengths) + one_way(backward, b, a, b_lengths)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _of_batch(
    a: Array, b: Array, a_lengths: Array, b_lengths: Array, squared: bool, implementation: Implementation
) -> Array:
    """Without a derivative, a CPU need not find out which point is the nearest."""
    otherwise = functools.partial(_through_indices, implementation)
    return cpu.kernel_or(implementation, "chamfer.cpu.chamfer", otherwise, a, b, a_lengths, b_lengths, squared=squared)


@_of_batch.defjvp
def _of_batch_jvp(
    squared: bool, implementation: Implementation, primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    a, b, a_lengths, b_lengths = primals
    distance = functools.partial(
        _through_indices, implementation, a_lengths=a_lengths, b_lengths=b_lengths, squared=squared
    )
    return jax.jvp(distance, (a, b), tangents[:2])


@functools.partial(jax.jit, static_argnames="implementation")
def scoring_chamfer(a: Array, b: Array, implementation: Implementation = "auto") -> Array:
    """`chamfer` of finite clouds, without gradients. It is quick on clouds that are in spatial order already."""

    def both_ways(a: Array, b: Array) -> Array:
        return _DISTANCES(implementation, a, b).mean(1) + _DISTANCES(implementation, b, a).mean(1)

    return over_batch(both_ways, a=(a, 2), b=(b, 2))
