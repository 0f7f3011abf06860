"""Earth mover's distances, and the Chamfer distance for scoring many pairs."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from mlpcm_jax.kernels.common import squared_distance
from mlpcm_jax.machine import cores
from mlpcm_jax.ops import shapes
from mlpcm_jax.ops.batching import over_batch
from mlpcm_jax.ops.dispatch import Implementation, Kernel
from mlpcm_jax.ops.neighbours import gather, safe_root

EMDKind = Literal["lion", "pointflow", "exact"]
Channels = Sequence[Array]

_PAIRS = Kernel("pair_reduce", "pair_reduce", tolerance=1e-3)
_DELTA = 1e-9
# Round r matches under exp(-λ d²) with λ = 4⁷, ..., 4⁻¹. Scaling the clouds by these makes that 2^(-d²).
_SCALES = np.sqrt(4.0 ** np.arange(7, -2, -1) * math.log2(math.e)).astype(np.float32)


def _affinity(query: Channels, point: Channels) -> list[Array]:
    return [jnp.exp2(-squared_distance(query, point)) * point[3]]


def _settle(query: Channels, point: Channels, squared: bool) -> list[Array]:
    """Mass moved and its cost in this round, and the next round's affinity, at the next round's scale.

    λ falls fourfold each round, so this round's kernel is the next one's to the fourth: one exponential serves both.
    """
    distance = squared_distance(query, point)
    following = jnp.exp2(-distance)
    twice = following * following
    moved = twice * twice * point[3]
    return [moved, moved * (distance if squared else jnp.sqrt(distance)), following * point[4]]


def _pull(query: Channels, point: Channels, squared: bool) -> list[Array]:
    """The gradient of one round's cost, at a fixed plan."""
    distance = squared_distance(query, point)
    weight = jnp.exp2(-distance) * point[3] * (2.0 if squared else lax.rsqrt(distance + 1e-20))
    return [weight * (query[axis] - point[axis]) for axis in range(3)]


_SETTLE, _PULL = ({flag: functools.partial(f, squared=flag) for flag in (False, True)} for f in (_settle, _pull))


def _with(points: Array, *weights: Array) -> Array:
    return jnp.concatenate([points, jnp.stack(weights, -1)], -1)


