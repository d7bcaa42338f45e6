"""Publishes an export in one step, and makes sure that it replaces nothing except an earlier export."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import StoragePath, is_real_directory, new_transaction, storage_for, write_file


@dataclass(frozen=True, kw_only=True)
class Output:
    """An export that is ready to be written.

    Attributes:
        write: Writes the export at the given path.
        files: Glob patterns for the entries of the export's directory. It is empty for a format that is a single file.
        notes: What to tell the user.
    """

    write: Callable[[StoragePath], object]
    files: Sequence[str]
    notes: Sequence[str]


def top_names(paths: Iterable[str]) -> set[str]:
    """Returns a glob pattern for the first component of each of these relative paths."""
    return {glob.escape(path.partition("/")[0]) for path in paths}


def write_files(directory: StoragePath, files: Mapping[str, bytes]) -> None:
    """Writes small files in order, by their relative paths."""
    for name, content in files.items():
        if isinstance(path := directory / name, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content)


@contextmanager
def new_output(
    target: StoragePath, sources: Iterable[StoragePath], overwrite: bool, files: Sequence[str]
) -> Iterator[StoragePath]:
    """Yields where to write an export, and publishes it at `target` when the block ends.

    Args:
        target: Where the export is to appear.
        sources: The checkpoint that is being exported and its base, which the target must not overlap.
        overwrite: Whether an earlier export may be replaced.
        files: Glob patterns for the files of an export that is a directory. It is empty for a single file.
    """
    if files:
        # The target may be a link to a larger disk, and the export should then go to that disk.
        target = _real_path(target)
    check_target(target, sources, overwrite, files)
    with closing(new_transaction(target)) as transaction:
        transaction.sweep()
        if not files:
            transaction.claim(is_directory=False)
            yield transaction.file
            # The export may have taken hours, so the target is checked again. That is skipped on a mount where the file
            # was written in place, since the target is then this export itself.
            if not (storage_for(target).is_mounted and transaction.file == target):
                _check_replaceable(target, overwrite, files)
            transaction.publish_file()
            return
        staged = transaction.claim_plain_directory()
        yield staged
        if staged != target:  # In a bucket, the files were written in place, so there is nothing to check again.
            _check_replaceable(target, overwrite, files)
            for name in files:
                if (target / name).exists() and not (staged / name).exists():
                    raise CheckpointError(f"{target} holds {name!r}, which this export would lose. Name another place.")
        transaction.publish_plain_directory()


def check_target(target: StoragePath, sources: Iterable[StoragePath], overwrite: bool, files: Sequence[str]) -> None:
    """Raises if an export to `target` would destroy anything except an earlier export.

    The arguments mean the same as for `new_output`.
    """
    for source in sources:
        source_prefix, target_prefix = f"{_real_path(source)}/", f"{_real_path(target)}/"
        if source_prefix.startswith(target_prefix) or target_prefix.startswith(source_prefix):
            raise CheckpointError(f"{target} is {source} itself, holds it, or lies in it. Name another place.")
    _check_replaceable(_real_path(target) if files else target, overwrite, files)
    if _real_path(target) == Path.cwd():
        raise CheckpointError(f"{target} is the current directory, which an export would replace. Name a new one.")


def _real_path(path: StoragePath) -> StoragePath:
    """Follows links. Unlike `Path.resolve`, this does not raise for a loop of them."""
    return Path(os.path.realpath(path)) if isinstance(path, Path) else path


def _check_replaceable(target: StoragePath, overwrite: bool, files: Sequence[str]) -> None:
    """Raises unless the target is absent, an empty directory, or an earlier export that may be overwritten."""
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
