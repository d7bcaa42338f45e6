"""Turn a file's layout and its tensors' bytes into a durable file. The writer process imports this, so no torch."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.storage import StoragePath, buffered_file, streamed_file

_RUN = 32 << 20  # checksummed while the run before it is being written


class FileLayout(Protocol):
    """Where a file's tensors lie, in rising order. `size` is without the tail. A checksum covers `block_size` bytes."""

    size: int
    offsets: list[int]
    sizes: list[int]
    block_size: int
    is_inline: bool  # the headers hold the checksums

    def headers(self, first: int, checksums: Sequence[list[int]]) -> list[tuple[int, bytes]]:
        """What precedes these tensors, by offset."""

    def seal(self, checksums: Sequence[list[int]]) -> tuple[bytes, Sequence[int]]:
        """The tail, and the checksums that are kept outside the file."""


WriteItem = tuple[StoragePath, FileLayout, int]  # a file, and where it starts in the buffer
Pieces = Callable[[int], Iterable[memoryview]]  # the bytes of the tensor at a position
Write = Callable[[int, memoryview], None]


def write_files(buffer: memoryview, orders: list[WriteItem], threads: int) -> list[Sequence[int]]:
    """Write from page-aligned memory in which the tensors are in place. Returns each file's checksums to keep."""
    return [
        _write_file(path, file_layout, buffer[start : start + file_layout.size], threads)
        for path, file_layout, start in orders
    ]


def _write_file(path: StoragePath, file_layout: FileLayout, view: memoryview, threads: int) -> Sequence[int]:
    step, offsets, sizes = file_layout.block_size, file_layout.offsets, file_layout.sizes
    checksums: list[list[int]] = []
    with buffered_file(path, view, threads) as file:
        while (first := len(checksums)) < len(offsets):
            end = bisect.bisect_left(offsets, offsets[first] + _RUN)
            checksums += [
                [crc32(view[at : at + size])]
                if 0 < size <= step
                else [crc32(view[start : min(start + step, at + size)]) for start in range(at, at + size, step)]
                for at, size in zip(offsets[first:end], sizes[first:end], strict=True)
            ]
            for offset, header in file_layout.headers(first, checksums[first:]):
                view[offset : offset + len(header)] = header
            file.write_up_to(offsets[end - 1] + sizes[end - 1])
        tail, kept = file_layout.seal(checksums)
        file.finish(tail)
    return kept


def stream_file(path: StoragePath, file_layout: FileLayout, pieces_of: Pieces) -> Sequence[int]:
    """Write the same file piece by piece."""
    with streamed_file(path, file_layout.size) as file:
        return _stream(file_layout, pieces_of, file.write_at, file.is_sequential)


def encode_file(file_layout: FileLayout, pieces_of: Pieces) -> bytearray:
    content = bytearray(file_layout.size)

    def write(offset: int, data: memoryview) -> None:
        content[offset : offset + len(data)] = data

    _stream(file_layout, pieces_of, write, is_sequential=False)
    return content


def _stream(file_layout: FileLayout, pieces_of: Pieces, write: Write, is_sequential: bool) -> Sequence[int]:
    checksums: list[list[int]] = []
    for position, offset in enumerate(file_layout.offsets):
        early = None
        if is_sequential:  # a header may hold the checksum of what follows it, which takes a pass of its own
            early = (
                _checksums(pieces_of(position), file_layout.block_size, None, offset) if file_layout.is_inline else None
            )
            for start, header in file_layout.headers(position, [early or []]):
                write(start, memoryview(header))
        checksums.append(_checksums(pieces_of(position), file_layout.block_size, write, offset))
        if early not in (None, checksums[-1]):
            raise CheckpointError("a tensor changed while it was being saved. Stop other threads from changing it.")
    tail, kept = file_layout.seal(checksums)
    for offset, data in (
        *([] if is_sequential and checksums else file_layout.headers(0, checksums)),
        (file_layout.size, tail),
    ):
        write(offset, memoryview(data))
    return kept


def _checksums(pieces: Iterable[memoryview], block_size: int, write: Write | None, offset: int) -> list[int]:
    blocks: list[int] = []
    done = 0
    for piece in pieces:
        if write is not None:
            write(offset + done, piece)
        while piece:
            if done % block_size == 0:
                blocks.append(0)
            part = piece[: block_size - done % block_size]
            blocks[-1] = crc32(part, blocks[-1])
            done, piece = done + len(part), piece[len(part) :]
    return blocks
