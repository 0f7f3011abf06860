"""Process-wide settings. Only the commands make them: the library leaves its caller's process alone."""

import atexit
import ctypes
import gc
import os
import platform
import sys

from mlpcm_jax.runtime.caches import cache_folder

# The options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def tune() -> None:
    """Does nothing in a process that has imported JAX already, as that is someone else's."""
    if "jax" in sys.modules:
        return
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder("compiled")))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    # Importing and tracing make millions of objects that live on, and each full collection walks them all.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if platform.libc_ver()[0] == "glibc":
        # XLA allocates a CPU step's scratch memory anew at every call. By default glibc hands it back to the kernel
        # in between, and the page faults can take as long as the arithmetic.
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 2**30), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


def abandon_other_hosts(message: str) -> None:
    """After a failure on one of several hosts, exits at once. An orderly exit would wait minutes for the others."""
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        print(message, file=sys.stderr, flush=True)
        os._exit(1)
