"""An export appears whole or not at all, and takes the place of nothing but an earlier one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import StoragePath, Url, publish, remove, workspace
from lightning_ckpt.storage.local import make_directories, sync_directory
from lightning_ckpt.storage.staging import Staging, new_id, sweep


@contextmanager
def new_output(
    target: StoragePath, source: StoragePath, overwrite: bool, files: Sequence[str]
) -> Iterator[StoragePath]:
    """Yield where to write. `files` are the patterns of a directory's files, and none for a single file."""
    if isinstance(target, Path) and files:  # a link may lead to a larger disk
        target = Path(os.path.realpath(target))
    old, new = (f"{place if isinstance(place, Url) else os.path.realpath(place)}/" for place in (source, target))
    if old.startswith(new) or new.startswith(old):
        raise CheckpointError(f"{target} is the checkpoint itself, holds it, or lies in it. Name another place.")
    _check(target, overwrite, files)
    if isinstance(target, Path):
        if target == Path.cwd():
            raise CheckpointError(f"{target} is the current directory, which an export would replace. Name a new one.")
        make_directories(target.parent)
        sweep(target.parent)
        with Staging(target.parent) as staged:
            if files:
                staged.mkdir()
            yield staged
            sync_directory(staged if files else staged.parent)
            _check(target, overwrite, files)  # again, since that may have taken hours
            for name in (name for name in files if (target / name).exists() and not (staged / name).exists()):
                raise CheckpointError(f"{target} holds {name!r}, which this export would lose. Name another place.")
            publish.replace(staged, target)
    elif not files:
        with closing(workspace(target, new_id())) as work:
            work.claim()
            yield work.file
            _check(target, overwrite, files)
            work.publish_file()
    else:  # a store cannot rename, so the file that names the others comes last
        try:
            yield target
        except BaseException:
            with suppress(CheckpointError, OSError):
                remove(target)
            raise


def _check(target: StoragePath, overwrite: bool, files: Sequence[str]) -> None:
    is_directory = publish.is_real_directory(target)
    names = sorted(child.name for child in target.iterdir()) if is_directory else []
    if not (target.exists() or target.is_symlink()) or (files and is_directory and not names):
        return
    if is_directory != bool(files):
        kinds = ("a directory", "a file") if is_directory else ("a file", "a directory")
        raise CheckpointError(f"{target} exists as {kinds[0]}, and this export is {kinds[1]}. Name another place.")
    if not overwrite:
        raise CheckpointError(f"{target} exists. Name another place, or pass --overwrite.")
    if isinstance(target, Url) and files:
        raise CheckpointError(
            f"{target} exists, and a store cannot replace a directory in one step. Name another place."
        )
    for name in (name for name in names if not any(fnmatchcase(name, pattern) for pattern in files)):
        raise CheckpointError(f"{target} holds {name!r}, which is no part of such an export. Name another place.")
