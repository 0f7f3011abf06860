"""Measures meshes of generated shapes, and completion of real shapes that are cut in half."""

import argparse
import time

import numpy as np
import trimesh
from scipy.spatial import KDTree

import mlpcm_jax as mj
from mlpcm_jax.data.sources import read_set
from mlpcm_jax.geometry.subsets import downsample


def distances(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return KDTree(b).query(a)[0], KDTree(a).query(b)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of shapes with a val folder")
    parser.add_argument("--model", default="chair", help="(default: %(default)s)")
    parser.add_argument("--count", type=int, default=60, help="shapes to complete (default: %(default)s)")
    flags = parser.parse_args()
    model, build, rows = mj.load(flags.model), mj.mesh, []
    for seed in range(20):
        points, start = model.sample(1, seed)[0], time.perf_counter()
        mesh, seconds = build(points), time.perf_counter() - start
        shape = trimesh.Trimesh(mesh.vertices, mesh.faces)
        surface = trimesh.sample.sample_surface(shape, 50_000, seed=0)[0]
        rows.append([not shape.is_watertight, *map(np.mean, distances(surface, points)), seconds])
    print("worst of 20 meshes: open {:.0f}, to points {:.4f}, from points {:.4f}, {:.2f} s".format(*np.max(rows, 0)))

    errors: list[list[list[float]]] = [[], [], []]
    for i, whole in enumerate(read_set(flags.data, "validation")[: flags.count]):
        whole = downsample(whole, 2048)
        side = whole[:, i % 3] * (-1) ** (i // 3)  # Each axis, and each side of it, in turn.
        half = whole[side < np.median(side)]
        made = model.complete(half, i), np.concatenate([half, model.sample(1, i)[0]])
        errors[i % 3].append([sum(np.mean(d**2) for d in distances(cloud, whole)) for cloud in made])
    for axis, (completed, joined) in zip("XYZ", (np.mean(part, 0) for part in errors), strict=True):
        print(f"cut across {axis}: CD {completed:.2e} completed, {joined:.2e} joined, ratio {completed / joined:.2f}")


if __name__ == "__main__":
    main()
