"""What the viewer's page can ask for. Shapes are kept by an unguessable key, and each tab holds its own keys."""

import contextlib
import dataclasses
import functools
import secrets
import tempfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from mlpcm_jax.geometry.axes import basis, direction
from mlpcm_jax.geometry.frames import Pose, box_frame
from mlpcm_jax.geometry.mesh import Mesh
from mlpcm_jax.geometry.orientation import guess_up
from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.io.points import points_bytes, read_shape
from mlpcm_jax.loading import shipped, shipped_names
from mlpcm_jax.mlpcm.model import Model
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.surface.model import mesh

_VARIATIONS = 6
_FRAMES = 21  # Of an interpolation.
_MOST_SHOWN = 500_000  # Points of one shape.
_MOST_KEPT = 50_000_000  # Points of all, beyond which those unused the longest are forgotten.
_LONGEST_NAME = 120

Card = dict[str, Any]


@dataclass
class _Shape:
    name: str
    cloud: np.ndarray
    """(N, 3), in its own units and axes."""
    upright: np.ndarray
    """(3, 3): the rotation after which Y is up."""
    note: str = ""
    up: str | None = None
    """As the user has named it."""
    is_sampled: bool = False
    """As opposed to coming from a file, whose axes it then keeps."""

    @functools.cached_property
    def mesh(self) -> Mesh:
        return mesh(self.cloud)


class Studio:
    def __init__(self, name: str, model: Model, files: list[tuple[str, np.ndarray]], up: str | None) -> None:
        self._models = {name: model} | {other: shipped(Model, other) for other in shipped_names(Model) if other != name}
        self._files, self._up = files, up
        self._shapes: OrderedDict[str, _Shape] = OrderedDict()

    def _kept(self, shape: _Shape) -> Card:
        self._shapes[key := secrets.token_urlsafe(12)] = shape
        while len(self._shapes) > 1 and sum(len(each.cloud) for each in self._shapes.values()) > _MOST_KEPT:
            self._shapes.popitem(last=False)
        return {"key": key, "name": shape.name, "points": len(shape.cloud), "note": shape.note, "up": shape.up or ""}

    def _shape(self, key: str) -> _Shape:
        require(key in self._shapes, "that shape is no longer kept; open or make it again")
        self._shapes.move_to_end(key)
        return self._shapes[key]

    def _model(self, name: str) -> Model:
        require(name in self._models, f"the models are {', '.join(self._models)}")
        return self._models[name]

    def _stood_up(self, model: str, name: str, cloud: np.ndarray, up: str | None) -> Card:
        """As the model finds it, or for a shape that it cannot explain by its looks."""
        generator, axis = self._model(model), direction(up) if up else None
        with contextlib.suppress(ValueError):
            pose = generator.find_pose(cloud, up=up)
            return self._kept(_Shape(name, cloud, pose.upright, str(pose), up))
        guess = up or guess_up(downsample(cloud, min(len(cloud), 4096))[None])
        note = f"shown with {guess} up; it is unlike this model's shapes"
        return self._kept(_Shape(name, cloud, basis(direction(guess) if axis is None else axis), note, up))

    def _made_from(self, source: _Shape, ending: str, cloud: np.ndarray) -> Card:
        name = source.name[: _LONGEST_NAME - len(ending)] + ending
        return self._kept(dataclasses.replace(source, name=name, cloud=cloud, note=""))

    def _pose(self, model: str, shape: _Shape) -> Pose:
        try:
            return self._model(model).find_pose(shape.cloud, up=shape.up)
        except ValueError:
            raise ValueError(
                f"{shape.name} is unlike the shapes of {model} in every pose; choose another model"
            ) from None

    def start(self) -> dict[str, Any]:
        """The models, and the names of the command's files."""
        models = [
            {"name": name, "classes": x.classes, "steps": "student" in x.weights} for name, x in self._models.items()
        ]
        return {"models": models, "files": [name for name, _ in self._files]}

    def given(self, model: str, number: int) -> Card:
        require(number in range(len(self._files)), "the command was given no such file")
        return self._stood_up(model, *self._files[number], self._up)

    def open(self, model: str, name: str, content: bytes) -> Card:
        name = PureWindowsPath(name).name  # Without the folders of any system.
        require(name not in ("", "..") and len(name.encode()) < 256 and "\0" not in name, "that is no name of a file")
        with tempfile.TemporaryDirectory() as folder:
            try:
                Path(folder, name).write_bytes(content)
                cloud = read_shape(Path(folder, name))
            except (ValueError, OSError) as error:
                cause = str(error).replace(f"{folder}/", "")
                raise ValueError(cause.replace("set bin_columns", "save it as PLY or PCD")) from None
        return self._stood_up(model, Path(name).stem, cloud, None)

    def turn(self, model: str, key: str, up: str) -> Card:
        shape = self._shape(key)
        return self._stood_up(model, shape.name, shape.cloud, up or None)

    def sample(self, model: str, label: str, seed: int, steps: int | None) -> Card:
        generator = self._model(model)
        cloud = generator.sample(1, seed, steps, label=label or None)[0]
        name = f"{label or Path(model).stem}_seed{seed}" + (f"_steps{steps}" if steps else "")
        return self._kept(_Shape(name, cloud, generator.normalization.upright, is_sampled=True))

    def vary(self, model: str, key: str, strength: float, seed: int) -> list[Card]:
        shape = self._shape(key)
        made = self._model(model).vary(shape.cloud, strength, _VARIATIONS, seed, pose=self._pose(model, shape))
        return [self._made_from(shape, f"_vary{strength:g}-{seed}-{i}", cloud) for i, cloud in enumerate(made)]

    def interpolate(self, model: str, key: str, towards: str) -> list[Card]:
        first, last = self._shape(key), self._shape(towards)
        start = self._pose(model, first)
        other = start.undo(self._pose(model, last).apply(last.cloud))
        made = self._model(model).interpolate(first.cloud, other, _FRAMES, pose=start, up=start.up)
        return [self._made_from(first, f"_to_{last.name[:40]}_{i / (_FRAMES - 1):.2f}", x) for i, x in enumerate(made)]

    def drawing(self, key: str, as_mesh: bool) -> bytes:
        """Points, or the corners of triangles, upright and within ±1, as a browser draws in single precision."""
        shape = self._shape(key)
        points = shape.mesh.vertices[shape.mesh.faces.ravel()] if as_mesh else shape.cloud
        points = points if as_mesh else downsample(points, min(len(points), _MOST_SHOWN))
        return (box_frame(shape.cloud).apply(points) @ shape.upright).astype("<f4").tobytes()

    def download(self, key: str, kind: str, as_mesh: bool) -> bytes:
        shape = self._shape(key)
        if not as_mesh:
            return points_bytes(f".{kind}", shape.cloud)
        return (shape.mesh.turned(shape.upright) if kind == "glb" and shape.is_sampled else shape.mesh).to_bytes(kind)
