"""Turns a file's layout and its tensors' bytes into a durable, checksummed file.

There are two ways to write a file, and both give the same bytes. `stream_file` needs no buffer, and asks for one tensor
at a time. `write_files` in pipeline.py writes from the staging buffer, into which the tensors are copied at their
offsets.

The writer process imports this module, so it must not import torch.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.storage import StoragePath, streamed_file


class FileLayout(Protocol):
    """Says where a file's tensors lie, and supplies all the other bytes of the file.

    A file is a body of headers and tensors, followed by a tail that can be built only once all checksums are known.

    Attributes:
        size: The size of the body in bytes.
        offsets: Where each tensor starts in the file, in rising order.
        sizes: The size of each tensor in bytes.
        block_size: How many bytes of a tensor one checksum covers.
        is_inline: Whether the header before a tensor holds that tensor's checksum. If not, the file holds no checksum
            at all: its headers can be built without them, and its tail is empty.
    """

    size: int
    offsets: list[int]
    sizes: list[int]
    block_size: int
    is_inline: bool

    def headers(self, first: int, checksums: Sequence[list[int]]) -> list[tuple[int, bytes]]:
        """Returns the (offset, bytes) of the headers that precede some consecutive tensors.

        Args:
            first: The position in `offsets` of the first of these tensors.
            checksums: For each of these tensors, the checksums of its blocks.
        """

    def seal(self, checksums: Sequence[list[int]]) -> tuple[bytes, Sequence[int]]:
        """Takes the block checksums of all tensors, and returns the tail and the checksums to keep outside the file."""


class WriteItem(NamedTuple):
    """One file to write from the staging buffer.

    Attributes:
        path: Where to write the file.
        file_layout: Where the file's tensors lie, counted from `start`.
        start: The page-aligned offset in the buffer at which the file's body starts.
    """

    path: StoragePath
    file_layout: FileLayout
    start: int


class WrittenFile(NamedTuple):
    """Describes a file that has been written.

    Attributes:
        size: The number of bytes that were written.
        checksums: The checksums that must be kept outside it.
    """

    size: int
    checksums: Sequence[int]


# Takes a tensor's position in the layout, and yields that tensor's bytes in order.
Pieces = Callable[[int], Iterable[memoryview]]
# Writes bytes at an offset in the file.
Write = Callable[[int, memoryview], None]


def stream_file(path: StoragePath, file_layout: FileLayout, pieces_of: Pieces) -> WrittenFile:
    """Writes a file piece by piece, with no staging buffer, and blocks until it is durable.

    A save that has no room for a buffer calls this on the training thread. Exports use it too.

    Args:
        path: Where to write the file.
        file_layout: Where the file's tensors lie.
        pieces_of: Yields a tensor's bytes. It may be called twice for one tensor, and must then yield the same bytes.
    """
    with streamed_file(path, file_layout.size) as file:
        return _stream(file_layout, pieces_of, file.write_at, file.is_sequential)


def encode_file(file_layout: FileLayout, pieces_of: Pieces) -> bytearray:
    """Returns the bytes that `stream_file` would write."""
    content = bytearray(file_layout.size)

    def write(offset: int, data: memoryview) -> None:
        content[offset : offset + len(data)] = data

    _stream(file_layout, pieces_of, write, is_sequential=False)
    return content


def _stream(file_layout: FileLayout, pieces_of: Pieces, write: Write, is_sequential: bool) -> WrittenFile:
    """Passes all of a file's bytes to `write`.

    The headers come after the tensors, when the checksums are known, unless the file must be written in order.
    """
    block_size = file_layout.block_size
    checksums: list[list[int]] = []
    for position, offset in enumerate(file_layout.offsets):
        promised = None
        if is_sequential:
            if file_layout.is_inline:  # The header holds the checksum of what follows it, which takes an extra pass.
                promised = _checksum_pieces(pieces_of(position), block_size, write=None, offset=offset)
            for start, header in file_layout.headers(position, [promised or []]):
                write(start, memoryview(header))
        written = _checksum_pieces(pieces_of(position), block_size, write=write, offset=offset)
        if promised is not None and promised != written:
            raise CheckpointError("a tensor changed while it was being saved. Stop other threads from changing it.")
        checksums.append(written)

    tail, external_checksums = file_layout.seal(checksums)
    has_written_headers = is_sequential and bool(checksums)  # A file with no tensors may still have a header.
    if not has_written_headers:
        for start, header in file_layout.headers(0, checksums):
            write(start, memoryview(header))
    write(file_layout.size, memoryview(tail))
    return WrittenFile(file_layout.size + len(tail), external_checksums)


def _checksum_pieces(pieces: Iterable[memoryview], block_size: int, write: Write | None, offset: int) -> list[int]:
    """Returns one tensor's block checksums. With `write`, it also writes the tensor at `offset`.

    The pieces may have any size, so a block can span several pieces, and a piece several blocks.
    """
    checksums: list[int] = []
    done = 0
    for piece in pieces:
        if write is not None:
            write(offset + done, piece)
        while piece:
            if done % block_size == 0:
                checksums.append(0)
            within_block = piece[: block_size - done % block_size]
            checksums[-1] = crc32(within_block, checksums[-1])
            done += len(within_block)
            piece = piece[len(within_block) :]
    return checksums
