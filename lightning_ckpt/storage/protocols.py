"""The protocols that each kind of storage implements, and through which the rest of the package uses it."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol, Self, TypeVar

from lightning_ckpt.storage.remote.url import Url

StoragePath = Path | Url
PathType = TypeVar("PathType", bound=StoragePath)


class Abilities(NamedTuple):
    """What a mounted directory can do. A local disk can do all of it, and a mounted bucket only some.

    Attributes:
        renames_files: Whether a file can be renamed, also over another.
        renames_directories: Whether a directory can be renamed with all that it holds, in one step.
        random_writes: Whether a file can be written out of order, and can still be written to after it has been synced.
        syncs: Whether `fsync` works.
        deletes: Whether a file can be deleted.
        replaces_target: Whether a save's own path can be renamed or deleted. A mount point cannot.
    """

    renames_files: bool = True
    renames_directories: bool = True
    random_writes: bool = True
    syncs: bool = True
    deletes: bool = True
    replaces_target: bool = True


class Reader(Protocol):
    """An open file that several threads may read at once.

    Attributes:
        size: The file's size in bytes.
        is_remote: Whether each read is a request, so that few large reads beat many small ones.
        identity: For a remote file, a text that is the same in every process that has opened this version of it.
    """

    size: int
    is_remote: bool
    identity: str | None = None

    def prefetch(self, offsets: Iterable[int]) -> None:
        """Announces that small reads will follow at these rising offsets. That helps only a remote file."""
        return

    def read(self, offset: int, size: int) -> bytes:
        """Returns `size` bytes from `offset`, or fewer if the file ends first."""

    def read_into(self, offset: int, view: memoryview) -> int:
        """Fills the view from `offset`, unless the file ends first, and returns the number of bytes read."""

    def is_cold(self, offset: int, size: int) -> bool:
        """Returns whether the page cache lacks these bytes, and `read_past_cache` can read them.

        Unlike the other methods, this must be called by only one thread.
        """
        return False

    def read_past_cache(self, offset: int, view: memoryview) -> bool:
        """Fills the view straight from the disk, for a range that `is_cold`. If it returns False, use `read_into`.

        No copy is needed if the view starts at the same offset within a page as the range does in the file.
        """
        return False

    def close(self) -> None:
        """Closes the file."""


class BufferedFile(Protocol):
    """A new file whose body lies in memory. It must be used as a context manager.

    Attributes:
        is_sequential: Whether each byte can be written only once, so that there is no `rewrite`.
    """

    is_sequential: bool

    @property
    def is_busy(self) -> bool:
        """Whether writes are going on that `finish` would only wait for."""
        return False

    def write_up_to(self, end: int) -> None:
        """Starts writing the body up to `end`. The caller must not change the bytes before `end` afterwards."""

    def wait_for_empty_queue(self) -> None:
        """Blocks until every write that has been asked for is at least in flight."""
        return

    def rewrite(self, offset: int, data: bytes) -> None:
        """Makes `finish` write these bytes at `offset` instead of the body's bytes. The body is not changed."""
        assert not self.is_sequential

    def finish(self, tail: bytes) -> None:
        """Writes the rest of the body, and then `tail`. The file is durable once the context has been left."""

    def __enter__(self) -> Self: ...

    def __exit__(self, error: object, *_: object) -> None: ...


class StreamedFile(Protocol):
    """A new file that is written piece by piece. It is durable once its context has been left.

    Attributes:
        is_sequential: Whether the pieces must come in order, with no gaps.
    """

    is_sequential: bool

    def write_at(self, offset: int, data: memoryview) -> None:
        """Writes one piece. The caller may reuse its memory afterwards."""

    def __enter__(self) -> Self: ...

    def __exit__(self, error: object, *_: object) -> None: ...


