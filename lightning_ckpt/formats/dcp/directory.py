"""Checked reading of torch.distributed.checkpoint's directories, which Lightning and Megatron write by themselves.

Each value in them is a torch.save archive with its own CRC-32s. Opening one unpickles its `.metadata`, as their own
loads do, so this is no part of `verify`.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from lightning_ckpt.errors import damaged
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.shard import Box, Shard, StoredTensor, overlap
from lightning_ckpt.storage import StoragePath, window
from lightning_ckpt.storage.local.files import Reader
from lightning_ckpt.storage.names import MANIFEST

LIGHTNINGS_REST, DCP_METADATA = "meta.pt", ".metadata"


def is_stock_directory(path: StoragePath) -> TypeGuard[Path]:
    """Returns whether Lightning's ModelParallelStrategy or FSDPStrategy wrote it."""
    return isinstance(path, Path) and (path / LIGHTNINGS_REST).is_file() and not (path / MANIFEST).exists()


def stock_files(names: Sequence[str]) -> list[str]:
    """Returns those of a directory's files that Lightning wrote. A `meta.pt` by itself could be anyone's."""
    shards = [name for name in names if name.endswith(".distcp")]
    return shards and shards + [name for name in names if name in (LIGHTNINGS_REST, DCP_METADATA)]


def verify_stock_directory(path: StoragePath, rank: int, world_size: int) -> None:
    """Checks one rank's share of a directory that Lightning wrote."""
    with closing(DcpDirectory(Path(str(path)))) as directory:
        with directory.archive("the loop state", LIGHTNINGS_REST) as archive:
            archive.verify(rank, world_size)
        for index in list(directory.places)[rank::world_size]:
            with directory.value(index) as archive:
                archive.verify()


class DcpDirectory:
    """An open directory, from which `StoredTensor`s read. `places` says where in which file each value lies."""

    def __init__(self, path: Path) -> None:
        try:
            metadata = FileSystemReader(path).read_metadata()
        except Exception as error:
            raise damaged(path, f"{DCP_METADATA} cannot be read ({error})") from error
        self._path, self._blocks = path, BlockReader()
        self._entries = metadata.state_dict_metadata
        self.places: dict[MetadataIndex, Any] = metadata.storage_data

    def stored(self) -> dict[str, StoredTensor]:
        """Returns every value, by its key. An object counts as the tensor of its bytes."""
        return {
            key: StoredTensor(self, key, entry.properties.dtype, tuple(entry.size))
            if isinstance(entry, TensorStorageMetadata)
            else StoredTensor(self, key, torch.uint8, (self.places[MetadataIndex(key)].length,))
            for key, entry in self._entries.items()
        }

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills the shards from whichever stored chunks overlap them."""
        entry = self._entries[key]
        if not isinstance(entry, TensorStorageMetadata):
            with self.value(MetadataIndex(key)) as archive:
                archive.verify()
                archive.seek(0)
                archive.readinto(bytes_of(shards[0].values))
            return
        whole = Box((0,) * len(entry.size), tuple(entry.size))
        unread = sum(math.prod(box.shape) for shard in shards if (box := overlap(shard.box, whole)))
        for chunk in entry.chunks:
            box = Box(tuple(chunk.offsets), tuple(chunk.sizes))
            if any(overlap(shard.box, box) for shard in shards):
                with self.value(MetadataIndex(key, chunk.offsets)) as archive:
                    values = archive.torch_load(map_location="cpu", weights_only=True)
                unread -= Shard(box.offset, values.reshape(box.shape)).copy_to(shards)
        if unread:
            raise damaged(self._path, f"the shards that {DCP_METADATA} lists do not cover {key!r} exactly once")

    def load_file(self, name: str) -> Any:
        """Unpickles one of the directory's `torch.save` files, without restriction."""
        with self.archive("the unsharded state", name) as archive:
            return archive.torch_load(map_location="cpu", weights_only=False)

    @contextmanager
    def value(self, index: MetadataIndex) -> Iterator[CheckedZip]:
        """Opens the archive that holds one chunk or object."""
        place = self.places[index]
        with self.archive(repr(index.fqn), place.relative_path, place.offset, place.length) as archive:
            yield archive

    @contextmanager
    def archive(self, what: str, name: str, offset: int = 0, size: int | None = None) -> Iterator[CheckedZip]:
        """Opens the archive that spans `size` bytes of a file from `offset`. Errors call it `what`."""
        if not (self._path / name).is_file():
            raise damaged(self._path, f"the file is missing that holds {what} ({name})")
        with closing(Reader(self._path / name)) as file:
            if offset + (size or 0) > file.size:
                raise damaged(self._path, f"the file is cut short in {what} ({name})")
            part = file if size is None else window.Reader(file, offset, size)
            yield CheckedZip(f"{what} in {self._path / name}", part, self._blocks)

    def close(self) -> None:
        """Ends the reading threads, until the next read."""
        self._blocks.close()
