"""Checksums and writes files from the staging buffer, while the snapshot is still being copied into it.

The disk is the slowest stage, so it gets each batch of tensors as soon as the watermark has passed it. Checksums take a
core and the GIL, so none is computed while training waits for the copy. A batch may therefore reach the disk before its
checksums are known, and the headers that hold them are then written a second time, at the end of the file's write.

The writer process imports this module, so it must not import torch.
"""

import bisect
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.formats.file_layout import FileLayout, WriteItem, WrittenFile
from lightning_ckpt.formats.watermark import WHOLE, Watermark
from lightning_ckpt.storage import buffered_file
from lightning_ckpt.storage.protocols import BufferedFile

_BATCH_SIZE = 32 << 20  # A batch has at most this many bytes, unless it is a single tensor.
# A batch with more headers than this waits for its checksums. Rewriting that many headers would cost more than an early
# start gains.
_MAX_REWRITTEN_HEADERS = 64


class _Batch(NamedTuple):
    """A run of consecutive tensors that are checksummed and handed to the disk together.

    `first` and `stop` are positions in the layout's list of tensors. `start` and `end` are byte offsets in the file.
    """

    first: int
    stop: int
    start: int
    end: int


def write_files(
    buffer: memoryview, items: Sequence[WriteItem], threads: int, watermark: Watermark
) -> list[WrittenFile]:
    """Writes files from the staging buffer, one after another, and blocks until they are durable.

    In a background save this runs on a writer thread or in the writer process. In a blocking save it runs on the
    training thread. If the snapshot fails, this raises its error.

    Args:
        buffer: Page-aligned memory into which the tensors are being copied. The headers are filled in between them.
        items: The files to write, in the order in which they lie in the buffer.
        threads: How many writes may be in flight at once.
        watermark: How far the copy has come.
    """
    writes = [_FileWrite(item, buffer, watermark) for item in items]
    for count, write in enumerate(writes, start=1):
        with buffered_file(write.path, write.body, threads) as file:
            write.send_body(file)
            if write.layout.is_inline:
                write.finish_with_checksums(file)
                continue
            # This file's checksums are kept outside it, so the file can be finished without them. They are computed
            # only while the disk is busy anyway. The rest wait until the disk is busy with the next file.
            for earlier in writes[:count]:
                while earlier.postponed and file.is_busy and not watermark.is_stalling:
                    earlier.checksum(earlier.postponed.popleft())
            file.finish(b"")
    watermark.wait_for(WHOLE)
    return [write.result() for write in writes]


class _FileWrite:
    """The write of one file.

    Attributes:
        body: The part of the buffer that holds the file's body.
        postponed: The batches that have been handed to the disk, and have no checksums yet.
    """

    def __init__(self, item: WriteItem, buffer: memoryview, watermark: Watermark) -> None:
        self.path, self.layout, self._start = item
        self.body = buffer[item.start : item.start + self.layout.size]
        self.postponed: deque[_Batch] = deque()
        self._watermark = watermark
        self._checksums: list[list[int]] = [[]] * len(self.layout.offsets)
        self._written: WrittenFile | None = None

    def send_body(self, file: BufferedFile) -> None:
        """Hands each batch to the file once it has been copied, if possible with its headers in place."""
        layout, watermark = self.layout, self._watermark
        for batch in _batches(layout):
            if self._goes_ahead_of_checksums(batch, file):
                self.postponed.append(batch)
                if not layout.is_inline:
                    for offset, header in layout.headers(batch.first, []):
                        file.rewrite(offset, header)
                for end in [*range(batch.start + _BATCH_SIZE, batch.end, _BATCH_SIZE), batch.end]:
                    watermark.wait_for(self._start + end)
                    file.write_up_to(end)
            else:
                watermark.wait_for(self._start + batch.end)
                for offset, header in layout.headers(batch.first, self.checksum(batch)):
                    self.body[offset : offset + len(header)] = header
                file.write_up_to(batch.end)

    def finish_with_checksums(self, file: BufferedFile) -> None:
        """Completes a file that holds its own checksums."""
        while self.postponed:
            batch = self.postponed.popleft()
            for offset, header in self.layout.headers(batch.first, self.checksum(batch)):
                file.rewrite(offset, header)
        file.finish(self._seal())

    def result(self) -> WrittenFile:
        """Computes the checksums that are still missing, and returns the finished file's size and checksums."""
        while self.postponed:
            self.checksum(self.postponed.popleft())
        if self._written is None:
            self._seal()
        assert self._written is not None
        return self._written

    def checksum(self, batch: _Batch) -> list[list[int]]:
        """Computes and returns the block checksums of each tensor in a batch. An empty tensor has no blocks."""
        self._watermark.wait_for_end_of_stall()
        body, block_size, positions = self.body, self.layout.block_size, slice(batch.first, batch.stop)
        checksums = []
        for offset, size in zip(self.layout.offsets[positions], self.layout.sizes[positions], strict=True):
            end = offset + size
            if 0 < size <= block_size:  # A shortcut, since a state may have many thousands of small tensors.
                checksums.append([crc32(body[offset:end])])
            else:
                starts = range(offset, end, block_size)
                checksums.append([crc32(body[start : min(start + block_size, end)]) for start in starts])
        self._checksums[positions] = checksums
        return checksums

    def _goes_ahead_of_checksums(self, batch: _Batch, file: BufferedFile) -> bool:
        """Returns whether to write a batch before its checksums are known. It may wait for the disk first."""
        if file.is_sequential:
            return False
        # One large tensor. Waiting would leave the disk idle for the whole of its copy and its checksum.
        if batch.end - batch.start > _BATCH_SIZE:
            return True
        if self.layout.is_inline and self._watermark.is_stalling:
            if batch.stop - batch.first > _MAX_REWRITTEN_HEADERS:
                return False
            # A header that is written early must be written again, so a batch goes early only when the disk runs out of
            # work.
            file.wait_for_empty_queue()
        return self._watermark.is_stalling

    def _seal(self) -> bytes:
        tail, external_checksums = self.layout.seal(self._checksums)
        self._written = WrittenFile(self.layout.size + len(tail), external_checksums)
        return tail


def _batches(layout: FileLayout) -> Iterator[_Batch]:
    offsets, first = layout.offsets, 0
    while first < len(offsets):
        limit = offsets[first] + _BATCH_SIZE
        # The last tensor that starts within the limit is the one that crosses it.
        stop = len(offsets) if layout.size <= limit else max(first + 1, bisect.bisect_right(offsets, limit) - 1)
        yield _Batch(first, stop, offsets[first], offsets[stop - 1] + layout.sizes[stop - 1])
        first = stop