def _last_round(a: Array, b: Array, supply: Array, capacity: Array) -> Array:
    """LION's tenth round has λ = 0, so its plan is an outer product and its cost follows from moments."""
    u = supply / (_DELTA + capacity.sum(1, keepdims=True))
    v = capacity * jnp.minimum(1, capacity / (capacity * u.sum(1, keepdims=True) + _DELTA))
    spread = (u * (a**2).sum(-1)).sum(1) * v.sum(1) + (v * (b**2).sum(-1)).sum(1) * u.sum(1)
    return spread - 2 * ((u[..., None] * a).sum(1) * (v[..., None] * b).sum(1)).sum(-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _auction(a: Array, b: Array, squared: bool, implementation: Implementation) -> tuple[Array, Array, Array]:
    """(B, N, 3) twice -> the cost of the nine rounds (B,), and the supply and capacity that they leave, (B, N)."""
    return _auction_forward(a, b, squared, implementation)[0]


def _auction_forward(
    a: Array, b: Array, squared: bool, implementation: Implementation
) -> tuple[tuple[Array, Array, Array], tuple[Array, ...]]:
    """The "approxmatch" of Fan et al. A round's plan is u_i K_ij v_j, of which only u and v are ever held."""
    sums = functools.partial(_PAIRS, implementation, reduction="sum")

    def one_round(state: tuple[Array, ...], scale: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        supply, capacity, reach = state
        u = supply / (reach + _DELTA)
        offered = capacity * sums(b * scale, _with(a * scale, u), terms=_affinity)[0]
        v = capacity * jnp.minimum(1, capacity / (offered + _DELTA))
        capacity, scale = jnp.maximum(0, capacity - offered), scale / 2
        moved, paid, reach = sums(a * scale, _with(b * scale, v, capacity), terms=_SETTLE[squared])
        cost = (u * paid).sum(1) / (scale**2 if squared else scale)
        return (jnp.maximum(0, supply - u * moved), capacity, reach), (cost, u, v)

    full = jnp.ones_like(a[..., 0] + b[..., 0])
    (reach,) = sums(a * _SCALES[0], _with(b * _SCALES[0], full), terms=_affinity)
    start: tuple[Array, ...] = (full, full, reach)
    (supply, capacity, _), (costs, u, v) = lax.scan(one_round, start, jnp.asarray(_SCALES))
    return (costs.sum(0), supply, capacity), (a, b, u, v)


def _auction_backward(
    squared: bool, implementation: Implementation, saved: tuple[Array, ...], cotangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    def gradient(own: Array, other: Array, own_weights: Array, other_weights: Array) -> Array:
        def one_round(values: tuple[Array, ...]) -> Array:
            scale, u, v = values
            pull = _PAIRS(implementation, own * scale, _with(other * scale, v), terms=_PULL[squared], reduction="sum")
            return u[..., None] * jnp.stack(pull, -1) / (scale if squared else 1)

        return cotangents[0][:, None, None] * lax.map(one_round, (_SCALES, own_weights, other_weights)).sum(0)

    a, b, u, v = saved
    return gradient(a, b, u, v), gradient(b, a, v, u)


_auction.defvjp(_auction_forward, _auction_backward)


def assignments(a: ArrayLike, b: ArrayLike, squared: bool = False) -> np.ndarray:
    """(..., N, 3) twice -> (..., N): the point of b that the best one-to-one matching gives each point of a."""
    from scipy.optimize import linear_sum_assignment  # Slow to import.
    from scipy.spatial.distance import cdist

    own, other = (np.nan_to_num(np.asarray(x)).reshape(-1, *np.shape(x)[-2:]) for x in (a, b))
    with ThreadPoolExecutor(cores()) as pool:
        found = list(
            pool.map(
                lambda x, y: linear_sum_assignment(cdist(x, y, "sqeuclidean" if squared else "euclidean"))[1],
                own,
                other,
            )
        )
    return np.array(found, np.int32).reshape(np.shape(a)[:-1])


def _centred(a: Array, b: Array) -> tuple[Array, Array]:
    centre = lax.stop_gradient(a.mean(1, keepdims=True))
    return a - centre, b - centre


def emd(a: ArrayLike, b: ArrayLike, kind: EMDKind = "lion", *, implementation: Implementation = "auto") -> Array:
    """(..., N, 3) twice -> (...,): the mean cost of moving one cloud onto the other.

    - "lion" (also PVD's) approximates the matching, and its cost is the squared distance.
    - "pointflow" approximates it in one round fewer, and its cost is the distance.
    - "exact" is SciPy's optimal assignment, on the host, and its cost is the distance.

    The approximations are not symmetric, and assume clouds about 1 across. Gradients hold the matching fixed.
    A cloud with a non-finite point gives NaN.
    """
    if kind not in get_args(EMDKind):
        raise ValueError(f"kind must be one of {get_args(EMDKind)}, not {kind!r}")
    if kind == "exact" and implementation not in ("auto", "xla"):
        raise ValueError(f"the exact EMD has no kernel, so it cannot run as {implementation!r}")
    own, other = shapes.clouds(a=a, b=b)
    if own.shape[-2] != other.shape[-2]:
        raise ValueError(f"EMD needs equal point counts, but a has {own.shape[-2]} and b has {other.shape[-2]}")
    return _emd(own, other, kind, implementation)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _emd(a: Array, b: Array, kind: EMDKind, implementation: Implementation) -> Array:
    def cost(a: Array, b: Array) -> Array:
        if kind == "exact":
            like = jax.ShapeDtypeStruct(a.shape[:2], jnp.int32)
            match = jax.pure_callback(assignments, like, *lax.stop_gradient((a, b)), vmap_method="broadcast_all")
            total = safe_root(((a - gather(b, match)) ** 2).sum(-1)).sum(1)
        else:
            a, b = _centred(a, b)
            total, supply, capacity = _auction(a, b, kind == "lion", implementation)
            if kind == "lion":
                total += _last_round(a, b, *lax.stop_gradient((supply, capacity)))
        return jnp.where(jnp.isfinite(a + b).all((1, 2)), total / a.shape[1], jnp.nan)

    return over_batch(cost, a=(a, 2), b=(b, 2))


def _expanded(query: Channels, point: Channels) -> list[Array]:
    return [query[0] * point[0] + (query[1] * point[1] + (query[2] * point[2] + point[3]))]


@functools.partial(jax.jit, static_argnames="implementation")
def scoring_chamfer(a: Array, b: Array, implementation: Implementation = "auto") -> Array:
    """`chamfer` without gradients, at half the arithmetic: |q|² + min(|p|² - 2 q·p).

    Expanding the square costs an error of about 1e-7 of the clouds' squared size, which a mean over a shape bears.
    """

    def one_way(queries: Array, points: Array) -> Array:
        (least,) = _PAIRS(
            implementation, queries, _with(-2 * points, (points**2).sum(-1)), terms=_expanded, reduction="min"
        )
        return jnp.maximum(0, (least + (queries**2).sum(-1)).mean(1))

    def both_ways(a: Array, b: Array) -> Array:
        a, b = _centred(a, b)
        return one_way(a, b) + one_way(b, a)

    return over_batch(both_ways, a=(a, 2), b=(b, 2))
