"""Open and verify what lies at a path, and say what else there is if it is damaged."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from lightning_ckpt.engine.coordinator import LOCAL, Coordinator, Decide
from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, MissingCheckpointError
from lightning_ckpt.formats.blocks import BlockReader, Progress
from lightning_ckpt.formats.dcp.directory import is_stock_directory
from lightning_ckpt.formats.sharded.directory import ShardDirectory
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.storage import StoragePath, locate, newest_first, open_file, size_of
from lightning_ckpt.storage.names import MANIFEST

NEMO_WEIGHTS = "weights"  # where a checkpoint of NeMo's keeps ours, beside its context
_SUGGESTION_BUDGET = 4 << 30  # how many bytes an error may read to find an intact checkpoint


def verify(path: str | os.PathLike[str]) -> None:
    """Check every checksum, and that the shards cover each tensor, or raise. Nothing is unpickled."""
    checkpoint = locate(path)
    on_every_rank(LOCAL, checkpoint, lambda: verify_share(checkpoint))


def verify_together(path: StoragePath, coordinator: Coordinator) -> None:
    """The ranks share the reading of a directory of ours. Anything else is checked as it is opened."""
    on_every_rank(coordinator, path, lambda: verify_share(path, coordinator) if (path / MANIFEST).exists() else None)


def verify_share(path: StoragePath, coordinator: Coordinator = LOCAL, progress: Progress | None = None) -> None:
    if is_directory(path):
        with shard_directory(path, progress) as directory:
            directory.verify(coordinator.rank, coordinator.size)
        return
    with checked_zip(path, progress) as archive:
        if not archive.has_checksums:
            raise CheckpointError(f"{path} was saved without checksums. Load it and save it again to give it some.")
        archive.verify()


def on_every_rank(
    coordinator: Coordinator, path: StoragePath, read: Callable[[], object], decide: Decide | None = None
) -> None:
    """Run `read` and share its failure. Damage comes with a pointer to a checkpoint that may do instead."""
    try:
        coordinator.exchange("load", path, read, decide)
    except CorruptCheckpointError as error:
        advice = coordinator.exchange("advice", path, lambda: None, lambda reports: [_advice(path)] * len(reports))
        raise CorruptCheckpointError(f"{error} {advice}") from error.__cause__


def is_directory(path: StoragePath) -> bool:
    """A web server may serve a directory's files, and not the directory."""
    return not path.is_file() and (path.is_dir() or (path / MANIFEST).is_file())


def shards_in(path: StoragePath) -> StoragePath:
    inner = path / NEMO_WEIGHTS
    return inner if not (path / MANIFEST).exists() and (inner / MANIFEST).exists() else path


@contextmanager
def checked_zip(path: StoragePath, progress: Progress | None = None) -> Iterator[CheckedZip]:
    if not path.exists():
        is_link = isinstance(path, Path) and path.is_symlink()
        reason = f"it links to {os.readlink(str(path))}, which is gone" if is_link else "nothing is there"
        raise MissingCheckpointError(f"Checkpoint file not found: {path}: {reason}. Check the path.")
    with closing(open_file(path)) as file, closing(BlockReader(progress)) as blocks:
        yield CheckedZip(str(path), file, blocks)


@contextmanager
def shard_directory(path: StoragePath, progress: Progress | None = None) -> Iterator[ShardDirectory]:
    if is_stock_directory(path):
        raise CheckpointError(
            f"{path} is laid out by Lightning's own distributed checkpointing. Resume it under the strategy that "
            "does so, or turn it into one file with `python -m lightning.pytorch.utilities.consolidate_checkpoint`."
        )
    path = shards_in(path)
    if not (path / MANIFEST).exists() and (inside := sorted(entry.name for entry in path.glob("*.ckpt"))):
        raise CheckpointError(f"{path} is a directory of checkpoints. Name one, such as {path / inside[-1]}.")
    with closing(ShardDirectory(path, progress)) as directory:
        yield directory


def _advice(path: StoragePath) -> str:
    budget = _SUGGESTION_BUDGET
    with suppress(CheckpointError, OSError):  # not every store can be listed
        is_nemos = path.name == NEMO_WEIGHTS
        others = path.parent.parent.glob(f"[!.]*/{NEMO_WEIGHTS}") if is_nemos else path.parent.glob("*.ckpt")
        for other in newest_first(other for other in others if other.resolve() != path.resolve()):
            if (budget := budget - size_of(other)) < 0:
                return f"Try {other} beside it, after checking it with `lightning-ckpt verify`."
            with suppress(CheckpointError, OSError):
                verify_share(other)
                return f"The newest intact checkpoint beside it is {other}."
    return "No intact checkpoint lies beside it; restore it from a copy."