class Transaction(Protocol):
    """Puts one checkpoint or export at its target, whole or not at all.

    Every rank of a save makes a transaction with the same id, and writes its files to the paths that the transaction
    gives. Rank 0 calls `claim`, then one `publish_...` method, and in any case `close`. The other ranks call only
    `join`. No method waits for another rank.

    Attributes:
        id: Names this save, and the subdirectory that holds a shard checkpoint's files.
    """

    id: str

    @property
    def data(self) -> StoragePath:
        """The directory in which to write the files of a shard checkpoint."""

    @property
    def file(self) -> StoragePath:
        """The path at which to write a checkpoint that is one file."""

    def claim(self, *, is_directory: bool) -> None:
        """Makes room for a shard checkpoint or for one file, and marks it as work in progress."""

    def claim_plain_directory(self) -> StoragePath:
        """Claims a directory that has no manifest, such as an export, and returns where to write it."""

    def join(self) -> bool:
        """Makes `data` ready for a rank that has not claimed it, and returns False if that rank cannot see it."""

    def refresh(self) -> None:
        """Drops this host's cached listing of `data`, on mounts where listing the directory again is not enough."""

    def sweep(self) -> None:
        """Deletes what dead runs have left beside the target. It never raises."""

    def borrow(self, names: Iterable[str], source: StoragePath) -> None:
        """Links or copies the named files from `source`, another checkpoint's data directory, into `data`."""

    def publish_file(self) -> None:
        """Puts `file` at the target, in place of whatever is there."""

    def publish_directory(self, manifest: bytes, outdated: Iterable[str]) -> None:
        """Commits `data` at the target by writing its manifest, then deletes the `outdated` names beside it."""

    def publish_plain_directory(self) -> None:
        """Puts the directory from `claim_plain_directory` at the target."""

    def close(self) -> None:
        """Deletes whatever has not been published. It never raises."""


class Storage(Protocol[PathType]):
    """One kind of place that holds checkpoints.

    Attributes:
        has_directories: Whether a directory must exist before files can be written in it. Rank 0 then claims a
            transaction before any rank writes. Otherwise training does not wait for the claim.
        is_mounted: Whether the files are on a mounted filesystem, so that they can be memory-mapped, and the writer
            process can write them.
        write_advice: What users should check when a write fails.
    """

    has_directories: bool
    is_mounted: bool
    write_advice: str

    def abilities(self, directory: PathType) -> Abilities:
        """Returns what a directory can do. The first call makes it, probes it, and warns of any weaker guarantees."""

    def transaction(self, target: PathType, save_id: str, abilities: Abilities) -> Transaction:
        """Returns the transaction that fits the abilities of the target's directory. This call does no I/O."""

    def open_file(self, path: PathType) -> Reader:
        """Opens a file for positioned reads."""

    def buffered_file(self, path: PathType, body: memoryview, threads: int) -> BufferedFile:
        """Creates a file that is written straight from page-aligned memory, with `threads` writes in flight."""

    def streamed_file(self, path: PathType, size: int) -> StreamedFile:
        """Creates a file of about `size` bytes that is written piece by piece."""

    def remove(self, target: PathType) -> None:
        """Deletes a checkpoint, such that a partly deleted one never counts as whole. It may be missing already."""

    def link(self, target: PathType, link_path: PathType) -> None:
        """Makes `link_path` lead to the checkpoint at `target`, with no moment at which it is missing."""

    def is_published(self, path: PathType) -> bool:
        """Returns whether a finished checkpoint has this name."""

    def is_unfinished(self, path: PathType) -> bool:
        """Returns whether what has this name belongs to a save or a deletion that is running, or was killed."""

    def readable(self, path: PathType) -> PathType:
        """Returns the path to read: the checkpoint itself, or its spare copy while an overwrite has it incomplete."""

    def manifest_of(self, checkpoint: PathType) -> PathType:
        """Returns the manifest to read for a shard directory, which may be a spare copy. It may not exist."""

    def version_of(self, path: PathType) -> object:
        """Returns a value that changes when the checkpoint is replaced or deleted. Compare it only in this process."""

    def published_at(self, path: PathType) -> float:
        """Returns when a checkpoint was published, in seconds since the epoch."""

    def size_of(self, path: PathType) -> int:
        """Returns the size in bytes of a file, or of all the files in a directory."""

    def sizes_in(self, directory: PathType) -> dict[str, int]:
        """Returns the size of each file in a directory, by its name. A missing directory has none."""

    def nearest_directory(self, directory: PathType) -> PathType:
        """Returns the directory itself if it can be written in without being made, or else its nearest such parent."""
