"""The folder that a command writes shapes to. Nothing in it is replaced unless the user says so."""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from etils import epath

from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.io import pictures
from mlpcm_jax.io.meshes import MESH_FORMATS
from mlpcm_jax.io.points import points_bytes
from mlpcm_jax.runtime import limits
from mlpcm_jax.runtime.storage import location, write_bytes
from mlpcm_jax.runtime.terminal import progress_bar

_MOST_DRAWN = 32  # Shapes.
_MOST_POINTS_DRAWN = 50_000  # Of each.


def add_faces(add: Callable[..., object]) -> None:
    def count(text: str) -> int:
        if int(text) < limits.FEWEST_FACES:
            raise argparse.ArgumentTypeError(f"must be at least {limits.FEWEST_FACES}, not {text}")
        return int(text)

    add("--faces", type=count, default=limits.FACES, help="the most triangles of a mesh (default: %(default)s)")


def add_flags(parser: argparse.ArgumentParser, folder: str, *, clouds: bool = True, meshes: bool = True) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--out", help=f"the folder to write to (default: {folder}, or {folder}_2 and so on if that exists)")
    add("--overwrite", action="store_true", help="replace files of the same names in --out")
    if clouds:
        add("--format", choices=("ply", "npy", "xyz", "pcd"), default="ply", help="of each cloud (default: ply)")
    if meshes:
        add("--mesh", nargs="?", const="glb", choices=MESH_FORMATS, help="also write a closed mesh (default: glb)")
        add_faces(add)
    parser.set_defaults(default_out=folder)


class Output:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags = flags
        self.failures: list[str] = []
        """Why each input that was left out could not be done."""

    @functools.cached_property
    def folder(self) -> epath.Path:
        """A default one is made on first use, which two commands that start together cannot both do."""
        if self._flags.out:
            return location(self._flags.out)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (folder := Path(self._flags.default_out + (f"_{number}" if number > 1 else ""))).mkdir()
                break
        return location(folder)

    def claim(self, names: Iterable[str]) -> None:
        """Call with every file's name before writing any."""
        for name in names if self._flags.out and not self._flags.overwrite and self.folder.exists() else ():
            if (self.folder / name).exists():
                raise FileExistsError(f"{self.folder / name} exists; choose another --out, or pass --overwrite")

    def write(self, name: str, content: bytes) -> epath.Path:
        write_bytes(self.folder / name, content, replace=self._flags.overwrite)
        return self.folder / name

    @contextlib.contextmanager
    def trying(self, name: object) -> Iterator[None]:
        """Around the work on one input, so that a bad one does not stop the others."""
        try:
            yield
        except (ValueError, FileNotFoundError, IsADirectoryError) as error:
            self.failures.append(str(error) if str(name) in str(error) else f"{name}: {error}")

    def finish(self) -> None:
        if self.failures:
            several = len(self.failures) > 1
            raise ValueError("\n  ".join([f"{len(self.failures):,} inputs were left out:"] * several + self.failures))

    def shapes(
        self, stem: str, count: int, shapes: Iterable[np.ndarray], upright: np.ndarray, given: Sequence[np.ndarray] = ()
    ) -> None:
        """Writes `count` clouds (N, 3) as they come, their meshes if asked for, and a picture.

        The picture has the shapes after the rotation `upright` (3, 3), under those `given`, which are upright already.
        Shapes that are made from none of the user's are upright in a GLB too, whose Y is up by its specification.
        """
        cloud_suffix, kind = f".{self._flags.format}", self._flags.mesh
        mesh_suffix = "_mesh.ply" if kind == "ply" else f".{kind}"
        suffixes = [cloud_suffix, mesh_suffix] if kind else [cloud_suffix]
        self.claim(itertools.chain([f"{stem}.png"], (f"{stem}_{i:04d}{s}" for i in range(count) for s in suffixes)))
        drawn = []
        with progress_bar() as bar:
            for number, shape in enumerate(bar.track(shapes, count, description="shapes")):
                path = self.write(f"{stem}_{number:04d}{cloud_suffix}", points_bytes(cloud_suffix, shape))
                shown = downsample(shape, min(len(shape), _MOST_POINTS_DRAWN)) @ upright
                if kind:
                    from mlpcm_jax.surface.model import mesh  # Slow to import.

                    with self.trying(path):
                        standing = (made := mesh(shape, self._flags.faces)).turned(upright)
                        content = (standing if kind == "glb" and not given else made).to_bytes(kind)
                        self.write(f"{stem}_{number:04d}{mesh_suffix}", content)
                        shown = standing.corners() if number < _MOST_DRAWN else shown
                drawn += [shown] if number < _MOST_DRAWN else []
        picture = self.write(f"{stem}.png", pictures.draw({"given": given, "made": drawn} if given else {"": drawn}))
        print(f"wrote {count} shape{'s' * (count != 1)} to {self.folder}, and a picture to {picture}")
        self.finish()
