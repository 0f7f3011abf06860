"""Each operation as users call it, against its plain-XLA reference and the peers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import metrics, ops
from mlpcm_jax.cli.benchmark import peers
from mlpcm_jax.cli.benchmark.timing import Row, least_milliseconds, milliseconds, require_close
from mlpcm_jax.data import procedural
from mlpcm_jax.ops.transport import emd

_PAIR_FLOPS = 8  # Of one squared distance.
_EMD_PASSES = 19
_MOST_FOR_REFERENCE = 2**31  # Pairs of points. More would take plain XLA many seconds on a CPU.


class Case(NamedTuple):
    name: str
    operation: Callable[..., Any]
    """Takes `arrays` and `implementation`."""
    arrays: tuple[Array, ...]
    pairs: int = 0
    """How many distances a search of all pairs takes."""
    others: Callable[..., peers.Calls] = lambda *arrays: {}
    compared: Callable[[Any], Any] = lambda result: result
    spot: Callable[[Any], tuple[Any, Any]] | None = None
    """A cheap check, for sizes at which the reference is too slow: (part of the result, what it should be)."""


def chairs(batch: int, points: int, seed: int = 0) -> Array:
    """(batch, points, 3)."""
    shapes = [procedural.shape("chair", np.random.default_rng([seed, i]), points) for i in range(batch)]
    return jnp.asarray(np.stack(shapes))


def _features(*shape: int) -> Array:
    return jax.random.normal(jax.random.key(0), shape)


def _with_gradient(operation: Callable[..., Array], arguments: tuple[int, ...]) -> Callable[..., Any]:
    def both(*arrays: Array, implementation: ops.Implementation) -> Any:
        return jax.grad(lambda *xs: (operation(*xs, implementation=implementation) ** 2).sum(), arguments)(*arrays)

    return jax.jit(both, static_argnames="implementation")


def _sizes(clouds: Any) -> str:
    return f"{clouds.shape[0]} × {clouds.shape[1]}"


def sampling(points: Any, count: int) -> Case:
    sample, others = (functools.partial(source.farthest_point_sample, count=count) for source in (ops, peers))
    first = min(count, 100)
    spot = functools.partial(ops.farthest_point_sample, points, first, implementation="xla")
    name, pairs = f"FPS, {_sizes(points)} → {count}", points[..., 0].size * count
    return Case(name, sample, (points,), pairs, others, spot=lambda found: (found[:, :first], spot()))


def neighbours(queries: Any, points: Any, k: int) -> Case:
    search, others = functools.partial(ops.knn, k=k), functools.partial(peers.knn, k=k)
    name, pairs = f"kNN, k = {k}, {_sizes(queries)} in {points.shape[1]}", queries[..., 0].size * points.shape[1]
    spot = functools.partial(search, queries[:, :200], points, implementation="xla")
    return Case(
        name,
        search,
        (queries, points),
        pairs,
        others,
        lambda found: found[0],
        lambda found: (found[0][:, :200], spot()[0]),
    )


def chamfer(a: Any, b: Any) -> Case:
    def spot(found: Array) -> tuple[Array, Array]:
        return found, sum(ops.knn(*pair, 1)[0].mean((1, 2)) for pair in ((a, b), (b, a)))  # type: ignore[return-value]

    return Case(f"Chamfer, {_sizes(a)}", ops.chamfer, (a, b), a[..., 0].size * b.shape[1], peers.chamfer, spot=spot)


def _searches(batch: int, most_points: int) -> Iterator[Case]:
    def chosen(*sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [size for size in dict.fromkeys(sizes) if max(size[1:]) <= most_points]

    some, few = max(1, batch // 4), max(1, batch // 16)
    batched = (batch, 777, 200), (batch, 2048, 1024), (some, 8192, 2048), (few, 20_000, 2048)
    for b, n, count in chosen((1, 100, 30), (1, 2048, 1024), *batched, (1, 50_000, 3000), (1, 1_000_000, 10_000)):
        # Rounding makes distances exact, so that every backend must make the same picks.
        yield sampling(jnp.round(chairs(b, n) * 2048) / 2048, count)
    batched = (batch, 777, 777, 16), (batch, 1024, 2048, 32), (batch, 2048, 1024, 3), (few, 2048, 20_000, 32)  # type: ignore[assignment]
    single = (1, 3000, 50_000, 10), (1, 20_000, 20_000, 100), (1, 300_000, 5000, 1), (1, 1_000_000, 1_000_000, 8)
    for b, m, n, k in chosen((1, 100, 100, 5), (1, 1024, 2048, 32), *batched, *single):
        yield neighbours(chairs(b, m, seed=1), chairs(b, n), k)
    large = 1 if jax.default_backend() == "cpu" else some
    for b, n in chosen((1, 100), (1, 3000), (batch, 777), (batch, 2048), (large, 20_000), (1, 50_000), (1, 1_000_000)):
        case = chamfer(chairs(b, n), chairs(b, n, seed=1))
        yield case
        if case.pairs <= _MOST_FOR_REFERENCE or b > 1:
            yield Case(f"Chamfer and gradient, {b} × {n}", _with_gradient(ops.chamfer, (0, 1)), case.arrays, case.pairs)
    for b, n in chosen((batch, 2048), (1, 20_000)):
        clouds, pairs = chairs(b, n), b * n * n
        within = functools.partial(ops.ball_query, radius=0.03, k=32)
        yield Case(
            f"Ball query, k = 32, {b} × {n}", within, (clouds, clouds), pairs, compared=lambda found: found[0] < np.inf
        )
        yield Case(f"Normals, {b} × {n}", ops.normals, (clouds,), pairs, compared=lambda found: (found**2).sum(-1))


def _transfers(batch: int) -> Iterator[Case]:
    for n, channels, side in ((2048, 64, 32), (1024, 128, 16), (777, 24, 12)):
        clouds, sizes = chairs(batch, n), f"{batch} × {n} × {channels}, {side}³"
        for name, operation, values in (
            ("Voxelise", functools.partial(ops.voxelize, resolution=side), _features(batch, n, channels)),
            ("Devoxelise", ops.devoxelize, _features(batch, side, side, side, channels)),
        ):
            yield Case(f"{name}, {sizes}", operation, (clouds, values))
            if side == 32:
                yield Case(f"{name} and gradient, {sizes}", _with_gradient(operation, (1,)), (clouds, values))
    arrays = (chairs(batch, 2048), chairs(batch, 1024), _features(batch, 1024, 128))
    name = f"Interpolate, {batch} × 2048 from 1024 × 128"
    yield Case(name, ops.interpolate, arrays, batch * 2048 * 1024, compared=lambda mixed: (mixed**2).mean(1))


def timed(case: Case, with_reference: bool = True) -> Row:
    """Outside `jit` and inside, on arrays that are on the device."""
    arrays, others = jax.device_put(case.arrays), {}
    ours, reference = (functools.partial(case.operation, implementation=name) for name in ("auto", "xla"))
    found, on_cpu = ours(*arrays), jax.default_backend() == "cpu"
    if case.spot and (not with_reference or case.pairs > _MOST_FOR_REFERENCE * (1 if on_cpu else 64)):
        require_close(case.name, *case.spot(found), 1e-3)
    else:
        require_close(case.name, case.compared(found), case.compared(reference(*arrays)), 1e-3)
        others["XLA"] = milliseconds(reference, *arrays)
    eager, in_jit = milliseconds(ours, *arrays), milliseconds(jax.jit(ours), *arrays)
    others |= {name: milliseconds(call) for name, call in case.others(*arrays).items()}
    # A CPU skips most pairs, and a gather reads only part of its table, so neither is counted.
    traffic = sum(x.nbytes for x in jax.tree.leaves(found))
    least = least_milliseconds(0 if on_cpu else _PAIR_FLOPS * case.pairs, traffic=traffic)
    return Row(case.name, eager, others, least, in_jit=in_jit)


def operation_rows(batch: int, most_points: int) -> Iterator[Row]:
    return map(timed, itertools.chain(_searches(batch, most_points), _transfers(batch)))


def scoring_rows() -> Iterator[Row]:
    """`metrics.pairwise` from NumPy to NumPy. A row is the time of 1,000 pairs, so it is also µs a pair."""
    on_cpu = jax.default_backend() == "cpu"
    for label, kind, reference, passes, count in (
        ("CD", "cd", ops.chamfer, 1, 32 if on_cpu else 400),
        ("EMD", "lion", emd, _EMD_PASSES, 6 if on_cpu else 128),
    ):
        name, (a, b) = f"All-pairs {label}, 1000 pairs × 2048", (np.asarray(chairs(count, 2048, s)) for s in (0, 1))
        score = functools.partial(metrics.pairwise, a, b, kind, progress=False)  # type: ignore[arg-type]
        require_close(name, score()[0, :4], reference(a[0], b[:4], implementation="xla"), 1e-3)
        least = 1000 * least_milliseconds(_PAIR_FLOPS * passes * 2048**2) / jax.device_count()
        yield Row(name, milliseconds(score) * 1000 / count**2, {}, None if on_cpu else least)
