"""Each operation as users call it, against its reference, and on a CPU against SciPy's k-d tree."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import KDTree

from mlpcm_jax import ops
from mlpcm_jax.benchmark.timing import Row, milliseconds
from mlpcm_jax.data import procedural
from mlpcm_jax.ops.transport import emd, scoring_chamfer


class _Case(NamedTuple):
    name: str
    operation: Callable[..., Any]
    """Takes `arrays` and `implementation`."""
    arrays: tuple[Array, ...]
    scipy: Callable[..., Any] | None = None
    """Takes one cloud of each of `arrays`."""
    compared: Callable[[Any], Any] = lambda result: result


def chairs(batch: int, points: int, seed: int = 0) -> Array:
    """(batch, points, 3), rounded so that distances are exact and every backend must make the same choices."""
    shapes = [procedural.shape("chair", np.random.default_rng([seed, i]), points) for i in range(batch)]
    return jnp.asarray(np.round(np.stack(shapes) * 2048) / 2048)


def _features(*shape: int) -> Array:
    return jax.random.normal(jax.random.key(0), shape)


def _tree_query(queries: np.ndarray, points: np.ndarray, k: int = 1) -> Any:
    return KDTree(points).query(queries, k, workers=-1)


@functools.partial(jax.jit, static_argnames="implementation")
def _chamfer_gradient(a: Array, b: Array, implementation: ops.Implementation) -> Any:
    return jax.value_and_grad(lambda a, b: ops.chamfer(a, b, implementation=implementation).sum(), (0, 1))(a, b)


def _cases(batch: int) -> Iterator[_Case]:
    few = max(1, batch // 16)
    for b, n, count in ((1, 2048, 1024), (batch, 2048, 1024), (batch, 777, 200), (few, 20_000, 2048)):
        sample = functools.partial(ops.farthest_point_sample, count=count)
        yield _Case(f"FPS, {b} × {n} → {count}", sample, (chairs(b, n),))
    for b, m, n, k in ((1, 1024, 2048, 32), (batch, 1024, 2048, 32), (batch, 2048, 1024, 3), (few, 2048, 20_000, 32)):
        search, tree = functools.partial(ops.knn, k=k), functools.partial(_tree_query, k=k)
        yield _Case(f"kNN, k = {k}, {b} × {m} in {n}", search, (chairs(b, m), chairs(b, n)), tree, lambda r: r[0])
    for b, n in ((batch, 2048), (batch, 777), (few, 20_000)):
        pair = (chairs(b, n), chairs(b, n, seed=1))
        yield _Case(f"Chamfer, {b} × {n}", ops.chamfer, pair, lambda a, b: (_tree_query(a, b), _tree_query(b, a)))
        yield _Case(f"Chamfer and gradient, {b} × {n}", _chamfer_gradient, pair)
    for n, channels, side in ((2048, 64, 32), (1024, 128, 16)):
        clouds, sizes = chairs(batch, n), f"{batch} × {n} × {channels}, {side}³"
        voxelize = functools.partial(ops.voxelize, resolution=side)
        yield _Case(f"Voxelise, {sizes}", voxelize, (clouds, _features(batch, n, channels)))
        yield _Case(f"Devoxelise, {sizes}", ops.devoxelize, (clouds, _features(batch, side, side, side, channels)))
    arrays: tuple[Array, ...] = (chairs(batch, 2048), chairs(batch, 1024), _features(batch, 1024, 128))
    yield _Case(f"Interpolate, {batch} × 2048 from 1024 × 128", ops.interpolate, arrays, compared=lambda r: r.mean(1))
    pairs = 8 if jax.default_backend() == "cpu" else 8 * batch
    arrays = (chairs(pairs, 2048), chairs(pairs, 2048, seed=1))
    yield _Case(f"Scoring CD, {pairs} pairs × 2048", scoring_chamfer, arrays)
    yield _Case(f"Scoring EMD, {pairs} pairs × 2048", emd, arrays)


def operation_rows(batch: int) -> Iterator[Row]:
    for case in _cases(batch):
        ours, reference = (functools.partial(case.operation, implementation=name) for name in ("auto", "xla"))
        found, wanted = (case.compared(function(*case.arrays)) for function in (ours, reference))
        if not jax.tree.all(jax.tree.map(functools.partial(jnp.allclose, rtol=1e-4, atol=1e-4), found, wanted)):
            raise FloatingPointError(f"{case.name}: the result differs from the reference")
        others = {"XLA": milliseconds(reference, *case.arrays)}
        if case.scipy and jax.default_backend() == "cpu":
            others["SciPy"] = milliseconds(lambda f, *a: list(map(f, *a)), case.scipy, *map(np.asarray, case.arrays))
        yield Row(case.name, milliseconds(ours, *case.arrays), others)
