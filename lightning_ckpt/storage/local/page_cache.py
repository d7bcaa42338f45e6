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


def resident_share(memory: mmap.mmap) -> float:
    """Returns the share of a writable mapping's pages that are in memory, without touching any. In doubt, it is 1."""
    pages = ctypes.create_string_buffer(-(-len(memory) // mmap.PAGESIZE))
    if _mincore(ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory), pages):
        return 1.0
    return 1 - pages.raw.count(0) / len(pages)


class DirectReads:
    """A second way into an open file. Several threads may use it at once."""

    def __init__(self, descriptor: int) -> None:
        self._cached = descriptor
        self._direct: int | None = None
        self._is_possible, self._lock = hasattr(os, "O_DIRECT"), threading.Lock()

    def read_if_cold(self, offset: int, size: int) -> memoryview | None:
        """Does what `Reader.read_if_cold` says."""
        start, end = offset - offset % ALIGNMENT, offset + size
        if not self._is_possible:
            return None
        try:
            with mmap.mmap(self._cached, end - start, offset=start, access=mmap.ACCESS_COPY) as mapped:
                if resident_share(mapped) > 0.5:
                    return None
            buffer = _buffer_of(end - start + -end % ALIGNMENT)
            count = os.preadv(self._descriptor(), [buffer], start)
        except (OSError, ValueError):  # The mount declines, or the file is cut short. An ordinary read will tell.
            self._is_possible = False
            return None
        return buffer[offset - start : end - start] if count >= end - start else None

    def _descriptor(self) -> int:
        with self._lock:
            if self._direct is None:  # This opens the same file, even if a live run has replaced it since.
                self._direct = os.open(f"/proc/self/fd/{self._cached}", os.O_RDONLY | os.O_DIRECT)
            return self._direct

    def close(self) -> None:
        """Closes the second descriptor, if one has been opened."""
        if self._direct is not None:
            os.close(self._direct)


def _buffer_of(size: int) -> memoryview:
    if len(getattr(_buffers, "memory", b"")) < size:
        _buffers.memory = mmap.mmap(-1, size + -size % (2 << 20), flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            _buffers.memory.madvise(mmap.MADV_HUGEPAGE)  # The disk's driver then has fewer pieces to gather.
    return memoryview(_buffers.memory)[:size]
