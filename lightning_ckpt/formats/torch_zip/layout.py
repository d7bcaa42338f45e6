"""The file layout: torch.save's zip archive, built in place around tensors that are already in a buffer."""

import copy
import re
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple

from lightning_ckpt.formats import FORMAT_VERSION
from lightning_ckpt.formats.checksum import crc32

VERSION_RECORD = ".lightning_ckpt_version"
LOCAL_HEADER = struct.Struct("<4s5H3I2H")
LOCAL_MAGIC = b"PK\x03\x04"

_CENTRAL_HEADER = struct.Struct("<4s6H3I5H2I")
_LOCAL_EXTRA = struct.Struct("<2H2Q2sH")  # zip64 sizes, then the start of torch's padding field
_CENTRAL_EXTRA = struct.Struct("<2H3Q")
_END = struct.Struct("<4sQ2H2I4Q" + "4sIQI" + "4s4H2IH")  # the zip64 end record, its locator, the classic end record
_ZIP64 = 45
_SEE_ZIP64 = 0xFFFFFFFF
_COMMON_FIELDS = (_ZIP64, 0, 0, 0, 0x21)  # version needed, no flags, stored, midnight, 1980-01-01
_LOCAL_START = LOCAL_MAGIC + struct.pack("<5H", *_COMMON_FIELDS)  # up to the checksum
_CENTRAL_START = b"PK\x01\x02" + struct.pack("<6H", _ZIP64, *_COMMON_FIELDS)
_DATA_ALIGNMENT = 64  # torch's, which mmap loads rely on


def storage_key(number: int, tensor_key: str) -> str:
    """Names a storage after its tensor, so that damage can be named without unpickling."""
    return f"{number}." + re.sub(r"[^\w.=-]", "_", tensor_key[-200:], flags=re.ASCII)


class _Record(NamedTuple):
    name: bytes
    header: int
    start: int
    size: int


class ZipLayout:
    """Where each storage lies in the file. Every record is zip64, so small files test the code for huge ones."""

    block_size = sys.maxsize  # a record has one checksum
    is_inline = True

    def __init__(self, storages: Sequence[tuple[str, int]]) -> None:
        self.sizes, self.offsets, self.size = [size for _, size in storages], [], 0
        self._tail: Sequence[tuple[str, bytes]] = ()
        self._locals: list[tuple[int, bytes]] = []  # each header's offset, and what follows its checksum
        self._centrals: list[bytes] = []
        for key, size in storages:
            record = _place(f"data/{key}", self.size, size)
            self.offsets.append(record.start)
            self._locals.append((record.header, _local_header(record, 0)[len(_LOCAL_START) + 4 :]))
            self._centrals.append(_central_header(record, 0)[len(_CENTRAL_START) + 4 :])
            self.size = record.start + size

    def with_records(self, records: Sequence[tuple[str, bytes]]) -> "ZipLayout":
        """With the small records that end it, the pickle among them."""
        file_layout = copy.copy(self)
        file_layout._tail = records
        return file_layout

    def headers(self, first: int, checksums: Sequence[list[int]]) -> list[tuple[int, bytes]]:
        rests = self._locals[first : first + len(checksums)]
        return [(at, _LOCAL_START + _crc(own) + rest) for (at, rest), own in zip(rests, checksums, strict=True)]

    def seal(self, checksums: Sequence[list[int]]) -> tuple[bytes, Sequence[int]]:
        directory = [_CENTRAL_START + _crc(own) + rest for rest, own in zip(self._centrals, checksums, strict=True)]
        tail = bytearray()
        versions = ("byteorder", sys.byteorder.encode()), ("version", b"3\n"), (VERSION_RECORD, b"%d" % FORMAT_VERSION)
        for name, data in (*self._tail, *versions):
            record, checksum = _place(name, self.size + len(tail), len(data)), crc32(data)
            tail += _local_header(record, checksum) + data
            directory.append(_central_header(record, checksum))
        listing = b"".join(directory)
        return b"".join((tail, listing, _end(len(directory), self.size + len(tail), len(listing)))), ()


def _crc(blocks: list[int]) -> bytes:
    return (blocks[0] if blocks else 0).to_bytes(4, "little")


def _place(name: str, header: int, size: int) -> _Record:
    encoded = f"archive/{name}".encode()
    start = header + LOCAL_HEADER.size + len(encoded) + _LOCAL_EXTRA.size
    return _Record(encoded, header, start + -start % _DATA_ALIGNMENT, size)


def _local_header(record: _Record, checksum: int) -> bytes:
    extra_size = record.start - record.header - LOCAL_HEADER.size - len(record.name)
    padding = extra_size - _LOCAL_EXTRA.size
    fixed = LOCAL_HEADER.pack(
        LOCAL_MAGIC, *_COMMON_FIELDS, checksum, _SEE_ZIP64, _SEE_ZIP64, len(record.name), extra_size
    )
    return fixed + record.name + _LOCAL_EXTRA.pack(1, 16, record.size, record.size, b"FB", padding) + bytes(padding)


def _central_header(record: _Record, checksum: int) -> bytes:
    lengths = (_SEE_ZIP64, _SEE_ZIP64, len(record.name), _CENTRAL_EXTRA.size, 0)
    fixed = _CENTRAL_HEADER.pack(b"PK\x01\x02", _ZIP64, *_COMMON_FIELDS, checksum, *lengths, 0, 0, 0, _SEE_ZIP64)
    return fixed + record.name + _CENTRAL_EXTRA.pack(1, 24, record.size, record.size, record.header)


def _end(count: int, start: int, size: int) -> bytes:
    short_count = min(count, 0xFFFF)
    return _END.pack(
        *(b"PK\x06\x06", 44, _ZIP64, _ZIP64, 0, 0, count, count, size, start),
        *(b"PK\x06\x07", 0, start + size, 1),
        *(b"PK\x05\x06", 0, 0, short_count, short_count, min(size, _SEE_ZIP64), min(start, _SEE_ZIP64), 0),
    )
