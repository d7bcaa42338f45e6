"""Make checkpoints appear and disappear in one step, so that a checkpoint's name is never seen unfinished."""

import ctypes
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lightning_ckpt.storage.local import sync_directory
from lightning_ckpt.storage.staging import Staging, discard, is_claimed, new_id

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def replace(staged: Path, target: Path) -> None:
    """Put a finished file, link or directory at `target`, in place of whatever is there."""
    if not os.path.lexists(target) or not (is_real_directory(staged) or is_real_directory(target)):
        os.replace(staged, target)
        sync_directory(target.parent)
        return
    # A rename can neither put a directory over a file nor anything over a directory.
    if not _exchange(staged, target):
        old = target.with_name(f".old-{new_id()}")  # never swept, since for a moment it is the only copy
        os.rename(target, old)
        try:
            os.rename(staged, target)
        except OSError:
            os.rename(old, target)
            raise
        sync_directory(target.parent)
        os.rename(old, staged)
    sync_directory(target.parent)
    discard(staged)


def merge(staged: Path, target: Path, *, data: str, commit_point: str, outdated: Iterable[str]) -> None:
    """Overwrite a directory on any filesystem: move the data in beside the old, then replace the commit point."""
    os.rename(staged / data, target / data)
    sync_directory(target)
    os.replace(staged / commit_point, target / commit_point)
    sync_directory(target)
    for name in outdated:
        if not is_claimed(target.parent, name):  # another job may be about to commit it
            with suppress(OSError):
                os.rename(target / name, staged / name)  # to be deleted, or swept, with the staging directory


def link(target: Path, link_path: Path) -> None:
    """Point `link_path` at `target`, with no moment at which it is missing."""
    with Staging(link_path.parent) as staged:
        try:
            os.symlink(os.path.relpath(target, link_path.parent), staged)
        except OSError:  # a filesystem without links gets a copy, as it does from Lightning
            (shutil.copytree if target.is_dir() else shutil.copy)(target, staged)
        replace(staged, link_path)


def remove(target: Path) -> None:
    """Delete a checkpoint. A directory loses its name first, since deleting its files takes many steps."""
    if is_real_directory(target):
        with Staging(target.parent) as hidden:
            os.rename(target, hidden)
            sync_directory(target.parent)
    else:
        target.unlink(missing_ok=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names atomically, where the system can: Linux can on local filesystems, but not on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and not renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
