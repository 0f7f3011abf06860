"""Joins the processes of a run that spans several hosts."""

import importlib.util
import os
from pathlib import Path

import jax

from mlpcm_jax.runtime.terminal import console

_HEARTBEAT_SECONDS = 30


def _on_a_cluster() -> bool:
    """Decided from this machine alone: JAX's own detection may ask a metadata server."""
    in_slurm_step = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1
    has_tpu = importlib.util.find_spec("libtpu") and any(
        [*Path("/dev").glob("accel[0-9]*"), *Path("/dev").glob("vfio/[0-9]*")]
    )
    return in_slurm_step or bool(has_tpu and "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu"))


def join(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    """Call before anything uses a device. Without a coordinator, it joins a Cloud TPU or Slurm job if this is one."""
    if coordinator is not None:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    elif _on_a_cluster():
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)
    else:
        return
    console.quiet = jax.process_index() > 0
