"""NVIDIA cards that programs can be compiled for on a machine without one, and which platform is being traced for."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.extras import require_extra


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    gigahertz: float
    shared_bytes: int
    """The most that one block may have."""
    gigabytes_a_second: int
    gibibytes: int


CARDS = {
    "T4": Card((7, 5), 40, 1.59, 65_536, 320, 15),
    "A100": Card((8, 0), 108, 1.41, 166_912, 2039, 79),
    "RTX4090": Card((8, 9), 128, 2.52, 101_376, 1008, 24),
    "H100": Card((9, 0), 132, 1.98, 232_448, 3352, 79),
    "B200": Card((10, 0), 148, 1.96, 232_448, 7670, 178),
    "RTX5090": Card((12, 0), 170, 2.41, 101_376, 1792, 31),
}

_rehearsed: list[Card] = []
_first_rehearsed: list[str] = []


def rehearsed() -> Card | None:
    """The absent card that is being compiled for, if any. Nothing can be run on it."""
    return _rehearsed[-1] if _rehearsed else None


def platform() -> str:
    """That which programs are traced for: "cpu", "gpu" or "tpu"."""
    return "gpu" if _rehearsed else jax.default_backend()


def has_bfloat16() -> bool:
    """Whether the platform multiplies it faster than float32, which cards before Ampere do not."""
    if card := rehearsed():
        return card.capability >= (8, 0)
    if platform() == "gpu":
        return str(jax.devices()[0].compute_capability).partition(".")[0] not in ("5", "6", "7")
    return platform() == "tpu"


def _description(card: Card) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    major, minor = card.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    fields = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {extension} }}",
        "core_count": card.multiprocessors,
        "fpus_per_core": 128,
        "clock_rate_ghz": card.gigahertz,
        "memory_bandwidth": card.gigabytes_a_second * 10**9,
        "device_memory_size": card.gibibytes * 2**30,
        "l2_cache_size": 50 * 2**20,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": card.shared_bytes,
        "shared_memory_per_core": card.shared_bytes + 2**10,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        **{f"thread_dim_limit_{axis}": size for axis, size in zip("xyz", (1024, 1024, 64), strict=True)},
        **{f"block_dim_limit_{axis}": size for axis, size in zip("xyz", (2**31 - 1, 65_535, 65_535), strict=True)},
    }
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    return f'gpu_device_info {{ {device} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}'


@contextlib.contextmanager
def rehearsing(name: str) -> Iterator[jax.sharding.Mesh]:
    """Within this, the library traces as it would on that card. It yields a mesh to compile for."""
    from jax.experimental import topologies

    require(name in CARDS, f"the card must be one of {', '.join(CARDS)}, not {name!r}")
    require_extra("cuda", "compiling for a card")
    _first_rehearsed[:] = _first_rehearsed or [name]
    require(_first_rehearsed == [name], "Mosaic keeps its first card's assembler, so use one process for each card")
    jax.devices()  # Loads the plugin.
    topology = topologies.get_topology_desc(platform="cuda", target_config=_description(CARDS[name]), topology="1x1x1")
    jax.clear_caches()
    _rehearsed.append(CARDS[name])
    try:
        with jax.default_device(topology.devices[0]):  # Mosaic asks it which instructions there are.
            yield jax.sharding.Mesh(np.array(topology.devices), ("data",))
    finally:
        _rehearsed.pop()
        jax.clear_caches()
