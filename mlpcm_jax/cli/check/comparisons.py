"""Each operation and its gradients, as "auto" runs it on this device, beside the plain-JAX reference."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlpcm_jax import ops
from mlpcm_jax.cli.benchmark.operations import chairs
from mlpcm_jax.layers import compute_type
from mlpcm_jax.metrics import pairwise
from mlpcm_jax.ops.transport import emd
from mlpcm_jax.runtime import devices

_PATHS = {"mosaic_gpu": "Mosaic GPU", "tpu_custom_call": "TPU kernel", "cudnn": "cuDNN", "@mlpcm_": "CPU kernel"}


class Comparison(NamedTuple):
    name: str
    operation: Callable[..., Any]
    """Takes `arrays` and `implementation`, and returns one array."""
    arrays: tuple[Any, ...]
    tolerance: float = 1e-3
    has_gradient: bool = True


def require_same(found: Any, wanted: Any, tolerance: float) -> float:
    """The largest error of any array, as a root mean square beside the reference's own."""
    pairs = [
        [np.asarray(x, np.float64) for x in pair] for pair in zip(*map(jax.tree.leaves, (found, wanted)), strict=True)
    ]
    error = float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]))
    if not error <= tolerance:
        raise ArithmeticError(f"it differs from the reference by {error:.2g}, where {tolerance:g} is allowed")
    return error


def _distances(queries: Any, points: Any, k: int, **options: Any) -> Any:
    """Those that the kernel gives, and those of the neighbours that it names."""
    distances, index = ops.knn(queries, points, k, **options)
    return jnp.stack([distances, ((ops.gather(points, index) - queries[:, :, None]) ** 2).sum(-1)], 1)


def _within(queries: Any, points: Any, **options: Any) -> Any:
    return jnp.minimum(ops.ball_query(queries, points, 0.05, 8, **options)[0], 0.05**2)


def _thinnest(points: Any, **options: Any) -> Any:
    return ops.normals(points, **options) ** 2


def every_operation() -> Iterator[Comparison]:
    """A cloud or two for each device, of sizes that divide nothing."""
    batch, random = max(2, jax.device_count()), np.random.default_rng(0)
    a, b, large = (np.asarray(chairs(batch, size, seed)) for seed, size in enumerate((1001, 1203, 5003)))
    features, grid = (random.normal(size=(batch, *shape)).astype("f4") for shape in ((1203, 20), (9, 9, 9, 5)))
    for cloud in (a, large):  # Rounding makes distances exact, so that every backend must make the same picks.
        sample, exact = functools.partial(ops.farthest_point_sample, count=300), np.round(cloud * 1024) / 1024
        yield Comparison(f"FPS of {cloud.shape[1]}", sample, (exact,), 0, has_gradient=False)
    for k, cloud in ((3, large), (32, b), (40, b)):
        yield Comparison(f"kNN, k = {k}, in {cloud.shape[1]}", functools.partial(_distances, k=k), (a, cloud))
    yield Comparison("ball query", _within, (a, b))
    yield Comparison("normals", _thinnest, (a + random.normal(0, 0.002, a.shape).astype("f4"),), 0.01, False)
    yield Comparison("Chamfer", ops.chamfer, (a, large))
    for kind in ("lion", "pointflow"):
        yield Comparison(f"EMD ({kind})", functools.partial(emd, kind=kind), (a[:, :401], b[:, :401]), 0.01)
    yield Comparison("interpolate", ops.interpolate, (a, b, features))
    yield Comparison("voxelise", functools.partial(ops.voxelize, resolution=9), (b, features))
    yield Comparison("devoxelise", ops.devoxelize, (a, grid))
    heads = random.normal(size=(3, batch, 512, 2, 64)).astype(compute_type("auto"))
    decay = np.tile(np.array([0.3, 4], np.float32), (batch, 1))
    yield Comparison("attention", ops.spatial_attention, (*heads, 5 * a[:, :512], decay), 0.05)


def compare(comparison: Comparison) -> str:
    """The path that "auto" took, and its error. Raises if that is too large."""

    def run(implementation: str, *arrays: Any) -> Any:
        operation = functools.partial(comparison.operation, implementation=implementation)
        if not comparison.has_gradient:
            return operation(*arrays)
        result, pull = jax.vjp(operation, *arrays)
        weights = 1 + np.random.default_rng(1).random(result.shape)
        return operation(*arrays), result, pull(jnp.asarray(weights, result.dtype))

    arrays = [*map(devices.split, comparison.arrays)]
    with jax.set_mesh(devices.mesh()):
        ours, reference = (jax.jit(functools.partial(run, name)).lower(*arrays) for name in ("auto", "xla"))
        error = require_same(ours.compile()(*arrays), reference.compile()(*arrays), comparison.tolerance)
    calls = " ".join(re.findall(r"custom_call (@\S+)\(", ours.as_text()))
    path = " and ".join(name for target, name in _PATHS.items() if target in calls) or "XLA"
    return f"{path}; error {error:.1g}{', with gradients' * comparison.has_gradient}"


def scoring() -> str:
    clouds = np.asarray(chairs(5, 1001))
    wanted = ops.chamfer(clouds[:2, None], clouds[2:], implementation="xla")
    return f"error {require_same(pairwise(clouds[:2], clouds[2:], progress=False), wanted, 1e-3):.1g}"
