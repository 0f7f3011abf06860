"""The folder that a command writes shapes to. Nothing in it is replaced unless the user says so."""

import argparse
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from etils import epath

import mlpcm_jax as mj
from mlpcm_jax.io import pictures
from mlpcm_jax.io.meshes import MESH_FORMATS
from mlpcm_jax.runtime.storage import location, write_bytes

_MOST_DRAWN = 32


def add_flags(parser: argparse.ArgumentParser, folder: str, *, clouds: bool = True, meshes: bool = True) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--out", help=f"the folder to write to (default: {folder}, or {folder}_2 and so on if that exists)")
    add("--overwrite", action="store_true", help="replace files of the same names in --out")
    if clouds:
        add("--format", choices=("ply", "npy", "xyz", "pcd"), default="ply", help="of each cloud (default: ply)")
    if meshes:
        add("--mesh", nargs="?", const="glb", choices=MESH_FORMATS, help="also write a closed mesh (default: glb)")
    parser.set_defaults(default_out=folder)


class Output:
    def __init__(self, flags: argparse.Namespace) -> None:
        names = itertools.chain([flags.default_out], (f"{flags.default_out}_{n}" for n in itertools.count(2)))
        self.folder = location(flags.out or next(name for name in names if not Path(name).exists()))
        self._flags = flags

    def claim(self, names: Iterable[str]) -> None:
        """Call with every file's name before writing any."""
        for name in () if self._flags.overwrite else names:
            if (self.folder / name).exists():
                raise FileExistsError(f"{self.folder / name} exists; choose another --out, or pass --overwrite")

    def write(self, name: str, content: bytes) -> epath.Path:
        write_bytes(self.folder / name, content)
        return self.folder / name

    def shapes(self, stem: str, count: int, shapes: Iterable[np.ndarray], given: Sequence[np.ndarray] = ()) -> None:
        """Writes `count` clouds (N, 3) as they come, their meshes if asked for, and a picture under those `given`."""
        cloud_suffix, kind = f".{self._flags.format}", self._flags.mesh
        mesh_suffix = "_mesh.ply" if kind == "ply" else f".{kind}"
        suffixes = [cloud_suffix, mesh_suffix] if kind else [cloud_suffix]
        self.claim(itertools.chain([f"{stem}.png"], (f"{stem}_{i:04d}{s}" for i in range(count) for s in suffixes)))
        drawn = []
        for number, shape in enumerate(shapes):
            mj.io.write_points(self.folder / f"{stem}_{number:04d}{cloud_suffix}", shape)
            if kind:
                mj.mesh(shape).save(self.folder / f"{stem}_{number:04d}{mesh_suffix}")
            if number < _MOST_DRAWN:
                drawn.append(shape)
        picture = self.write(f"{stem}.png", pictures.draw({"given": given, "made": drawn} if given else {"": drawn}))
        print(f"wrote {count} shape{'s' * (count != 1)} to {self.folder}, and a picture to {picture}")
