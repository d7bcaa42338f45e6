"""Builds the zip archive of `torch.save` in place, around tensors that already lie in the staging buffer.

A zip archive is a series of records, each after its local header. Then comes the central directory, which has a second
header for each record, and then the end records, which say where that directory is. The storages come first here, so
that their offsets do not depend on the pickle. The pickle and all that follows it make up the tail.

The writer process imports this module, so it must not import torch.
"""

import copy
import re
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple

from lightning_ckpt.formats import FORMAT_VERSION
from lightning_ckpt.formats.checksum import crc32

VERSION_RECORD = ".lightning_ckpt_version"  # Holds the format version, and marks the archives that this package wrote.

# Magic; version needed, flags, method, time, date; CRC-32, compressed size, size; lengths of the name and the extra.
LOCAL_HEADER = struct.Struct("<4s5H3I2H")
LOCAL_MAGIC = b"PK\x03\x04"
# The zip64 field (id, length, size, compressed size), and then the id and the length of torch's padding field.
LOCAL_EXTRA = struct.Struct("<2H2Q2sH")

# Magic; version made by, and the five fields of a local header; CRC-32, compressed size, size; lengths of the name, the
# extra and the comment, disk number, internal attributes; external attributes, offset of the local header.
CENTRAL_HEADER = struct.Struct("<4s6H3I5H2I")
_CENTRAL_MAGIC = b"PK\x01\x02"
# The zip64 field: id, length, size, compressed size, offset of the local header.
CENTRAL_EXTRA = struct.Struct("<2H3Q")

# Magic; length of the rest; version made by, version needed; two disk numbers; the number of records on this disk and
# in all, the central directory's size and its offset.
ZIP64_END = struct.Struct("<4sQ2H2I4Q")
# Magic; disk number; offset of the zip64 end record; number of disks.
_ZIP64_LOCATOR = struct.Struct("<4sIQI")
# Magic; two disk numbers, the number of records on this disk and in all; the central directory's size and its offset;
# length of the comment.
_CLASSIC_END = struct.Struct("<4s4H2IH")

_ZIP64_VERSION = 45  # Zip64 came with version 4.5 of the specification.
_ZIP64_FIELD_ID = 1
_SEE_ZIP64 = 0xFFFFFFFF  # In a 32-bit field, this says that the real value is in the zip64 field.
_COMMON_FIELDS = (_ZIP64_VERSION, 0, 0, 0, 0x21)  # Version needed, no flags, not compressed, midnight, 1980-01-01.
DATA_ALIGNMENT = 64  # As in torch's own writer. Loads with mmap=True rely on it.

# What precedes the checksum in a header is the same for every record.
_LOCAL_START = LOCAL_MAGIC + struct.pack("<5H", *_COMMON_FIELDS)
CENTRAL_START = _CENTRAL_MAGIC + struct.pack("<6H", _ZIP64_VERSION, *_COMMON_FIELDS)
_CHECKSUM_SIZE = 4
_UNSAFE_IN_NAMES = re.compile(r"[^\w.=-]", flags=re.ASCII)


def storage_key(number: int, tensor_key: str) -> str:
    """Returns the key of an archive's nth storage. It includes the tensor's key, so errors can name that tensor."""
    return f"{number}.{shortened_key(tensor_key)}"


def shortened_key(tensor_key: str) -> str:
    """Returns a tensor's key as the name of its record shows it."""
    return _UNSAFE_IN_NAMES.sub("_", tensor_key[-200:])


class _Record(NamedTuple):
    """One record's full name, the offsets of its local header and of its bytes, and the number of those bytes."""

    name: bytes
    header_offset: int
    start: int
    size: int


