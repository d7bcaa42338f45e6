"""Verifies checkpoints, and says what else there is if one is damaged."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.coordinator import LOCAL, Coordinator
from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, ReplacedError
from lightning_ckpt.formats.blocks import Progress
from lightning_ckpt.formats.dcp.directory import is_stock_directory, verify_stock_directory
from lightning_ckpt.formats.opening import NEMO_WEIGHTS, open_checkpoint
from lightning_ckpt.formats.reader import CheckpointReader
from lightning_ckpt.storage import StoragePath, locate, manifest_of, newest_first, readable, size_of

Result = TypeVar("Result")

_READ_ATTEMPTS = 10
_ADVICE_BUDGET = 4 << 30  # An error may read this many bytes to find an intact checkpoint.


def verify(path: str | os.PathLike[str]) -> None:
    """Checks every checksum, and that the shards cover each tensor, or raises. Nothing is unpickled.

    It runs in the calling process alone.
    """
    checkpoint = locate(path)
    with reading(checkpoint):
        again_if_replaced(lambda: verify_whole(checkpoint))


def again_if_replaced(read: Callable[[], Result]) -> Result:
    """Returns what `read` returns, and starts it over a few times if a live run replaces the checkpoint meanwhile."""
    for _ in range(_READ_ATTEMPTS - 1):
        with suppress(ReplacedError):
            return read()
    return read()


def verify_whole(path: StoragePath, progress: Progress | None = None) -> None:
    """Does what `verify` does, but adds no advice to an error."""
    with open_checkpoint(path, progress) as reader:
        verify_open(reader, path)


def verify_open(reader: CheckpointReader, path: StoragePath) -> None:
    """Does the same for a checkpoint that is open already."""
    if not reader.has_checksums:
        raise CheckpointError(f"{path} was saved without checksums. Load it and save it again to give it some.")
    reader.verify()


def verify_shards_together(path: StoragePath, coordinator: Coordinator) -> None:
    """Verifies a shard directory, with each rank reading its share. All ranks call this together.

    Any other checkpoint is left to be checked as it is loaded.
    """

    def verify_share() -> None:
        if manifest_of(readable(path)).exists():
            with open_checkpoint(path) as reader:
                reader.verify(coordinator.rank, coordinator.size)

    with reading(path, coordinator) as channel:
        again_if_replaced(lambda: channel.all_ok("load", verify_share))


def verify_stock_directory_together(path: StoragePath, coordinator: Coordinator) -> bool:
    """Returns whether Lightning's own distributed checkpointing wrote the path, and if so verifies it.

    All ranks call this together. Rank 0 looks for all, so that one that cannot see the path fails in the same step.
    """
    with reading(path, coordinator) as channel:
        if not channel.broadcast("look", lambda: is_stock_directory(path)):
            return False
        channel.all_ok("load", lambda: verify_stock_directory(path, coordinator.rank, coordinator.size))
    return True


@contextmanager
def reading(path: StoragePath, coordinator: Coordinator = LOCAL) -> Iterator[Channel]:
    """Opens the channel for reading a checkpoint, and adds to an error about damage which one may do instead.

    All ranks enter it together. If there are several, they must read only within the channel's steps, so that all raise
    the same error.
    """
    channel = coordinator.open("load", path)
    try:
        yield channel
    except CorruptCheckpointError as error:
        advice = channel.broadcast("advice", lambda: _advice(path))
        raise CorruptCheckpointError(f"{error} {advice}") from error.__cause__


def _advice(damaged: StoragePath) -> str:
    budget = _ADVICE_BUDGET
    with suppress(CheckpointError, OSError):  # Not every store can be listed.
        if damaged.name == NEMO_WEIGHTS:
            siblings = damaged.parent.parent.glob(f"[!.]*/{NEMO_WEIGHTS}")
        else:
            siblings = damaged.parent.glob("*.ckpt")
        for other in newest_first(other for other in siblings if other.resolve() != damaged.resolve()):
            budget -= size_of(other)
            if budget < 0:
                return f"Try {other} beside it, after checking it with `lightning-ckpt verify`."
            with suppress(CheckpointError, OSError):
                verify_whole(other)
                return f"The newest intact checkpoint beside it is {other}."
    return "No intact checkpoint lies beside it; restore it from a copy."
