"""How often a sweep finds its place, by `lila-places` and by a histogram of range and height.

In brackets is the same for the places that are not corridors.
"""

import argparse
from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import mlpcm_jax as mj
from mlpcm_jax.data.sources import read_set
from mlpcm_jax.lidar import simulation

KINDS = ["street"] * 40 + [kind for kind in ("ramp", "hillside", "garage", "corridor") for _ in range(15)]
_NO_CORRIDORS = slice(85)
# Training has sensors of at most 64 beams, that see at most 35° down.
SENSORS = {name: simulation.SENSORS[name] for name in ("16 beams", "looking up")}
SENSORS["128 beams, ±45°"] = simulation.Sensor(128, -45, 45, 1.2, 32_768)


def histogram(sweep: np.ndarray) -> np.ndarray:
    x, y, z = mj.lidar.preprocess(sweep, None).points.T
    counts = np.histogram2d(np.hypot(x, y), z, (20, 8), ((0, 50), (-2, 6)))[0].ravel()
    return np.sqrt(counts / counts.sum())


def trials(folder: str) -> Iterator[tuple[str, list[np.ndarray], list[np.ndarray]]]:
    """Known sweeps, and a later one of each place."""
    random = np.random.default_rng(2027)
    places, scans = [simulation.PLACES[kind](random) for kind in KINDS], {}
    for name, sensor in SENSORS.items():
        scans[name] = [
            [
                simulation.scan(x, sensor, random, simulation.nearby(x, random, far), random.uniform(0, 7))[0]
                for x in places
            ]
            for far in (0, 3)
        ]
        yield name, *scans[name]
    yield "known by 16 beams, found by 128", scans["16 beams"][0], scans["128 beams, ±45°"][1]
    real = [*read_set(folder, "train"), *read_set(folder, "validation")]
    turns = Rotation.from_euler("z", random.uniform(0, 7, (len(real), 1)))
    yield (
        "real",
        real,
        [t.apply(x[random.random(len(x)) < 0.6] + [2, 1.5, 0]) for x, t in zip(real, turns, strict=True)],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", help="a folder of real sweeps with train and val folders")
    parser.add_argument("--model", default="lila-places")
    flags = parser.parse_args()
    model = mj.load(flags.model)
    for name, *sets in trials(flags.sweeps):
        cells = []
        for features in (lambda sweep: model.embed(model.preprocess(sweep)), histogram):
            known, asked = ([features(sweep) for sweep in each] for each in sets)
            found = cdist(asked, known).argmin(1) == np.arange(len(known))
            cells.append(f"{found.mean():.0%} ({found[_NO_CORRIDORS].mean():.0%})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
