"""Makes a kernel callable inside `jit`: compiles it or finds it in the cache, and registers it with XLA.

The cache holds object files, named by the CPU and by every kernel's source. Numba's own cache would miss a change to
a function in another file, and costs half a second to open.
"""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import llvmlite.binding as llvm
import numpy as np
from jax import Array

from mlpcm_jax.runtime.caches import cache_folder
from mlpcm_jax.runtime.devices import cores

from ..common import KernelUnavailable, call_varying
from ..native import frame, threads

Task = Callable[[int, int, int], int]
"""(XLA's call frame, the task's number, the worker's number) -> 0."""

_HEADER = Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h"
_DIGEST_BYTES = 32
_CYCLES_A_WORKER = 100_000  # Less work is done before a sleeping thread has woken.
_lock = threading.Lock()
_tasks: dict[str, Task] = {}
_engines: list[llvm.ExecutionEngine] = []  # They own the machine code.


@functools.cache
def _target() -> tuple[str, str]:
    """The CPU's name and features, which Numba's variables override as they do for Numba."""
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(*_target(), reloc=relocation, codemodel="jitdefault", jit=True)


@functools.cache
def _fingerprint() -> str:
    kernels = Path(__file__).parent.parent
    digest = hashlib.sha256(repr((_target(), llvm.llvm_version_info, os.environ.get("NUMBA_BOUNDSCHECK"))).encode())
    for file in sorted(kernels.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:24]


def _object_file(name: str, entries: dict[str, Callable[..., Any]], glue: str) -> bytes:
    """A cache that is damaged, missing or read-only costs only time."""
    file = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder("kernels")) / f"{name}-{_fingerprint()}.o"
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    from ..native import compiler  # Imports Numba.

    code = compiler.object_file(entries, glue, _machine(), avx512="+avx512f" in _target()[1])
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
            partial.write(hashlib.sha256(code).digest() + code)
        Path(partial.name).replace(file)
    return code


def _address(code: bytes, symbol: str) -> int:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(symbol)


@functools.cache
def _load_runner() -> None:
    if os.name != "posix" or sys.byteorder != "little":
        raise OSError("the kernels need a little-endian POSIX system")
    if not frame.is_known(_HEADER.read_text(encoding="utf-8")):
        raise OSError(f"jaxlib {jaxlib.__version__} has a call frame that this release does not know")
    code = _object_file("threads", {"serve": threads.serve, "assist": threads.assist}, threads.RUNNER_GLUE)
    llvm.add_symbol("mlpcm_serve", _address(code, "mlpcm_serve"))


@functools.cache
def _failure_to_register(name: str) -> Exception | None:
    try:
        _load_runner()
        handler = _address(_object_file(name, {"task": _tasks[name]}, threads.KERNEL_GLUE), "handler")
        jax.devices("cpu")  # Before the backend starts, JAX would put off the registration, and its error with it.
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(handler)), platform="cpu")
    except Exception as error:  # A compiler may raise anything, and "auto" has to survive it.
        return error
    return None


def load(name: str) -> None:
    """Registers a `custom_call` with XLA, or raises `KernelUnavailable`."""
    with _lock:
        failure = _failure_to_register(name)
    if failure:
        raise KernelUnavailable(" ".join(str(failure).split())[:200]) from failure


def custom_call(name: str, task: Task) -> str:
    """Declares a kernel, and returns the target by which it is launched and loaded."""
    _tasks[f"mlpcm_{name}"] = task
    return f"mlpcm_{name}"


def workers_for(tasks: int, cycles: float) -> int:
    """How many threads a job of about so many processor cycles deserves. No result depends on it."""
    return max(1, min(cores(), tasks, int(cycles // _CYCLES_A_WORKER)))


def launch(
    target: str, phases: Sequence[int], workers: int, arguments: Sequence[Any], results: Sequence[tuple[tuple, Any]]
) -> list[Array]:
    """Runs so many tasks in each phase, on 32-bit `arguments`, and returns arrays of the (shape, type) of `results`.

    A list stands for an array of int32. Scratch memory is a result that the caller drops,
    so XLA allocates it and counts it. The call must be `load`ed before its program is compiled.
    """
    arguments = [np.array(each, np.int32) if isinstance(each, list) else each for each in arguments]
    if any(np.dtype(array.dtype).itemsize != 4 for array in arguments):
        raise TypeError(f"{target} takes 32-bit arrays, not {[array.dtype for array in arguments]}")
    schedule = np.array([workers, *itertools.accumulate(phases)], np.int32)
    shapes = [jax.ShapeDtypeStruct(*result) for result in results]
    return list(call_varying(functools.partial(jax.ffi.ffi_call, target), shapes, schedule, *arguments))
