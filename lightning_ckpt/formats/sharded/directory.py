"""Names the files of a checkpoint in the shards layout, and reads its tensors with every block checked.

The checksums form a chain. The manifest holds the checksums of the index and the skeleton. A rank's checksums file
holds the checksums of that rank's safetensors files. The manifest, the checksums files and the rank files each contain
a checksum of themselves.
"""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lightning_ckpt.errors import CorruptCheckpointError, damaged, replaced
from lightning_ckpt.formats import parsing
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.formats.keys import WEIGHTS_PREFIX, display_name
from lightning_ckpt.formats.sharded.index import Entry, StoredBox, decode_index, location
from lightning_ckpt.formats.sharded.manifest import read_manifest
from lightning_ckpt.formats.sharded.safetensors_reader import SafetensorsReader
from lightning_ckpt.shard import Box, Shape, Shard, TensorInfo, tiles_exactly
from lightning_ckpt.storage import Reader, StoragePath, memory, open_file

INDEX = "index.jsonl"
SKELETON = "skeleton.pt"

# The size that the index gives a tensor is trusted up to this many bytes. A larger size is confirmed in a file's header
# before any memory is allocated.
_HARMLESS_SIZE = 1 << 30
_SMALL_FILE = 1 << 20
_MAX_OPEN_FILES = 128  # A checkpoint of 512 ranks has more files than a process may open.
_FEW_RANKS = 16  # Up to this many ranks, all files of a checkpoint fit within `_MAX_OPEN_FILES`.
_CHECKSUM_PREFIX = b'{"crc32":"%08x"'  # Starts a file that carries its own checksum, which covers all that follows.
_CHECKSUM_PREFIX_SIZE = len(_CHECKSUM_PREFIX % 0)


def checksums_file(rank: int) -> str:
    """Returns the name of the file that holds the checksums of a rank's safetensors files."""
    return f"checksums-{rank:05d}.json"


def rank_file(rank: int) -> str:
    """Returns the name of the file that holds a rank's record for an exact resume."""
    return f"rank-{rank:05d}.bin"


def overlay_file(rank: int) -> str:
    """Returns the name of the file that holds the tensors in which a rank differed from rank 0."""
    return f"overlay-{rank:05d}.pt"


def encode_rank_file(content: bytes) -> bytes:
    """Returns the bytes of a rank file: the content, after its checksum."""
    return _with_checksum(content)


def encode_checksums(rank: int, checksums: object) -> bytes:
    """Returns the bytes of a rank's checksums file, given a list of checksums for each file's name.

    The file carries its own checksum, so that the manifest does not grow with the number of ranks. The prefix that
    holds it opens the JSON object, which is why the rest starts with a comma.
    """
    files = json.dumps(checksums, separators=(",", ":")).encode()
    return _with_checksum(b',"rank":%d,"files":%s}' % (rank, files))


def _with_checksum(content: bytes) -> bytes:
    return _CHECKSUM_PREFIX % crc32(content) + content


class _BoxOnDisk(NamedTuple):
    """Where one stored box lies, and how many bytes the index says that it has."""

    rank: int
    file: str
    name: str
    size: int


class BoxRead(NamedTuple):
    """One read that fills a shard, or a part of one, from one stored box.

    Attributes:
        stored: The box, and the rank that stored it.
        location: The box's file, and its name in that file.
        offset: Where in the stored box the wanted values start.
        into: The view of the shard to fill.
    """

    stored: StoredBox
    location: tuple[str, str]
    offset: Shape
    into: torch.Tensor


