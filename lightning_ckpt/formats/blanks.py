"""Storages that stand for unread tensors while a skeleton is unpickled."""

import mmap

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_ckpt.storage.local.page_cache import resident_share


class Blanks:
    """Hands out blank storages, and tells afterwards whether the state has needed any of them.

    A tensor's key names only the first place at which it was found. Some pickled object may hold it too, or copy it as
    it is unpickled. All blanks lie over one mapping of untouched memory, which costs nothing and shows such a read.

    Args:
        largest: The size in bytes of the largest blank.
    """

    def __init__(self, largest: int) -> None:
        self._mapping = mmap.mmap(-1, max(largest, 1), flags=mmap.MAP_PRIVATE)
        self._memory = torch.frombuffer(self._mapping, dtype=torch.uint8).untyped_storage()
        self._sources: dict[StorageWeakRef, str] = {}

    def storage(self, source: str, size: int) -> torch.UntypedStorage:
        """Returns a blank for the stored bytes that have this name."""
        blank: torch.UntypedStorage = self._memory[:size]
        self._sources[StorageWeakRef(blank)] = source
        return blank

    def is_blank(self, storage: torch.UntypedStorage) -> bool:
        """Returns whether the storage is one of these."""
        return StorageWeakRef(storage) in self._sources

    def source_of(self, tensor: torch.Tensor) -> str | None:
        """Returns the name of the bytes that a plain tensor stands for, if it lies over a blank."""
        return self._sources.get(StorageWeakRef(tensor.untyped_storage()))

    @staticmethod
    def is_all_of_one(tensor: torch.Tensor) -> bool:
        """Returns whether such a tensor's values are exactly its blank's bytes, in row-major order."""
        is_as_large = tensor.nbytes == tensor.untyped_storage().nbytes()
        return is_as_large and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())

    def are_unused(self) -> bool:
        """Returns whether nothing has read a blank, and nothing refers to one any longer."""
        return resident_share(self._mapping) == 0 and all(blank.expired() for blank in self._sources)
