"""Reads parts of a safetensors file and checks each block that it reads, which the safetensors library cannot do."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from lightning_ckpt.errors import CorruptCheckpointError
from lightning_ckpt.formats.blocks import BlockReader, tensor_over
from lightning_ckpt.formats.checksum import BLOCK_SIZE, bytes_of, crc32
from lightning_ckpt.formats.keys import display_name
from lightning_ckpt.formats.safetensors_layout import LENGTH_SIZE, MAX_HEADER, METADATA
from lightning_ckpt.formats.transfers import SLAB_SIZE
from lightning_ckpt.shard import Shape, TensorInfo
from lightning_ckpt.storage import Reader

# Half a slab, because a piece is read in whole blocks, which may reach past both of its ends.
_PIECE_SIZE = SLAB_SIZE // 2


class _Span(NamedTuple):
    """Where a tensor's bytes lie in the file, and where its blocks' checksums start in the file's list of them."""

    start: int
    size: int
    first_checksum: int

    def blocks_around(self, first: int, last: int) -> tuple[int, int]:
        """Returns the start and the end of the whole blocks that hold the tensor's bytes from `first` to `last`."""
        return first // BLOCK_SIZE * BLOCK_SIZE, min(self.size, (last // BLOCK_SIZE + 1) * BLOCK_SIZE)


class SafetensorsReader:
    """Reads one of a rank's safetensors files. The constructor checks the header and the size of the file.

    Reads run in the background. The values are complete, and all errors have been raised, only after `blocks.finish()`.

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
            self._spans[name] = _Span(end, size, next_checksum)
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

        # The whole tensor is wanted, so it is flattened. Its pieces then end at block boundaries, and no block is read
        # twice.
        if tuple(into.shape) == shape and into.is_contiguous():
            shape, offset, into = (into.numel(),), (0,), into.view(-1)
        stride = _dense_stride(shape)
        # Only whole blocks can be checked. So all blocks from a piece's first value to its last are read into scratch
        # memory, and the piece is copied out of that.
        for piece, first, last in _pieces(into, stride, _position(offset, stride)):
            start, end = span.blocks_around(first * itemsize, last * itemsize)
            scratch = self._blocks.transfers.reserve(end - start, for_gpu=into.is_cuda).view(into.dtype)
            source = scratch[first - start // itemsize :].as_strided(piece.shape, stride)
            self._blocks.transfers.add(self._read_blocks(name, span, start, end, scratch), source, piece)

    def read_whole(self, infos: Sequence[TensorInfo]) -> list[torch.Tensor]:
        """Returns a new CPU tensor for each of `infos`, and starts filling it. Each must be stored in a single box."""
        names = [display_name(info.key) for info in infos]
        sizes = [math.prod(info.shape) * info.dtype.itemsize for info in infos]
        spans = list(map(self.span, names, sizes))

        def check(found: list[list[int]]) -> None:
            for name, (_, _, first), checksums in zip(names, spans, found, strict=True):
                if checksums != self._checksums[first : first + len(checksums)]:
                    raise self._damage("checksum mismatch in", name)

        storages = self._blocks.start_into_new_memory(self._file, [span[:2] for span in spans], check)
        return [tensor_over(storage, info.shape, info.dtype) for storage, info in zip(storages, infos, strict=True)]

    def verify(self, name: str, size: int) -> None:
        """Starts checking a stored tensor of `size` bytes, without keeping its values."""
        self._read_blocks(name, self.span(name, size), 0, size, None)

    def verify_box(self, name: str, shape: Shape, offset: Shape, like: torch.Tensor) -> None:
        """Starts checking the blocks that `read` would need to fill a tensor with the shape and dtype of `like`."""
        span, stride = self.span(name, math.prod(shape) * like.itemsize), _dense_stride(shape)
        first = _position(offset, stride)
        last = first + _position([size - 1 for size in like.shape], stride)
        self._read_blocks(name, span, *span.blocks_around(first * like.itemsize, last * like.itemsize), None)

    def span(self, name: str, size: int) -> _Span:
        """Returns where a tensor lies. It raises unless the header lists it with the `size` that the index gives it."""
        span = self._spans.get(name)
        if span is None or span.size != size:
            raise self._damage("the index and the header disagree about", name)
        return span

    def _read_blocks(
        self, name: str, span: _Span, start: int, end: int, into: torch.Tensor | None
    ) -> Callable[[], None]:
        """Starts reading a tensor's bytes from `start` to `end`, and returns a function that waits for the read.

        `start` must be the beginning of a block.
        """

        # The reader threads write to `into` by its address. The default argument keeps it alive until they are done.
        def check(found: list[int], kept_alive: object = into) -> None:
            first = span.first_checksum + start // BLOCK_SIZE
            if found != self._checksums[first : first + len(found)]:
                raise self._damage("checksum mismatch in", name)

        memory = None if into is None else bytes_of(into)
        return self._blocks.start(self._file, span.start + start, end - start, memory, check)


def _dense_stride(shape: Shape) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _position(index: Sequence[int], stride: Sequence[int]) -> int:
    """Returns how many values precede the value at `index` in a tensor's memory."""
    return sum(count * step for count, step in zip(index, stride, strict=True))


def _pieces(box: torch.Tensor, stride: Sequence[int], first: int) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Cuts a box into views that each span at most `_PIECE_SIZE` bytes of the stored tensor, which has this stride.

    Each view is yielded with the positions of its first and last values in the stored tensor. The argument `first` is
    the position of the box's first value.
    """
    if not box.numel():
        return
    last = first + _position([size - 1 for size in box.shape], stride)
    if (last + 1 - first) * box.itemsize <= _PIECE_SIZE:
        yield box, first, last
        return
    dim = next(dim for dim, size in enumerate(box.shape) if size > 1)
    rows = max(1, _PIECE_SIZE // (stride[dim] * box.itemsize))
    for row in range(0, box.shape[dim], rows):
        yield from _pieces(box.narrow(dim, row, min(rows, box.shape[dim] - row)), stride, first + row * stride[dim])
