"""Reads the zip archives of `torch.save`, ours and Lightning's alike, and checks the CRC-32s that torch ignores."""

import io
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, cast

import torch

from lightning_ckpt.errors import CorruptCheckpointError, damaged
from lightning_ckpt.formats import FORMAT_VERSION, newer_version, parsing
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.checksum import joined
from lightning_ckpt.formats.small_reads import Check
from lightning_ckpt.formats.torch_zip.directory import Record, describe, read_any_directory, read_own_directory
from lightning_ckpt.formats.torch_zip.layout import VERSION_RECORD
from lightning_ckpt.storage import Reader

_PRE_ZIP_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # Opens the files that torch wrote before 1.6.


class CheckedZip(io.RawIOBase):
    """An open archive. It is also a file object for `torch.load`, and checks each storage as torch reads it.

    The constructor checks the zip directory, and every record except the uncompressed storages. It involves no other
    rank, and only one thread may use it at a time.

    Args:
        label: Names the archive in errors.
        file: The open file, which the caller closes.
        blocks: Runs the reads of the storages.

    Attributes:
        records: All records, by their names below the archive's top directory, such as "data.pkl".
        storages: The uncompressed storages among them, if there are checksums.
        is_zip: False for the format of torch before 1.6, which is passed through unchecked.
        has_checksums: False for that format too, and for an archive that was saved with checksums turned off.
        is_ours: Whether this package wrote the archive.
    """

    def __init__(self, label: str, file: Reader, blocks: BlockReader) -> None:
        self._label, self._file, self.blocks = label, file, blocks
        self._position = 0
        # The names of the storages that have not been checked yet, by their offsets. The offset of a read by torch
        # shows which storage it is reading.
        self._unchecked: dict[int, str] = {}
        # The first checksum mismatch in a storage. It is kept for later, since torch's C++ reader would swallow it.
        self._damage: CorruptCheckpointError | None = None
        self._tail_start, self._tail = file.size, b""
        self._are_headers_checked = False
        self.records: dict[str, Record] = {}
        self.is_zip = True
        if own := read_own_directory(file):
            self.records, self._tail_start, self._tail = own
        elif _PRE_ZIP_MAGIC in file.read(0, 32):
            self.is_zip = False
        else:
            self._check_headers()
        # torch.serialization.set_crc32_options(False) leaves every checksum zero.
        self.has_checksums = any(record.checksum for record in self.records.values())
        self.is_ours = VERSION_RECORD in self.records
        self.storages = {
            name: record
            for name, record in self.records.items()
            if self.has_checksums and name.startswith("data/") and record.compressed_as is None
        }
        self._unchecked = {record.start: name for name, record in self.storages.items()}
        if self.is_ours:
            with parsing(damaged(label, f"{VERSION_RECORD} cannot be parsed")):
                if (version := int(self.content_of(VERSION_RECORD))) > FORMAT_VERSION:
                    raise newer_version(label, version)

    def torch_load(self, *, map_location: Any, weights_only: bool | None) -> Any:
        """Returns what `torch.load` does, once the whole archive has been checked."""
        with self.loading() as stream:
            state = torch.load(stream, map_location=map_location, weights_only=weights_only, mmap=False)
        self.verify()
        return state

    @contextmanager
    def loading(self) -> Iterator[IO[bytes]]:
        """Yields the stream for torch to load from. Only the storages that torch reads are checked.

        If a storage is damaged, that is raised when the block ends, in place of any error that the damage has caused.
        """
        self._check_headers()
        self.seek(0)
        try:
            yield cast(IO[bytes], self)
        except Exception:
            if self._damage is None:
                raise
        self.finish_checks()

    def read_storages(self, names: Iterable[str]) -> dict[str, torch.UntypedStorage]:
        """Reads and checks these storages. That is several times as fast as letting torch read them one by one."""
        records = {name: self.storages[name] for name in names}

        def check(found: list[list[int]]) -> None:
            for (name, record), checksums in zip(records.items(), found, strict=True):
                self._unchecked.pop(record.start, None)
                if checksums != [record.checksum]:  # Most records have only one block.
                    self._compare(name, record, checksums)

        storages = self.blocks.start_into_new_memory(self._file, [record[:2] for record in records.values()], check)
        self.finish_checks()
        return dict(zip(records, storages, strict=True))

    def content_of(self, name: str) -> bytes:
        """Returns the bytes of a record that is not a storage, such as "data.pkl". The constructor has checked it."""
        start, size, _, compressed_as = self.records[name]
        if compressed_as is not None:
            return zipfile.ZipFile(self).read(compressed_as)
        if start >= self._tail_start:
            return self._tail[start - self._tail_start :][:size]
        return self._file.read(start, size)

    def read_record(self, name: str, offset: int, into: memoryview) -> None:
        """Fills `into` from `offset` in a storage, or raises if that is damaged.

        A part of a record has no checksum of its own, so the first read of a part checks the whole record.
        """
        record = self.records[name]
        if record.compressed_as is not None:
            into[:] = self.content_of(name)[offset : offset + len(into)]
            return
        if self.has_checksums and len(into) == record.size:
            self.start_record(name, into)  # Checking it again costs little, since it is read anyway.
            self.finish_checks()
            return
        if record.start in self._unchecked:
            self.start_record(name, None)
            self.finish_checks()
        self._file.read_into(record.start + offset, into)

    def start_record(self, name: str, into: memoryview | None) -> None:
        """Starts checking a storage, and reading it if `into` is given. `finish_checks` waits for the result."""
        record = self.storages[name]
        self._unchecked.pop(record.start, None)
        self.blocks.start(self._file, record.start, record.size, into, partial(self._compare, name, record))

    def start_span(self, name: str, start: int, end: int, into: memoryview | None, check: Check) -> Callable[[], None]:
        """Calls `BlockReader.start` for a part of a storage. No checksum is stored for a part, so `check` decides."""
        return self.blocks.start(self._file, self.storages[name].start + start, end - start, into, check)

    def mismatch_in(self, name: str) -> CorruptCheckpointError:
        """Returns the error for a storage whose bytes do not match its checksum."""
        return damaged(self._label, f"checksum mismatch in {describe(name)}")

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks this rank's share of the storages that have not been read yet, and raises any damage found so far.

        The shares of all `ranks` cover the archive, whichever storages each rank has read before.
        """
        if rank == 0:
            self._check_headers()
        for name in list(self.storages)[rank::ranks]:
            if self._damage is None and self.storages[name].start in self._unchecked:
                self.start_record(name, None)
        self.finish_checks()

    def finish_checks(self) -> None:
        """Waits for the checks that have been started, and raises the first mismatch."""
        self.blocks.finish()
        if self._damage is not None:
            raise self._damage

    def _compare(self, name: str, record: Record, checksums: list[int]) -> None:
        if joined(checksums, record.size) != record.checksum and self._damage is None:
            self._damage = self.mismatch_in(name)

    def _check_headers(self) -> None:
        """Checks every record's local header. Torch's reader relies on these headers, while ours does not read them."""
        if self.is_zip and not self._are_headers_checked:
            records = read_any_directory(self._label, self._file, cast(IO[bytes], self))
            if self.records and records != self.records:
                name = next(name for name in (*records, *self.records) if records.get(name) != self.records.get(name))
                raise damaged(self._label, f"the zip headers of {describe(name)} are broken")
            self.records, self._are_headers_checked = records, True

    def readinto(self, buffer: Any) -> int:
        """Reads as any file does. A read of exactly one unchecked storage, as torch makes them, also checks it.

        A mismatch is not raised here, since torch's C++ reader would swallow the error. `finish_checks` raises it.
        """
        view = memoryview(buffer).cast("B")[: max(0, self._file.size - self._position)]
        count, name = len(view), self._unchecked.get(self._position)
        if name is not None and self.storages[name].size == count:
            self.start_record(name, view)
            self.blocks.finish()
        elif self._position >= self._tail_start:
            view[:] = memoryview(self._tail)[self._position - self._tail_start :][:count]
        else:
            count = self._file.read_into(self._position, view)
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Moves to a position in the archive, and returns that position."""
        origins = (0, self._position, self._file.size)  # For SEEK_SET, SEEK_CUR and SEEK_END.
        position = origins[whence] + offset
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readable(self) -> bool:
        """Returns True, since the archive can be read."""
        return True

    def seekable(self) -> bool:
        """Returns True, since the archive can be read at any position."""
        return True
