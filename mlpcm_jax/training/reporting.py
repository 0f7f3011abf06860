"""A stage's progress bar, metrics and pictures."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.image import imread
from rich.progress import Progress

from mlpcm_jax.io import pictures
from mlpcm_jax.io.atomic import write_bytes
from mlpcm_jax.terminal import console, progress_bar

_SECONDS_BETWEEN_LINES = 30


class Reporter:
    def __init__(self, folder: Path, progress: Progress, first: int, steps: int, board: Any) -> None:
        self._folder, self._progress, self._board = folder, progress, board
        self._task = progress.add_task(folder.name, total=steps, completed=first, status="compiling")
        self._last_line = -math.inf

    def advance(self, step: int) -> None:
        self._progress.update(self._task, completed=step)

    def log(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        with (self._folder / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step} | dict.fromkeys(values) | finite), file=file)
        for name, value in finite.items():
            self._board.add_scalar(name, value, step)
        if "loss" not in values:
            return
        status = f"loss {values['loss']:.4g}, {values['steps_per_second']:.3g} steps/s"
        self._progress.update(self._task, status=status)
        if not console.is_terminal and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line, task = time.monotonic(), self._progress.tasks[0]
            left = timedelta(seconds=task.time_remaining or 0)
            console.print(f"{task.description}: step {step} of {task.total}, {status}, {left} left")

    def picture(self, step: int, groups: dict[str, np.ndarray]) -> None:
        path = self._folder / "pictures" / f"{step:07d}.png"
        write_bytes(path, pictures.draw(groups))
        self._board.add_image("shapes", imread(path)[..., :3], step, dataformats="HWC")


@contextlib.contextmanager
def reporting(folder: Path, first: int, steps: int) -> Iterator[Reporter]:
    """Reports on a stage that starts or resumes after step `first`."""
    from tensorboardX import SummaryWriter  # Slow to import, and needed only here.

    log = folder / "metrics.jsonl"
    if log.exists():  # Steps after the checkpoint are about to be repeated. A last line may be cut short.
        kept = [line for line in log.read_bytes().split(b"\n")[:-1] if json.loads(line)["step"] <= first]
        write_bytes(log, b"".join(line + b"\n" for line in kept))
    with (
        SummaryWriter(str(folder / "tensorboard"), purge_step=first + 1, flush_secs=10) as board,
        progress_bar("{task.fields[status]}") as progress,
    ):
        yield Reporter(folder, progress, first, steps, board)
