"""Chooses the backend of a kernel.

- "xla" is the plain-JAX reference.
- "pallas" is the kernel of whichever platform the program is lowered for. A CPU interprets the TPU kernel.
- "auto" takes the attached accelerator's kernel once it has compiled there and matched the reference at the same
  sizes. Otherwise it warns, once, and takes the reference. On a CPU it is as "cpu" where that can run.
- "cpu" is the operation's CPU kernel, which `mlpcm_jax.ops.cpu` finds. An operation without one takes XLA.
- "interpret_gpu" and "interpret_tpu" run that kernel in Pallas's simulator of the hardware, for debugging.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax import Array, lax

from mlpcm_jax.kernels.common import varying_like
from mlpcm_jax.ops.batching import merging_vmap
from mlpcm_jax.runtime import cards

Implementation = Literal["auto", "cpu", "pallas", "xla", "interpret_gpu", "interpret_tpu"]

_warned: set[str] = set()


def accelerator() -> Literal["gpu", "tpu"] | None:
    return {"gpu": "gpu", "tpu": "tpu"}.get(cards.platform())  # type: ignore[return-value]


def warn_once(name: str, message: str) -> None:
    if name not in _warned:
        _warned.add(name)
        warnings.warn(message, stacklevel=3)


def passes(name: str, trial: Callable[[], None]) -> bool:
    """Whether `trial` runs without an error. The first failure under each `name` is reported."""
    try:
        with ThreadPoolExecutor(1) as pool:  # A new thread is outside the caller's trace and mesh.
            pool.submit(trial).result()
    except Exception as error:  # A compiler may raise anything, and "auto" has to survive it.
        reason = " ".join(str(error).split())[:200]
        warn_once(name, f"{name} takes the XLA path: its kernel failed here ({reason}). `mlpcm check` writes a report")
        return False
    return True


@dataclass(frozen=True)
class Kernel:
    """The function `name` in `kernels/<folder>/{reference,gpu,tpu}.py`. Its arrays share one leading batch axis."""

    folder: str
    name: str
    comparable: Callable[..., Any] = lambda result, *arrays: result
    """(result, *arguments) -> what must agree between backends."""
    tolerance: float = 0
    """How closely, relative to the largest value."""

    def backend(self, module: str) -> Callable[..., Any]:
        # Imported on use: Pallas is slow to load, and most CPU runs never need it.
        return getattr(importlib.import_module(f"mlpcm_jax.kernels.{self.folder}.{module}"), self.name)

    def __call__(self, implementation: Implementation, *arrays: Array, **static: Any) -> Any:
        if implementation not in get_args(Implementation):
            raise ValueError(f"implementation must be one of {get_args(Implementation)}, not {implementation!r}")
        return merging_vmap(lambda *arrays: self._run(implementation, arrays, static))(*arrays)

    def _run(self, implementation: Implementation, arrays: tuple[Array, ...], static: dict[str, Any]) -> Any:
        def bound(module: str, **options: Any) -> Callable[..., Any]:
            return lambda *arrays: varying_like(self.backend(module)(*arrays, **static, **options), *arrays)

        if implementation in ("xla", "cpu") or any(array.size == 0 for array in arrays):
            return bound("reference")(*arrays)
        if implementation == "pallas":
            return lax.platform_dependent(
                *arrays, cuda=bound("gpu"), tpu=bound("tpu"), cpu=bound("tpu", interpret=True)
            )
        if implementation == "interpret_gpu":
            return bound("gpu", interpret=True)(*arrays)
        if implementation == "interpret_tpu":
            simulator = importlib.import_module("jax.experimental.pallas.tpu").InterpretParams()
            return bound("tpu", interpret=simulator)(*arrays)

        device = accelerator()
        sizes = tuple((array.shape, array.dtype) for array in arrays)
        if device is None or not (cards.rehearsed() or _matches_reference(self, device, sizes, tuple(static.items()))):
            return bound("reference")(*arrays)
        platform = {"cuda" if device == "gpu" else "tpu": bound(device)}
        return lax.platform_dependent(*arrays, default=bound("reference"), **platform)


@functools.cache
def _matches_reference(
    kernel: Kernel,
    device: str,
    sizes: tuple[tuple[tuple[int, ...], np.dtype], ...],
    static: tuple[tuple[str, Any], ...],
) -> bool:
    def trial() -> None:
        # Multiples of 1/1024 make float32 sums and distances exact, so a difference is a fault and not rounding.
        # Two clouds stand for a batch. The only integer arguments are cell numbers.
        random, options = np.random.default_rng(0), dict(static)
        arrays = []
        for shape, dtype in sizes:
            values = random.random((min(shape[0], 2), *shape[1:]))
            arrays.append(
                (values * options["cell_count"] if dtype == np.int32 else (values * 1024).round() / 1024).astype(dtype)
            )
        found, wanted = (
            kernel.comparable(jax.jit(functools.partial(kernel.backend(module), **options))(*arrays), *arrays)
            for module in (device, "reference")
        )
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
            if not np.allclose(a, b, rtol=0, atol=kernel.tolerance * np.abs(b).max()):
                raise ArithmeticError("its result differs from the reference")

    return passes(kernel.name, trial)
