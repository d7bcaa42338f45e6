"""The package's exceptions, and builders for the messages that several modules share.

The builders return an exception for the caller to raise. They are rank-local, and any thread may call them.
"""

import sys
from collections.abc import Sequence
from importlib import metadata


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint is damaged, or its save never finished."""


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """Nothing exists at the checkpoint's path.

    It is also a `FileNotFoundError`, because programs that were written for Lightning's own IO catch that.
    """


class OutOfTouchError(CheckpointError):
    """Another rank has died or missed a deadline, so there is no use in waiting for it again."""


class ReplacedError(CheckpointError):
    """Another job has replaced or deleted a checkpoint while it was being read, so the read must start over."""


class StalledError(CheckpointError):
    """A disk or an object store has not finished some work within the timeout. The work may still finish later."""


class StoreError(CheckpointError):
    """A request to an object store has failed. The checkpoint itself may well be intact."""


class RefusedError(StoreError):
    """An object store does not allow a request, and would answer it in the same way again."""


def check_platform() -> None:
    """Raises on Windows, where an import would otherwise fail later with an obscure error."""
    if sys.platform == "win32":
        raise ImportError(
            "lightning_ckpt does not support Windows: it needs POSIX file locks, signals and shared memory. Run it "
            "under WSL 2, or leave the plugin out there. A checkpoint that is one file opens with torch.load."
        )


def damaged(checkpoint: object, detail: str) -> CorruptCheckpointError:
    """Builds the error for a damaged checkpoint, from its path and a clause that says what is wrong with it."""
    return CorruptCheckpointError(f"{checkpoint} is damaged: {detail}.")


def replaced(checkpoint: object) -> ReplacedError:
    """Builds the error for a checkpoint that was replaced or deleted while it was being read."""
    return ReplacedError(
        f"{checkpoint} was replaced or deleted while it was being read. It is not damaged: try again, or read a "
        "checkpoint that its run keeps for longer."
    )


def stalled(what: str, seconds: float) -> StalledError:
    """Builds the error for work on a disk or a store that has outlasted the timeout, such as "the write"."""
    return StalledError(
        f"{what} has not finished after {seconds:g} seconds. Earlier checkpoints are intact. "
        "If the disk is merely slow, raise the `timeout` option."
    )


def unshared(detail: str) -> CheckpointError:
    """Builds the error for ranks that share no filesystem, from a clause that says what one of them cannot see."""
    return CheckpointError(f"{detail}, so the ranks share no filesystem there. Save to one that they all mount.")


def moved(library: str, detail: str) -> CheckpointError:
    """Builds the error for a release of another library that has moved or changed something that we rely on.

    Args:
        library: The name that it is installed under, by which its version is looked up.
        detail: A clause that says what has changed.
    """
    return CheckpointError(
        f"lightning_ckpt cannot work with {library} {version_of(library)}: {detail}. Upgrade lightning-ckpt, or go "
        f"back to a release of {library} that it supports."
    )


def some_of(names: Sequence[object], shown: int = 8) -> str:
    """Returns the first few of these names for a message, and how many more there are."""
    text = ", ".join(map(repr, names[:shown]))
    return f"{text} and {len(names) - shown} more" if len(names) > shown else text


def version_of(library: str) -> str:
    """Returns the installed version of a distribution, for a message."""
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "as installed"


def misfit(checkpoint: object, what: str, detail: object) -> CheckpointError:
    """Builds the error for an intact checkpoint that does not match what it is being loaded into.

    Args:
        checkpoint: Its path.
        what: What it is being loaded into, such as "the model".
        detail: A clause or an exception that says what differs.
    """
    return CheckpointError(
        f"{checkpoint} does not fit {what}: {str(detail).rstrip('. ')}. To skip missing and extra keys, load with "
        "strict=False. In a Trainer, set strict_loading = False, or adapt the checkpoint in on_load_checkpoint."
    )
