"""Joins the processes of a run that spans several hosts."""

import importlib.util
import os
import re
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from mlpcm_jax.runtime.terminal import console

_HEARTBEAT_SECONDS = 30
_SLURM_PORTS = range(20_000, 30_000)  # Below those that Linux hands out for outgoing connections.


class Job(NamedTuple):
    coordinator: str
    """HOST:PORT of process 0."""
    processes: int
    process_id: int
    gpus: list[int] | None = None
    """Which of the visible ones this process uses, or None for all."""


def slurm_job(variables: Mapping[str, str]) -> Job | None:
    """This task's place in a Slurm step of several. JAX's own reading gives every task exactly one GPU."""
    if (processes := int(variables.get("SLURM_STEP_NUM_TASKS", "1"))) == 1:
        return None
    # As in gpu[03-05,9]-ib,other: the first name, with the first number of each range.
    host = re.sub(r"\[(\d+)[^]]*]", r"\1", variables["SLURM_STEP_NODELIST"]).partition(",")[0]
    number = 101 * int(variables["SLURM_JOB_ID"]) + int(variables.get("SLURM_STEP_ID", "0"))
    # As in 4(x2),3: the tasks of each node.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables["SLURM_STEP_TASKS_PER_NODE"])
    tasks = [int(count) for count, times in runs for _ in range(int(times or 1))][int(variables["SLURM_NODEID"])]
    visible = len([*filter(None, variables.get("CUDA_VISIBLE_DEVICES", "").split(","))])
    # With --gpus-per-task or --gpu-bind, a task sees only its own.
    on_node = int(variables.get("SLURM_GPUS_ON_NODE", visible))
    bound = "SLURM_GPUS_PER_TASK" in variables or "gpu" in variables.get("SLURM_TRES_PER_TASK", "") or visible < on_node
    gpus = None if bound or visible < tasks else list(range(visible))[int(variables["SLURM_LOCALID"]) :: tasks]
    return Job(f"{host}:{_SLURM_PORTS[number % len(_SLURM_PORTS)]}", processes, int(variables["SLURM_PROCID"]), gpus)


def _has_tpu() -> bool:
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev").glob("vfio/[0-9]*")]
    return bool(chips and importlib.util.find_spec("libtpu") and "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu"))


def _may_be_a_pod() -> bool:
    """Decided from this machine alone. A notebook's TPU names itself as the one worker, and has no metadata server."""
    workers = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    if "MEGASCALE_COORDINATOR_ADDRESS" in os.environ or "TPU_PROCESS_ADDRESSES_PATH" in os.environ:
        return _has_tpu()
    return _has_tpu() and ("," in workers if workers else "TPU_SKIP_MDS_QUERY" not in os.environ)


def join(job: Job | None = None) -> None:
    """Call before anything uses a device. Without a `job`, it joins a Slurm step or a Cloud TPU pod if this is one."""
    if job := job or slurm_job(os.environ):
        # Any other name may be a service's, or resolve to loopback on its own host alone, so all interfaces listen.
        is_loopback = re.match(r"(localhost|127\.[\d.]+|\[::1]):", job.coordinator)
        jax.distributed.initialize(
            *job,
            cluster_detection_method="deactivate",
            coordinator_bind_address=job.coordinator if is_loopback else None,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    elif _may_be_a_pod():
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)
    else:
        return
    # The distributed client takes SIGTERM for a notice of pre-emption, and goes on. Training sets its own handler.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    # Only process 0 writes to JAX's cache of programs. After a restart it would wait for the others to compile, or on
    # GPUs they would wait for ever for its share of the tuning. So all compile, side by side.
    jax.config.update("jax_enable_compilation_cache", False)
    console.quiet = jax.process_index() > 0
