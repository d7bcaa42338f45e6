"""Checked reading of torch.save's zip archives, ours and Lightning's alike."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import torch

from lightning_ckpt.errors import CorruptCheckpointError, damaged
from lightning_ckpt.formats import FORMAT_VERSION, newer_version, parsing
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.checksum import bytes_of, joined
from lightning_ckpt.formats.torch_zip.layout import LOCAL_HEADER, LOCAL_MAGIC, VERSION_RECORD
from lightning_ckpt.storage import Reader

_PRE_ZIP_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # opens what torch wrote before 1.6
_DIRECTORY_BIT = 0x10
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError)


class CheckedZip(io.RawIOBase):
    """A file object for torch.load that checks each storage as torch reads it, so the bytes are read only once.

    It spans `size` bytes of the file from `base`. `label` names it in errors.
    """

    def __init__(self, label: str, file: Reader, blocks: BlockReader, base: int = 0, size: int | None = None) -> None:
        self._label, self._file, self._blocks = label, file, blocks
        self._base, self._size, self._position = base, file.size if size is None else size, 0
        self._unchecked: dict[tuple[int, int], zipfile.ZipInfo] = {}  # by start and size
        self._records: dict[str, tuple[int, zipfile.ZipInfo]] = {}  # by name, with their starts
        self._damage: CorruptCheckpointError | None = None
        self.is_ours = False
        self.is_zip = self.has_checksums = _PRE_ZIP_MAGIC not in file.read(base, 32)
        if self.is_zip:
            self._read_directory()
        self.seek(0)

    @contextmanager
    def loading(self) -> Iterator[IO[bytes]]:
        """Yield the stream to load from. Damage is raised on leaving, ahead of any error that it caused."""
        try:
            yield cast(IO[bytes], self)
        except Exception:
            if self._damage is None:
                raise
        self.verify()

    def read_storages(self) -> dict[tuple[int, int], torch.UntypedStorage]:
        """All at once, which is several times as fast as torch's one by one. By start and size."""
        storages = {place: self._blocks.allocate(place[1]) for place in self._unchecked}
        try:
            for (start, size), storage in storages.items():
                self._check(start, size, bytes_of(storage))
        finally:
            self.verify()
        return storages

    def record_size(self, name: str) -> int:
        return self._records[name][1].file_size

    def read_record(self, name: str, offset: int, into: memoryview) -> None:
        """A part of a record has no checksum of its own, so the first read of one checks the whole."""
        start, record = self._records[name]
        is_whole = len(into) == record.file_size
        if record.compress_type != zipfile.ZIP_STORED:
            into[:] = zipfile.ZipFile(self).read(record)[offset : offset + len(into)]
            return
        if self.has_checksums and (is_whole or (start, record.file_size) in self._unchecked):
            self._unchecked[start, record.file_size] = record
            self._check(start, record.file_size, into if is_whole else None)
            self._raise_damage()
        if not (is_whole and self.has_checksums):
            self._file.read_into(self._base + start + offset, into)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the storages that have not been read yet."""
        for start, size in list(self._unchecked)[rank::ranks]:
            if self._damage is None:
                self._check(start, size, None)
        self._raise_damage()

    def _raise_damage(self) -> None:
        self._blocks.finish()
        if self._damage is not None:
            raise self._damage

    def _read_directory(self) -> None:
        try:
            archive = zipfile.ZipFile(self)
        except _UNREADABLE as error:
            raise self._without_directory() from error
        records = sorted(archive.infolist(), key=lambda record: record.header_offset)
        # torch.serialization.set_crc32_options(False) leaves every checksum zero.
        self.has_checksums = any(record.CRC for record in records) or not records
        if not any(record.filename.endswith("/data.pkl") for record in records):
            raise damaged(self._label, "its zip directory does not list data.pkl")
        self.is_ours = any(record.filename.endswith(VERSION_RECORD) for record in records)
        self._file.prefetch(self._base + record.header_offset for record in records)
        limits = [record.header_offset for record in records[1:]] + [archive.start_dir]
        for record, limit in zip(records, limits, strict=True):
            start, name = self._locate(record, min(limit, self._size)), record.filename.partition("/")[2]
            self._records[name] = start, record
            if not self.has_checksums:
                continue
            if name.startswith("data/") and record.compress_type == zipfile.ZIP_STORED:
                self._unchecked[start, record.file_size] = record
                continue
            try:  # the pickle must be checked before torch runs it
                content = archive.read(record)
            except (*_UNREADABLE, OSError) as error:
                raise damaged(self._label, f"checksum mismatch in {_describe(record.filename)}") from error
            if len(content) != record.file_size:  # torch would allocate what the header claims
                raise damaged(self._label, f"the zip headers of {_describe(record.filename)} are broken")
            with parsing(damaged(self._label, f"{VERSION_RECORD} cannot be parsed")):
                if name == VERSION_RECORD and int(content) > FORMAT_VERSION:
                    raise newer_version(self._label, int(content))
        self._check_that_torch_agrees(len(records))

    def _check_that_torch_agrees(self, record_count: int) -> None:
        """Torch has a zip parser of its own, which minds fields that zipfile ignores."""
        self.seek(0)
        try:
            agrees = len(torch.PyTorchFileReader(cast(IO[bytes], self)).get_all_records()) == record_count
        except _UNREADABLE as error:
            raise damaged(self._label, "torch cannot read its zip directory") from error
        if not agrees:
            raise damaged(self._label, "its zip directory has lost entries")

    def _locate(self, record: zipfile.ZipInfo, limit: int) -> int:
        """Where the record's bytes start. No checksum covers the headers, so their two copies must agree."""
        name = record.orig_filename.encode("utf-8" if record.flag_bits & 0x800 else "cp437")
        if 0 <= record.header_offset <= limit - LOCAL_HEADER.size - len(name):
            header = self._file.read(self._base + record.header_offset, LOCAL_HEADER.size + len(name))
            magic, _, flags, method, *_, name_size, extra_size = LOCAL_HEADER.unpack_from(header)
            start: int = record.header_offset + len(header) + extra_size
            if (
                (magic, flags, method, name_size) == (LOCAL_MAGIC, record.flag_bits, record.compress_type, len(name))
                and header.endswith(name)
                and start + record.compress_size <= limit
                and (method != zipfile.ZIP_STORED or record.compress_size == record.file_size)
                and not (record.file_size and record.external_attr & _DIRECTORY_BIT)  # torch would read nothing
            ):
                return start
        raise damaged(self._label, f"the zip headers of {_describe(record.filename)} are broken")

    def _without_directory(self) -> CorruptCheckpointError:
        """Follow the headers from the front to find the tensor at which the file was cut."""
        position, last = 0, None
        while (header := self._file.read(self._base + position, 1024)).startswith(LOCAL_MAGIC):
            name_size, extra_size = LOCAL_HEADER.unpack_from(header.ljust(LOCAL_HEADER.size))[-2:]
            name_end = LOCAL_HEADER.size + name_size
            if header[name_end : name_end + 4] != b"\x01\x00\x10\x00":  # only our headers hold their record's size
                break
            last = header[LOCAL_HEADER.size : name_end].decode(errors="replace")
            size = int.from_bytes(header[name_end + 4 : name_end + 12], "little")
            position = min(position + name_end + extra_size + size, self._size)
        where = f" at {_describe(last)}" if last else ", or it is not a checkpoint"
        return damaged(self._label, f"it has no readable zip directory, so it was probably cut short{where}")

    def _check(self, start: int, size: int, into: memoryview | None) -> None:
        record = self._unchecked.pop((start, size))

        def check(checksums: list[int]) -> None:
            if joined(checksums, size) != record.CRC:
                self._damage = self._damage or damaged(
                    self._label, f"checksum mismatch in {_describe(record.filename)}"
                )

        self._blocks.start(self._file, self._base + start, size, into, check)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        count = len(view)
        if (self._position, count) in self._unchecked:
            self._check(self._position, count, view)  # does not raise, since torch's C++ reader would swallow it
            self._blocks.finish()
        else:
            count = self._file.read_into(self._base + self._position, view)
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _describe(record_name: str) -> str:
    """The tensor's key where the record is named after it, as ours are. torch.save only numbers them."""
    name = record_name.partition("/")[2]
    key = name.partition(".")[2] if name.startswith("data/") else ""
    return repr(key.removeprefix("state_dict.")) if key else f"the record {name!r}"
