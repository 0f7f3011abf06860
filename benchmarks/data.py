"""Times preparation and batches on random PLY files: `uv run benchmarks/data.py 5000`."""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from mlpcm_jax import presets
from mlpcm_jax.data import sources
from mlpcm_jax.data.batches import Batches
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.io import write_points
from mlpcm_jax.runtime.settings import parse

POINTS = 4096  # A file.
BATCH = 128
STEPS = 50


def measure(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        random = np.random.default_rng(0)
        for i in range(count):
            write_points(Path(folder, "shapes", f"{i}.ply"), random.random((POINTS, 3), np.float32))
        settings = presets.load("compact").data.to_dict() | {"path": f"{folder}/shapes", "prepared_path": folder}

        start = time.perf_counter()
        sources.prepare(parse(sources.DataConfig, settings, "data"))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(f"{count} shapes of {POINTS} points: prepared in {time.perf_counter() - start:.1f} s, peak {peak} MiB")

        for name, memory_gb in (("streamed", 0), ("in memory", 100)):
            config = parse(sources.DataConfig, settings | {"memory_gb": memory_gb}, "data")
            batches = Batches(sources.load(config, 2048, 0).train, Normalization("global", (0, 0, 0), 1), config, 0)
            start = time.perf_counter()
            for step in range(STEPS):
                batches.draw(step, BATCH, 2048)
            print(f"  {name}: {STEPS * BATCH / (time.perf_counter() - start):,.0f} shapes/s of 2048 points")


if __name__ == "__main__":
    measure(int(sys.argv[1]))
