"""Makes an export appear whole or not at all, and in the place of nothing but an earlier export."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import StoragePath, is_real_directory, new_transaction, storage_for


@contextmanager
def new_output(
    target: StoragePath, source: StoragePath, overwrite: bool, files: Sequence[str]
) -> Iterator[StoragePath]:
    """Yields where to write an export, and publishes it at `target` when the block ends.

    Args:
        target: Where the export is to appear.
        source: The checkpoint that is being exported, which the target must not overlap.
        overwrite: Whether an earlier export may be replaced.
        files: Glob patterns for the files of an export that is a directory. It is empty for a single file.
    """
    if files:
        target = _real_path(target)  # A link may lead to a larger disk.
    source_prefix, target_prefix = f"{_real_path(source)}/", f"{_real_path(target)}/"
    if source_prefix.startswith(target_prefix) or target_prefix.startswith(source_prefix):
        raise CheckpointError(f"{target} is the checkpoint itself, holds it, or lies in it. Name another place.")
    _check_replaceable(target, overwrite, files)
    if target == Path.cwd():
        raise CheckpointError(f"{target} is the current directory, which an export would replace. Name a new one.")

    with closing(new_transaction(target)) as transaction:
        transaction.sweep()
        if not files:
            transaction.claim(is_directory=False)
            yield transaction.file
            if not (storage_for(target).is_mounted and transaction.file == target):  # Otherwise it is ours by now.
                _check_replaceable(target, overwrite, files)  # The export may have taken hours.
            transaction.publish_file()
            return
        staged = transaction.claim_plain_directory()
        yield staged
        if staged != target:  # A bucket has had the files written in place.
            _check_replaceable(target, overwrite, files)
            for name in files:
                if (target / name).exists() and not (staged / name).exists():
                    raise CheckpointError(f"{target} holds {name!r}, which this export would lose. Name another place.")
        transaction.publish_plain_directory()


def _real_path(path: StoragePath) -> StoragePath:
    """Follows links. Unlike `Path.resolve`, this does not raise for a loop of them."""
    return Path(os.path.realpath(path)) if isinstance(path, Path) else path


def _check_replaceable(target: StoragePath, overwrite: bool, files: Sequence[str]) -> None:
    is_directory = is_real_directory(target)
    names = sorted(child.name for child in target.iterdir()) if is_directory else []
    if not (target.exists() or target.is_symlink()) or (files and is_directory and not names):
        return
    if is_directory != bool(files):
        found, wanted = ("a directory", "a file") if is_directory else ("a file", "a directory")
        raise CheckpointError(f"{target} exists as {found}, and this export is {wanted}. Name another place.")
    if not overwrite:
        raise CheckpointError(f"{target} exists. Name another place, or pass --overwrite.")
    if files and not storage_for(target).has_directories:
        raise CheckpointError(
            f"{target} exists, and a store cannot replace a directory in one step. Name another place."
        )
    for name in names:
        if not any(fnmatchcase(name, pattern) for pattern in files):
            raise CheckpointError(f"{target} holds {name!r}, which is no part of such an export. Name another place.")
