"""Verifies checkpoints, and suggests another checkpoint if it finds damage."""

import os
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.coordinator import LOCAL, Coordinator
from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, ReplacedError
from lightning_ckpt.formats.blocks import Progress
from lightning_ckpt.formats.dcp.directory import LIGHTNINGS_REST
from lightning_ckpt.formats.dcp.reader import DcpReader
from lightning_ckpt.formats.opening import NEMO_WEIGHTS, open_checkpoint
from lightning_ckpt.formats.reader import CheckpointReader
from lightning_ckpt.storage import StoragePath, locate, manifest_of, newest_first, readable, size_of, storage_for

Result = TypeVar("Result")

ONLY_COMPLETE = "is complete, but its format has no checksums, so a changed value would go unnoticed."

_READ_ATTEMPTS = 10
_ADVICE_BUDGET = 4 << 30  # The search for an intact checkpoint to name in an error may read this many bytes.


def verify(path: str | os.PathLike[str]) -> None:
    """Checks every checksum, and that the shards cover each tensor, or raises. Nothing is unpickled.

    It runs in the calling process alone. Safetensors files have no checksums, so for them it warns that it could check
    only that they are complete.
    """
    checkpoint = locate(path)
    with reading(checkpoint):
        if not again_if_replaced(lambda: verify_whole(checkpoint)):
            warnings.warn(f"{checkpoint} {ONLY_COMPLETE}", stacklevel=2)


def again_if_replaced(read: Callable[[], Result]) -> Result:
    """Returns what `read` returns, and starts it over a few times if a live run replaces the checkpoint meanwhile."""
    for _ in range(_READ_ATTEMPTS - 1):
        with suppress(ReplacedError):
            return read()
    return read()


def verify_whole(path: StoragePath, progress: Progress | None = None) -> bool:
    """Does what `verify` does, but adds no advice to an error. It returns whether the format has checksums."""
    with open_checkpoint(path, progress) as reader:
        verify_open(reader, path)
        return reader.has_checksums


def verify_open(reader: CheckpointReader, path: StoragePath) -> None:
    """Verifies a checkpoint that is already open. Raises for a single file that was saved without checksums."""
    if reader.layout == "file" and not reader.has_checksums:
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


def verify_stock_directory_together(path: StoragePath, coordinator: Coordinator, roots: Collection[object]) -> bool:
    """Returns whether a Lightning strategy can load the path without the plugin, and if so verifies the checkpoint.

    The strategy can load a directory that Lightning wrote, that is on a mounted filesystem, and that has the strategy's
    keys (`roots`). All ranks call this together. Rank 0 decides for all ranks, so that a rank that cannot see the path
    fails in the same step as the others.
    """

    def strategy_can_load() -> bool:
        if not (storage_for(path).is_mounted and (path / LIGHTNINGS_REST).is_file()):
            return False
        with open_checkpoint(path) as reader:
            return isinstance(reader, DcpReader) and reader.saved_roots >= set(roots)

    def verify_share() -> None:
        with open_checkpoint(path) as reader:
            reader.verify(coordinator.rank, coordinator.size)

    with reading(path, coordinator) as channel:
        if not channel.broadcast("look", strategy_can_load):
            return False
        channel.all_ok("load", verify_share)
    return True


@contextmanager
def reading(path: StoragePath, coordinator: Coordinator = LOCAL) -> Iterator[Channel]:
    """Opens the channel for reading a checkpoint. If that is damaged, the error suggests another checkpoint.

    All ranks enter this context together. If there are several ranks, they must read only within the channel's steps,
    so that they all raise the same error.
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
