"""An export appears whole or not at all, and takes the place of nothing but an earlier one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import Place, Url, publish, remove, workspace
from lightning_ckpt.storage.local import make_directories, sync_directory
from lightning_ckpt.storage.staging import Staging, new_id, sweep


@contextmanager
def new_output(target: Place, source: Place, overwrite: bool, files: Sequence[str]) -> Iterator[Place]:
    """Yield where to write. `files` are the patterns of a directory's files, and none for a single file."""
    if any(
        f"{inner.resolve()}/".startswith(f"{outer.resolve()}/") for inner, outer in ((target, source), (source, target))
    ):
        raise CheckpointError(f"{target} is the checkpoint itself, holds it, or lies in it. Name another place.")
    _check(target, overwrite, files)
    if isinstance(target, Path):
        make_directories(target.parent)
        sweep(target.parent)
        with Staging(target.parent) as staged:
            if files:
                staged.mkdir()
            yield staged
            sync_directory(staged if files else staged.parent)
            _check(target, overwrite, files)  # again, since that may have taken hours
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


def _check(target: Place, overwrite: bool, files: Sequence[str]) -> None:
    is_directory = publish.is_real_directory(target)
    names = sorted(child.name for child in target.iterdir()) if is_directory else []
    if not names and (is_directory or not (target.exists() or os.path.lexists(str(target)))):
        return
    if not overwrite:
        raise CheckpointError(f"{target} exists. Name another place, or pass --overwrite.")
    if isinstance(target, Url) and files:
        raise CheckpointError(
            f"{target} exists, and a store cannot replace a directory in one step. Name another place."
        )
    for name in (name for name in names if not any(fnmatchcase(name, pattern) for pattern in files)):
        raise CheckpointError(f"{target} holds {name!r}, which is no part of such an export. Name another place.")
