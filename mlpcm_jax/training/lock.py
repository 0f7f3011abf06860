"""Keeps a second run out of a workdir that is in use. A run that is killed leaves nothing to clear by hand."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath
from filelock import FileLock, Timeout

from mlpcm_jax.runtime import devices
from mlpcm_jax.runtime.storage import forget_listings, is_remote

_BEAT_SECONDS = 10.0


def _in_use(workdir: epath.Path) -> BlockingIOError:
    return BlockingIOError(f"{workdir} is in use by another training run; stop that one, or use another workdir")


@contextlib.contextmanager
def _lease(workdir: epath.Path) -> Iterator[None]:
    """A bucket has no locks. Its holder keeps rewriting an object, and one that stays still has been abandoned."""
    path, done = workdir / "lock", threading.Event()

    def read() -> str | None:
        forget_listings(path)
        return path.read_text() if path.exists() else None

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            with contextlib.suppress(Exception):  # gcsfs's HttpError is no OSError. The next beat tries again.
                path.write_text(uuid.uuid4().hex)

    if (seen := read()) is not None:
        time.sleep(3 * _BEAT_SECONDS)
        if read() not in (seen, None):
            raise _in_use(workdir)
    path.write_text(mine := uuid.uuid4().hex)
    time.sleep(_BEAT_SECONDS / 5)
    if read() != mine:  # Two runs started together, and the other wrote last.
        raise _in_use(workdir)
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def holding(workdir: epath.Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:

        def take() -> None:
            if is_remote(workdir):
                stack.enter_context(_lease(workdir))
                return
            workdir.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(os.fspath(workdir / ".lock"), timeout=0))
            except Timeout:
                raise _in_use(workdir) from None

        devices.on_main(take)
        yield
