"""Reads parts of a safetensors file and checks each block that it reads, which the safetensors library cannot do."""

import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lightning_ckpt.errors import CorruptCheckpointError
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.checksum import BLOCK_SIZE, bytes_of, crc32
from lightning_ckpt.formats.safetensors_layout import LENGTH_SIZE, MAX_HEADER, METADATA
from lightning_ckpt.shard import Shape
from lightning_ckpt.storage import Reader


class _Span(NamedTuple):
    """Where a tensor's bytes lie in the file, and where its blocks' checksums start in the file's list of them."""

    start: int
    size: int
    first_checksum: int


class SafetensorsReader:
    """One of a rank's safetensors files. Making one checks the header, and that the file has the size that it implies.

    Reads go on in the background, so their values and their errors are certain only after `blocks.finish()`.

    Args:
        file: The open file, which the caller closes.
        checksums: The checksum of the header, and then those of each tensor's blocks.
        blocks: Runs the reads.
        damage: Takes a problem and a tensor's name, and returns the error to raise.
        wanted: The tensor to name if the header is at fault.
    """

    def __init__(
        self,
        file: Reader,
        checksums: Sequence[int],
        blocks: BlockReader,
        damage: Callable[[str, str], CorruptCheckpointError],
        wanted: str,
    ) -> None:
        self._file = file
        self._checksums = list(checksums)
        self._blocks = blocks
        self._damage = damage

        header_end = LENGTH_SIZE + int.from_bytes(file.read(0, LENGTH_SIZE), "little")
        header = file.read(0, min(header_end, LENGTH_SIZE + MAX_HEADER))  # A damaged length may be huge.
        if len(header) != header_end or crc32(header) != checksums[0]:
            raise damage("a cut or altered header hides", wanted)
        tensors = json.loads(header[LENGTH_SIZE:])
        del tensors[METADATA]

        # SafetensorsLayout lists the tensors in the order in which they lie, with no gaps.
        self._spans: dict[str, _Span] = {}
        end = header_end
        next_checksum = 1
        for name, fields in tensors.items():
            size = fields["data_offsets"][1] - fields["data_offsets"][0]
            self._spans[name] = _Span(start=end, size=size, first_checksum=next_checksum)
            end += size
            next_checksum += (size + BLOCK_SIZE - 1) // BLOCK_SIZE
            if type(size) is not int or size < 0:
                raise ValueError(f"{size!r} is no size")
            if end > file.size:
                raise damage("the file is cut short in", name)
        if end != file.size:
            last_name = next(reversed(tensors), wanted)
            raise damage("stray bytes follow", last_name)

    def read(self, name: str, shape: Shape, offset: Shape, into: torch.Tensor) -> None:
        """Starts filling a tensor from a box of a stored tensor. It reads only the blocks that the box spans.

        Args:
            name: The stored tensor's name in this file.
            shape: The stored tensor's shape.
            offset: Where in the stored tensor the box starts.
            into: What to fill. It has the box's shape and the stored dtype, on any device and with any strides.
        """
        itemsize = into.itemsize
        span = self.span(name, math.prod(shape) * itemsize)
        if tuple(into.shape) == shape and into.is_cpu and into.is_contiguous():
            self._read_blocks(name, span, 0, span.size, into)
            return

        # Only whole blocks can be checked. So all blocks from the box's first value to its last are read into scratch
        # memory, and the box is copied out of that.
        stride = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        first_value = sum(index * step for index, step in zip(offset, stride, strict=True))
        last_value = first_value + sum((size - 1) * step for size, step in zip(into.shape, stride, strict=True))
        first_block = first_value * itemsize // BLOCK_SIZE
        last_block = last_value * itemsize // BLOCK_SIZE
        start = first_block * BLOCK_SIZE
        end = min(span.size, (last_block + 1) * BLOCK_SIZE)
        scratch = torch.empty((end - start) // itemsize, dtype=into.dtype, device="cpu")
        self._read_blocks(name, span, start, end, scratch)
        self._blocks.finish()
        into.copy_(scratch.as_strided(into.shape, stride, first_value - start // itemsize))

    def verify(self, name: str, size: int) -> None:
        """Starts checking a stored tensor of `size` bytes, without keeping its values."""
        self._read_blocks(name, self.span(name, size), 0, size, None)

    def span(self, name: str, size: int) -> _Span:
        """Returns where a tensor lies. It raises unless the header lists it with the `size` that the index gives it."""
        span = self._spans.get(name)
        if span is None or span.size != size:
            raise self._damage("the index and the header disagree about", name)
        return span

    def _read_blocks(self, name: str, span: _Span, start: int, end: int, into: torch.Tensor | None) -> None:
        """Starts reading a tensor's bytes from `start`, where a block must begin, up to `end`."""

        # The reader threads write to `into` by its address. The default argument keeps it alive until they are done.
        def check(found: list[int], kept_alive: object = into) -> None:
            first = span.first_checksum + start // BLOCK_SIZE
            if found != self._checksums[first : first + len(found)]:
                raise self._damage("checksum mismatch in", name)

        memory = None if into is None else bytes_of(into)
        self._blocks.start(self._file, span.start + start, end - start, memory, check)
