"""Each operation as users call it, against its plain-XLA reference and the peers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import metrics, ops
from mlpcm_jax.benchmark import peers
from mlpcm_jax.benchmark.timing import Row, least_milliseconds, milliseconds, require_close
from mlpcm_jax.data import procedural
from mlpcm_jax.ops.transport import emd

_PAIR_FLOPS = 8  # Of one squared distance.
_EMD_PASSES = 19


class _Case(NamedTuple):
    name: str
    operation: Callable[..., Any]
    """Takes `arrays` and `implementation`."""
    arrays: tuple[Array, ...]
    pairs: int = 0
    """How many distances a search of all pairs takes."""
    others: Callable[..., peers.Calls] = lambda *arrays: {}
    compared: Callable[[Any], Any] = lambda result: result


def chairs(batch: int, points: int, seed: int = 0) -> Array:
    """(batch, points, 3), rounded so that distances are exact and every backend must make the same choices."""
    shapes = [procedural.shape("chair", np.random.default_rng([seed, i]), points) for i in range(batch)]
    return jnp.asarray(np.round(np.stack(shapes) * 2048) / 2048)


def _features(*shape: int) -> Array:
    return jax.random.normal(jax.random.key(0), shape)


def _with_gradient(operation: Callable[..., Array], arguments: tuple[int, ...]) -> Callable[..., Any]:
    def both(*arrays: Array, implementation: ops.Implementation) -> Any:
        return jax.grad(lambda *xs: (operation(*xs, implementation=implementation) ** 2).sum(), arguments)(*arrays)

    return jax.jit(both, static_argnames="implementation")


def _searches(batch: int) -> Iterator[_Case]:
    some, few = max(1, batch // 4), max(1, batch // 16)
    sizes = [(1, 2048, 1024), (batch, 2048, 1024), (batch, 777, 200), (some, 8192, 2048), (few, 20_000, 2048)]
    for b, n, count in dict.fromkeys([*sizes, (1, 50_000, 3000)]):
        sample, others = (functools.partial(source.farthest_point_sample, count=count) for source in (ops, peers))
        yield _Case(f"FPS, {b} × {n} → {count}", sample, (chairs(b, n),), b * n * count, others)
    shapes = [(1, 1024, 2048, 32), (batch, 1024, 2048, 32), (batch, 2048, 1024, 3), (few, 2048, 20_000, 32)]
    for b, m, n, k in dict.fromkeys([*shapes, (batch, 777, 777, 16), (1, 3000, 50_000, 10)]):
        search, others = functools.partial(ops.knn, k=k), functools.partial(peers.knn, k=k)
        name = f"kNN, k = {k}, {b} × {m} in {n}"
        yield _Case(name, search, (chairs(b, m), chairs(b, n)), b * m * n, others, lambda found: found[0])
    large = 1 if jax.default_backend() == "cpu" else some
    for b, n in dict.fromkeys([(1, 3000), (batch, 777), (batch, 2048), (large, 20_000), (1, 50_000)]):
        pair = (chairs(b, n), chairs(b, n, seed=1))
        yield _Case(f"Chamfer, {b} × {n}", ops.chamfer, pair, b * n * n, peers.chamfer)
        yield _Case(f"Chamfer and gradient, {b} × {n}", _with_gradient(ops.chamfer, (0, 1)), pair, b * n * n)


def _transfers(batch: int) -> Iterator[_Case]:
    for n, channels, side in ((2048, 64, 32), (1024, 128, 16), (777, 24, 12)):
        clouds, sizes = chairs(batch, n), f"{batch} × {n} × {channels}, {side}³"
        for name, operation, values in (
            ("Voxelise", functools.partial(ops.voxelize, resolution=side), _features(batch, n, channels)),
            ("Devoxelise", ops.devoxelize, _features(batch, side, side, side, channels)),
        ):
            yield _Case(f"{name}, {sizes}", operation, (clouds, values))
            if side == 32:
                yield _Case(f"{name} and gradient, {sizes}", _with_gradient(operation, (1,)), (clouds, values))
    arrays = (chairs(batch, 2048), chairs(batch, 1024), _features(batch, 1024, 128))
    name = f"Interpolate, {batch} × 2048 from 1024 × 128"
    yield _Case(name, ops.interpolate, arrays, batch * 2048 * 1024, compared=lambda mixed: (mixed**2).mean(1))


def operation_rows(batch: int) -> Iterator[Row]:
    for cases in (_searches, _transfers):
        for case in cases(batch):
            ours, reference = (functools.partial(case.operation, implementation=name) for name in ("auto", "xla"))
            found = ours(*case.arrays)
            require_close(case.name, case.compared(found), case.compared(reference(*case.arrays)), 1e-3)
            others = {"XLA": milliseconds(reference, *case.arrays)}
            others |= {name: milliseconds(call) for name, call in case.others(*case.arrays).items()}
            # A gather reads only part of its table, so the traffic counted is the result's alone.
            least = least_milliseconds(_PAIR_FLOPS * case.pairs, traffic=sum(x.nbytes for x in jax.tree.leaves(found)))
            yield Row(case.name, milliseconds(ours, *case.arrays), others, least)


def scoring_rows() -> Iterator[Row]:
    """`metrics.pairwise` from NumPy to NumPy. A row is the time of 1,000 pairs, so it is also µs a pair."""
    on_cpu = jax.default_backend() == "cpu"
    for label, kind, reference, passes, count in (
        ("CD", "cd", ops.chamfer, 1, 16 if on_cpu else 400),
        ("EMD", "lion", emd, _EMD_PASSES, 4 if on_cpu else 128),
    ):
        name, (a, b) = f"All-pairs {label}, 1000 pairs × 2048", (np.asarray(chairs(count, 2048, s)) for s in (0, 1))
        score = functools.partial(metrics.pairwise, a, b, kind, progress=False)  # type: ignore[arg-type]
        require_close(name, score()[0, :4], reference(a[0], b[:4], implementation="xla"), 1e-3)
        least = 1000 * least_milliseconds(_PAIR_FLOPS * passes * 2048**2) / jax.device_count()
        yield Row(name, milliseconds(score) * 1000 / count**2, {}, least)
