"""Lists the records of a `torch.save` archive. No checksum covers a zip's headers, so they are cross-checked."""

import re
import zipfile
import zlib
from typing import IO, NamedTuple

import torch

from lightning_ckpt.errors import CorruptCheckpointError, damaged
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.formats.torch_zip import layout
from lightning_ckpt.formats.torch_zip.layout import LOCAL_HEADER, LOCAL_MAGIC, VERSION_RECORD
from lightning_ckpt.formats.unreadable import refuse_other_zip
from lightning_ckpt.storage import Reader

# What zipfile and torch raise for a malformed archive.
UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError)

_DIRECTORY_BIT = 0x10  # In a record's external attributes.
_UTF8_NAME_BIT = 0x800  # In a record's flags.
_ZIP64_SIZES = b"\x01\x00\x10\x00"  # The id and the length of the zip64 field that follows the name in our headers.
# One of our central headers. Its groups are the checksum, the name's length, the name, the size and the offset.
_OUR_CENTRAL_HEADER = re.compile(
    re.escape(layout.CENTRAL_START)
    + rb"(.{4})\xff{8}(..)\x1c\x00\x00{10}\xff{4}archive/([\w.=/-]+)\x01\x00\x18\x00(.{8})\4(.{8})",
    re.DOTALL,
)
_TOP = "archive/"


class Record(NamedTuple):
    """One record of an archive.

    Attributes:
        start: Where its bytes start.
        size: The number of its bytes, after any decompression.
        checksum: The CRC-32 of those bytes.
        compressed_as: The record's full name if it is compressed, for zipfile to read it by.
    """

    start: int
    size: int
    checksum: int
    compressed_as: str | None = None


class OwnDirectory(NamedTuple):
    """The records of an archive that is exactly as this package lays one out.

    Attributes:
        records: All records, by their names below the archive's top directory.
        tail_start: The offset of the header of the first record that is not a storage.
        tail: All bytes from there on. The records among them have been checked.
    """

    records: dict[str, Record]
    tail_start: int
    tail: bytes


def read_own_directory(file: Reader) -> OwnDirectory | None:
    """Lists an archive that this package wrote, in a few reads. It returns None for any other or damaged archive.

    Our records follow each other by a fixed rule, so the local headers of the storages need not be read. With thousands
    of tensors, reading them would take longer than the rest of a load.
    """
    end_size = len(layout.end_records(0, 0, 0))
    if len(end := file.read(max(0, file.size - end_size), end_size)) < end_size:
        return None
    *_, count, size, start = layout.ZIP64_END.unpack_from(end)
    if start + size + end_size != file.size or end != layout.end_records(count, start, size):
        return None
    directory = file.read(start, size)
    records: dict[str, Record] = {}
    tail_headers: dict[str, int] = {}
    position, parsed_size, number = 0, 0, int.from_bytes
    local_size = LOCAL_HEADER.size + len(_TOP) + layout.LOCAL_EXTRA.size
    central_size = layout.CENTRAL_HEADER.size + len(_TOP) + layout.CENTRAL_EXTRA.size
    for checksum, name_size, name, record_size, offset in _OUR_CENTRAL_HEADER.findall(directory):
        if number(offset, "little") != position or number(name_size, "little") != len(_TOP) + len(name):
            return None
        parsed_size += central_size + len(name)
        if not (name := name.decode()).startswith("data/"):
            tail_headers[name] = position
        position += local_size + len(name)
        position += -position % layout.DATA_ALIGNMENT
        records[name] = record = Record(position, number(record_size, "little"), number(checksum, "little"))
        position += record.size
    is_complete = VERSION_RECORD in records and "data.pkl" in records
    if not is_complete or (len(records), parsed_size, position) != (count, size, start):
        return None
    tail_start = min(tail_headers.values())
    tail = file.read(tail_start, start - tail_start) + directory + end
    for name, offset in tail_headers.items():
        record = records[name]
        header = layout.local_header(layout.place_record(name, offset, record.size), record.checksum)
        content = memoryview(tail)[record.start - tail_start :][: record.size]
        if not tail.startswith(header, offset - tail_start) or crc32(content) != record.checksum:
            return None
    return OwnDirectory(records, tail_start, tail)


