"""One rank's safetensors file, read by checked blocks, which the safetensors library cannot do."""

import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lightning_ckpt.errors import CorruptCheckpointError
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.checksum import BLOCK_SIZE, bytes_of, crc32
from lightning_ckpt.formats.safetensors_layout import MAX_HEADER, METADATA
from lightning_ckpt.shard import Shape
from lightning_ckpt.storage import Reader


class _Span(NamedTuple):
    start: int
    size: int
    first_checksum: int


class SafetensorsReader:
    """`damage(problem, tensor name)` makes the error. `wanted` is the tensor to name if the header is at fault.

    Reads may go on until `blocks.finish()`.
    """

    def __init__(
        self,
        file: Reader,
        checksums: Sequence[int],
        blocks: BlockReader,
        damage: Callable[[str, str], CorruptCheckpointError],
        wanted: str,
    ) -> None:
        self._file, self._checksums, self._blocks, self._damage = file, list(checksums), blocks, damage
        end = 8 + int.from_bytes(file.read(0, 8), "little")
        header = file.read(0, min(end, 8 + MAX_HEADER))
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
            if type(size) is not int or size < 0:
                raise ValueError(f"{size!r} is no size")
            if end > file.size:
                raise damage("the file is cut short in", name)
        if end != file.size:
            raise damage("stray bytes follow", next(reversed(tensors), wanted))

    def read(self, name: str, shape: Shape, offset: Shape, into: torch.Tensor) -> None:
        """Fill `into` from `offset` in the stored tensor of this shape, reading only the blocks that the box spans."""
        width = into.itemsize
        span = self.span(name, math.prod(shape) * width)
        if tuple(into.shape) == shape and into.is_cpu and into.is_contiguous():
            self._read_blocks(name, span, 0, span.size, into)
            return
        stride = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        first = sum(index * step for index, step in zip(offset, stride, strict=True))
        last = first + sum((size - 1) * step for size, step in zip(into.shape, stride, strict=True))
        start = first * width // BLOCK_SIZE * BLOCK_SIZE
        end = min(span.size, (last * width // BLOCK_SIZE + 1) * BLOCK_SIZE)
        scratch = torch.empty((end - start) // width, dtype=into.dtype, device="cpu")
        self._read_blocks(name, span, start, end, scratch)
        self._blocks.finish()
        into.copy_(scratch.as_strided(into.shape, stride, first - start // width))

    def verify(self, name: str, size: int) -> None:
        self._read_blocks(name, self.span(name, size), 0, size, None)

    def span(self, name: str, size: int) -> _Span:
        span = self._spans.get(name)
        if span is None or span.size != size:
            raise self._damage("the index and the header disagree about", name)
        return span

    def _read_blocks(self, name: str, span: _Span, start: int, end: int, into: torch.Tensor | None) -> None:
        def check(found: list[int], kept_alive: object = into) -> None:
            first = span.first_checksum + start // BLOCK_SIZE
            if found != self._checksums[first : first + len(found)]:
                raise self._damage("checksum mismatch in", name)

        self._blocks.start(self._file, span.start + start, end - start, None if into is None else bytes_of(into), check)
