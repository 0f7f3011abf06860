"""The peers that install anywhere. Each function gives, by name, calls to time; a peer that is absent gives none.

The `peers` dependency group has the fastest on a CPU. Trees use every core, and their time includes building them.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from mlpcm_jax.runtime.devices import cores

Calls = dict[str, Callable[[], object]]

# By name: the module, and a search of (that module, queries, points, k).
_TREES: dict[str, tuple[str, Callable[..., object]]] = {
    "SciPy": ("scipy.spatial", lambda m, q, p, k: m.KDTree(p).query(q, k, workers=cores())),
    "pykdtree": ("pykdtree.kdtree", lambda m, q, p, k: m.KDTree(p).query(q, k)),
    "nanoflann": ("napf", lambda m, q, p, k: m.KDT(p).knn_search(q, k, cores())),
}
_MOST_FOR_SCIPY = 100_000  # Points. On flat faces its search grows faster than they do, to half a minute a call.
_BUCKET_DEPTHS = (3, 5, 7, 9)


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _module(name: str) -> Any:
    return importlib.util.find_spec(name.partition(".")[0]) and importlib.import_module(name)


def missing() -> list[str]:
    return [name for name in ("fpsample", "pykdtree", "napf") if _on_cpu() and not importlib.util.find_spec(name)]


def _torch(search: Callable[[Any], object], a: Array, b: Array) -> Calls:
    """`search` of the full distance matrix, where PyTorch runs on the same kind of device and the matrix fits."""
    torch = a.shape[0] * a.shape[1] * b.shape[1] <= 2**30 and _module("torch")
    if not (torch and (_on_cpu() or torch.cuda.is_available())):
        return {}
    own, other = (torch.tensor(np.asarray(array), device="cpu" if _on_cpu() else "cuda") for array in (a, b))

    def call() -> None:
        search(torch.cdist(own, other))
        if own.is_cuda:
            torch.cuda.synchronize()

    return {"PyTorch": call}


def _trees(k: int, *searches: tuple[Array, Array]) -> Calls:
    """Of batches of (queries, points)."""
    pairs = [pair for queries, points in searches for pair in zip(np.array(queries), np.array(points), strict=True)]

    def run(search: Callable[..., object], module: Any) -> list[object]:
        return [search(module, *pair, k) for pair in pairs]

    present = {name: (search, _module(module)) for name, (module, search) in _TREES.items() if _on_cpu()}
    if len(pairs[0][1]) > _MOST_FOR_SCIPY:
        present.pop("SciPy", None)
    return {name: functools.partial(run, search, module) for name, (search, module) in present.items() if module}


def farthest_point_sample(points: Array, count: int) -> Calls:
    """Buckets are fpsample's fastest exact method. Which depth is best depends on the cloud."""
    fpsample, clouds = _module("fpsample"), np.array(points)

    def run(depth: int) -> list[object]:
        return [fpsample.bucket_fps_kdline_sampling(cloud, count, depth) for cloud in clouds]

    depths = [depth for depth in _BUCKET_DEPTHS if _on_cpu() and fpsample and 8 <= clouds.shape[1] >> depth <= 8192]
    return {f"fpsample, depth {depth}": functools.partial(run, depth) for depth in depths}


def knn(queries: Array, points: Array, k: int) -> Calls:
    return _trees(k, (queries, points)) | _torch(lambda distances: distances.topk(k, largest=False), queries, points)


def chamfer(a: Array, b: Array) -> Calls:
    return _trees(1, (a, b), (b, a)) | _torch(lambda distances: (distances.min(1), distances.min(2)), a, b)