def read_any_directory(label: str, file: Reader, stream: IO[bytes]) -> dict[str, Record]:
    """Lists any archive, and raises unless the two headers of each record agree. `stream` reads the same file."""
    try:
        archive = zipfile.ZipFile(stream)
    except UNREADABLE as error:
        raise _missing_directory_error(label, file) from error
    entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
    if not any(entry.filename.endswith("/data.pkl") for entry in entries):
        refuse_other_zip(label, archive.namelist())
        raise damaged(label, "its zip directory does not list data.pkl")
    file.prefetch(entry.header_offset for entry in entries)
    # A record must end before the next one's header, and the last one before the zip directory.
    limits = [entry.header_offset for entry in entries[1:]] + [archive.start_dir]
    has_checksums, records = any(entry.CRC for entry in entries), {}
    for entry, limit in zip(entries, limits, strict=True):
        name, is_stored = entry.filename.partition("/")[2], entry.compress_type == zipfile.ZIP_STORED
        if (start := _find_start(file, entry, min(limit, file.size))) is None:
            raise damaged(label, f"the zip headers of {describe(name)} are broken")
        records[name] = Record(start, entry.file_size, entry.CRC, None if is_stored else entry.filename)
        if has_checksums and not (is_stored and name.startswith("data/")):
            _check_content(label, archive, entry, name)  # The pickle must be checked before torch runs it.
    _check_that_torch_agrees(label, stream, len(entries))
    return records


def describe(name: str) -> str:
    """Returns how errors refer to a record.

    Our records are named after their tensors, so the tensor's key is used. `torch.save` only numbers its records.
    """
    key = name.partition(".")[2] if name.startswith("data/") else ""
    return repr(key.removeprefix("state_dict.")) if key else f"the record {name!r}"


def _check_content(label: str, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, name: str) -> None:
    try:
        content = archive.read(entry)
    except (*UNREADABLE, OSError) as error:
        raise damaged(label, f"checksum mismatch in {describe(name)}") from error
    if len(content) != entry.file_size:  # Torch would allocate what the header claims.
        raise damaged(label, f"the zip headers of {describe(name)} are broken")


def _check_that_torch_agrees(label: str, stream: IO[bytes], record_count: int) -> None:
    """Raises unless torch finds `record_count` records too. Torch's zip parser uses fields that zipfile ignores."""
    stream.seek(0)
    try:
        torch_count = len(torch.PyTorchFileReader(stream).get_all_records())
    except UNREADABLE as error:
        raise damaged(label, "torch cannot read its zip directory") from error
    if torch_count != record_count:
        raise damaged(label, "its zip directory has lost entries")


def _find_start(file: Reader, entry: zipfile.ZipInfo, limit: int) -> int | None:
    """Returns where a record's bytes start, or None if its two headers disagree or it reaches past `limit`."""
    name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME_BIT else "cp437")
    header_size = LOCAL_HEADER.size + len(name)
    if not 0 <= entry.header_offset <= limit - header_size:
        return None
    header = file.read(entry.header_offset, header_size)
    magic, _, flags, method, *_, name_size, extra_size = LOCAL_HEADER.unpack_from(header)
    start: int = entry.header_offset + len(header) + extra_size
    headers_agree = (
        magic == LOCAL_MAGIC
        and flags == entry.flag_bits
        and method == entry.compress_type
        and name_size == len(name)
        and header.endswith(name)
    )
    fits = start + entry.compress_size <= limit
    sizes_agree = method != zipfile.ZIP_STORED or entry.compress_size == entry.file_size
    # Torch would read nothing for a record that is marked as a directory.
    is_hidden = entry.file_size and entry.external_attr & _DIRECTORY_BIT
    return start if headers_agree and fits and sizes_agree and not is_hidden else None


def _missing_directory_error(label: str, file: Reader) -> CorruptCheckpointError:
    """Follows the local headers from the front, so that the error can name the tensor at which the file was cut."""
    position = 0
    last_name = None
    while (header := file.read(position, 1024)).startswith(LOCAL_MAGIC):
        *_, name_size, extra_size = LOCAL_HEADER.unpack_from(header.ljust(LOCAL_HEADER.size))
        name_end = LOCAL_HEADER.size + name_size
        if not header.startswith(_ZIP64_SIZES, name_end):  # Only our headers hold their record's size.
            break
        last_name = header[LOCAL_HEADER.size : name_end].decode(errors="replace").partition("/")[2]
        size_offset = name_end + len(_ZIP64_SIZES)
        size = int.from_bytes(header[size_offset : size_offset + 8], "little")
        position = min(position + name_end + extra_size + size, file.size)
    where = f" at {describe(last_name)}" if last_name else ", or it is not a checkpoint"
    return damaged(label, f"it has no readable zip directory, so it was probably cut short{where}")
