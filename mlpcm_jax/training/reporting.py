"""A stage's progress bar, metrics and pictures. Only the main process writes them."""

import contextlib
import io
import json
import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from mlpcm_jax.io import pictures
from mlpcm_jax.runtime import devices
from mlpcm_jax.runtime.storage import is_remote, write_bytes
from mlpcm_jax.runtime.terminal import console, progress_bar

_SECONDS_BETWEEN_LINES = 30


class Reporter(contextlib.ExitStack):
    """Reports on a stage that starts or resumes after step `first`."""

    def __init__(self, folder: epath.Path, first: int, steps: int) -> None:
        super().__init__()
        self._folder, self._writes, self._last_line = folder, devices.is_main(), -math.inf
        if self._writes:
            self._open_logs(first)
        self._progress = self.enter_context(progress_bar("{task.fields[status]}"))
        self._task = self._progress.add_task(folder.name, total=steps, completed=first, status="compiling")

    def _open_logs(self, first: int) -> None:
        # Slow to import. Its SummaryWriter writes from a thread, whose failure on a full disk would hang the run.
        from tensorboardX.event_file_writer import EventsWriter

        # An object in a bucket cannot be appended to, so logs grow on the local disk and are copied by `publish`.
        self._logs = Path(
            self.enter_context(tempfile.TemporaryDirectory()) if is_remote(self._folder) else self._folder
        )
        # Steps after the checkpoint are about to be repeated, and a last line may be cut short.
        earlier = self._folder / "metrics.jsonl"
        lines = earlier.read_bytes().split(b"\n")[:-1] if earlier.exists() else []
        write_bytes(self._logs / earlier.name, b"".join(x + b"\n" for x in lines if json.loads(x)["step"] <= first))
        (self._logs / "tensorboard").mkdir(exist_ok=True)
        self._board = EventsWriter(str(self._logs / "tensorboard" / "events"))
        self.callback(self._board.close)
        self._event(first + 1, session_log={"status": "START"})  # TensorBoard then drops the repeated steps too.

    def _event(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._board.write_event(Event(wall_time=time.time(), step=step, **content))
        self._board.flush()

    def advance(self, step: int) -> None:
        self._progress.update(self._task, completed=step)

    def log(self, step: int, values: dict[str, float]) -> None:
        if not self._writes:
            return
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        with (self._logs / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step} | dict.fromkeys(values) | finite), file=file)
        self._event(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in finite.items()]})
        if "loss" not in values:
            return
        status = f"loss {values['loss']:.4g}, {values['steps_per_second']:.3g} steps/s"
        self._progress.update(self._task, status=status)
        if not console.is_terminal and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line, task = time.monotonic(), self._progress.tasks[0]
            left = timedelta(seconds=task.time_remaining or 0)
            console.print(f"{task.description}: step {step} of {task.total}, {status}, {left} left")

    def picture(self, step: int, groups: Mapping[str, Sequence[np.ndarray] | np.ndarray]) -> None:
        if self._writes:
            png = pictures.draw(groups)
            write_bytes(self._folder / "pictures" / f"{step:07d}.png", png)
            width, height = Image.open(io.BytesIO(png)).size
            image = {"height": height, "width": width, "colorspace": 3, "encoded_image_string": png}
            self._event(step, summary={"value": [{"tag": "shapes", "image": image}]})

    def publish(self) -> None:
        """Brings a remote workdir's logs up to date."""
        for file in self._logs.rglob("*") if self._writes and is_remote(self._folder) else ():
            if file.is_file():
                write_bytes(self._folder / file.relative_to(self._logs), file.read_bytes())
