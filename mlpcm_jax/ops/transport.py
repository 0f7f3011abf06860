"""Earth mover's distances."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from mlpcm_jax.kernels.ordering import spatial_order
from mlpcm_jax.kernels.pair_sums.terms import PULL, SETTLE, affinity
from mlpcm_jax.ops import cpu, shapes
from mlpcm_jax.ops.batching import over_batch
from mlpcm_jax.ops.chamfer_distance import safe_root
from mlpcm_jax.ops.dispatch import Implementation, Kernel
from mlpcm_jax.ops.rows import gather, is_finite, within
from mlpcm_jax.runtime import limits
from mlpcm_jax.runtime.devices import cores

EMDKind = Literal["lion", "pointflow", "exact"]

_PAIRS = Kernel("pair_sums", "pair_sums", tolerance=1e-3)
_DELTA = 1e-9
_MATCHING_BYTES = 2**31  # That exact matchings on several threads hold together.
_USUAL_SIZES = (0.5, 2.0)  # Of the box around two shapes of the published benchmarks, along its diagonal.
# Round r matches under exp(-λ d²) with λ = 4⁷, ..., 4⁻¹. Scaling the clouds by these makes that 2^(-d²).
_SCALES = np.sqrt(4.0 ** np.arange(7, -2, -1) * math.log2(math.e)).astype(np.float32)


def _with(points: Array, *weights: Array) -> Array:
    return jnp.concatenate([points, jnp.stack(weights, -1)], -1)


def _sums(
    implementation: Implementation, terms: Callable[..., Any], queries: Array, wanted: Array, points: Array
) -> list[Array]:
    """Each of `terms`, summed over `points` for each query, or 0 where `wanted` (B, M) is."""
    otherwise = functools.partial(_PAIRS, implementation)
    return cpu.kernel_or(
        implementation, "pair_sums.cpu.pair_sums", otherwise, _with(queries, wanted), points, terms=terms
    )


def _last_round(a: Array, b: Array, supply: Array, capacity: Array) -> Array:
    """LION's tenth round has λ = 0, so its plan is an outer product and its cost follows from moments."""
    u = supply / (_DELTA + capacity.sum(1, keepdims=True))
    v = capacity * jnp.minimum(1, capacity / (capacity * u.sum(1, keepdims=True) + _DELTA))
    spread = (u * (a**2).sum(-1)).sum(1) * v.sum(1) + (v * (b**2).sum(-1)).sum(1) * u.sum(1)
    return spread - 2 * ((u[..., None] * a).sum(1) * (v[..., None] * b).sum(1)).sum(-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _auction(
    a: Array, b: Array, supply: Array, capacity: Array, squared: bool, implementation: Implementation
) -> tuple[Array, Array, Array]:
    """(B, N, 3) twice, and their masses (B, N) -> the cost of the nine rounds (B,), and the masses that are left."""
    return _auction_forward(a, b, supply, capacity, squared, implementation)[0]


def _auction_forward(
    a: Array, b: Array, supply: Array, capacity: Array, squared: bool, implementation: Implementation
) -> tuple[tuple[Array, Array, Array], tuple[Array, ...]]:
    """The "approxmatch" of Fan et al. A round's plan is u_i K_ij v_j, of which only u and v are ever held."""
    sums = functools.partial(_sums, implementation)

    def one_round(state: tuple, scale: Array) -> tuple[tuple, tuple]:
        supply, capacity, reach = state
        u = supply / (reach + _DELTA)
        offered = capacity * sums(affinity, b * scale, capacity, _with(a * scale, u))[0]
        v = capacity * jnp.minimum(1, capacity / (offered + _DELTA))
        capacity, scale = jnp.maximum(0, capacity - offered), scale / 2
        moved, paid, reach = sums(SETTLE[squared], a * scale, supply, _with(b * scale, v, capacity))
        cost = (u * paid).sum(1) / (scale**2 if squared else scale)
        return (jnp.maximum(0, supply - u * moved), capacity, reach), (cost, u, v)

    (reach,) = sums(affinity, a * _SCALES[0], supply, _with(b * _SCALES[0], capacity))
    (supply, capacity, _), (costs, u, v) = lax.scan(one_round, (supply, capacity, reach), jnp.asarray(_SCALES))
    return (costs.sum(0), supply, capacity), (a, b, u, v)


def _auction_backward(
    squared: bool, implementation: Implementation, saved: tuple[Array, ...], cotangents: tuple[Array, ...]
) -> tuple[Array, Array, None, None]:
    def gradient(own: Array, other: Array, own_weights: Array, other_weights: Array) -> Array:
        def one_round(values: tuple[Array, ...]) -> Array:
            scale, u, v = values
            pull = _sums(implementation, PULL[squared], own * scale, u, _with(other * scale, v))
            return u[..., None] * jnp.stack(pull, -1) / (scale if squared else 1)

        return cotangents[0][:, None, None] * lax.map(one_round, (_SCALES, own_weights, other_weights)).sum(0)

    a, b, u, v = saved
    return gradient(a, b, u, v), gradient(b, a, v, u), None, None


_auction.defvjp(_auction_forward, _auction_backward)


def check_exact_size(points: int) -> None:
    """An exact matching holds all distances, as doubles."""
    if points > limits.EXACT_EMD_POINTS:
        raise ValueError(f"the limit of the exact EMD is {limits.EXACT_EMD_POINTS:,} points a cloud, not {points:,}")


def assignments(a: ArrayLike, b: ArrayLike, lengths: ArrayLike | None = None, squared: bool = False) -> np.ndarray:
    """(..., N, 3) twice -> (..., N): the point of b that the best one-to-one matching gives each point of a.

    Rows beyond `lengths` (...,) are left out, and get their own number.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import.
    from scipy.spatial.distance import cdist

    own, other = (np.nan_to_num(np.asarray(x)).reshape(-1, *np.shape(x)[-2:]) for x in (a, b))
    size = own.shape[1]

    def match(x: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
        costs = cdist(x[:count], y[:count], "sqeuclidean" if squared else "euclidean")
        return np.r_[linear_sum_assignment(costs)[1], count:size]

    with ThreadPoolExecutor(max(1, min(cores(), _MATCHING_BYTES // (8 * size**2)))) as pool:
        found = list(pool.map(match, own, other, np.full(len(own), size) if lengths is None else np.ravel(lengths)))
    return np.array(found, np.int32).reshape(np.shape(a)[:-1])


def emd(
    a: ArrayLike,
    b: ArrayLike,
    kind: EMDKind = "lion",
    lengths: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    *,
    implementation: Implementation = "auto",
) -> Array:
    """(..., N, 3) twice -> (...,): the mean cost of moving one cloud onto the other.

    - "lion" (also PVD's) approximates the matching, and its cost is the squared distance.
    - "pointflow" approximates it in one round fewer, and its cost is the distance.
    - "exact" is SciPy's optimal assignment, on the host, and its cost is the distance.

    The approximations are not symmetric. They are the published ones for two clouds that together are 0.5 to 2
    across, and others are scaled into that range and back. Gradients hold the matching fixed.
    `lengths` (...,) says how many rows of both clouds count; a tuple is a pair, as for `chamfer`, that must agree.
    An empty cloud gives NaN, and so does a counted point that is not finite.
    """
    if kind not in get_args(EMDKind):
        raise ValueError(f"kind must be one of {get_args(EMDKind)}, not {kind!r}")
    if kind == "exact" and implementation not in ("auto", "xla"):
        raise ValueError(f"the exact EMD has no kernel, so it cannot run as {implementation!r}")
    both = shapes.pair(lengths if isinstance(lengths, tuple) else (lengths, lengths))
    (own, other), counts = shapes.padded_clouds({"a": a, "b": b}, both)
    if own.shape[-2] != other.shape[-2]:
        raise ValueError(f"EMD needs equal point counts, but a has {own.shape[-2]} and b has {other.shape[-2]}")
    if kind == "exact":
        check_exact_size(own.shape[-2])
    first, second = (own.shape[-2] if count is None else count for count in counts)
    if not any(isinstance(count, jax.Array) for count in counts) and np.any(first != second):
        raise ValueError(f"EMD needs equal point counts, but the lengths are {first} and {second}")
    return _emd(own, other, first, second, kind, implementation)


def _in_spatial_order(points: Array, mass: Array, implementation: Implementation) -> tuple[Array, Array]:
    """Kernels skip runs of points that are far away. No result depends on the order, beyond rounding."""
    order = cpu.kernel_or(implementation, "native.building.spatial_order", spatial_order, lax.stop_gradient(points))
    return gather(points, order), gather(mass[..., None], order)[..., 0]


@functools.partial(jax.jit, static_argnums=(4, 5))
def _emd(
    a: Array, b: Array, a_lengths: Array, b_lengths: Array, kind: EMDKind, implementation: Implementation
) -> Array:
    def cost(a: Array, b: Array, lengths: Array, b_lengths: Array) -> Array:
        counted = within(a, lengths)
        used = counted & is_finite(a) & is_finite(b)
        defined = (used == counted).all(1) & (lengths == b_lengths) & (lengths > 0)
        count, mass = jnp.maximum(used.sum(1), 1), used.astype(jnp.float32)
        centre = lax.stop_gradient(jnp.where(used[..., None], a, 0).sum(1, keepdims=True) / count[:, None, None])
        a, b = (jnp.where(used[..., None], cloud - centre, 0) for cloud in (a, b))
        if kind == "exact":
            like, arguments = jax.ShapeDtypeStruct(a.shape[:2], jnp.int32), lax.stop_gradient((a, b, counted.sum(1)))
            match = jax.pure_callback(assignments, like, *arguments, vmap_method="broadcast_all")
            total = safe_root(((a - gather(b, match)) ** 2).sum(-1)).sum(1)
        else:
            # The rounds have fixed length scales. Far beyond them no mass would move, and far below all at random.
            both = lax.stop_gradient(jnp.concatenate([a, b], 1))
            across = jnp.linalg.norm(jnp.ptp(both, 1), axis=-1)
            unit = jnp.where(across > 0, across / jnp.clip(across, *_USUAL_SIZES), 1)
            (a, supply), (b, capacity) = (
                _in_spatial_order(x / unit[:, None, None], mass, implementation) for x in (a, b)
            )
            total, supply, capacity = _auction(a, b, supply, capacity, kind == "lion", implementation)
            if kind == "lion":
                total += _last_round(a, b, *lax.stop_gradient((supply, capacity)))
            total *= unit**2 if kind == "lion" else unit
        return jnp.where(defined, total / count, jnp.nan)

    return over_batch(cost, a=(a, 2), b=(b, 2), a_lengths=(a_lengths, 0), b_lengths=(b_lengths, 0))
