"""Finds and loads the CPU kernels, and sets each beside the plain JAX that stands in for it."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from mlpcm_jax.kernels.common import KernelUnavailable
from mlpcm_jax.ops import dispatch
from mlpcm_jax.ops.batching import merging_vmap
from mlpcm_jax.ops.dispatch import Implementation


def module(name: str) -> Any:
    """`kernels/<name>.py`, imported on use, as it needs LLVM."""
    return importlib.import_module(f"mlpcm_jax.kernels.{name}")


def is_installed() -> bool:
    try:
        return bool(importlib.util.find_spec("numba") and module("native.loader"))
    except (ImportError, OSError):
        return False


def loads(*targets: str) -> bool:
    """Whether these custom calls can be registered. The first failure is reported."""
    try:
        for target in targets:
            module("native.loader").load(target)
    except KernelUnavailable as error:
        dispatch.warn_once("cpu", f"the CPU kernels cannot be loaded, so operations take the slower XLA path ({error})")
        return False
    return True


def runs(*modules: str) -> bool:
    """Whether the default device is a CPU on which the kernels of these `module`s are loaded, ready to be called."""
    return not dispatch.accelerator() and is_installed() and loads(*(module(name).TARGET for name in modules))


def kernel_or(
    implementation: Implementation, name: str, otherwise: Callable[..., Any], *arrays: Array, **static: Any
) -> Any:
    """The function `name` of `kernels/`, such as "knn.cpu.knn", if `implementation` allows it, or else `otherwise`.

    Both take `arrays`, which share a leading batch axis and carry no gradient, and `static`.
    """
    plain = functools.partial(otherwise, **static)
    wanted = implementation == "cpu" or (implementation == "auto" and is_installed())
    if not wanted or any(array.size == 0 for array in arrays):
        return plain(*arrays)
    from mlpcm_jax.ops.cpu_lowering import choice  # `jax.extend` is slow to import.

    path, _, function = name.rpartition(".")
    kernel = functools.partial(getattr(module(path), function), **static)

    def bind(*arrays: Array) -> Any:
        traced, shapes = jax.make_jaxpr(kernel, return_shape=True)(*arrays)
        results = choice.bind(*arrays, kernel=traced, otherwise=plain if implementation == "auto" else None)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    choose = merging_vmap(bind)
    if implementation == "auto" and dispatch.accelerator():
        return lax.platform_dependent(*arrays, cpu=choose, default=plain)
    return choose(*arrays)
