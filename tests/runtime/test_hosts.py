"""How processes find each other. Nothing here detects a cluster, or opens a socket beyond 127.0.0.1."""

import signal
import socket
import subprocess
import sys

import jax
import pytest

from mlpcm_jax.runtime import devices, hosts

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "gpu[03-04,9]-ib,other",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
    "SLURM_NODEID": "1",
    "SLURM_PROCID": "6",
    "SLURM_LOCALID": "2",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
}


@pytest.mark.parametrize(
    ("changes", "gpus"),
    [
        ({}, [2]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}, [2, 6]),
        ({"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "0"}, None),
        ({"SLURM_TRES_PER_TASK": "gres/gpu=4"}, None),
        ({"SLURM_GPUS_ON_NODE": "16"}, None),
        ({"SLURM_STEP_TASKS_PER_NODE": "7,1", "SLURM_LOCALID": "0"}, [0, 1, 2, 3]),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
    ],
)
def test_slurm_tasks_use_every_gpu_once(changes, gpus):
    assert hosts.slurm_job(STEP | changes) == ("gpu03-ib:20707", 8, 6, gpus)


def test_a_lone_slurm_task_joins_nothing():
    assert hosts.slurm_job({}) is hosts.slurm_job(STEP | {"SLURM_STEP_NUM_TASKS": "1"}) is None


@pytest.fixture
def calls(monkeypatch):
    found = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *job, **options: found.append(options))
    return found


@pytest.mark.parametrize(("address", "bound"), [("127.0.0.1:9", "127.0.0.1:9"), ("trainer-0.service:9", None)])
def test_the_coordinator_binds_only_a_name_that_it_surely_owns(address, bound, calls):
    hosts.join(hosts.Job(address, 2, 0))
    assert (calls[0]["coordinator_bind_address"], calls[0]["cluster_detection_method"]) == (bound, "deactivate")


@pytest.mark.parametrize(
    ("variables", "joins"),
    [
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, 0),
        ({"TPU_SKIP_MDS_QUERY": "1"}, 0),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, 1),
    ],
)
def test_one_tpu_host_joins_nothing(variables, joins, calls, monkeypatch):
    monkeypatch.setattr(hosts, "_has_tpu", lambda: True)
    monkeypatch.setattr("os.environ", variables)
    hosts.join()
    assert len(calls) == joins


def test_devices_of_several_slices_make_a_mesh(monkeypatch):
    class Chip:
        platform, device_kind, process_index = "gpu", "fake", 0

        def __init__(self, number):
            self.id, self.slice_index = number, number // 2

    monkeypatch.setattr(jax, "devices", lambda: list(map(Chip, range(4))))
    assert [chip.slice_index for chip in devices.mesh.__wrapped__().devices] == [0, 0, 1, 1]


def test_sigterm_ends_a_process_that_has_joined():
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = f"hosts.Job('127.0.0.1:{free.getsockname()[1]}', 1, 0)"
    code = f"import os, time; from mlpcm_jax.runtime import hosts; hosts.join({job})"
    code += "; os.kill(os.getpid(), 15); time.sleep(20)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == -signal.SIGTERM
