"""One rank's safetensors file: laid out in place for writing, and read by checked blocks.

The safetensors library opens these files, but it can neither build one inside our buffer nor check what it reads.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError
from lightning_ckpt.formats.checksum import BLOCK_SIZE, BlockReader, block_checksums, bytes_of, crc32
from lightning_ckpt.shard import Shape
from lightning_ckpt.storage.local import Reader

METADATA = "__metadata__"
_MAX_HEADER = 100_000_000  # the library's limit
_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


class SafetensorsImage:
    """Where each tensor lies in the file. `offsets` follows the order in which they were given."""

    def __init__(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        header: dict[str, object] = {METADATA: {"format": "pt"}}
        self._spans: list[tuple[int, int]] = []
        starts, end = [0] * len(tensors), 0
        # The format allows no holes, so only the widest-first order aligns every tensor.
        for index in sorted(range(len(tensors)), key=lambda index: -tensors[index][1].itemsize):
            name, tensor = tensors[index]
            if name in header:
                raise CheckpointError(f"two tensors would both be stored as {name!r}. Rename one of them.")
            dtype = _DTYPES.get(tensor.dtype)
            shape = tensor.shape if dtype else (*tensor.shape, tensor.itemsize)
            starts[index], end = end, end + tensor.nbytes
            self._spans.append((starts[index], end))
            header[name] = {"dtype": dtype or "U8", "shape": shape, "data_offsets": self._spans[-1]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        if len(text) > _MAX_HEADER:
            raise CheckpointError(f"{len(tensors)} tensors are too many for one file. Stack small tensors together.")
        self._header = len(text).to_bytes(8, "little") + text
        self.offsets = [len(self._header) + start for start in starts]
        self.size = len(self._header) + end

    def seal(self, image: memoryview) -> list[int]:
        """Fill in the header. Returns its checksum, then those of each tensor's blocks in file order."""
        image[: len(self._header)] = self._header
        data = image[len(self._header) :]
        return [crc32(self._header), *(crc for start, end in self._spans for crc in block_checksums(data[start:end]))]


class _Span(NamedTuple):
    start: int
    size: int
    first_checksum: int


class SafetensorsReader:
    """`damage(problem, tensor name)` makes the error. `wanted` is the tensor to name if the header is at fault."""

    def __init__(
        self,
        file: Reader,
        checksums: Sequence[int],
        blocks: BlockReader,
        damage: Callable[[str, str], CorruptCheckpointError],
        wanted: str,
    ) -> None:
        self._file, self._checksums, self._blocks, self._damage = file, checksums, blocks, damage
        end = 8 + int.from_bytes(file.read(0, 8), "little")
        header = file.read(0, min(end, 8 + _MAX_HEADER))
        if len(header) != end or crc32(header) != checksums[0]:
            raise damage("a cut or altered header hides", wanted)
        tensors = json.loads(header[8:])
        del tensors[METADATA]
        self._spans: dict[str, _Span] = {}
        next_checksum = 1
        for name, tensor in tensors.items():
            start, size = end, tensor["data_offsets"][1] - tensor["data_offsets"][0]
            self._spans[name] = _Span(start, size, next_checksum)
            end, next_checksum = start + size, next_checksum + -(-size // BLOCK_SIZE)
            if end > file.size:
                raise damage("the file is cut short in", name)
        if end != file.size:
            raise damage("stray bytes follow", name)

    def read(self, name: str, shape: Shape, offset: Shape, into: torch.Tensor) -> None:
        """Fill `into` from `offset` in the stored tensor of this shape, reading only the blocks that the box spans."""
        width = into.itemsize
        span = self._span(name, math.prod(shape) * width)
        if tuple(into.shape) == shape and into.is_cpu and into.is_contiguous():
            self._read_blocks(name, span, 0, span.size, bytes_of(into))
            return
        stride = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        first = sum(index * step for index, step in zip(offset, stride, strict=True))
        last = first + sum((size - 1) * step for size, step in zip(into.shape, stride, strict=True))
        start = first * width // BLOCK_SIZE * BLOCK_SIZE
        end = min(span.size, (last * width // BLOCK_SIZE + 1) * BLOCK_SIZE)
        scratch = torch.empty((end - start) // width, dtype=into.dtype, device="cpu")
        self._read_blocks(name, span, start, end, bytes_of(scratch))
        into.copy_(scratch.as_strided(into.shape, stride, first - start // width))

    def verify(self, name: str, size: int) -> None:
        self._read_blocks(name, self._span(name, size), 0, size, None)

    def _span(self, name: str, size: int) -> _Span:
        span = self._spans.get(name)
        if span is None or span.size != size:
            raise self._damage("the index and the header disagree about", name)
        return span

    def _read_blocks(self, name: str, span: _Span, start: int, end: int, into: memoryview | None) -> None:
        found = self._blocks.read(self._file, span.start + start, end - start, into)
        first = span.first_checksum + start // BLOCK_SIZE
        if found != self._checksums[first : first + len(found)]:
            raise self._damage("checksum mismatch in", name)
