"""Tells a writer how far the staging buffer has been filled, so that it can start before the snapshot is whole.

The writer process imports this module, so it must not import torch.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

WHOLE = sys.maxsize  # The position of a watermark once the whole snapshot is in the buffer.


class Progress(NamedTuple):
    """How far a snapshot has come.

    Attributes:
        position: Every tensor's bytes before this offset in the buffer are in place, and will not change.
        is_stalling: Whether training is waiting for the copy, so that the writer must not compete with it for the CPU.
    """

    position: int
    is_stalling: bool


class Watermark:
    """Tracks a snapshot's progress, which any thread may report or wait for. After a failure, every wait raises."""

    def __init__(self, *, is_stalling: bool) -> None:
        self._progress = Progress(0, is_stalling)
        self._error: Exception | None = None
        self._changed = threading.Condition()

    @property
    def is_stalling(self) -> bool:
        """Whether training is still waiting for the copy."""
        return self._progress.is_stalling

    def advance(self, position: int, *, is_stalling: bool) -> None:
        """Reports that all bytes before this offset are in place."""
        with self._changed:
            progress = Progress(max(position, self._progress.position), is_stalling)
            if progress != self._progress:
                self._progress = progress
                self._changed.notify_all()

    def fail(self, error: Exception) -> None:
        """Reports that the snapshot will never be whole."""
        with self._changed:
            self._error = error
            self._changed.notify_all()

    def wait_for(self, position: int) -> None:
        """Blocks until all bytes before this offset are in place."""
        self._wait_until(lambda: self._progress.position >= position)

    def wait_for_end_of_stall(self) -> None:
        """Blocks until training continues. A late copy may still be running at that point."""
        self._wait_until(lambda: not self._progress.is_stalling)

    def changes(self) -> Iterator[Progress]:
        """Yields the progress now and whenever it has changed, until the snapshot is whole."""
        latest: Progress | None = None

        def has_changed() -> bool:
            return self._progress != latest

        while latest != Progress(WHOLE, is_stalling=False):
            yield (latest := self._wait_until(has_changed))

    def _wait_until(self, is_reached: Callable[[], bool]) -> Progress:
        with self._changed:
            self._changed.wait_for(lambda: self._error is not None or is_reached())
            if self._error is not None:
                raise self._error
            return self._progress
