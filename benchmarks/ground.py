"""Ground segmentation beside Patchwork++: F1 on simulated sweeps, and F1 and time on a SemanticKITTI sweep.

uv run --with pypatchworkpp benchmarks/ground.py 000000.bin 000000.label
"""

import argparse
from collections.abc import Callable

import numpy as np
import pypatchworkpp

import mlpcm_jax as mj
from mlpcm_jax.cli.benchmark.timing import milliseconds
from mlpcm_jax.lidar import simulation

GROUND_LABELS = (40, 44, 48, 49, 60, 72)
SEEDS = range(100, 103)


def patchwork(height: float) -> Callable[[np.ndarray], np.ndarray]:
    """It is told the sensor's height, which ours is not."""
    parameters = pypatchworkpp.Parameters()
    parameters.verbose, parameters.enable_RNR, parameters.sensor_height = False, False, height
    segmenter = pypatchworkpp.patchworkpp(parameters)

    def mask(points: np.ndarray) -> np.ndarray:
        segmenter.estimateGround(points)
        found = np.zeros(len(points), bool)
        found[segmenter.getGroundIndices()] = True
        return found

    return mask


def f1(found: np.ndarray, truth: np.ndarray) -> float:
    return 2 * np.sum(found & truth) / (found.sum() + truth.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep")
    parser.add_argument("labels")
    flags = parser.parse_args()
    points, truth = mj.io.read_points(flags.sweep), np.isin(np.fromfile(flags.labels, "<u4") & 0xFFFF, GROUND_LABELS)
    near = np.linalg.norm(points, axis=1) < 50  # SemanticKITTI labels nothing farther.
    for name, method in (("ours", mj.lidar.ground_mask), ("Patchwork++", patchwork(1.73))):
        found, time = method(points), milliseconds(method, points)
        print(f"{name}: F1 {f1(found, truth):.3f}, within 50 m {f1(found[near], truth[near]):.3f}, {time:.1f} ms")
    for place, make in simulation.PLACES.items():
        cells = []
        for sensor in simulation.SENSORS.values():
            scans = [simulation.scan(make(random), sensor, random) for random in map(np.random.default_rng, SEEDS)]
            methods = mj.lidar.ground_mask, patchwork(sensor.height)
            cells.append("{:.3f} ({:.3f})".format(*(np.mean([f1(f(x), truth) for x, truth in scans]) for f in methods)))
        print(f"| {place} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
