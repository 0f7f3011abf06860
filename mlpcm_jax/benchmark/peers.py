"""The peers that install anywhere. Each function gives, by name, calls to time; a peer that is absent gives none."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.spatial import KDTree

Calls = dict[str, Callable[[], object]]


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _torch(search: Callable[[Any], object], a: Array, b: Array) -> Calls:
    """`search` of the full distance matrix, where PyTorch runs on the same kind of device and the matrix fits."""
    if not importlib.util.find_spec("torch") or a.shape[0] * a.shape[1] * b.shape[1] > 2**30:
        return {}
    torch = importlib.import_module("torch")
    if not (_on_cpu() or torch.cuda.is_available()):
        return {}
    own, other = (torch.tensor(np.asarray(array), device="cpu" if _on_cpu() else "cuda") for array in (a, b))

    def call() -> None:
        search(torch.cdist(own, other))
        if own.is_cuda:
            torch.cuda.synchronize()

    return {"PyTorch": call}


def _trees(queries: Array, points: Array, k: int) -> list:
    pairs = zip(np.asarray(queries), np.asarray(points), strict=True)
    return [KDTree(cloud).query(query, k, workers=-1) for query, cloud in pairs]


def farthest_point_sample(points: Array, count: int) -> Calls:
    if not (_on_cpu() and importlib.util.find_spec("fpsample")):
        return {}
    fpsample, clouds = importlib.import_module("fpsample"), np.array(points)
    depth = 5 if clouds.shape[1] < 10_000 else 7
    return {
        "fpsample": lambda: [fpsample.fps_sampling(cloud, count, start_idx=0) for cloud in clouds],
        "fpsample's buckets": lambda: [fpsample.bucket_fps_kdline_sampling(cloud, count, depth) for cloud in clouds],
    }


def knn(queries: Array, points: Array, k: int) -> Calls:
    scipy: Calls = {"SciPy": lambda: _trees(queries, points, k)} if _on_cpu() else {}
    return scipy | _torch(lambda distances: distances.topk(k, largest=False), queries, points)


def chamfer(a: Array, b: Array) -> Calls:
    scipy: Calls = {"SciPy": lambda: (_trees(a, b, 1), _trees(b, a, 1))} if _on_cpu() else {}
    return scipy | _torch(lambda distances: (distances.min(1), distances.min(2)), a, b)