class ShardDirectory:
    """An open checkpoint in the shards layout. It involves no other rank, and only one thread may use it at a time.

    Opening checks the manifest, the index and the skeleton, and that the stored boxes cover each tensor. A rank's files
    are opened and checked when they are first read. Any damage raises `CorruptCheckpointError`.

    Attributes:
        blocks: Runs the reads, and allocates memory for them.
        manifest: The checkpoint's manifest.
        skeleton: The state without its tensors, as the bytes of a torch.save file.
        entries: What the index says of each tensor, by key.
    """

    def __init__(self, path: StoragePath, blocks: BlockReader) -> None:
        self._path = path
        self.blocks = blocks
        folder = path.resolve()  # Only once, since last.ckpt may be relinked at any moment.
        self.manifest = read_manifest(path, folder)
        self._data = folder / self.manifest.save_id
        self._readers: dict[str, SafetensorsReader] = {}
        self._files: dict[str, Reader] = {}
        self._opened_early: dict[str, Reader] = {}
        try:
            self._open_early()
            self.skeleton = self._read_whole(SKELETON)
            with parsing(damaged(path, f"{INDEX} cannot be parsed")):
                self.entries = decode_index(self._read_whole(INDEX))
            self._check_coverage()
        except BaseException:
            self.close()
            raise

    def _open_early(self) -> None:
        """Opens all files at once if few ranks saved, so that they stay readable if a live run deletes them."""
        if isinstance(self._data, Path) and self.manifest.world_size <= _FEW_RANKS:
            with suppress(OSError):  # If a file cannot be opened, the read that needs it reports the problem.
                for file in itertools.islice(self._data.iterdir(), _MAX_OPEN_FILES):
                    if file.is_file():
                        self._opened_early[file.name] = open_file(file)

    def _take_file(self, name: str) -> Reader:
        """Returns an open file, which the caller must close."""
        return self._opened_early.pop(name, None) or open_file(self._data / name)

    def _check_not_replaced(self) -> None:
        """Raises if a file is missing only because the checkpoint has been replaced or deleted since it was opened."""
        with suppress(CorruptCheckpointError, NotADirectoryError):
            if read_manifest(self._data.parent).save_id == self.manifest.save_id:
                return
        raise replaced(self._path) from None

    def _check_coverage(self) -> None:
        # Many tensors have the same shape and the same boxes, so each distinct tiling is checked only once.
        key_by_tiling = {}
        for info, stored in {id(entry.stored): entry for entry in self._entries_with_values()}.values():
            boxes = tuple(box for _, box in stored)
            key_by_tiling[info.shape, boxes] = info.key
        for (shape, boxes), key in key_by_tiling.items():
            if not tiles_exactly(shape, boxes):
                raise damaged(
                    self._path, f"the shards that {INDEX} lists do not cover {display_name(key)!r} exactly once"
                )

    def rank_files(self, reader: int | None) -> list[bytes | None]:
        """Returns the record of each rank that saved, or an empty list if the checkpoint has no rank files.

        Args:
            reader: The rank that is loading. Only the record at `reader` modulo the number of saving ranks is read, and
                the other entries are None. If `reader` is None, all records are read.
        """
        world_size = self.manifest.world_size if self.manifest.rank_files else 0
        if world_size > 0:
            # If the manifest gives an absurd world size, this read fails before a list of that length is built.
            self._read_rank_file(world_size - 1)
        states: list[bytes | None] = []
        for rank in range(world_size):
            is_wanted = reader is None or rank == reader % world_size
            states.append(self._read_rank_file(rank) if is_wanted else None)
        return states

    def _read_rank_file(self, rank: int) -> bytes:
        data = self._read_whole(rank_file(rank), role=f", which holds rank {rank}'s own state,")
        return data[_CHECKSUM_PREFIX_SIZE:]

    def open_overlay(self, rank: int) -> tuple[StoragePath, Reader]:
        """Returns the path of a rank's overlay, and the open file, which the caller must close."""
        path = self._data / overlay_file(rank)
        try:
            file = self._take_file(path.name)
        except FileNotFoundError:
            self._check_not_replaced()
            problem = f"{self.manifest.save_id}/{path.name}, which holds rank {rank}'s own tensors, is missing"
            raise damaged(self._path, problem) from None
        if file.size > _SMALL_FILE:
            return path, file
        with closing(file):  # The commands keep all overlays open, and there may be one for each of 512 ranks.
            return path, memory.Reader(file.read(0, file.size))

    def check_size(self, key: str) -> None:
        """Raises if the index gives a tensor an absurd shape. Callers do this before they allocate memory for it.

        An absurd shape implies a box that no file holds, so it is enough to look up the largest box in its file's
        header.
        """
        entry = self._entry_with_values(key)
        sizes = [math.prod(box.shape) * entry.info.dtype.itemsize for _, box in entry.stored]
        if sum(sizes) > _HARMLESS_SIZE:
            size, stored, (file, name) = max(zip(sizes, entry.stored, entry.locations(), strict=True))
            self._open(stored.rank, file, name).span(name, size)

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills these shards of a tensor from whichever stored boxes overlap them."""
        self.start_reading(key, shards)
        self.blocks.finish()

    def start_reading(self, key: str, shards: Sequence[Shard]) -> None:
        """Starts what `read` does. The shards are filled and checked only once `blocks.finish()` has returned."""
        for (rank, box), (file, name), offset, into in reads_for(self._entry_with_values(key), shards):
            self._open(rank, file, name).read(name, box.shape, offset, into)

    def start_whole(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        """Returns new row-major CPU tensors, and starts filling them as `start_reading` does.

        No key may be that of a tensor that is tied to another tensor.
        """
        tensors = {}
        # Most tensors are stored in one box. There may be thousands, so all such reads from one file are started
        # together.
        by_file: dict[tuple[int, bool], list[TensorInfo]] = defaultdict(list)
        for key in keys:
            info, stored = self.entries[key]
            if len(stored) == 1:
                by_file[stored[0].rank, key.startswith(WEIGHTS_PREFIX)].append(info)
            else:
                self.check_size(key)
                tensors[key] = tensor = self.blocks.empty(info.shape, info.dtype)
                self.start_reading(key, [Shard((0,) * tensor.ndim, tensor)] if stored else [])
        for (rank, _), infos in by_file.items():
            reader = self._open(rank, *location(infos[0].key, rank, 0))
            tensors.update(zip([info.key for info in infos], reader.read_whole(infos), strict=True))
        return tensors

    def start_checking(self, key: str, shards: Sequence[Shard]) -> None:
        """Starts checking the bytes that `start_reading` would read, and leaves the shards as they are."""
        for (rank, box), (file, name), offset, into in reads_for(self._entry_with_values(key), shards):
            self._open(rank, file, name).verify_box(name, box.shape, offset, into)

    def verify(self, reader: int, readers: int) -> None:
        """Checks one reader's share of the files.

        Args:
            reader: Which share to check. It has the tensors of every rank that equals `reader` modulo `readers`, and
                the rank files that this reader would load.
            readers: How many processes share the work. A single one checks everything.
        """
        boxes = []
        for entry in self._entries_with_values():
            for (rank, box), (file, name) in zip(entry.stored, entry.locations(), strict=True):
                if rank % readers == reader:
                    boxes.append(_BoxOnDisk(rank, file, name, size=math.prod(box.shape) * entry.info.dtype.itemsize))
        boxes.sort(key=lambda on_disk: on_disk.file)  # So that each file is opened only once.
        for on_disk in boxes:
            self._open(on_disk.rank, on_disk.file, on_disk.name).verify(on_disk.name, on_disk.size)
        self.blocks.finish()
        self.rank_files(None if readers == 1 else reader)

    def close(self) -> None:
        """Closes the files and ends the reader threads. A later read opens what it needs again."""
        self.blocks.close()
        self._readers.clear()
        for files in (self._files, self._opened_early):
            while files:
                _, open_reader = files.popitem()
                open_reader.close()

    def _entry_with_values(self, key: str) -> Entry:
        """Returns the entry that holds a tensor's values. For a tied tensor, that is the entry it is tied to."""
        return self.entries[self.entries[key].info.same_as or key]

    def _entries_with_values(self) -> list[Entry]:
        """Returns all entries except those of tensors that are tied to another tensor."""
        return [entry for entry in self.entries.values() if entry.info.same_as is None]

    def _open(self, rank: int, file: str, wanted: str) -> SafetensorsReader:
        """Returns the reader for one of a rank's safetensors files. Errors name the tensor `wanted`."""
        if file in self._readers:
            return self._readers[file]
        if len(self._files) >= _MAX_OPEN_FILES:
            self._close_newest_file()
        damage = partial(self._damage, file)
        with parsing(damage("a malformed header or list of checksums hides", wanted)):
            listing = self._read_whole(checksums_file(rank), role=f", which guards {wanted!r},")
            checksums = json.loads(listing)["files"][file]
            try:
                self._files[file] = self._take_file(file)
            except FileNotFoundError:
                self._check_not_replaced()
                raise damage("the file is missing that holds", wanted) from None
            self._readers[file] = SafetensorsReader(self._files[file], checksums, self.blocks, damage, wanted)
        return self._readers[file]

    def _close_newest_file(self) -> None:
        """Makes room for another open file.

        Reads cycle through the ranks, so the file that was opened last will not be needed again for the longest time.
        """
        self.blocks.finish()  # Reads from it may be under way.
        file, open_reader = self._files.popitem()
        open_reader.close()
        del self._readers[file]

    def _damage(self, file: str, problem: str, tensor: str) -> CorruptCheckpointError:
        return damaged(self._path, f"{problem} {tensor!r} ({self.manifest.save_id}/{file})")

    def _read_whole(self, file: str, role: str = "") -> bytes:
        """Reads and checks one of the small files.

        Args:
            file: Its name in the data directory.
            role: A clause for errors that says what a rank's file is for. Such files carry their own checksums. A file
                with no role is checked against the manifest.
        """
        description = f"{self.manifest.save_id}/{file}{role}"
        try:
            opened = self._opened_early.get(file)
            data = opened.read(0, opened.size) if opened else (self._data / file).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            self._check_not_replaced()
            raise damaged(self._path, f"{description} is missing") from None
        if role:
            is_intact = data == _with_checksum(data[_CHECKSUM_PREFIX_SIZE:])
        else:
            is_intact = self.manifest.files.get(file) == {"size": len(data), "crc32": crc32(data)}
        if not is_intact:
            raise damaged(self._path, f"{description} does not match its checksum")
        return data


