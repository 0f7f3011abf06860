"""Turns counts of instructions, visits and launches into an estimate of the time on an H100."""

import math

import numpy as np

from mlpcm_jax.cli.estimate.machine_code import Instructions, Kernel
from mlpcm_jax.kernels.gpu_lanes import LANES
from mlpcm_jax.kernels.gpu_walk import Visits
from mlpcm_jax.runtime.cards import CARDS
from mlpcm_jax.runtime.launches import Launch

_CARD = CARDS["H100"]
_SCHEDULERS = 4  # Of a multiprocessor. A block has as many warps.
_MOST_RESIDENT = 16  # Blocks on a multiprocessor.
_INTEGER_UNIT = "FMNMX FSETP FSEL SEL ISETP IADD3 VIADD LOP3 MOV VIMNMX VIMNMX3 SHF PRMT LEA P2R".split()  # noqa: SIM905
_SLOWDOWN = 1.3  # Fits four streaming kernels of this kind that were timed on an H100, each to 6%.
# These three are assumed, and not fitted.
_WAIT_CYCLES = 500  # For a box's two reductions, or for a leaf to arrive.
_LAUNCH_MILLISECONDS = 0.002
_SORT_CYCLES = 20  # For an element, in each stage of a bitonic sort.


def cycles(instructions: Instructions) -> int:
    """A warp waits for its issue slots, its integer unit, its exponentials, or its share of the shared memory."""
    integer = sum(instructions[name] for name in _INTEGER_UNIT)
    return max(instructions.total(), 2 * integer, 8 * instructions["MUFU"], 8 * instructions["LDS"])


def walk_milliseconds(kernel: Kernel, visits: Visits, repeats: float) -> float:
    """For `repeats` times the blocks that were counted. Too few blocks cannot hide each other's waits."""
    once, a_box, a_leaf = map(cycles, kernel.walk())
    busy = _SLOWDOWN * (once + a_box * visits.boxes.astype(float) + a_leaf * visits.leaves.astype(float))
    alone = busy + _WAIT_CYCLES * (visits.boxes + visits.leaves)
    resident = min(_MOST_RESIDENT, 2**16 // (LANES * 8 * math.ceil(kernel.registers / 8)))
    shared = repeats * max(busy.sum(), alone.sum() / resident) / _CARD.multiprocessors
    return _LAUNCH_MILLISECONDS + max(shared, np.max(alone)) / _CARD.gigahertz / 1e6


def xla_milliseconds(launch: Launch) -> float:
    """One of XLA's own kernels: its launch, its traffic, and for a sort its comparisons."""
    levels = math.ceil(math.log2(launch.sorts[-1])) if launch.sorts else 0
    warp_cycles = _SLOWDOWN * _SORT_CYCLES * math.prod(launch.sorts) / 32 * levels * (levels + 1) / 2
    sorting = warp_cycles / (_SCHEDULERS * _CARD.multiprocessors) / _CARD.gigahertz / 1e6
    return launch.times * (_LAUNCH_MILLISECONDS + launch.bytes / _CARD.gigabytes_a_second / 1e6 + sorting)
