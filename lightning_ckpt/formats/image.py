"""Turn a file's layout and its tensors' bytes into a durable file. The writer process imports this, so no torch."""

import bisect
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.storage.local import DirectFile, StreamedFile

_RUN = 32 << 20  # checksummed while the run before it is being written


class Image(Protocol):
    """Where a file's tensors lie, in rising order. `size` is without the tail. A checksum covers `block_size` bytes."""

    size: int
    offsets: list[int]
    sizes: list[int]
    block_size: int

    def headers(self, first: int, checksums: Sequence[list[int]]) -> list[tuple[int, bytes]]:
        """What precedes these tensors, by offset."""

    def seal(self, checksums: Sequence[list[int]]) -> tuple[bytes, Sequence[int]]:
        """The tail, and the checksums that are kept outside the file."""


Order = tuple[Path, Image, int]  # a file, and where it starts in the buffer


def write_images(buffer: memoryview, orders: list[Order], threads: int) -> list[Sequence[int]]:
    """Write from page-aligned memory in which the tensors are in place. Returns each file's checksums to keep."""
    return [_write_image(path, image, buffer[start : start + image.size], threads) for path, image, start in orders]


def _write_image(path: Path, image: Image, view: memoryview, threads: int) -> Sequence[int]:
    step, offsets, sizes = image.block_size, image.offsets, image.sizes
    checksums: list[list[int]] = []
    with DirectFile(path, view, threads) as file:
        while (first := len(checksums)) < len(offsets):
            end = bisect.bisect_left(offsets, offsets[first] + _RUN)
            checksums += [
                [crc32(view[at : at + size])]
                if 0 < size <= step
                else [crc32(view[start : min(start + step, at + size)]) for start in range(at, at + size, step)]
                for at, size in zip(offsets[first:end], sizes[first:end], strict=True)
            ]
            for offset, header in image.headers(first, checksums[first:]):
                view[offset : offset + len(header)] = header
            file.write_up_to(offsets[end - 1] + sizes[end - 1])
        tail, kept = image.seal(checksums)
        file.finish(tail)
    return kept


def stream_image(path: Path, image: Image, tensors: Iterable[Iterable[memoryview]]) -> Sequence[int]:
    """Write the same file from each tensor's bytes, piece by piece."""
    with StreamedFile(path) as file:
        checksums = []
        for offset, pieces in zip(image.offsets, tensors, strict=True):
            blocks: list[int] = []
            done = 0
            for piece in pieces:
                file.write_at(offset + done, piece)
                done = _add_to_checksums(blocks, image.block_size, done, piece)
            checksums.append(blocks)
        tail, kept = image.seal(checksums)
        for offset, data in (*image.headers(0, checksums), (image.size, tail)):
            file.write_at(offset, memoryview(data))
    return kept


def _add_to_checksums(blocks: list[int], block_size: int, done: int, piece: memoryview) -> int:
    while piece:
        if done % block_size == 0:
            blocks.append(0)
        part = piece[: block_size - done % block_size]
        blocks[-1] = crc32(part, blocks[-1])
        done, piece = done + len(part), piece[len(part) :]
    return done
