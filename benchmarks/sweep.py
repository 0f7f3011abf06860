"""Times a raw sweep from its file to its reconstruction, once warm."""

import argparse

import mlpcm_jax as mj
from mlpcm_jax.cli.benchmark.timing import milliseconds

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="a sweep in any readable format")
file, lila = parser.parse_args().file, mj.load("lila")
sweep = mj.io.read_points(file)
print(f"{len(sweep):,} points. Median milliseconds:")
print(f"reading {milliseconds(mj.io.read_points, file):.1f}")
print(f"preprocessing {milliseconds(lila.preprocess, sweep):.1f}")
print(f"network {milliseconds(lila.reconstruct, lila.preprocess(sweep)):.1f}")
print(f"all {milliseconds(lambda: lila.reconstruct(lila.preprocess(mj.io.read_points(file)))):.1f}")
