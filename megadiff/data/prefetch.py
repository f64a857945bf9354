"""Work done ahead of its consumer, in threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_END: Any = object()


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], workers: int, depth: int
) -> Generator[R, None, None]:
    """`map` over threads, at most `depth` items ahead. Closing it cancels what has not begun."""
    pool = ThreadPoolExecutor(workers, thread_name_prefix="megadiff-data")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """The same items and errors, made up to `depth` ahead by one background thread."""
    results = ordered_map(lambda source: next(source, _END), repeat(iter(items)), 1, depth)
    try:
        while (item := next(results)) is not _END:
            yield item
    finally:
        results.close()
