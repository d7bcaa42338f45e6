"""The `CheckpointReader` for a single file, ours or `torch.save`'s."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import torch
from typing_extensions import override

from lightning_ckpt.errors import CheckpointError, damaged
from lightning_ckpt.formats import parsing
from lightning_ckpt.formats.reader import CheckpointReader, KnownFunctions, PartlyReadFile
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.torch_zip.inert_archive import read_archive
from lightning_ckpt.formats.torch_zip.partly_read import PartlyReadArchive
from lightning_ckpt.formats.torch_zip.unpickling import load_around, stays_on_cpu
from lightning_ckpt.storage import StoragePath


class TorchZipReader(CheckpointReader):
    """Reads an archive whose tensors and rank states are all part of its pickle."""

    layout = "file"
    world_size = None
    save_id = None

    def __init__(self, path: StoragePath, archive: CheckedZip) -> None:
        self._path, self._archive = path, archive
        self.written_by_us, self.has_checksums = archive.is_ours, archive.has_checksums

    @property
    @override
    def tensors(self) -> None:
        return None

    @override
    def skeleton(
        self, tensors: Mapping[str, Any], *, map_location: Any, weights_only: bool | None, memory_map: bool
    ) -> Any:
        if memory_map:
            return torch.load(str(self._path), map_location=map_location, weights_only=weights_only, mmap=True)
        if stays_on_cpu(map_location) and self.has_checksums:
            storages = self._archive.read_storages(self._archive.storages)
            with suppress(pickle.UnpicklingError):  # If the pickle is refused, torch.load below gives a better message.
                return load_around(self._archive, storages, map_location=map_location, weights_only=weights_only)
            del storages
        # Torch reads and moves the storages one by one, so that the host never holds them all.
        return self._archive.torch_load(map_location=map_location, weights_only=weights_only)

    @override
    def read_partly(self) -> PartlyReadFile | None:
        return PartlyReadArchive(self._archive) if self.has_checksums else None

    @override
    def inert_skeleton(self, known: KnownFunctions) -> Any:
        if not self._archive.is_zip:
            raise CheckpointError(f"{self._path} has the format of torch before 1.6. Load it, and save it again.")
        with parsing(damaged(self._path, "its pickle cannot be parsed")):
            return read_archive(self._archive, known)

    @override
    def rank_state(self, rank: int | None) -> list[bytes | None]:
        return []

    @override
    def open_overlay(self, rank: int) -> NoReturn:
        raise damaged(self._path, f"it lacks rank {rank}'s own state")

    @override
    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        self._archive.verify(rank, world_size)
