"""A browser viewer, on viser: sample, vary and blend shapes, look at them as points or meshes, and download them."""

import functools
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np
import viser

from mlpcm_jax.geometry import surfaces
from mlpcm_jax.geometry.frames import box_frame
from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.io.points import points_bytes, read_shape
from mlpcm_jax.mlpcm.model import Model

_GENERATED = "generated"
_ANY = "any"
_FRAMES = 21  # Of an interpolation.
_MOST_SHOWN = 500_000  # Points.
_LAST_SEED = 2**31 - 1
_LOW = np.array([40, 90, 170])  # The colour of the lowest point.
_HIGH = np.array([250, 170, 50])


class Viewer:
    """Serves from its own threads as soon as it is made. Every browser that connects shares one scene."""

    def __init__(self, model: Model, files: dict[str, np.ndarray], host: str, port: int, up: str = "y") -> None:
        self._model, self._files, self._up = model, dict(files), "xyz".index(up)
        self._lock = threading.Lock()
        self._shown: tuple = ()
        self._surface: surfaces.Mesh | None = None
        self._blend = functools.lru_cache(4)(self._frames)
        self.cloud = np.zeros((0, 3))
        """(N, 3): the shape on show, in its own units."""

        self.server = viser.ViserServer(host, port, label="mlpcm-jax", verbose=False)
        self.server.scene.set_up_direction("+y" if up == "y" else "+z")
        self.server.initial_camera.position = (2.4, 1.3, 2.0) if up == "y" else (1.2, -1.2, 1.2)
        gui = self.server.gui
        gui.configure_theme(show_share_button=False, show_logo=False)  # Sharing would tunnel through a third party.
        self._source: Any = gui.add_dropdown("Shape", [*files, _GENERATED])
        self._label = gui.add_dropdown("Class", [_ANY, *model.classes], visible=bool(model.classes))
        self._seed = gui.add_number("Seed", 0, min=0, max=_LAST_SEED, step=1)
        self._steps = gui.add_slider("Steps", 1, 8, 1, 4, visible="student" in model.weights)
        self._strength: Any = gui.add_slider("Variation", 0.0, 1.0, 0.05, 0.0)
        self._variant = gui.add_number("Variation seed", 0, min=0, max=_LAST_SEED, step=1)
        self._fraction: Any = gui.add_slider("Interpolation", 0.0, 1.0, 1 / (_FRAMES - 1), 0.0)
        self._towards = gui.add_number("Towards seed", 1, min=0, max=_LAST_SEED, step=1)
        self._as_mesh = gui.add_checkbox("Mesh", False)
        self._controls: list[Any] = [self._source, self._label, self._seed, self._steps, self._strength]
        self._controls += [self._variant, self._fraction, self._towards, self._as_mesh]
        for control in self._controls:
            control.on_update(self._refresh)
        gui.add_upload_button("Open a file").on_upload(self._open)
        gui.add_button("Download").on_click(self._download)
        self._status = gui.add_markdown("")
        self._refresh()

    def _sample(self, seed: int, steps: int, label: str) -> np.ndarray:
        chosen = steps if self._steps.visible else None
        return self._model.sample(1, seed, chosen, label=None if label == _ANY else label)[0]

    def _start(self, source: str, seed: int, steps: int, label: str, strength: float, variant: int) -> np.ndarray:
        cloud = self._sample(seed, steps, label) if source == _GENERATED else self._files[source]
        return self._model.vary(cloud, strength, 1, variant)[0] if strength else cloud

    def _frames(self, start: tuple, end: tuple) -> np.ndarray:
        return self._model.interpolate(self._start(*start), self._sample(*end), _FRAMES)

    def _refresh(self, _: object = None) -> None:
        with self._lock:  # Dragging a slider queues many calls. The first after a wait serves them all.
            values = tuple(control.value for control in self._controls)
            if values == self._shown:
                return
            source, label, seed, steps, strength, variant, fraction, towards, as_mesh = self._shown = values
            self._status.content = "Working…"
            try:
                start = (source, int(seed), int(steps), label, strength, int(variant))
                frame, end = round(fraction * (_FRAMES - 1)), (int(towards), int(steps), label)
                self._status.content = self._show(
                    self._blend(start, end)[frame] if frame else self._start(*start), as_mesh
                )
            except ValueError as error:
                self._status.content = f"`{error}`"

    def _show(self, cloud: np.ndarray, as_mesh: bool) -> str:
        self._surface = surfaces.mesh(cloud) if as_mesh else None
        self.cloud, frame = cloud, box_frame(cloud)  # A browser draws in single precision, near its camera.
        if self._surface:
            vertices, faces = frame.apply(self._surface.vertices), self._surface.faces
            self.server.scene.add_mesh_simple("/shape", vertices, faces, color=(215, 180, 130))
            return f"{len(faces):,} faces"
        points = frame.apply(downsample(cloud, min(len(cloud), _MOST_SHOWN)))
        height = points[:, self._up, None]
        colours = (_LOW + (height - height.min()) / (np.ptp(height) or 1) * (_HIGH - _LOW)).astype(np.uint8)
        size = min(0.03, 1 / np.sqrt(len(points)))
        self.server.scene.add_point_cloud(
            "/shape", points, colours, point_size=size, point_shape="circle", precision="float32"
        )
        return f"{len(cloud):,} points"

    def _open(self, event: Any) -> None:
        name = Path(event.target.value.name).name
        with tempfile.TemporaryDirectory() as folder:
            try:
                Path(folder, name).write_bytes(event.target.value.content)
                self._files[name] = read_shape(Path(folder, name))
            except (ValueError, OSError) as error:
                self._status.content = f"`{str(error).replace(folder, '.')}`"
                return
        self._blend.cache_clear()
        self._source.options, self._shown = [*self._files, _GENERATED], ()
        self._strength.value = self._fraction.value = 0.0
        self._source.value = name
        self._refresh()

    def _download(self, event: Any) -> None:
        with self._lock:
            try:
                content = self._surface.to_bytes("glb") if self._surface else points_bytes(".ply", self.cloud)
            except ValueError as error:
                self._status.content = f"`{error}`"
                return
            name = "shape.glb" if self._surface else "shape.ply"
        event.client.send_file_download(name, content, save_immediately=True)
