"""Bytes on disk. docs/format.md is the specification."""

from lightning_ckpt.errors import CheckpointError

FORMAT_VERSION = 1


def newer_version(checkpoint: object, version: object) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint} has format version {version}, and this lightning_ckpt reads up to version {FORMAT_VERSION}. "
        "Upgrade lightning-ckpt to open it."
    )
