"""Reads a single file except for some records, which are checked and read later, in part, or never."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from typing_extensions import override

from lightning_ckpt.formats.blanks import Blanks
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.reader import PartlyReadFile, RowSource
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.torch_zip.inert_archive import record_of
from lightning_ckpt.formats.torch_zip.rows import RecordRows
from lightning_ckpt.formats.torch_zip.unpickling import load_around
from lightning_ckpt.shard import Shape, Shard, StoredTensor


class PartlyReadArchive(PartlyReadFile):
    """The `PartlyReadFile` of an archive. It keeps the storages that it has read, for a second unpickling."""

    def __init__(self, archive: CheckedZip) -> None:
        self._archive = archive
        self._storages: dict[str, torch.UntypedStorage] = {}
        self.sizes = {name: record.size for name, record in archive.storages.items() if record.size}

    @override
    def record_of(self, tensor: StoredTensor) -> tuple[str, bool]:
        # The tensor may belong to an archive that is nested in this one, and whose records have the same names.
        return record_of(tensor) if getattr(tensor.source, "archive", None) is self._archive else ("", False)

    @override
    def read_all_except(self, unread: Set[str]) -> None:
        wanted = [name for name in self._archive.storages if name not in unread and name not in self._storages]
        self._storages |= self._archive.read_storages(wanted)

    @override
    def skeleton(self, blanks: Blanks, *, map_location: Any, weights_only: bool | None) -> Any:
        unread = {name: blanks.storage(name, size) for name, size in self.sizes.items() if name not in self._storages}
        return load_around(
            self._archive,
            self._storages | unread,
            map_location=map_location,
            weights_only=weights_only,
            stays_put=blanks.is_blank,
        )

    @override
    def rows(self, shapes: Mapping[str, Shape]) -> RowSource:
        return RecordRows(self._archive, shapes)

    @override
    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return self._archive.blocks.empty(shape, dtype)

    @override
    def start_checking(self, key: str, shards: Sequence[Shard]) -> None:
        self._archive.start_record(key, None)

    @override
    def start_reading(self, key: str, shards: Sequence[Shard]) -> None:
        (whole,) = shards
        self._archive.start_record(key, bytes_of(whole.values))

    @override
    def finish_reading(self) -> None:
        self._archive.finish_checks()
