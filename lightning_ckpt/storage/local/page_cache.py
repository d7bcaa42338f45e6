"""Reads with direct I/O what the page cache lacks, since filling the cache is slower than a fast disk."""

import ctypes
import mmap
import os
import threading
from contextlib import suppress

ALIGNMENT = max(4096, mmap.PAGESIZE)  # Direct reads and writes need their memory, offset and size aligned to this.

_mincore = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)(
    ("mincore", ctypes.CDLL(None))
)
_buffers = threading.local()  # Each reader thread has a buffer here, which is freed when the thread ends.


def resident_share(memory: mmap.mmap, start: int = 0, end: int | None = None) -> float:
    """Returns the fraction of a mapping's pages that are in memory, without touching them. If unknown, it is 1."""
    import numpy  # The writer process has no use for it, so it is imported late.

    span = numpy.frombuffer(memory, numpy.uint8)[start - start % mmap.PAGESIZE : end]
    pages = ctypes.create_string_buffer(-(-len(span) // mmap.PAGESIZE))
    if not len(span) or _mincore(span.ctypes.data, len(span), pages):
        return 1.0
    return 1 - pages.raw.count(0) / len(pages)


def aligned_memory(size: int) -> memoryview:
    """Returns page-aligned memory, in huge pages if possible, so that the disk's driver has fewer pages to gather."""
    memory = mmap.mmap(-1, size + -size % (2 << 20), flags=mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class DirectReads:
    """Reads an open file with direct I/O, through a second descriptor that `is_cold` opens when it is first needed."""

    def __init__(self, descriptor: int) -> None:
        self._cached = descriptor
        self._mapping: mmap.mmap | None = None  # It is only asked which pages are cached, and is never read.
        self._direct: int | None = None
        self._is_possible = hasattr(os, "O_DIRECT")

    def is_cold(self, offset: int, size: int) -> bool:
        """Implements `Reader.is_cold`: returns whether the page cache lacks the range and direct I/O is possible."""
        if not self._is_possible:
            return False
        try:
            if self._mapping is None:
                self._mapping = mmap.mmap(self._cached, 0, access=mmap.ACCESS_READ)
            if resident_share(self._mapping, offset, offset + size) > 0.5:
                return False
            if self._direct is None:  # This opens the same file, even if a live run has replaced it since.
                self._direct = os.open(f"/proc/self/fd/{self._cached}", os.O_RDONLY | os.O_DIRECT)
        except (OSError, ValueError):  # The mount declines.
            self._is_possible = False
        return self._is_possible

    def read(self, offset: int, into: memoryview) -> bool:
        """Implements `Reader.read_past_cache`: fills `into` with direct I/O, or returns False if that fails."""
        assert self._direct is not None
        # Direct I/O reads whole pages into aligned memory. So the partial pages at the two ends are read into a buffer
        # and copied. If `into` is not aligned as the file's range is, the whole range goes through the buffer.
        lead, size = offset % ALIGNMENT, len(into)
        head = min(size, ALIGNMENT - lead) if _address_of(into) % ALIGNMENT == lead else size
        tail_start = size - (size - head) % ALIGNMENT
        head_end = lead + head + -(lead + head) % ALIGNMENT
        buffer = _buffer_of(head_end + ALIGNMENT)
        last_page = buffer[head_end : head_end + ALIGNMENT * (tail_start < size)]
        targets = [target for target in (buffer[:head_end], into[head:tail_start], last_page) if target]
        try:
            if os.preadv(self._direct, targets, offset - lead) < lead + size:
                return False
        except OSError:  # An ordinary read will tell whether that was a refusal or a failure.
            return False
        ctypes.memmove(_address_of(into), _address_of(buffer) + lead, head)  # Unlike an assignment, it frees the GIL.
        into[tail_start:] = last_page[: size - tail_start]
        return True

    def close(self) -> None:
        """Closes what it has opened."""
        if self._mapping is not None:
            self._mapping.close()
        if self._direct is not None:
            os.close(self._direct)


def _address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def _buffer_of(size: int) -> memoryview:
    if len(getattr(_buffers, "memory", b"")) < size:
        _buffers.memory = aligned_memory(size)
    buffer: memoryview = _buffers.memory
    return buffer
