"""Stopping on a signal or a time limit, at a step that every host agrees on."""

import contextlib
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from mlpcm_jax.runtime import devices

_TIME_IS_UP = 1
_STEPS_LATE = 2


class Stopped(KeyboardInterrupt):
    """Training saved a checkpoint and stopped early. The same call resumes it."""

    def __init__(self, where: str, reason: int) -> None:
        cause = "the time limit" if reason == _TIME_IS_UP else signal.Signals(reason).name
        super().__init__(f"stopped by {cause} {where}; the same command resumes")
        self.exit_code = 0 if reason == _TIME_IS_UP else 128 + reason


@contextlib.contextmanager
def watching(deadline: float | None) -> Iterator[Callable[[], int]]:
    """Gives a function to call at every step, which returns why to stop, or 0.

    `deadline` is on the clock of `time.monotonic`. A second Ctrl-C stops at once.
    """
    received = 0
    # The hosts' answer is read a few steps late, so that asking never stalls the devices.
    answers: deque[Any] = deque([0] * _STEPS_LATE)

    def note(number: int, _: object) -> None:
        nonlocal received
        if number == received == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    def reason() -> int:
        answers.append(
            devices.largest(received or _TIME_IS_UP * (deadline is not None and time.monotonic() > deadline))
        )
        return int(answers.popleft())

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield reason
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
