"""Computes CRC-32 checksums, and gives access to a tensor's bytes without copying them."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

from zlib_ng import zlib_ng

if TYPE_CHECKING:  # The writer process imports this module, and must not import torch.
    import torch

BLOCK_SIZE = 1 << 20  # How many bytes one checksum covers in the shards layout. It is part of the format.
_WRITABLE = 0x200  # PyBUF_WRITE in Python's C API.

crc32 = zlib_ng.crc32  # It gives the same values as zlib's, faster.
# Takes the CRC-32s of two adjoining ranges and the size of the second range, and returns the CRC-32 of both together.
combined = zlib_ng.crc32_combine

# Tensors lack the buffer protocol, and NumPy lacks dtypes such as bfloat16, so the view is made from the address.
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def bytes_of(tensor: "torch.Tensor | torch.UntypedStorage") -> memoryview:
    """Returns a writable view of the memory of a contiguous CPU tensor, or of a CPU storage.

    The view holds no reference to the tensor, so the caller must keep that alive for as long as the view is in use.
    """
    size = tensor.nbytes() if callable(tensor.nbytes) else tensor.nbytes  # A storage has a method, a tensor a property.
    view: memoryview = _view_memory(tensor.data_ptr(), size, _WRITABLE)
    return view


def joined(checksums: Sequence[int], size: int) -> int:
    """Returns the CRC-32 of `size` bytes, given the CRC-32s of their blocks of `BLOCK_SIZE` bytes."""
    if len(checksums) == 1:
        return checksums[0]
    total = 0
    for index, checksum in enumerate(checksums):
        block_size = min(BLOCK_SIZE, size - index * BLOCK_SIZE)  # The last block may be shorter.
        total = combined(total, checksum, block_size)
    return total
