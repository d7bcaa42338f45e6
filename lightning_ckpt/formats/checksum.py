"""CRC-32s, taken block by block while the bytes are still in the processor's cache."""

import ctypes
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from zlib_ng import zlib_ng

from lightning_ckpt.storage.local import Reader

if TYPE_CHECKING:  # the writer process imports this module
    import torch

BLOCK_SIZE = 1 << 20
_HUGE_PAGE = 2 << 20
_WRITABLE = 0x200

crc32 = zlib_ng.crc32

_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def bytes_of(tensor: "torch.Tensor") -> memoryview:
    """The memory of a contiguous CPU tensor, which the caller keeps alive. `numpy()` would forbid resizing it."""
    view: memoryview = _view_memory(tensor.data_ptr(), tensor.nbytes, _WRITABLE)
    return view


def joined(checksums: Sequence[int], size: int) -> int:
    """The CRC-32 of `size` bytes, from those of their blocks."""
    total = 0
    for index, checksum in enumerate(checksums):
        total = zlib_ng.crc32_combine(total, checksum, min(BLOCK_SIZE, size - index * BLOCK_SIZE))
    return total


class BlockReader:
    """Reads and checksums long ranges on a few threads."""

    def __init__(self) -> None:
        self._threads = min(8, os.cpu_count() or 1)
        self._pool: ThreadPoolExecutor | None = None

    def read(self, file: Reader, offset: int, size: int, into: memoryview | None = None) -> list[int]:
        """The checksum of each block of the range. The bytes are kept only if `into` is given."""

        def read_blocks(starts: range) -> list[int]:
            scratch = memoryview(bytearray(min(size, BLOCK_SIZE) if into is None else 0))
            checksums = []
            for start in starts:
                block = scratch[: size - start] if into is None else into[start : start + BLOCK_SIZE]
                checksums.append(crc32(block[: file.read_into(offset + start, block)]))
            return checksums

        starts = range(0, size, BLOCK_SIZE)
        if len(starts) <= 1:
            return read_blocks(starts)
        if into is not None:
            _prefer_huge_pages(into)
        share = -(-len(starts) // self._threads)
        runs = [starts[first : first + share] for first in range(0, len(starts), share)]
        self._pool = self._pool or ThreadPoolExecutor(self._threads, thread_name_prefix="lightning_ckpt-read")
        futures = [self._pool.submit(read_blocks, run) for run in runs]
        for future in futures:  # all must have let go of `into` before an error lets the caller free it
            future.exception()
        return [checksum for future in futures for checksum in future.result()]

    def close(self) -> None:
        """End the threads, until the next read."""
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


def _prefer_huge_pages(view: memoryview) -> None:
    """Faulting fresh memory in, 4 KiB at a time, costs more than reading and checksumming it."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(view))
    skip = -address % _HUGE_PAGE
    length = (len(view) - skip) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise(address + skip, length, mmap.MADV_HUGEPAGE)
