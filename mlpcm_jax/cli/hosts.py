"""Joins the processes of a run that spans several hosts."""

import argparse
import importlib.util
import os
from pathlib import Path

import jax

from mlpcm_jax.schema import require
from mlpcm_jax.terminal import console

_HEARTBEAT_SECONDS = 30


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts", "Cloud TPU and Slurm need none of these.").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--processes", type=int, help="how many processes there are")
    add("--process-id", type=int, help="this one's number, from 0")


def _on_a_cluster() -> bool:
    """Decided from this machine alone: JAX's own detection may ask a metadata server."""
    in_slurm_step = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1
    has_tpu = importlib.util.find_spec("libtpu") and any(
        [*Path("/dev").glob("accel[0-9]*"), *Path("/dev").glob("vfio/[0-9]*")]
    )
    return in_slurm_step or bool(has_tpu and "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu"))


def join(flags: argparse.Namespace) -> None:
    """Call before anything uses a device."""
    given = [value is not None for value in (flags.coordinator, flags.processes, flags.process_id)]
    if any(given):
        require(all(given), "--coordinator, --processes and --process-id go together")
        require(0 <= flags.process_id < flags.processes, f"--process-id must be from 0 to {flags.processes - 1}")
        jax.distributed.initialize(
            flags.coordinator,
            flags.processes,
            flags.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=flags.coordinator,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    elif _on_a_cluster():
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)
    else:
        return
    console.quiet = jax.process_index() > 0
