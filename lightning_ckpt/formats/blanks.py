"""Provides blanks: placeholder storages that stand in for unread tensors while a skeleton is unpickled."""

import mmap

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_ckpt.storage.local.page_cache import resident_share


class Blanks:
    """Hands out blank storages, and reports afterwards whether the unpickled state has needed any of them.

    A tensor's key names only the first place in the state where the tensor was found. A pickled object elsewhere may
    hold the same tensor, or may copy it while being unpickled, and the real values are then needed after all. To detect
    such a copy, all blanks share one mapping of untouched memory. The mapping uses no physical memory until something
    reads it, so a resident page shows that a blank has been read.

    Args:
        largest: The size in bytes of the largest blank.
    """

    def __init__(self, largest: int) -> None:
        self._mapping = mmap.mmap(-1, max(largest, 1), flags=mmap.MAP_PRIVATE)
        self._memory = torch.frombuffer(self._mapping, dtype=torch.uint8).untyped_storage()
        self._sources: dict[StorageWeakRef, str] = {}

    def storage(self, source: str, size: int) -> torch.UntypedStorage:
        """Returns a blank of `size` bytes that stands in for the stored bytes named `source`."""
        blank: torch.UntypedStorage = self._memory[:size]
        self._sources[StorageWeakRef(blank)] = source
        return blank

    def is_blank(self, storage: torch.UntypedStorage) -> bool:
        """Returns whether the storage is a blank that this object has handed out."""
        return StorageWeakRef(storage) in self._sources

    def source_of(self, tensor: torch.Tensor) -> str | None:
        """Returns the name of the stored bytes that a plain tensor stands in for, or None if it is not over a blank."""
        return self._sources.get(StorageWeakRef(tensor.untyped_storage()))

    @staticmethod
    def is_all_of_one(tensor: torch.Tensor) -> bool:
        """Returns whether a tensor over a blank covers exactly the whole blank, in row-major order."""
        is_as_large = tensor.nbytes == tensor.untyped_storage().nbytes()
        return is_as_large and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())

    def are_unused(self) -> bool:
        """Returns whether no blank has been read, and no blank is still referenced."""
        return resident_share(self._mapping) == 0 and all(blank.expired() for blank in self._sources)
