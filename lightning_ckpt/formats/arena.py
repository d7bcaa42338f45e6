"""Allocates memory for loaded tensors in huge pages, which keeps the cost of page faults low."""

import ctypes
import mmap

import torch

from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.storage.local.page_cache import ALIGNMENT

# A smaller storage is allocated separately. It may hold a value such as a score, which outlives the other loaded
# tensors and would keep their whole block alive.
_OWN_MEMORY = 4 << 10
# A storage of at least this size gets up to a page of padding, so that a direct read can fill it without a copy.
_WORTH_A_PAGE = 128 << 10
_HUGE_PAGE = 2 << 20
_BLOCK_SIZE = 64 << 20
_TENSOR_ALIGNMENT = 64  # As in torch's own allocator.

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class Arena:
    """Cuts storages from blocks of huge pages, since faulting memory in 4 KiB at a time costs more than reading it.

    A block lives for as long as any of its storages does.
    """

    def __init__(self) -> None:
        self._block = torch.UntypedStorage(0, device="cpu")
        self._bytes = memoryview(b"")
        self._address = self._used = self._size = 0

    def allocate(self, size: int, file_offset: int) -> tuple[torch.UntypedStorage, memoryview]:
        """Allocates uninitialized CPU memory for the `size` bytes that lie at `file_offset` in a file.

        Where possible, the memory starts at the same offset within a page as the bytes do in the file, so that the disk
        can fill it directly. The result is the storage and a view of its bytes. The view does not keep the storage
        alive.
        """
        if size < _OWN_MEMORY or not hasattr(mmap, "MADV_HUGEPAGE"):
            storage = torch.UntypedStorage(size, device="cpu")
            return storage, bytes_of(storage)
        if self._used + ALIGNMENT + size > self._size:
            self._start_block(max(size + ALIGNMENT, _BLOCK_SIZE))
        if size >= _WORTH_A_PAGE and file_offset % _TENSOR_ALIGNMENT == 0:
            self._used += (file_offset - self._address - self._used) % ALIGNMENT
        start = self._used
        self._used += size + -size % _TENSOR_ALIGNMENT
        return self._block[start : start + size], self._bytes[start : start + size]

    def _start_block(self, size: int) -> None:
        self._block = torch.UntypedStorage(size + _HUGE_PAGE, device="cpu")
        self._bytes, self._address, self._size = bytes_of(self._block), self._block.data_ptr(), size + _HUGE_PAGE
        self._used = -self._address % _HUGE_PAGE
        _madvise(self._address + self._used, size, mmap.MADV_HUGEPAGE)