class ZipLayout:
    """The `FileLayout` of a torch.save archive.

    Every record is zip64, so that small files exercise the same code as huge files. The storages' headers are built
    once, except for their checksums, so that later saves of the same tensors can reuse them.

    Args:
        storages: The (key, size in bytes) of each storage, in the order in which they are to lie in the file.
    """

    block_size = sys.maxsize  # A record has one checksum, however large it is.
    is_inline = True

    def __init__(self, storages: Sequence[tuple[str, int]]) -> None:
        self.sizes = [size for _, size in storages]
        self.offsets: list[int] = []
        self.size = 0
        self.tail_records: Sequence[tuple[str, bytes]] = ()
        # The "rest" of a header is what follows its checksum.
        self._local_rests: list[tuple[int, bytes]] = []  # Each with its header's offset.
        self._central_rests: list[bytes] = []
        local_rest_start = len(_LOCAL_START) + _CHECKSUM_SIZE
        central_rest_start = len(CENTRAL_START) + _CHECKSUM_SIZE
        for key, size in storages:
            record = place_record(f"data/{key}", self.size, size)
            self.offsets.append(record.start)
            self._local_rests.append((record.header_offset, local_header(record, 0)[local_rest_start:]))
            self._central_rests.append(_central_header(record, 0)[central_rest_start:])
            self.size = record.start + size

    def with_records(self, records: Sequence[tuple[str, bytes]]) -> "ZipLayout":
        """Returns a copy whose tail holds these small (name, bytes) records, such as the pickle."""
        file_layout = copy.copy(self)
        file_layout.tail_records = records
        return file_layout

    def headers(self, first: int, checksums: Sequence[list[int]]) -> list[tuple[int, bytes]]:
        """Returns the (offset, bytes) of one local header for each item of `checksums`, from storage `first` on."""
        rests = self._local_rests[first : first + len(checksums)]
        return [
            (offset, _LOCAL_START + _checksum_field(block_checksums) + rest)
            for (offset, rest), block_checksums in zip(rests, checksums, strict=True)
        ]

    def seal(self, checksums: Sequence[list[int]]) -> tuple[bytes, Sequence[int]]:
        """Returns the tail, and no checksums to keep, since the archive holds its own.

        The tail is the small records, the central directory and the end records.
        """
        central_headers = [
            CENTRAL_START + _checksum_field(block_checksums) + rest
            for rest, block_checksums in zip(self._central_rests, checksums, strict=True)
        ]
        records = [
            *self.tail_records,
            ("byteorder", sys.byteorder.encode()),
            ("version", b"3\n"),  # The version of torch's format.
            (VERSION_RECORD, b"%d" % FORMAT_VERSION),
        ]
        record_bytes = bytearray()
        for name, data in records:
            record = place_record(name, self.size + len(record_bytes), len(data))
            checksum = crc32(data)
            record_bytes += local_header(record, checksum) + data
            central_headers.append(_central_header(record, checksum))
        directory = b"".join(central_headers)
        end = end_records(count=len(central_headers), start=self.size + len(record_bytes), size=len(directory))
        return b"".join((record_bytes, directory, end)), ()


def _checksum_field(block_checksums: list[int]) -> bytes:
    """Encodes a record's checksum. A record is one block, or none if it is empty."""
    return (block_checksums[0] if block_checksums else 0).to_bytes(_CHECKSUM_SIZE, "little")


def place_record(name: str, header_offset: int, size: int) -> _Record:
    """Places a record's bytes at the first aligned offset after its local header."""
    full_name = f"archive/{name}".encode()
    header_end = header_offset + LOCAL_HEADER.size + len(full_name) + LOCAL_EXTRA.size
    padding = -header_end % DATA_ALIGNMENT
    return _Record(full_name, header_offset, header_end + padding, size)


def local_header(record: _Record, checksum: int) -> bytes:
    """Returns all that lies between the record's `header_offset` and its `start`, padding included."""
    extra_size = record.start - record.header_offset - LOCAL_HEADER.size - len(record.name)
    padding = extra_size - LOCAL_EXTRA.size
    fixed = LOCAL_HEADER.pack(
        LOCAL_MAGIC, *_COMMON_FIELDS, checksum, _SEE_ZIP64, _SEE_ZIP64, len(record.name), extra_size
    )
    extra = LOCAL_EXTRA.pack(_ZIP64_FIELD_ID, 16, record.size, record.size, b"FB", padding)
    return fixed + record.name + extra + bytes(padding)


def _central_header(record: _Record, checksum: int) -> bytes:
    """Returns the record's entry in the central directory."""
    fixed = CENTRAL_HEADER.pack(
        _CENTRAL_MAGIC,
        _ZIP64_VERSION,
        *_COMMON_FIELDS,
        checksum,
        _SEE_ZIP64,  # Compressed size.
        _SEE_ZIP64,  # Size.
        len(record.name),
        CENTRAL_EXTRA.size,
        0,  # Length of the comment.
        0,  # Disk number.
        0,  # Internal attributes.
        0,  # External attributes.
        _SEE_ZIP64,  # Offset of the local header.
    )
    extra = CENTRAL_EXTRA.pack(_ZIP64_FIELD_ID, 24, record.size, record.size, record.header_offset)
    return fixed + record.name + extra


def end_records(count: int, start: int, size: int) -> bytes:
    """Returns what ends an archive whose central directory lists `count` records, in `size` bytes from `start`."""
    zip64_end = ZIP64_END.pack(b"PK\x06\x06", 44, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, size, start)
    locator = _ZIP64_LOCATOR.pack(b"PK\x06\x07", 0, start + size, 1)
    short_count = min(count, 0xFFFF)
    classic_end = _CLASSIC_END.pack(
        b"PK\x05\x06", 0, 0, short_count, short_count, min(size, _SEE_ZIP64), min(start, _SEE_ZIP64), 0
    )
    return zip64_end + locator + classic_end
