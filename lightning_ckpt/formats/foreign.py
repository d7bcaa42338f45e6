"""The base class of the readers for other libraries' formats, in which each tensor is read separately."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from typing_extensions import override

from lightning_ckpt.errors import damaged
from lightning_ckpt.formats.reader import CheckpointReader, KnownFunctions, TensorIndex
from lightning_ckpt.shard import Shape, Shard, StoredTensor, TensorInfo
from lightning_ckpt.storage import StoragePath


class ForeignReader(CheckpointReader, TensorIndex):
    """Reads a format that stores no per-rank state.

    A subclass lists the tensors, and builds the state around them. Reads are synchronous, so `start_reading` has
    finished when it returns.
    """

    written_by_us = False
    world_size = None
    save_id = None

    def __init__(self, path: StoragePath, infos: Iterable[TensorInfo], stored: Mapping[str, StoredTensor]) -> None:
        self._path, self._stored = path, stored
        self.infos = {info.key: info for info in infos}

    @property
    @override
    def tensors(self) -> TensorIndex:
        return self

    @override
    def stored(self, key: str) -> StoredTensor:
        return self._stored[key]

    @override
    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    @override
    def start_whole(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        return {key: self._stored[key].whole() for key in keys}

    @override
    def start_reading(self, key: str, shards: Sequence[Shard]) -> None:
        self._stored[key].read(shards)

    @override
    def finish_reading(self) -> None:
        """Does nothing, since each read has ended when it returns."""

    @abstractmethod
    @override
    def inert_skeleton(self, known: KnownFunctions) -> Any: ...

    @override
    def rank_state(self, rank: int | None) -> list[bytes | None]:
        return []

    @override
    def open_overlay(self, rank: int) -> NoReturn:
        raise damaged(self._path, f"it lacks rank {rank}'s own state")
