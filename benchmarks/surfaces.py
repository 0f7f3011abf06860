"""How good and how quick `mj.mesh` is. Lengths are fractions of a shape's diagonal."""

import argparse
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import mlpcm_jax as mj
from mlpcm_jax.cli.benchmark.timing import milliseconds
from mlpcm_jax.data.sources import read_set
from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.io import pictures

SHAPES = 20
NOISE = 0.004
Surface = tuple[np.ndarray, np.ndarray]
"""Points and their normals."""


def sampled(shape: trimesh.Trimesh, count: int) -> Surface:
    points, faces = trimesh.sample.sample_surface(shape, count, seed=0)
    return points, shape.face_normals[faces]


def chairs(flags: argparse.Namespace) -> Iterator[str]:
    """Meshes of a folder's validation shapes and of the model's samples, and a picture of them."""
    model, drawn = mj.load(flags.model), {}
    sets = {"Real": [downsample(x, 2048) for x in read_set(flags.data, "validation")[:SHAPES]]}
    sets |= {f"{n} step{'s' * (n > 1)}": [model.sample(1, seed, n)[0] for seed in range(SHAPES)] for n in (4, 1)}
    yield "Clouds | Tunnels, median | One piece | Points to mesh | Mesh to points, worst | Seconds"
    for name, clouds in sets.items():
        rows, meshes = [], [mj.mesh(cloud) for cloud in clouds]
        for cloud, mesh in zip(clouds, meshes, strict=True):
            shape = trimesh.Trimesh(mesh.vertices, mesh.faces)
            on = sampled(shape, 100_000)[0]
            apart = KDTree(on).query(cloud)[0].mean(), KDTree(cloud).query(on)[0].mean()
            rows.append((shape.body_count - shape.euler_number / 2, shape.body_count == 1, *apart))
        tunnels, whole, to_mesh, to_points = np.transpose(rows)
        seconds = np.median([milliseconds(mj.mesh, cloud) for cloud in clouds[:5]]) / 1000
        drawn[name] = [mesh.corners() for mesh in meshes[: flags.drawn]]
        distances = f"{to_mesh.mean():.4f} | {to_points.max():.4f}"
        yield f"{name} | {np.median(tunnels):g} | {whole.mean():.0%} | {distances} | {seconds:.2f}"
    Path(flags.picture).write_bytes(pictures.draw(drawn, 200))


def outside(surface: Surface) -> Surface:
    """The points that can be seen from some direction."""
    points, is_seen = surface[0], np.zeros(len(surface[0]), bool)
    for turn in Rotation.random(60, rng=0):
        x, y, z = turn.apply(points).T
        pixels, front = (
            np.clip(100 * x + 50, 0, 100).astype(int) * 101 + np.clip(100 * y + 50, 0, 100).astype(int),
            np.full(101**2, -1.0),
        )
        np.maximum.at(front, pixels, z)
        is_seen |= z > front[pixels] - 0.001
    return points[is_seen], surface[1][is_seen]


def accuracy(shape: trimesh.Trimesh, truth: Surface) -> tuple[float, float]:
    """The mean distance and angle, both ways, between the outer surfaces."""
    made, found = outside(sampled(shape, 150_000)), []
    for (points, normals), other in ((made, truth), (truth, made)):
        distances, index = KDTree(other[0]).query(points[:10_000])
        cosines = np.minimum(np.abs((normals[:10_000] * other[1][index]).sum(1)), 1)
        found.append((distances.mean(), np.degrees(np.arccos(cosines)).mean()))
    return tuple(np.mean(found, 0))


def poisson(points: np.ndarray) -> trimesh.Trimesh:
    import pymeshlab

    meshes = pymeshlab.MeshSet()
    meshes.add_mesh(pymeshlab.Mesh(points))
    meshes.compute_normal_for_point_clouds(k=10)
    meshes.generate_surface_reconstruction_screened_poisson(depth=7, threads=1)
    return trimesh.Trimesh(meshes.current_mesh().vertex_matrix(), meshes.current_mesh().face_matrix())


def ours(points: np.ndarray) -> trimesh.Trimesh:
    return trimesh.Trimesh(*mj.mesh(points)[:2])


def turned(points: np.ndarray) -> trimesh.Trimesh:
    turn = Rotation.random(rng=int(abs(points[0, 0]) * 1e6))
    mesh = mj.mesh(turn.apply(points))
    return trimesh.Trimesh(turn.inv().apply(mesh.vertices), mesh.faces)


METHODS: dict[str, Callable[[np.ndarray], trimesh.Trimesh]] = {"ours": ours, "turned": turned, "poisson": poisson}


def truth(flags: argparse.Namespace) -> Iterator[str]:
    """Against a folder of true meshes, from 2,048 points of each. Screened Poisson needs `--with pymeshlab`."""
    rows = []
    for file in sorted(Path(flags.data).iterdir()):
        shape = trimesh.load_mesh(file)
        shape.apply_translation(-shape.bounds.mean(0)).apply_scale(1 / shape.scale)
        surface, clean = outside(sampled(shape, 150_000)), sampled(shape, 2048)[0]
        clouds = clean, clean + np.random.default_rng(0).normal(0, NOISE, clean.shape)
        rows.append([[accuracy(METHODS[name](cloud), surface) for cloud in clouds] for name in flags.methods])
    yield "Method | Distance | Angle | Distance with noise | Angle with noise"
    for name, ((a, b), (c, d)) in zip(flags.methods, np.mean(rows, 0), strict=True):
        yield f"{name} | {a:.4f} | {b:.1f}° | {c:.4f} | {d:.1f}°"


def sizes(flags: argparse.Namespace) -> Iterator[str]:
    """One true mesh, from ever more points."""
    shape = trimesh.load_mesh(flags.data)
    shape.apply_translation(-shape.bounds.mean(0)).apply_scale(1 / shape.scale)
    surface = outside(sampled(shape, 150_000))
    yield "Points | Distance | Angle | Seconds | Peak GB"
    for count in (100, 500, 2048, 10_000, 100_000, 1_000_000):
        points, start = sampled(shape, count)[0], time.perf_counter()
        made, seconds = ours(points), time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        yield "{:,} | {:.4f} | {:.1f}° | {:.1f} | {:.1f}".format(count, *accuracy(made, surface), seconds, peak)


def main() -> None:
    jobs = {function.__name__: function for function in (chairs, truth, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("job", choices=jobs, help=" ".join(f"{name}: {function.__doc__}" for name, function in jobs.items()))
    add("data")
    add("--model", default="chair")
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    add("--picture", default="meshes.png")
    add("--drawn", type=int, default=8, help="shapes of each row in the picture")
    flags = parser.parse_args()
    for line in jobs[flags.job](flags):
        print(f"| {line} |", flush=True)


if __name__ == "__main__":
    main()
