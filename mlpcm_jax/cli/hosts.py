"""The flags of a run that spans several hosts."""

import argparse

from mlpcm_jax.runtime import hosts
from mlpcm_jax.runtime.checks import require


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts", "Cloud TPU and Slurm need none of these.").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--processes", type=int, help="how many processes there are")
    add("--process-id", type=int, help="this one's number, from 0")


def join(flags: argparse.Namespace) -> None:
    given = [value is not None for value in (flags.coordinator, flags.processes, flags.process_id)]
    if any(given):
        require(all(given), "--coordinator, --processes and --process-id go together")
        require(0 <= flags.process_id < flags.processes, f"--process-id must be from 0 to {flags.processes - 1}")
    hosts.join(hosts.Job(flags.coordinator, flags.processes, flags.process_id) if any(given) else None)
