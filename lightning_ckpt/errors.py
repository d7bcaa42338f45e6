"""What the package raises."""

from importlib import metadata


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint is damaged, or its save never finished."""


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """Nothing is at the path. Programs written for Lightning's own IO catch FileNotFoundError."""


class OutOfTouchError(CheckpointError):
    """A rank is dead or late, so there is no use in waiting for it again."""


class StoreError(CheckpointError):
    """An object store has failed a request. That says nothing of the checkpoint."""


def damaged(checkpoint: object, detail: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{checkpoint} is damaged: {detail}.")


def unshared(detail: str) -> CheckpointError:
    return CheckpointError(f"{detail}, so the ranks share no filesystem there. Save to one that they all mount.")


def moved(library: str, detail: str, remedy: str = "") -> CheckpointError:
    try:
        version = metadata.version(library)
    except metadata.PackageNotFoundError:
        version = "as installed"
    return CheckpointError(
        f"lightning_ckpt cannot work with {library} {version}: {detail}. Upgrade lightning-ckpt, or go back to a "
        f"release of {library} that it supports.{remedy}"
    )


def misfit(checkpoint: object, what: str, detail: object) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint} does not fit {what}: {str(detail).rstrip('. ')}. Adapt the checkpoint in on_load_checkpoint, "
        "or set strict_loading = False (in Fabric, strict=False) to skip missing and extra keys."
    )
