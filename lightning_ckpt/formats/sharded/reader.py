"""The `CheckpointReader` for a shard directory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch
from typing_extensions import override

from lightning_ckpt.errors import damaged
from lightning_ckpt.formats import parsing
from lightning_ckpt.formats.reader import CheckpointReader, KnownFunctions, TensorIndex
from lightning_ckpt.formats.sharded.directory import ShardDirectory
from lightning_ckpt.formats.skeleton import filled, stored_tensor
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.torch_zip.reader import TorchZipReader
from lightning_ckpt.shard import Shape, Shard, StoredTensor
from lightning_ckpt.storage import StoragePath, memory

_STORED_TENSOR = f"{stored_tensor.__module__}.{stored_tensor.__name__}"


class ShardedReader(CheckpointReader, TensorIndex):
    """Reads a directory whose skeleton is a small `torch.save` file that refers to each tensor by its key."""

    layout = "shards"
    written_by_us = True
    has_checksums = True

    def __init__(self, path: StoragePath, directory: ShardDirectory) -> None:
        self._path, self._directory = path, directory
        self.world_size, self.save_id = directory.manifest.world_size, directory.manifest.save_id
        self.infos = {key: entry.info for key, entry in directory.entries.items()}

    @property
    @override
    def tensors(self) -> TensorIndex:
        return self

    @override
    def stored(self, key: str) -> StoredTensor:
        info = self.infos[key]
        self._directory.check_size(key)
        return StoredTensor(self._directory, info.same_as or key, info.dtype, info.shape)

    @override
    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return self._directory.blocks.empty(shape, dtype)

    @override
    def start_whole(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        return self._directory.start_whole(keys)

    @override
    def start_checking(self, key: str, shards: Sequence[Shard]) -> None:
        self._directory.start_checking(key, shards)

    @override
    def start_reading(self, key: str, shards: Sequence[Shard]) -> None:
        self._directory.start_reading(key, shards)

    @override
    def finish_reading(self) -> None:
        self._directory.blocks.finish()

    @override
    def skeleton(
        self, tensors: Mapping[str, Any], *, map_location: Any, weights_only: bool | None, memory_map: bool
    ) -> Any:
        with filled(tensors):
            state = self._skeleton().skeleton(
                {}, map_location=map_location, weights_only=weights_only, memory_map=False
            )
        self._add_scattered(state, {key: tensors[key] for key, info in self.infos.items() if info.scattered})
        return state

    @override
    def inert_skeleton(self, known: KnownFunctions) -> Any:
        def tensor(key: str, requires_grad: bool = False, is_parameter: bool = False) -> StoredTensor:
            info = self.infos[key]
            return replace(
                self.stored(key),
                stride=info.stride,
                requires_grad=requires_grad,
                is_parameter=is_parameter,
                quantized=info.quantized,
            )

        state = self._skeleton().inert_skeleton({**known, _STORED_TENSOR: tensor})
        self._add_scattered(state, {key: tensor(key) for key, info in self.infos.items() if info.scattered})
        return state

    @override
    def rank_state(self, rank: int | None) -> list[bytes | None]:
        return self._directory.rank_files(rank)

    @override
    @contextmanager
    def open_overlay(self, rank: int) -> Iterator[CheckpointReader]:
        path, file = self._directory.open_overlay(rank)
        with closing(file):
            yield TorchZipReader(path, CheckedZip(str(path), file, self._directory.blocks))

    @override
    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        self._directory.verify(rank, world_size)
        if self._directory.manifest.overlays:
            for writer in range(rank or world_size, self._directory.manifest.world_size, world_size):
                with self.open_overlay(writer) as overlay:
                    overlay.verify()

    def _skeleton(self) -> TorchZipReader:
        file = memory.Reader(self._directory.skeleton)
        return TorchZipReader(self._path, CheckedZip(str(self._path), file, self._directory.blocks))

    def _add_scattered(self, state: Any, tensors: Mapping[str, object]) -> None:
        """Adds the tensors that rank 0 did not hold, such as other pipeline stages'. Only rank 0 wrote a skeleton."""
        with parsing(damaged(self._path, "its index and its skeleton disagree")):
            for key, tensor in tensors.items():
                holder, address = state, self.infos[key].address
                for step in address[:-1]:
                    holder = holder.setdefault(step, {}) if isinstance(holder, dict) else holder[step]
                if isinstance(holder, dict):
                    holder.setdefault(address[-1], tensor)
