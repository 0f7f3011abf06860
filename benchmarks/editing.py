"""Measures how edits fare on real shapes in other poses and units: variations, and completion from one view."""

import argparse
import contextlib
import time

import numpy as np
from scipy.spatial import ConvexHull

import mlpcm_jax as mj
from mlpcm_jax.data.sources import read_set
from mlpcm_jax.geometry.axes import about_y, basis, direction
from mlpcm_jax.geometry.subsets import downsample


def one_view(cloud: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """What a scanner 10 to 40° above the shape sees, by Katz, Tal and Basri's hidden point removal."""
    turn, tilt = random.uniform(0, 2 * np.pi), np.radians(random.uniform(10, 40))
    rays = cloud - 2 * np.array([np.cos(tilt) * np.cos(turn), np.sin(tilt), np.cos(tilt) * np.sin(turn)])
    lengths = np.linalg.norm(rays, axis=1, keepdims=True)
    seen = ConvexHull(np.vstack([rays * (200 * lengths.max() / lengths - 1), np.zeros(3)])).vertices
    return cloud[seen[seen < len(cloud)]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of Y-up shapes of diagonal 1, with a val folder")
    parser.add_argument("--model", default="chair", help="(default: %(default)s)")
    parser.add_argument("--count", type=int, default=50, help="shapes (default: %(default)s)")
    parser.add_argument("--only", choices=("vary", "complete"))
    flags = parser.parse_args()
    model, varied, completed = mj.load(flags.model), [], []

    def distance(a: np.ndarray, b: np.ndarray) -> float:
        return float(mj.ops.chamfer(np.resize(a, (8192, 3)), np.resize(b, (8192, 3)), (len(a), len(b))))

    for i, whole in enumerate(read_set(flags.data, "validation")[: flags.count]):
        random, whole = np.random.default_rng(i), downsample(whole, 2048).astype(np.float32)
        turn = about_y(random.uniform(0, 2 * np.pi)) @ basis(direction(random.choice(["y", "z"]))).T
        size, place = 10 ** random.uniform(-2, 3), random.normal(0, 3, 3)

        def moved(
            points: np.ndarray, turn: np.ndarray = turn, size: float = size, place: np.ndarray = place
        ) -> np.ndarray:
            return (points @ turn + place) * size

        def back(
            points: np.ndarray, turn: np.ndarray = turn, size: float = size, place: np.ndarray = place
        ) -> np.ndarray:
            return (points / size - place) @ turn.T

        if flags.only != "complete":
            with contextlib.suppress(ValueError):  # A shape that is refused counts as a miss.
                start, pose = time.perf_counter(), model.find_pose(moved(whole))
                seconds, error = time.perf_counter() - start, np.degrees(np.arccos(min(1, pose.front @ turn[0])))
                made = model.vary(whole, 0.4, seed=i)[0], back(model.vary(moved(whole), 0.4, seed=i, pose=pose)[0])
                varied.append([*(distance(cloud, whole) for cloud in made), seconds, error])
        if flags.only != "vary":
            view = one_view(whole, random)
            completed.append([distance(cloud, whole) for cloud in (view, back(model.complete(moved(view), i)))])

    if varied:
        posed, other, seconds, errors = np.transpose(varied)
        print(f"variations of posed shapes lie a median CD of {np.median(posed):.2g} away")
        print(f"{np.sum((other > 0.67 * posed) & (other < 1.5 * posed))} of {i + 1} lie 0.67 to 1.5 times as far")
        print(f"the heading is {np.median(errors):.1f}° off in the median, and over 10° for {np.mean(errors > 10):.0%}")
        print(f"finding it takes {np.median(seconds):.2f} s, and {seconds[0]:.1f} s the first time")
    if completed:
        alone, made = np.transpose(completed)
        print(f"mean CD to the whole: {alone.mean():.2g} of a view, and {made.mean():.2g} completed")
        print(f"their ratio is {made.mean() / alone.mean():.2f}, and in the median {np.median(made / alone):.2f}")


if __name__ == "__main__":
    main()
