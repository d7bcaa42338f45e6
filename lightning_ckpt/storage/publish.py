"""Make checkpoints appear and disappear in one step, so that a checkpoint's name is never seen unfinished."""

import ctypes
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from lightning_ckpt.storage.local import sync_directory

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def new_save_id() -> str:
    return secrets.token_hex(8)  # not from `random`, which users seed and which saving must not advance


def staging_path(target: Path, save_id: str) -> Path:
    """Where a save works. Lightning's searches for `last*.ckpt` and `ckpt_` never match this name."""
    return target.with_name(f".tmp-{save_id}")


def is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def replace(staged: Path, target: Path) -> None:
    """Put a finished file, link or directory at `target`, in place of whatever is there."""
    if not os.path.lexists(target) or not (is_real_directory(staged) or is_real_directory(target)):
        os.replace(staged, target)
        sync_directory(target.parent)
        return
    # A rename can neither put a directory over a file nor anything over a directory.
    old = staged
    if not _exchange(staged, target):
        old = target.with_name(f".old-{new_save_id()}")
        os.rename(target, old)
        try:
            os.rename(staged, target)
        except OSError:
            os.rename(old, target)
            raise
    sync_directory(target.parent)
    discard(old)


def merge(staged: Path, target: Path, *, data: str, commit_point: str, outdated: Iterable[str]) -> None:
    """Overwrite a directory on any filesystem: move the data in beside the old, then replace the commit point."""
    os.rename(staged / data, target / data)
    sync_directory(target)
    os.replace(staged / commit_point, target / commit_point)
    sync_directory(target)
    for path in (staged, *(target / name for name in outdated)):
        discard(path)


def link(target: Path, link_path: Path) -> None:
    """Point `link_path` at `target`, with no moment at which it is missing."""
    staged = staging_path(link_path, new_save_id())
    try:
        os.symlink(os.path.relpath(target, link_path.parent), staged)
    except OSError:  # a filesystem without links gets a copy, as it does from Lightning
        (shutil.copytree if target.is_dir() else shutil.copy)(target, staged)
    replace(staged, link_path)


def remove(target: Path) -> None:
    """Delete a checkpoint. A directory loses its name first, since deleting its files takes many steps."""
    if is_real_directory(target):
        hidden = staging_path(target, new_save_id())
        os.rename(target, hidden)
        shutil.rmtree(hidden, ignore_errors=True)  # NFS keeps files that some reader still has open
    else:
        target.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Delete what no checkpoint refers to. That costs only space if it fails, so it never raises."""
    try:
        path.unlink()
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names atomically, where the system can: Linux can on local filesystems, but not on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and not renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
