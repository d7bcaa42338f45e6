"""Reads the directories of torch.distributed.checkpoint (DCP), and checks the checksums of what it reads.

Each stored value, and each chunk of a tensor, is a torch.save archive inside one of the directory's files.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, damaged
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.dcp.metadata import DCP_METADATA, Place, read_metadata
from lightning_ckpt.formats.huggingface.safetensors_file import is_safetensors
from lightning_ckpt.formats.inert import Foreign
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.torch_zip.reader import TorchZipReader
from lightning_ckpt.formats.torch_zip.subclasses import AS_VALUES
from lightning_ckpt.shard import Box, Shard, StoredTensor, overlap
from lightning_ckpt.storage import Reader, StoragePath, open_file, window

# Lightning keeps everything except the weights and the optimizer states in this torch.save file.
LIGHTNINGS_REST = "meta.pt"
MEGATRONS_REST = "common.pt"  # Megatron keeps the state that it does not shard in this torch.save file.

_MAX_OPEN_FILES = 64


def is_dcp(names: Sequence[str]) -> bool:
    """Returns whether a directory with these entries is DCP's, finished or not."""
    return DCP_METADATA in names or any(name.endswith(".distcp") for name in names)


def stock_files(names: Sequence[str]) -> list[str]:
    """Returns the names among these that belong to a DCP checkpoint of Lightning's.

    Without a `.distcp` file the result is empty, since any program could have written a `meta.pt`.
    """
    shards = [name for name in names if name.endswith(".distcp")]
    return shards and shards + [name for name in names if name in (LIGHTNINGS_REST, DCP_METADATA)]


class DcpDirectory:
    """An open directory, from which `StoredTensor`s read.

    Attributes:
        entries: What its metadata says of each value, by key.
    """

    def __init__(self, path: StoragePath, blocks: BlockReader | None = None) -> None:
        self._path, self._blocks = path, blocks or BlockReader()
        self._files: dict[str, Reader] = {}
        self.entries = read_metadata(path)

    def stored(self) -> dict[str, StoredTensor]:
        """Returns every value by its key, unread. A pickled object is returned as a uint8 tensor of its bytes."""
        return {
            key: StoredTensor(self, key, torch.uint8, (entry.chunks[0][1].size,))
            if entry.dtype is None
            else StoredTensor(self, key, entry.dtype, entry.shape)
            for key, entry in self.entries.items()
        }

    def check_sizes(self) -> None:
        """Raises unless the chunks cover each tensor, are large enough for their values, and lie inside their files."""
        ends: dict[str, tuple[int, str]] = {}
        for key, entry in self.entries.items():
            if not entry.is_covered:
                raise self._uncovered(key)
            for box, (file, offset, size) in entry.chunks:
                # A quantized chunk takes fewer bytes than its dtype says, but no less than a bit for each value.
                if math.prod(box.shape) > 8 * size:
                    raise damaged(self._path, f"{DCP_METADATA} gives {key!r} an absurd shape")
                ends[file] = max(ends.get(file, (0, "")), (offset + size, key))
        for file, (end, key) in ends.items():
            self._open(repr(key), file, end)

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills the shards from whichever stored chunks overlap them."""
        entry = self.entries[key]
        if entry.dtype is None:
            for shard in shards:
                with self.archive(repr(key), entry.chunks[0][1]) as archive:
                    archive.verify()
                    archive.seek(0)
                    archive.readinto(bytes_of(shard.values))
            return
        whole = Box((0,) * len(entry.shape), entry.shape)
        unread = sum(math.prod(box.shape) for shard in shards if (box := overlap(shard.box, whole)))
        for box, place in self._chunks_under(key, shards):
            with self.archive(repr(key), place) as archive:
                unread -= Shard(box.offset, self._values_of(key, box, archive)).copy_to(shards)
        if unread:
            raise self._uncovered(key)

    def check(self, key: str, shards: Sequence[Shard]) -> None:
        """Checks the chunks that `read` would need, and leaves the shards as they are."""
        for _, place in self._chunks_under(key, shards):
            with self.archive(repr(key), place) as archive:
                archive.verify()

    def load_file(self, name: str) -> Any:
        """Unpickles one of the directory's `torch.save` files, without restriction."""
        with self.archive("the unsharded state", name) as archive:
            return archive.torch_load(map_location="cpu", weights_only=False)

    @contextmanager
    def archive(self, what: str, place: Place | str) -> Iterator[CheckedZip]:
        """Opens the archive at a `Place`, or the whole file of that name. Errors refer to the archive as `what`."""
        if isinstance(place, str):
            name, part = place, self._open(what, place, 0)
        else:
            name, file = place.file, self._open(what, place.file, place.offset + place.size)
            part = window.Reader(file, place.offset, place.size)
        try:
            archive = CheckedZip(f"{what} in {self._path / name}", part, self._blocks)
        except CorruptCheckpointError:
            if is_safetensors(self._open(what, name, 0).read(0, 16)):
                raise CheckpointError(
                    f"{self._path} has DCP's safetensors serialization, which only DCP reads."
                ) from None
            raise
        yield archive

    def close(self) -> None:
        """Closes the files and ends the reading threads, until the next read."""
        self._blocks.close()
        while self._files:
            self._files.popitem()[1].close()

    def _chunks_under(self, key: str, shards: Sequence[Shard]) -> list[tuple[Box, Place]]:
        return [chunk for chunk in self.entries[key].chunks if any(overlap(shard.box, chunk[0]) for shard in shards)]

    def _values_of(self, key: str, box: Box, archive: CheckedZip) -> torch.Tensor:
        stored = TorchZipReader(self._path, archive).inert_skeleton(AS_VALUES)
        if isinstance(stored, Foreign):
            raise CheckpointError(
                f"{key!r} in {self._path} is a tensor subclass whose values only its class can give. Resume it under "
                "the strategy that saved it, and save it again with the plugin."
            )
        if not isinstance(stored, StoredTensor) or math.prod(stored.shape) != math.prod(box.shape):
            raise damaged(self._path, f"a chunk of {key!r} is not what {DCP_METADATA} says")
        if stored.dtype != self.entries[key].dtype:
            raise damaged(self._path, f"a chunk of {key!r} has another dtype than {DCP_METADATA} says")
        return stored.whole().view(box.shape)

    def _open(self, what: str, name: str, least_size: int) -> Reader:
        """Returns an open file of at least `least_size` bytes. A later call may close it to make room."""
        if name not in self._files:
            if not (self._path / name).is_file():
                raise damaged(self._path, f"the file is missing that holds {what} ({name})")
            if len(self._files) >= _MAX_OPEN_FILES:
                self._files.popitem()[1].close()
            self._files[name] = open_file(self._path / name)
        if self._files[name].size < least_size:
            raise damaged(self._path, f"the file is cut short in {what} ({name})")
        return self._files[name]

    def _uncovered(self, key: str) -> CorruptCheckpointError:
        return damaged(self._path, f"the shards that {DCP_METADATA} lists do not cover {key!r} exactly once")
