"""One rank's safetensors file, laid out around tensors that are in our buffer, which the library cannot do."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.checksum import BLOCK_SIZE, crc32

if TYPE_CHECKING:  # the writer process imports this module
    import torch

METADATA = "__metadata__"
MAX_HEADER = 100_000_000  # the library's limit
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
    "torch.float16": "F16",
    "torch.bfloat16": "BF16",
    "torch.float32": "F32",
    "torch.float64": "F64",
    "torch.complex64": "C64",
}


class SafetensorsLayout:
    """Where each tensor lies in the file. They follow one another in the order given."""

    block_size, is_inline = BLOCK_SIZE, False

    def __init__(self, tensors: Sequence[tuple[str, "torch.Tensor"]]) -> None:
        header: dict[str, object] = {METADATA: {"format": "pt"}}
        self.sizes = [tensor.nbytes for _, tensor in tensors]
        starts, end = [0] * len(tensors), 0
        for index, (name, tensor) in enumerate(tensors):
            if name in header:
                raise CheckpointError(f"two tensors would both be stored as {name!r}. Rename one of them.")
            dtype = DTYPES.get(str(tensor.dtype))
            shape = tensor.shape if dtype else (*tensor.shape, tensor.itemsize)
            starts[index], end = end, end + self.sizes[index]
            header[name] = {"dtype": dtype or "U8", "shape": shape, "data_offsets": (starts[index], end)}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        if len(text) > MAX_HEADER:
            raise CheckpointError(f"{len(tensors)} tensors are too many for one file. Stack small tensors together.")
        self._header = len(text).to_bytes(8, "little") + text
        self.offsets = [len(self._header) + start for start in starts]
        self.size = len(self._header) + end

    def headers(self, first: int, checksums: Sequence[list[int]]) -> list[tuple[int, bytes]]:
        return [] if first else [(0, self._header)]

    def seal(self, checksums: Sequence[list[int]]) -> tuple[bytes, Sequence[int]]:
        """The checksums to keep are the header's, then those of each tensor's blocks."""
        return b"", [crc32(self._header), *(checksum for blocks in checksums for checksum in blocks)]
