"""The one host buffer that a save's tensors are copied into, laid out as its files will be."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import torch

from lightning_ckpt.storage.local import ALIGNMENT

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18
_PARALLEL_COPY_SIZE = 1 << 20


class Image(Protocol):
    """A file's size, and where its tensors lie."""

    size: int
    offsets: list[int]


class Snapshot:
    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._unpin: weakref.finalize[..., Snapshot] | None = None

    def take(self, files: Sequence[tuple[Image, Sequence[torch.Tensor]]]) -> list[memoryview]:
        """Copy each file's tensors into place. The views that come back are page-aligned, and last until the next."""
        starts, end = [], 0
        for image, _ in files:
            starts.append(end)
            end += image.size + -image.size % ALIGNMENT
        if not files:
            return []
        gpus = {tensor.device for _, tensors in files for tensor in tensors if tensor.is_cuda}
        memory = self._reserve(end, pinned=bool(gpus))
        buffer = torch.frombuffer(memory, dtype=torch.uint8)
        for start, (image, tensors) in zip(starts, files, strict=True):
            for offset, tensor in zip(image.offsets, tensors, strict=True):
                _copy(tensor, buffer, start + offset)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return [memoryview(memory)[start : start + image.size] for start, (image, _) in zip(starts, files, strict=True)]

    def release(self) -> None:
        if self._unpin is not None:
            self._unpin()
        self._memory = self._unpin = None  # unmapped once the last view of it is gone

    def _reserve(self, size: int, pinned: bool) -> mmap.mmap:
        if self._memory is None or len(self._memory) < size:
            self.release()
            # The slack absorbs the few bytes by which checkpoints grow, such as a longer list of best scores.
            self._memory = mmap.mmap(-1, (size // _HUGE_PAGE + 2) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            # Forked DataLoader workers would otherwise share the pages, and the next snapshot would duplicate them.
            for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK) if sys.platform == "linux" else ():
                with suppress(OSError):
                    self._memory.madvise(advice)
        if pinned and self._unpin is None:
            # torch's own pinned allocator rounds up to a power of two, and never gives the memory back.
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(_address(self._memory), len(self._memory), 0))
            self._unpin = weakref.finalize(self, _unpin, self._memory)
            self._unpin.atexit = False
        return self._memory


def _copy(tensor: torch.Tensor, buffer: torch.Tensor, offset: int) -> None:
    size = tensor.nbytes
    is_raw = tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    if is_raw and (size < _PARALLEL_COPY_SIZE or torch.get_num_threads() == 1):
        ctypes.memmove(buffer.data_ptr() + offset, tensor.data_ptr(), size)
    else:
        buffer[offset : offset + size].view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=tensor.is_cuda)


def _address(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _unpin(memory: mmap.mmap) -> None:
    torch.cuda.cudart().cudaHostUnregister(_address(memory))
