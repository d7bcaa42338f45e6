"""The protocols through which the package reads a checkpoint of any format.

`opening.open_checkpoint` returns a `CheckpointReader`, and the other protocols are reached through that.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from lightning_ckpt.formats.blanks import Blanks
from lightning_ckpt.shard import Shape, Shard, StoredTensor, TensorInfo

KnownFunctions = Mapping[str, Callable[..., object]]  # By the dotted names under which a pickle calls them.


class TensorSource(Protocol):
    """Stored tensors that can be read into memory that the caller provides."""

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """Returns an uninitialized CPU tensor whose memory is fast to read into."""

    def start_reading(self, key: str, shards: Sequence[Shard]) -> None:
        """Starts to fill the shards from whichever stored parts of the tensor overlap them."""

    def start_checking(self, key: str, shards: Sequence[Shard]) -> None:
        """Starts to check the bytes that `start_reading` would need, and leaves the shards as they are."""

    def finish_reading(self) -> None:
        """Waits for all reads and checks that have been started, and raises if any has met damage."""


class Span(NamedTuple):
    """The checksum of the bytes from `start` to `end` in one record of a single file."""

    record: str
    start: int
    end: int
    checksum: int


class RowSource(TensorSource, Protocol):
    """Reads only the rows that the shards touch.

    A part of a record has no checksum, so `finish_reading` does not prove the rows intact. The caller gathers the
    `spans` of all ranks, passes them to `unproven`, and calls `check_alone` for the records that this returns.
    """

    def spans(self) -> list[Span]:
        """Returns the spans that this rank has read or checked so far, with their checksums."""

    def unproven(self, spans: Iterable[Span]) -> list[str]:
        """Takes the spans of all ranks, and returns the records whose checksums they do not add up to."""

    def check_alone(self, keys: Iterable[str]) -> None:
        """Finishes reading those of these records that this rank has read in part, and raises if one is damaged."""


class PartlyReadFile(TensorSource, Protocol):
    """A single file of which some records can be left unread. Its keys are the names of those records.

    Attributes:
        sizes: The size in bytes of each record that may be left unread.
    """

    sizes: Mapping[str, int]

    def record_of(self, tensor: StoredTensor) -> tuple[str, bool]:
        """Returns the record of a tensor from `inert_skeleton`, and whether the tensor lies row-major at its start."""

    def read_all_except(self, unread: Set[str]) -> None:
        """Reads and checks all records that are not in `unread`, except those that an earlier call has read."""

    def skeleton(self, blanks: Blanks, *, map_location: Any, weights_only: bool | None) -> Any:
        """Unpickles the state, with a blank for each record that is still unread."""

    def rows(self, shapes: Mapping[str, Shape]) -> RowSource:
        """Returns a `RowSource` for these records. Each must start with a row-major tensor of the given shape."""


class TensorIndex(TensorSource, Protocol):
    """The tensors that a checkpoint stores apart from its skeleton, and that can be read in part.

    Attributes:
        infos: Describes each tensor, by its key. The weights come first.
    """

    infos: Mapping[str, TensorInfo]

    def stored(self, key: str) -> StoredTensor:
        """Returns a tensor that is still on disk. It can be read even after the checkpoint has been closed."""

    def start_whole(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        """Returns new row-major CPU tensors, which hold all their values once `finish_reading` has returned.

        For a tied tensor, pass the key under which its values are stored.
        """


class CheckpointReader(Protocol):
    """An open checkpoint. Every byte that it hands out has been checked against its checksum, if there is one.

    One thread uses it at a time, and it never talks to other ranks. Damage raises a `CorruptCheckpointError`.

    Attributes:
        layout: "file" or "shards", or for other libraries' formats "safetensors", "huggingface" or "dcp".
        written_by_us: Whether this package wrote it.
        has_checksums: Whether it can be verified.
        world_size: The number of ranks that wrote it, if the format records that outside the skeleton.
        save_id: The id that tells this save from other saves under the same name, if the format has save ids.
    """

    layout: str
    written_by_us: bool
    has_checksums: bool
    world_size: int | None
    save_id: str | None

    @property
    def tensors(self) -> TensorIndex | None:
        """The tensors that lie apart from the skeleton. It is None if they all come with the skeleton."""

    def skeleton(
        self, tensors: Mapping[str, Any], *, map_location: Any, weights_only: bool | None, memory_map: bool
    ) -> Any:
        """Unpickles the state under the rules of `torch.load`. `tensors` supplies the tensors of the index, by key.

        With `memory_map`, the tensors that come with the skeleton are mapped instead of read, so their checksums are
        not checked. The caller must then have called `verify`.
        """

    def read_partly(self) -> PartlyReadFile | None:
        """Returns a reader that can leave records unread, or None unless this is a single file with checksums."""
        return None

    def inert_skeleton(self, known: KnownFunctions) -> Any:
        """Parses the state without importing or running anything except `known`. Every tensor is a `StoredTensor`."""

    def rank_state(self, rank: int | None) -> list[bytes | None]:
        """Returns the record of each rank that saved, or an empty list if the records are absent or in the skeleton.

        If `rank` is given, only the entry at `rank` modulo the number of saving ranks is read. The other entries are
        None.
        """

    def open_overlay(self, rank: int) -> AbstractContextManager["CheckpointReader"]:
        """Opens the file with the tensors in which a rank differed from rank 0. It raises if there is no such file."""

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Checks one rank's share of the bytes. The shares of all ranks cover the whole checkpoint."""
