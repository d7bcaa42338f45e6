"""Bytes on disk. docs/format.md is the specification."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_ckpt.errors import CheckpointError

FORMAT_VERSION = 1


@contextmanager
def parsing(damage: CheckpointError) -> Iterator[None]:
    """A checksum shows that a file is as it was written, but not that we wrote it."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise damage from error


def newer_version(checkpoint: object, version: object) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint} has format version {version}, and this lightning_ckpt reads up to version {FORMAT_VERSION}. "
        "Upgrade lightning-ckpt to open it."
    )
