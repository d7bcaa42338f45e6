"""Lays out a safetensors file around tensors that lie in the staging buffer, which the safetensors library cannot do.

Such a file is the length of its header, the header as JSON, and then the tensors' bytes.
"""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.checksum import BLOCK_SIZE, crc32

if TYPE_CHECKING:  # The writer process imports this module, and must not import torch.
    import torch

METADATA = "__metadata__"  # The one key of the header that names no tensor.
MAX_HEADER = 100_000_000  # The safetensors library refuses a header of more bytes.
LENGTH_SIZE = 8  # How many bytes at the start of the file hold the header's length.
_DATA_ALIGNMENT = 64  # The header is padded with spaces, so that the first tensor starts at a multiple of this.

# The names that safetensors has for torch's dtypes.
DTYPES = {
    "torch.bool": "BOOL",
    "torch.uint8": "U8",
    "torch.uint16": "U16",
    "torch.uint32": "U32",
    "torch.uint64": "U64",
    "torch.int8": "I8",
    "torch.int16": "I16",
    "torch.int32": "I32",
    "torch.int64": "I64",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.float8_e4m3fnuz": "F8_E4M3FNUZ",
    "torch.float8_e5m2fnuz": "F8_E5M2FNUZ",
    "torch.float8_e8m0fnu": "F8_E8M0",
    "torch.float4_e2m1fn_x2": "F4",
    "torch.float16": "F16",
    "torch.bfloat16": "BF16",
    "torch.float32": "F32",
    "torch.float64": "F64",
    "torch.complex64": "C64",
}
# Two of these 4-bit values share a byte. Torch counts the pair as one value along the last dimension, and safetensors
# counts two.
PACKED = "F4"


class SafetensorsLayout:
    """The `FileLayout` of a safetensors file: one header, and then the tensors in the order given, with no gaps.

    The format has no room for checksums, so `seal` hands them to the caller to keep.
    """

    block_size = BLOCK_SIZE
    is_inline = False

    def __init__(self, tensors: Sequence[tuple[str, "torch.Tensor"]]) -> None:
        """Lays out these (name, tensor) pairs. It needs only their dtypes and shapes, so meta tensors will do."""
        header: dict[str, object] = {METADATA: {"format": "pt"}}
        self.sizes = [tensor.nbytes for _, tensor in tensors]
        starts = []  # Counted from the end of the header.
        end = 0
        for (name, tensor), size in zip(tensors, self.sizes, strict=True):
            if name in header:
                raise CheckpointError(f"two tensors would both be stored as {name!r}. Rename one of them.")
            dtype, shape = DTYPES.get(str(tensor.dtype)), tuple(tensor.shape)
            if dtype == PACKED and shape:
                shape = (*shape[:-1], 2 * shape[-1])
            elif dtype in (None, PACKED):  # What safetensors lacks is stored as bytes, along one more dimension.
                dtype, shape = "U8", (*shape, tensor.itemsize)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end + size)}
            starts.append(end)
            end += size

        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(LENGTH_SIZE + len(text)) % _DATA_ALIGNMENT)
        if len(text) > MAX_HEADER:
            raise CheckpointError(f"{len(tensors)} tensors are too many for one file. Stack small tensors together.")
        self._header = len(text).to_bytes(LENGTH_SIZE, "little") + text
        self.offsets = [len(self._header) + start for start in starts]
        self.size = len(self._header) + end

    def headers(self, first: int, checksums: Sequence[list[int]]) -> list[tuple[int, bytes]]:
        """Returns the file's only header if these tensors include the first one, and otherwise nothing."""
        return [(0, self._header)] if first == 0 else []

    def seal(self, checksums: Sequence[list[int]]) -> tuple[bytes, Sequence[int]]:
        """Returns an empty tail, and the checksums to keep: the header's, and then those of each tensor's blocks."""
        block_checksums = [checksum for tensor_checksums in checksums for checksum in tensor_checksums]
        return b"", [crc32(self._header), *block_checksums]
