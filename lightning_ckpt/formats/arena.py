"""Memory for loaded tensors that is cheap to fault in."""

import ctypes
import mmap

import torch

from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.storage.local.page_cache import ALIGNMENT

_OWN_MEMORY = 4 << 10  # A smaller storage, such as a score's, may long outlive its neighbours, and so stays apart.
_WORTH_A_PAGE = 128 << 10  # From this size on, up to a page of padding is spent on a direct read that needs no copy.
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
        """Returns uninitialized CPU memory for the bytes at this offset in a file, and a view that does not own it.

        Where it can, it puts them at the same place in a page as the file does, so that a disk can fill it directly.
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
