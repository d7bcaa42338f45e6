"""Loads a `torch.save` file as `torch.load` does, around storages that have been read already.

This module relies on private names of `torch.load`.
"""

import os
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.torch_zip.plain_pickle import NotPlainError, load_plain


def stays_on_cpu(map_location: Any) -> bool:
    """Returns whether `torch.load` is sure to put every tensor on the CPU with this `map_location`."""
    if map_location is None:
        return not torch.accelerator.is_available()
    return map_location in ("cpu", torch.device("cpu"))


def load_around(
    archive: CheckedZip,
    storages: Mapping[str, torch.UntypedStorage],
    *,
    map_location: Any,
    weights_only: bool | None,
    stays_put: Callable[[torch.UntypedStorage], bool] = lambda storage: False,
) -> Any:
    """Unpickles the archive's state around storages that have been read already.

    If this raises an `UnpicklingError`, the caller should pass the archive to `torch.load`, which loads or refuses it.

    Args:
        archive: The open file.
        storages: Its storages, by the names of their records.
        map_location: As for `torch.load`.
        weights_only: As for `torch.load`.
        stays_put: Returns True for a storage to which `map_location` must not be applied.
    """
    if stays_on_cpu(map_location):
        map_location = "cpu"
        if "byteorder" in archive.records and archive.content_of("byteorder") == sys.byteorder.encode():
            with suppress(NotPlainError):
                return load_plain(archive.content_of("data.pkl"), storages)
    else:
        relocate = torch.serialization._get_restore_location(map_location)

        def map_location(storage: torch.UntypedStorage, location: str) -> Any:
            return storage if stays_put(storage) else relocate(storage, location)

    pickle_module: Any = torch._weights_only_unpickler if _is_weights_only(weights_only) else pickle
    with archive.loading() as stream:
        reader: Any = torch.PyTorchFileReader(stream)
        preloaded = _PreloadedStorages(archive, storages)
        return torch.serialization._load(
            reader, map_location, pickle_module, overall_storage=preloaded, encoding="utf-8"
        )


def _is_weights_only(weights_only: bool | None) -> bool:
    """Returns the effective `weights_only`, after the two environment variables with which users override it."""
    forces_it, forces_default_off = (
        os.getenv(f"TORCH_FORCE_{name}_LOAD", "").lower() in ("1", "y", "yes", "true")
        for name in ("WEIGHTS_ONLY", "NO_WEIGHTS_ONLY")
    )
    return forces_it or (not forces_default_off if weights_only is None else weights_only)


class _PreloadedStorages:
    """Stands for the mapped file of which `torch.load(mmap=True)` takes a slice for each storage."""

    def __init__(self, archive: CheckedZip, storages: Mapping[str, torch.UntypedStorage]) -> None:
        self._storages = {archive.records[name][:2]: storage for name, storage in storages.items()}

    def __getitem__(self, span: slice) -> torch.UntypedStorage:
        if (storage := self._storages.get((span.start, span.stop - span.start))) is None:
            raise pickle.UnpicklingError("a storage has not been read, such as a compressed one")
        return storage
