"""`mlpcm filter`."""

import argparse
from collections.abc import Iterator, Sequence

from mlpcm_jax.cli import output, sweeps
from mlpcm_jax.io.points import Cloud, points_bytes, read_cloud
from mlpcm_jax.lidar.sweeps import Filters, filtered
from mlpcm_jax.runtime.ahead import read_ahead
from mlpcm_jax.runtime.terminal import progress_bar


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    sweeps.add_flags(parser, model="")
    output.add_flags(parser, "filtered", meshes=False)
    flags = parser.parse_args(arguments)
    filters, files, out = Filters(**sweeps.filter_changes(flags)), sweeps.find(flags), output.Output(flags)
    out.claim(f"{file.name}.{flags.format}" for file in files)

    def clouds() -> Iterator[tuple[str, Cloud]]:
        for file in files:
            with out.trying(file.name):
                yield file.name, read_cloud(file.path, key=flags.key, bin_columns=flags.bin_columns)

    written = 0
    with sweeps.Notes() as notes, progress_bar() as bar:
        for name, cloud in bar.track(read_ahead(clouds()), len(files), description="sweeps"):
            with out.trying(name):
                sweep, warnings = filtered(cloud.points, flags.points, filters, flags.seed, name)
                notes.add(warnings)
                kept = cloud.take(sweep.rows)
                kept.columns.setdefault("row", sweep.rows.astype("u4"))
                out.write(f"{name}.{flags.format}", points_bytes(f".{flags.format}", *kept))
                written += 1
    if written:
        print(f"wrote {written:,} sweep{'s' * (written != 1)} to {out.folder}")
    out.finish()
