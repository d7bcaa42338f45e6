"""Lays checkpoints out as bytes on disk, and reads them back. docs/format.md is the specification.

Nothing in this package talks to other ranks, so any rank may call it alone. A function runs in its caller's thread
unless its docstring says otherwise. An open reader must be used by only one thread at a time.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_ckpt.errors import CheckpointError

FORMAT_VERSION = 2

_MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError),
    *(pickle.UnpicklingError, EOFError),
)


@contextmanager
def parsing(damage: CheckpointError) -> Iterator[None]:
    """Raises `damage` in place of any error that malformed input causes in the block.

    Parsers need this even after a checksum has matched. A checksum shows that a file has not changed since it was
    written, but not that its writer followed the format.
    """
    try:
        yield
    except _MALFORMED as error:
        raise damage from error


def newer_version(checkpoint: object, version: object) -> CheckpointError:
    """Returns the error for a checkpoint that a later release has written."""
    return CheckpointError(
        f"{checkpoint} has format version {version}, and this lightning_ckpt reads up to version {FORMAT_VERSION}. "
        "Upgrade lightning-ckpt to open it."
    )
