"""CRC-32s, and the bytes that they are taken of."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

from zlib_ng import zlib_ng

if TYPE_CHECKING:  # the writer process imports this module
    import torch

BLOCK_SIZE = 1 << 20
_WRITABLE = 0x200

crc32 = zlib_ng.crc32

_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def bytes_of(tensor: "torch.Tensor | torch.UntypedStorage") -> memoryview:
    """The memory of a contiguous CPU tensor or a storage, which the caller keeps alive."""
    size = tensor.nbytes() if callable(tensor.nbytes) else tensor.nbytes
    view: memoryview = _view_memory(tensor.data_ptr(), size, _WRITABLE)
    return view


def joined(checksums: Sequence[int], size: int) -> int:
    """The CRC-32 of `size` bytes, from those of their blocks."""
    total = 0
    for index, checksum in enumerate(checksums):
        total = zlib_ng.crc32_combine(total, checksum, min(BLOCK_SIZE, size - index * BLOCK_SIZE))
    return total
