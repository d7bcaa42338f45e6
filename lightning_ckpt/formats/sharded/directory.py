"""The shards layout: the names of its files, and checked reading of its tensors."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lightning_ckpt.errors import CorruptCheckpointError, damaged
from lightning_ckpt.formats import parsing
from lightning_ckpt.formats.blocks import BlockReader, Progress
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.formats.keys import display_name
from lightning_ckpt.formats.sharded.index import Entry, StoredBox, decode_index
from lightning_ckpt.formats.sharded.manifest import read_manifest
from lightning_ckpt.formats.sharded.safetensors_reader import SafetensorsReader
from lightning_ckpt.shard import Box, Shape, Shard, tiles_exactly
from lightning_ckpt.storage import Reader, StoragePath, open_file

INDEX, SKELETON = "index.jsonl", "skeleton.pt"
_HARMLESS_SIZE = 1 << 30
_MAX_OPEN_FILES = 128  # a checkpoint of 512 ranks has more files than a process may open


def checksums_file(rank: int) -> str:
    return f"checksums-{rank:05d}.json"


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.bin"


def encode_rank_file(content: bytes) -> bytes:
    return _sealed(content)


def encode_checksums(rank: int, checksums: object) -> bytes:
    """It carries its own checksum, so that the manifest does not grow with the number of ranks."""
    return _sealed(b',"rank":%d,"files":%s}' % (rank, json.dumps(checksums, separators=(",", ":")).encode()))


def _sealed(rest: bytes) -> bytes:
    return b'{"crc32":"%08x"' % crc32(rest) + rest


class ShardDirectory:
    """Opening checks the manifest, the index and the coverage. A rank's files are checked when they are first read."""

    def __init__(self, path: StoragePath, progress: Progress | None = None) -> None:
        self._path, self.blocks = path, BlockReader(progress)
        self.manifest = read_manifest(path)
        self._data = path.resolve() / self.manifest.save_id  # last.ckpt may be relinked while we read
        self._readers: dict[str, SafetensorsReader] = {}
        self._files: dict[str, Reader] = {}
        self.skeleton = self._read_whole(SKELETON)
        with parsing(damaged(path, f"{INDEX} cannot be parsed")):
            self.entries = decode_index(self._read_whole(INDEX))
        tilings = {(e.info.shape, tuple(box for _, box in e.stored)): e.info.key for e in self._own_entries()}
        for (shape, boxes), key in tilings.items():
            if not tiles_exactly(shape, boxes):
                raise damaged(path, f"the shards that {INDEX} lists do not cover {display_name(key)!r} exactly once")

    def rank_files(self, reader: int | None) -> list[bytes | None]:
        """What each rank had of its own. For one rank of a team, only that of the rank whose place it takes."""
        size = self.manifest.world_size if self.manifest.rank_files else 0
        if size > 0:
            self._read_rank_file(size - 1)  # before anything is allocated for so many
        return [self._read_rank_file(rank) if reader is None or rank == reader % size else None for rank in range(size)]

    def _read_rank_file(self, rank: int) -> bytes:
        return self._read_whole(rank_file(rank), f", which holds rank {rank}'s own state,")[len(_sealed(b"")) :]

    def check_size(self, key: str) -> None:
        """Call this before allocating for a tensor: an absurd shape has a box that no file holds."""
        entry = self.entries[self.entries[key].info.same_as or key]
        sizes = [math.prod(box.shape) * entry.info.dtype.itemsize for _, box in entry.stored]
        if sum(sizes) > _HARMLESS_SIZE:
            size, (rank, _), (file, name) = max(zip(sizes, entry.stored, entry.locations(), strict=True))
            self._open(rank, file, name).span(name, size)

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fill the shards from whichever stored boxes overlap them."""
        self.start_reading(key, shards)
        self.blocks.finish()

    def start_reading(self, key: str, shards: Sequence[Shard]) -> None:
        """The same, by the next `blocks.finish()`."""
        entry = self.entries[self.entries[key].info.same_as or key]
        for (rank, box), (file, name), offset, into in reads_for(entry, shards):
            self._open(rank, file, name).read(name, box.shape, offset, into)

    def verify(self, reader: int, readers: int) -> None:
        """Check one reader's share of the files."""
        boxes = [
            (rank, file, name, math.prod(box.shape) * entry.info.dtype.itemsize)
            for entry in self._own_entries()
            for (rank, box), (file, name) in zip(entry.stored, entry.locations(), strict=True)
            if rank % readers == reader
        ]
        for rank, file, name, size in sorted(boxes, key=lambda box: box[1]):
            self._open(rank, file, name).verify(name, size)
        self.blocks.finish()
        self.rank_files(None if readers == 1 else reader)

    def close(self) -> None:
        self.blocks.close()
        self._readers.clear()
        while self._files:
            self._files.popitem()[1].close()

    def _own_entries(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.info.same_as is None]

    def _open(self, rank: int, file: str, wanted: str) -> SafetensorsReader:
        if file not in self._readers:
            if len(self._files) >= _MAX_OPEN_FILES:
                self.blocks.finish()
                newest, descriptor = self._files.popitem()  # reads cycle through the ranks, so the oldest is next
                descriptor.close()
                del self._readers[newest]
            damage = partial(self._damage, file)
            with parsing(damage("a malformed header or list of checksums hides", wanted)):
                listing = self._read_whole(checksums_file(rank), f", which guards {wanted!r},")
                checksums = json.loads(listing)["files"][file]
                try:
                    self._files[file] = open_file(self._data / file)
                except FileNotFoundError:
                    raise damage("the file is missing that holds", wanted) from None
                self._readers[file] = SafetensorsReader(self._files[file], checksums, self.blocks, damage, wanted)
        return self._readers[file]

    def _damage(self, file: str, problem: str, tensor: str) -> CorruptCheckpointError:
        return damaged(self._path, f"{problem} {tensor!r} ({self.manifest.save_id}/{file})")

    def _read_whole(self, file: str, role: str = "") -> bytes:
        name, expected = f"{self.manifest.save_id}/{file}{role}", self.manifest.files.get(file)
        try:
            data = (self._data / file).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise damaged(self._path, f"{name} is missing") from None
        if not (
            data == _sealed(data[len(_sealed(b"")) :])
            if role
            else expected == {"size": len(data), "crc32": crc32(data)}
        ):
            raise damaged(self._path, f"{name} does not match its checksum")
        return data


def _chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape))


def reads_for(
    entry: Entry, shards: Sequence[Shard]
) -> Iterator[tuple[StoredBox, tuple[str, str], Shape, torch.Tensor]]:
    """Each stored box that is needed, where it lies, the offset in it, and what to fill from there."""
    locations, places = list(entry.locations()), {box: at for at, (_, box) in enumerate(entry.stored)}
    others = []
    for shard in shards:
        if (at := places.get(shard.box)) is None:
            others.append(shard)
        else:
            yield entry.stored[at], locations[at], (0,) * shard.values.ndim, shard.values
    if not others:
        return
    chunks = [_chunk(box) for _, box in entry.stored]
    metadata = TensorStorageMetadata(TensorProperties(entry.info.dtype), torch.Size(entry.info.shape), chunks)
    for item in create_read_items_for_chunk_list(entry.info.key, metadata, [_chunk(shard.box) for shard in others]):
        source, target = item.storage_index.index, item.dest_index.index
        assert source is not None
        assert target is not None
        into = others[target].values
        for dim, (start, length) in enumerate(zip(item.dest_offsets, item.lengths, strict=True)):
            into = into.narrow(dim, start, length)
        yield entry.stored[source], locations[source], tuple(item.storage_offsets), into
