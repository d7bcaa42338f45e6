"""Keeps several requests to a store in flight at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

REQUESTS = 8  # A rank keeps this many requests in flight at once.


def in_parallel(request: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
    """Makes one request for each item, several at a time, and returns the results in order."""
    pool = ThreadPoolExecutor(REQUESTS, "lightning_ckpt-store")
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)
