"""The training loop of every stage, over a data-parallel mesh of all devices."""

import contextlib
import functools
import os
import time
from collections.abc import Callable

import jax
import numpy as np
from etils import epath

from mlpcm_jax.data.batches import Batches
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.runtime import devices
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.terminal import console
from mlpcm_jax.training.checkpoints import Checkpoints
from mlpcm_jax.training.packing import packed_like, unpacked
from mlpcm_jax.training.reporting import Reporter
from mlpcm_jax.training.stage import Metrics, Stage
from mlpcm_jax.training.step import State, initial_state, train_step
from mlpcm_jax.training.stopping import Stopped
from mlpcm_jax.training.validation import Report

_MOST_SKIPPED_IN_A_ROW = 20
_STEPS_AHEAD = 2
_PROFILED_STEPS = (4, 9)  # Counted from where the run starts, so that compiling is left out.


def _due(step: int, steps: int, times: int) -> bool:
    """True at `times` evenly spaced steps, the last step among them."""
    return step * times // steps > (step - 1) * times // steps


def _check_healthy(stage: Stage, state: State, last: Metrics) -> None:
    if int(state.skipped_in_a_row) >= min(_MOST_SKIPPED_IN_A_ROW, stage.settings.steps):
        broken = [name for name, value in jax.device_get(last).items() if not np.isfinite(value)]
        raise FloatingPointError(
            f"the {stage.name} stage stopped at step {int(state.step)}: for {int(state.skipped_in_a_row)} steps "
            f"{', '.join(broken)} were not finite. Its weights have likely grown too large: resume with a lower "
            f"config.{stage.settings_name}.learning_rate, or with config.{stage.settings_name}.clip"
        )


def _log(reporter: Reporter, state: State, window: list[Metrics], started: float) -> None:
    rows = jax.device_get(window)
    values = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
    rate = len(rows) / (time.perf_counter() - started)
    reporter.log(int(state.step), values | {"skipped": int(state.skipped), "steps_per_second": rate})


def run_stage(
    stage: Stage,
    frozen: Weights,
    start: Weights,
    batches: Batches,
    conditions: np.ndarray,
    folder: epath.Path,
    validate: Callable[[Stage, Weights], Report],
    stop_reason: Callable[[], int],
    profile: bool,
) -> Weights:
    """Trains `stage`, from its newest checkpoint in `folder` if it has one, and returns its networks.

    `start` holds networks to fine-tune, and `conditions` (S, size) a row for each shape of `batches`.
    """
    settings, report, frozen = stage.settings, stage.config.report, devices.replicate(frozen)
    size, reason = (settings.batch, stage.config.model.points), 0

    def batch(step: int) -> jax.Array:
        return devices.split_rows((*size, stage.channels), functools.partial(batches.draw, step, *size))

    def condition(step: int) -> jax.Array | None:
        def rows(shard: slice) -> np.ndarray:
            return conditions[batches.shapes(step, settings.batch, shard)]

        return devices.split_rows((settings.batch, stage.condition_size), rows) if stage.condition_size else None

    with Checkpoints(folder / "checkpoints") as checkpoints:
        shapes = initial_state.eval_shape(stage, frozen, batch(0))
        stored = checkpoints.restore(unpacked.eval_shape(shapes))
        state = devices.replicate(
            packed_like(shapes, stored) if stored else initial_state(stage, frozen, batch(0), start)
        )
        del stored
        step = first = int(state.step)
        require(
            first <= settings.steps,
            f"config.{stage.settings_name}.steps is {settings.steps}, but {folder} is at {first}",
        )
        if first:
            console.print(f"{stage.name}: resuming after step {first}")

        with Reporter(folder, first, settings.steps) as reporter, contextlib.ExitStack() as tracing:
            window: list[Metrics] = []
            started = time.perf_counter()
            while step < settings.steps and not reason:
                if profile and devices.is_main() and step - first == _PROFILED_STEPS[0]:
                    tracing.enter_context(jax.profiler.trace(os.fspath(folder / "tensorboard")))
                state, metrics = train_step(stage, state, frozen, batch(step), condition(step))
                step, reason = step + 1, stop_reason()
                window.append(metrics)
                # The device always has work queued, but not so much that the progress bar runs ahead of it.
                jax.block_until_ready(window[-1 - _STEPS_AHEAD : -_STEPS_AHEAD])
                reporter.advance(step)
                if profile and step - first == _PROFILED_STEPS[1]:
                    jax.block_until_ready(state)
                    tracing.close()

                saving = reason or _due(step, settings.steps, report.checkpoints)
                if saving or step % report.log_every == 0:
                    _check_healthy(stage, state, metrics)
                    _log(reporter, state, window, started)
                    window, started = [], time.perf_counter()
                if not reason and _due(step, settings.steps, report.pictures):
                    scores, groups, _ = validate(stage, jax.device_get(stage.finish(unpacked(state.average), batch)))
                    reporter.log(step, scores)
                    reporter.picture(step, groups)
                # A run that may be diverging must not push out the checkpoints from before.
                if saving and not int(state.skipped_in_a_row):
                    reporter.publish()
                    checkpoints.save(step, unpacked(state))
    if reason:
        raise Stopped(f"at step {step} of the {stage.name} stage", reason)
    return jax.device_get(stage.finish(unpacked(state.average), batch))
