"""Reads the zip archives of `torch.save`, ours and Lightning's alike, and checks the CRC-32s that torch ignores."""

import io
import zipfile
import zlib
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import IO, Any, cast

import torch

from lightning_ckpt.errors import CorruptCheckpointError, damaged
from lightning_ckpt.formats import FORMAT_VERSION, newer_version, parsing
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.checksum import bytes_of, joined
from lightning_ckpt.formats.torch_zip.layout import LOCAL_HEADER, LOCAL_MAGIC, VERSION_RECORD
from lightning_ckpt.storage import Reader

_PRE_ZIP_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # Opens the files that torch wrote before 1.6.
_DIRECTORY_BIT = 0x10  # In a record's external attributes.
_UTF8_NAME_BIT = 0x800  # In a record's flags.
_ZIP64_SIZES = b"\x01\x00\x10\x00"  # The id and the length of the zip64 field that follows the name in our headers.
# What zipfile and torch raise for a malformed archive.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError)


class CheckedZip(io.RawIOBase):
    """A file object for `torch.load` that checks each storage as torch reads it, so the bytes are read only once.

    Making one checks the zip directory, the headers, and every record but the uncompressed storages. It involves no
    other rank, and only one thread may use it at a time.

    Args:
        label: Names the archive in errors.
        file: The open file that holds the archive. The caller closes it.
        blocks: Runs the reads of the storages.
        base: Where in the file the archive starts. All other offsets are counted from here.
        size: The archive's size in bytes. By default it is the file's.

    Attributes:
        is_zip: False for the format of torch before 1.6, which is passed through unchecked.
        has_checksums: False for that format too, and for an archive that was saved with checksums turned off.
        is_ours: Whether this package wrote the archive.
    """

    def __init__(self, label: str, file: Reader, blocks: BlockReader, base: int = 0, size: int | None = None) -> None:
        self._label = label
        self._file = file
        self._blocks = blocks
        self._base = base
        self._size = file.size if size is None else size
        self._position = 0
        # The storages that have not been checked yet, by (start, size), which is all that a read by torch reveals.
        self._unchecked: dict[tuple[int, int], zipfile.ZipInfo] = {}
        # Every record and the start of its bytes, by its name below the archive's top directory.
        self._records: dict[str, tuple[int, zipfile.ZipInfo]] = {}
        # The first checksum mismatch in a storage. It is kept for later, since torch's C++ reader would swallow it.
        self._damage: CorruptCheckpointError | None = None
        self.is_ours = False
        self.is_zip = _PRE_ZIP_MAGIC not in file.read(base, 32)
        self.has_checksums = self.is_zip
        if self.is_zip:
            self._read_directory()
        self.seek(0)

    @contextmanager
    def loading(self, *, checks_the_rest: bool = True) -> Iterator[IO[bytes]]:
        """Yields the stream to load from. On leaving, it checks the storages that the load has not read, if asked to.

        Damage is raised on leaving, in place of any error that it has caused in the load.
        """
        try:
            yield cast(IO[bytes], self)
        except Exception:
            if self._damage is None:
                raise
        if checks_the_rest:
            self.verify()
        self.finish_checks()

    def unchecked_storages(self) -> dict[str, tuple[int, int]]:
        """Returns the (start, size) of the storages that have not been checked yet, by their records' names."""
        spans = {name: (start, record.file_size) for name, (start, record) in self._records.items()}
        return {name: span for name, span in spans.items() if span in self._unchecked}

    def read_storages(
        self, excluded: Set[tuple[int, int]] = frozenset()
    ) -> dict[tuple[int, int], torch.UntypedStorage]:
        """Reads and checks all unchecked storages except the given ones, and returns them by (start, size).

        Reading them all at once is several times as fast as letting torch read them one by one.
        """
        storages = {
            (start, size): self._blocks.allocate(size)
            for start, size in self._unchecked
            if (start, size) not in excluded
        }
        try:
            for (start, size), storage in storages.items():
                self._start_check(start, size, bytes_of(storage))
        finally:
            self.finish_checks()  # Even after an error, the threads must be done before the storages are freed.
        return storages

    def record_size(self, name: str) -> int:
        """Returns the uncompressed size in bytes of a record, such as "data.pkl"."""
        _, record = self._records[name]
        return record.file_size

    def read_record(self, name: str, offset: int, into: memoryview) -> None:
        """Fills `into` from `offset` in a record, or raises if the record is damaged.

        A part of a record has no checksum of its own, so the first read of a part checks the whole record.
        """
        start, record = self._records[name]
        size = record.file_size
        if record.compress_type != zipfile.ZIP_STORED:
            into[:] = zipfile.ZipFile(self).read(record)[offset : offset + len(into)]
            return
        if self.has_checksums and len(into) == size:
            self.start_record(name, into)  # Checking it again costs little, since it is read anyway.
            self.finish_checks()
            return
        if self.has_checksums and (start, size) in self._unchecked:
            self.start_record(name, None)
            self.finish_checks()
        self._file.read_into(self._base + start + offset, into)

    def start_record(self, name: str, into: memoryview | None) -> None:
        """Starts checking an uncompressed record, and reading it if `into` is given. `finish_checks` ends that."""
        start, record = self._records[name]
        self._unchecked[start, record.file_size] = record
        self._start_check(start, record.file_size, into)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks this rank's share of the storages that have not been read yet, and raises any damage found so far.

        The shares of all `ranks` cover the archive, provided that each rank has read the same storages before.
        """
        for start, size in list(self._unchecked)[rank::ranks]:
            if self._damage is None:
                self._start_check(start, size, None)
        self.finish_checks()

    def _start_check(self, start: int, size: int, into: memoryview | None) -> None:
        """Starts checking an unchecked record, and reading it if `into` is given. A mismatch is noted, not raised."""
        record = self._unchecked.pop((start, size))

        def check(checksums: list[int]) -> None:
            if joined(checksums, size) != record.CRC and self._damage is None:
                self._damage = damaged(self._label, f"checksum mismatch in {_describe(record.filename)}")

        self._blocks.start(self._file, self._base + start, size, into, check)

    def finish_checks(self) -> None:
        """Waits for the checks that have been started, and raises the first mismatch."""
        self._blocks.finish()
        if self._damage is not None:
            raise self._damage

    def _read_directory(self) -> None:
        """Finds every record, and checks all but the uncompressed storages, which it notes as unchecked."""
        try:
            archive = zipfile.ZipFile(self)
        except _UNREADABLE as error:
            raise self._missing_directory_error() from error
        records = sorted(archive.infolist(), key=lambda record: record.header_offset)
        # torch.serialization.set_crc32_options(False) leaves every checksum zero.
        self.has_checksums = any(record.CRC for record in records) or not records
        if not any(record.filename.endswith("/data.pkl") for record in records):
            raise damaged(self._label, "its zip directory does not list data.pkl")
        self.is_ours = any(record.filename.endswith(VERSION_RECORD) for record in records)

        self._file.prefetch(self._base + record.header_offset for record in records)
        # A record must end before the next one's header, and the last one before the zip directory.
        limits = [record.header_offset for record in records[1:]] + [archive.start_dir]
        for record, limit in zip(records, limits, strict=True):
            start = self._find_start(record, min(limit, self._size))
            name = record.filename.partition("/")[2]
            self._records[name] = start, record
            if not self.has_checksums:
                continue
            if name.startswith("data/") and record.compress_type == zipfile.ZIP_STORED:
                self._unchecked[start, record.file_size] = record
            else:
                self._check_now(archive, record, name)  # The pickle must be checked before torch runs it.
        self._check_that_torch_agrees(len(records))

    def _check_now(self, archive: zipfile.ZipFile, record: zipfile.ZipInfo, name: str) -> None:
        """Checks a record by having zipfile read it. It also refuses a format version that is too new."""
        try:
            content = archive.read(record)
        except (*_UNREADABLE, OSError) as error:
            raise damaged(self._label, f"checksum mismatch in {_describe(record.filename)}") from error
        if len(content) != record.file_size:  # Torch would allocate what the header claims.
            raise damaged(self._label, f"the zip headers of {_describe(record.filename)} are broken")
        with parsing(damaged(self._label, f"{VERSION_RECORD} cannot be parsed")):
            if name == VERSION_RECORD and int(content) > FORMAT_VERSION:
                raise newer_version(self._label, int(content))

    def _check_that_torch_agrees(self, record_count: int) -> None:
        """Raises unless torch finds as many records. Its own zip parser minds fields that zipfile ignores."""
        self.seek(0)
        try:
            torch_count = len(torch.PyTorchFileReader(cast(IO[bytes], self)).get_all_records())
        except _UNREADABLE as error:
            raise damaged(self._label, "torch cannot read its zip directory") from error
        if torch_count != record_count:
            raise damaged(self._label, "its zip directory has lost entries")

    def _find_start(self, record: zipfile.ZipInfo, limit: int) -> int:
        """Returns where a record's bytes start, or raises if its headers are broken or it reaches past `limit`.

        No checksum covers the headers, so the local one must agree with the one in the zip directory.
        """
        name = record.orig_filename.encode("utf-8" if record.flag_bits & _UTF8_NAME_BIT else "cp437")
        header_size = LOCAL_HEADER.size + len(name)
        if 0 <= record.header_offset <= limit - header_size:
            header = self._file.read(self._base + record.header_offset, header_size)
            magic, _, flags, method, *_, name_size, extra_size = LOCAL_HEADER.unpack_from(header)
            start: int = record.header_offset + len(header) + extra_size
            headers_agree = (
                magic == LOCAL_MAGIC
                and flags == record.flag_bits
                and method == record.compress_type
                and name_size == len(name)
                and header.endswith(name)
            )
            fits = start + record.compress_size <= limit
            sizes_agree = method != zipfile.ZIP_STORED or record.compress_size == record.file_size
            # Torch would read nothing for a record that is marked as a directory.
            is_hidden = record.file_size and record.external_attr & _DIRECTORY_BIT
            if headers_agree and fits and sizes_agree and not is_hidden:
                return start
        raise damaged(self._label, f"the zip headers of {_describe(record.filename)} are broken")

    def _missing_directory_error(self) -> CorruptCheckpointError:
        """Follows the local headers from the front, so that the error can name the tensor at which the file was cut."""
        position = 0
        last_name = None
        while (header := self._file.read(self._base + position, 1024)).startswith(LOCAL_MAGIC):
            *_, name_size, extra_size = LOCAL_HEADER.unpack_from(header.ljust(LOCAL_HEADER.size))
            name_end = LOCAL_HEADER.size + name_size
            if not header.startswith(_ZIP64_SIZES, name_end):  # Only our headers hold their record's size.
                break
            last_name = header[LOCAL_HEADER.size : name_end].decode(errors="replace")
            size_offset = name_end + len(_ZIP64_SIZES)
            size = int.from_bytes(header[size_offset : size_offset + 8], "little")
            position = min(position + name_end + extra_size + size, self._size)
        where = f" at {_describe(last_name)}" if last_name else ", or it is not a checkpoint"
        return damaged(self._label, f"it has no readable zip directory, so it was probably cut short{where}")

    def readinto(self, buffer: Any) -> int:
        """Reads as any file does. A read of exactly one unchecked storage, such as torch makes, also checks it.

        A mismatch is not raised here, since torch's C++ reader would swallow the error. `verify` raises it.
        """
        remaining = max(0, self._size - self._position)
        view = memoryview(buffer).cast("B")[:remaining]
        count = len(view)
        if (self._position, count) in self._unchecked:
            self._start_check(self._position, count, view)
            self._blocks.finish()
        else:
            count = self._file.read_into(self._base + self._position, view)
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Moves to a position in the archive, and returns that position."""
        origins = (0, self._position, self._size)  # For SEEK_SET, SEEK_CUR and SEEK_END.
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


def _describe(record_name: str) -> str:
    """Returns how errors refer to a record.

    That is by its tensor's key where the record is named after one, as ours are. `torch.save` only numbers them.
    """
    name = record_name.partition("/")[2]
    key = name.partition(".")[2] if name.startswith("data/") else ""
    return repr(key.removeprefix("state_dict.")) if key else f"the record {name!r}"
