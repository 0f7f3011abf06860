"""The training loop of every stage, over a data-parallel mesh of all devices."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from mlpcm_jax.data.batches import Batches
from mlpcm_jax.generation import Weights
from mlpcm_jax.schema import require
from mlpcm_jax.terminal import console
from mlpcm_jax.training.reporting import Reporter, reporting
from mlpcm_jax.training.stages import Metrics, Stage
from mlpcm_jax.training.step import State, initial_state, train_step
from mlpcm_jax.training.validation import Report

_MOST_SKIPPED_IN_A_ROW = 20
_STEPS_AHEAD = 2


def _due(step: int, steps: int, times: int) -> bool:
    """True at `times` evenly spaced steps, the last step among them."""
    return step * times // steps > (step - 1) * times // steps


def _check_healthy(stage: Stage, state: State) -> None:
    if int(state.skipped_in_a_row) >= min(_MOST_SKIPPED_IN_A_ROW, stage.settings.steps):
        raise FloatingPointError(
            f"the {stage.name} stage stopped at step {state.step}: its last {state.skipped_in_a_row} steps had a loss "
            f"or gradient that is not finite. Lower config.{stage.name}.learning_rate, or set config.{stage.name}.clip"
        )


def _log(reporter: Reporter, state: State, window: list[Metrics], seconds: float) -> None:
    rows = jax.device_get(window)
    values = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
    reporter.log(int(state.step), values | {"skipped": int(state.skipped), "steps_per_second": len(rows) / seconds})


def run_stage(
    stage: Stage, frozen: Weights, batches: Batches, folder: Path, validate: Callable[[Weights], Report]
) -> Weights:
    """Trains `stage`, from its newest checkpoint in `folder` if it has one, and returns its networks."""
    settings, report = stage.settings, stage.config.report
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    replicated, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))

    def batch(step: int) -> jax.Array:
        """Each device's rows are drawn apart, so a host reads only its own share."""
        size = (settings.batch, stage.config.model.points)

        def rows(index: Any) -> np.ndarray:
            return batches.draw(step, *size, index[0])

        return jax.make_array_from_callback((*size, 3), split, rows)

    frozen = jax.device_put(frozen, replicated)
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager((folder / "checkpoints").resolve(), options=options) as checkpoints:
        first = checkpoints.latest_step() or 0
        require(first <= settings.steps, f"config.{stage.name}.steps is {settings.steps}, but {folder} is at {first}")
        if first:
            console.print(f"{stage.name}: resuming after step {first}")
            like = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=replicated),
                jax.eval_shape(lambda: initial_state(stage, frozen, batch(0))),
            )
            state = checkpoints.restore(first, args=ocp.args.StandardRestore(like))
        else:
            state = jax.device_put(initial_state(stage, frozen, batch(0)), replicated)

        with reporting(folder, first, settings.steps) as reporter:
            window: list[Metrics] = []
            started = time.perf_counter()
            for step in range(first + 1, settings.steps + 1):
                state, metrics = train_step(stage, state, frozen, batch(step - 1))
                window.append(metrics)
                # The device always has work queued, but not so much that the progress bar runs ahead of it.
                jax.block_until_ready(window[-1 - _STEPS_AHEAD : -_STEPS_AHEAD])
                reporter.advance(step)
                saving = _due(step, settings.steps, report.checkpoints)
                if saving or step % report.log_every == 0:
                    _check_healthy(stage, state)
                    _log(reporter, state, window, time.perf_counter() - started)
                    window, started = [], time.perf_counter()
                if _due(step, settings.steps, report.pictures):
                    scores, groups = validate(jax.device_get(state.average))
                    reporter.log(step, scores)
                    reporter.picture(step, groups)
                if saving:
                    checkpoints.save(step, args=ocp.args.StandardSave(state), force=True)
    return jax.device_get(state.average)
