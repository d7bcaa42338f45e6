"""Joins the reads of small ranges that lie side by side in a file, to save a seek or a request for each range.

The reader threads only fetch the bytes. The calling thread copies and checksums the ranges, because threads that took
the GIL once for each range would spend most of their time waiting for it.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.storage import Reader
from lightning_ckpt.storage.local.page_cache import ALIGNMENT, aligned_memory

_BATCH_SIZE = 4 << 20
_MAX_GAP = 4 << 10  # Reading this many unwanted bytes costs less than another read.
_BATCHES_IN_FLIGHT = 8

Check = Callable[[list[int]], None]  # A callback that receives the checksum of each block of a range.
# Starts to fill some memory from an offset in a file. It returns a function that waits for the read, and returns the
# number of bytes read.
StartFetch = Callable[[Reader, int, memoryview], Callable[[], int]]


@dataclass(slots=True)
class _Batch:
    """The ranges that one read covers, each as (offset, size, the memory to fill or None, its check)."""

    start: int
    end: int
    ranges: list[tuple[int, int, memoryview | None, Check]] = field(default_factory=list)


class SmallReads:
    """Reads ranges of at most one checksum block each. Only one thread may call its methods."""

    def __init__(self, start_fetch: StartFetch) -> None:
        self._start_fetch = start_fetch
        self._growing: dict[Reader, _Batch] = {}
        self._in_flight: deque[tuple[_Batch, memoryview, Callable[[], int]]] = deque()
        self._free_buffers: list[memoryview] = []

    def add(self, file: Reader, offset: int, size: int, into: memoryview | None, check: Check) -> None:
        """Queues a range, which is read and checked at the latest during the next `finish`.

        It may complete earlier ranges, and raise their errors.
        """
        batch = self._growing.get(file)
        if batch is None or not 0 <= offset - batch.end <= _MAX_GAP or offset + size - batch.start > _BATCH_SIZE:
            if batch is not None:
                self._send(file)
            batch = self._growing[file] = _Batch(offset, offset)
        batch.end = offset + size
        batch.ranges.append((offset, size, into, check))

    def finish(self) -> None:
        """Reads and checks all ranges, and raises the first error."""
        while self._growing:
            self._send(next(iter(self._growing)))
        while self._in_flight:
            self._deliver_oldest()

    def _send(self, file: Reader) -> None:
        batch = self._growing.pop(file)
        if len(self._in_flight) == _BATCHES_IN_FLIGHT:
            self._deliver_oldest()
        size, lead = batch.end - batch.start, batch.start % ALIGNMENT
        if size < _BATCH_SIZE // 16:
            memory = memoryview(bytearray(lead + size))
        else:
            memory = self._free_buffers.pop() if self._free_buffers else aligned_memory(_BATCH_SIZE + ALIGNMENT)
        self._in_flight.append((batch, memory, self._start_fetch(file, batch.start, memory[lead : lead + size])))

    def _deliver_oldest(self) -> None:
        batch, memory, wait = self._in_flight.popleft()
        lead = batch.start % ALIGNMENT
        received, origin = memory[: lead + wait()], batch.start - lead
        for offset, size, into, check in batch.ranges:
            data = received[offset - origin : offset - origin + size]
            if into is not None and len(data) == size > 0:  # If the file is cut short, the check fails.
                into[:] = data
            check([crc32(data)] if size else [])
        if len(memory) > _BATCH_SIZE:
            self._free_buffers.append(memory)
