"""Reads one of our files but for some records, which are checked and read later, or never."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from typing_extensions import override

from lightning_ckpt.formats.blanks import Blanks
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.reader import PartlyReadFile
from lightning_ckpt.formats.skeleton import load_around
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.shard import Shard


class PartlyReadArchive(PartlyReadFile):
    """Making one reads every storage that is not to be left unread."""

    def __init__(self, archive: CheckedZip, is_left_unread: Callable[[str, int], bool]) -> None:
        self._archive = archive
        self._unread = {
            record: (start, size)
            for record, (start, size) in archive.unchecked_storages().items()
            if size and is_left_unread(record.partition(".")[2], size)
        }
        self.largest_unread = max((size for _, size in self._unread.values()), default=0)
        self._storages = archive.read_storages(excluded=set(self._unread.values()))

    @override
    def skeleton(self, blanks: Blanks | None, *, map_location: Any, weights_only: bool | None) -> Any:
        if blanks is None:
            with self._archive.loading() as stream:
                return load_around(stream, self._storages | self._archive.read_storages(), weights_only, map_location)
        storages = self._storages | {span: blanks.storage(record, span[1]) for record, span in self._unread.items()}
        relocate = torch.serialization._get_restore_location(map_location)

        def relocate_unless_blank(storage: torch.UntypedStorage, location: str) -> Any:
            return storage if blanks.is_blank(storage) else relocate(storage, location)

        with self._archive.loading(checks_the_rest=False) as stream:
            return load_around(stream, storages, weights_only, relocate_unless_blank)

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
