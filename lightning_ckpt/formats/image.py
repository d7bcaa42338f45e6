"""Turn a file's layout and its tensors' bytes into a durable file. The writer process imports this, so no torch."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.storage.local import StreamedFile, write_file


class Seal(NamedTuple):
    """All of a file that is not a tensor."""

    headers: list[tuple[int, bytes]]  # by offset
    tail: bytes = b""
    checksums: Sequence[int] = ()  # those that are kept outside the file


class Image(Protocol):
    """Where a file's tensors lie. `size` is without the tail, and each checksum covers `block_size` bytes."""

    size: int
    offsets: list[int]
    sizes: list[int]
    block_size: int

    def seal(self, checksums: Sequence[list[int]]) -> Seal: ...


Order = tuple[Path, Image, int]  # a file, and where it starts in the buffer


def write_images(buffer: memoryview, orders: list[Order]) -> list[Sequence[int]]:
    """Write from page-aligned memory in which the tensors are in place. Returns each file's checksums to keep."""
    return [_write_image(path, image, buffer[start : start + image.size]) for path, image, start in orders]


def _write_image(path: Path, image: Image, view: memoryview) -> Sequence[int]:
    step = image.block_size
    checksums = [
        [crc32(view[start : min(start + step, offset + size)]) for start in range(offset, offset + size, step)]
        for offset, size in zip(image.offsets, image.sizes, strict=True)
    ]
    seal = image.seal(checksums)
    for offset, header in seal.headers:
        view[offset : offset + len(header)] = header
    write_file(path, aligned=view, tail=seal.tail)
    return seal.checksums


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
        seal = image.seal(checksums)
        for offset, data in (*seal.headers, (image.size, seal.tail)):
            file.write_at(offset, memoryview(data))
    return seal.checksums


def _add_to_checksums(blocks: list[int], block_size: int, done: int, piece: memoryview) -> int:
    while piece:
        if done % block_size == 0:
            blocks.append(0)
        part = piece[: block_size - done % block_size]
        blocks[-1] = crc32(part, blocks[-1])
        done, piece = done + len(part), piece[len(part) :]
    return done
