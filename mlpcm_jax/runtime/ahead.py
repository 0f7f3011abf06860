"""Reading ahead."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_END: Any = object()


def read_ahead[Item](items: Iterator[Item], most: int = 4) -> Iterator[Item]:
    """The same items and errors. A thread makes up to `most` of them while the caller works on earlier ones."""
    pool = ThreadPoolExecutor(1)
    try:
        coming = deque(pool.submit(next, items, _END) for _ in range(most))
        while (item := coming.popleft().result()) is not _END:
            coming.append(pool.submit(next, items, _END))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
