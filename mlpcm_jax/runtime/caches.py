"""Where results that can be computed again are kept. A cache that is read-only or damaged costs only time."""

import atexit
import contextlib
import functools
import os
import re
import shutil
import tempfile
from pathlib import Path


@functools.cache
def _temporary() -> Path:
    folder = tempfile.mkdtemp(prefix="mlpcm-jax-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def cache_folder(name: str) -> Path:
    """In the user's cache, or if that cannot be written in a folder that lasts as long as the process."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "mlpcm-jax" / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    with contextlib.suppress(OSError):
        return _temporary() / name
    return folder


def mend_compiled(warning: str) -> bool:
    """Whether JAX warns of its cache of programs. The entry is then deleted, as JAX would never replace it."""
    found = re.match(r"Error (?:reading|writing) persistent compilation cache entry for '([\w.<>-]+)'", warning)
    for entry in cache_folder("compiled").glob(f"{found[1]}-*") if found else ():
        with contextlib.suppress(OSError):
            entry.unlink()
    return bool(found)
