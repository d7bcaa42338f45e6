"""Reads past the page cache where that does not hold the bytes, since filling it costs more than a fast disk's read."""

import ctypes
import mmap
import os
import threading
from contextlib import suppress

ALIGNMENT = max(4096, mmap.PAGESIZE)  # Direct I/O needs addresses, offsets and lengths that are multiples of this.

_libc = ctypes.CDLL(None)
_mincore = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)(("mincore", _libc))
_buffers = threading.local()  # Each reader thread has its own, which goes when the thread ends.


def resident_share(memory: mmap.mmap, start: int = 0, end: int | None = None) -> float:
    """Returns the share of a mapping's pages that are in memory, without touching any. In doubt, it is 1."""
    import numpy  # The writer process has no use for it, so it is imported late.

    span = numpy.frombuffer(memory, numpy.uint8)[start - start % mmap.PAGESIZE : end]
    pages = ctypes.create_string_buffer(-(-len(span) // mmap.PAGESIZE))
    if not len(span) or _mincore(span.ctypes.data, len(span), pages):
        return 1.0
    return 1 - pages.raw.count(0) / len(pages)


class DirectReads:
    """A second way into an open file. It opens nothing until it is asked whether a range is cold."""

    def __init__(self, descriptor: int) -> None:
        self._cached = descriptor
        self._mapping: mmap.mmap | None = None  # It is only asked which pages are cached, and is never read.
        self._direct: int | None = None
        self._is_possible = hasattr(os, "O_DIRECT")

    def is_cold(self, offset: int, size: int) -> bool:
        """Does what `Reader.is_cold` says."""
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

    def read(self, offset: int, size: int) -> memoryview | None:
        """Does what `Reader.read_past_cache` says."""
        assert self._direct is not None
        start, end = offset - offset % ALIGNMENT, offset + size
        buffer = _buffer_of(end - start + -end % ALIGNMENT)
        with suppress(OSError):  # An ordinary read will tell whether that was a refusal or a failure.
            if os.preadv(self._direct, [buffer], start) >= end - start:
                return buffer[offset - start : end - start]
        return None

    def close(self) -> None:
        """Closes what it has opened."""
        if self._mapping is not None:
            self._mapping.close()
        if self._direct is not None:
            os.close(self._direct)


def _buffer_of(size: int) -> memoryview:
    if len(getattr(_buffers, "memory", b"")) < size:
        _buffers.memory = mmap.mmap(-1, size + -size % (2 << 20), flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            _buffers.memory.madvise(mmap.MADV_HUGEPAGE)  # The disk's driver then has fewer pieces to gather.
    return memoryview(_buffers.memory)[:size]