def reads_for(entry: Entry, shards: Sequence[Shard]) -> Iterator[BoxRead]:
    """Yields the reads that fill these shards of a tensor, however it was sharded when it was saved."""
    locations = list(entry.locations())
    position_of_box = {box: position for position, (_, box) in enumerate(entry.stored)}
    # Usually the sharding has not changed, and a shard is exactly one stored box. That needs no planning.
    resharded = []
    for shard in shards:
        position = position_of_box.get(shard.box)
        if position is None:
            resharded.append(shard)
        else:
            yield BoxRead(entry.stored[position], locations[position], (0,) * shard.values.ndim, shard.values)
    if not resharded:
        return

    # For the others, the planner of torch.distributed.checkpoint finds the overlaps.
    stored_chunks = [_as_chunk(box) for _, box in entry.stored]
    wanted_chunks = [_as_chunk(shard.box) for shard in resharded]
    metadata = TensorStorageMetadata(TensorProperties(entry.info.dtype), torch.Size(entry.info.shape), stored_chunks)
    for item in create_read_items_for_chunk_list(entry.info.key, metadata, wanted_chunks):
        source, target = item.storage_index.index, item.dest_index.index
        assert source is not None
        assert target is not None
        into = resharded[target].values
        for dim, (start, length) in enumerate(zip(item.dest_offsets, item.lengths, strict=True)):
            into = into.narrow(dim, start, length)
        yield BoxRead(entry.stored[source], locations[source], tuple(item.storage_offsets), into)


def _as_chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape))
