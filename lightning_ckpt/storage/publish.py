"""Make checkpoints appear and disappear in one step, so that a checkpoint's name is never seen unfinished."""

import ctypes
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lightning_ckpt.storage.local import StreamedFile, make_directories, sync_directory
from lightning_ckpt.storage.remote import Url
from lightning_ckpt.storage.staging import MANIFEST, Staging, discard, is_claimed, new_id, staging_path, sweep

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Workspace:
    """A hidden directory beside the target."""

    def __init__(self, target: Path, save_id: str) -> None:
        self.id, self._target, self._root = save_id, target, staging_path(target.parent, save_id)
        self.data = self._root / save_id
        self.file = self.data / "archive"
        self._staging: Staging | None = None  # rank 0's: any other could delete what is just being published

    def claim(self) -> None:
        make_directories(self._target.parent)
        self._staging = Staging(self._target.parent, self.id)
        self.data.mkdir(parents=True)

    def sweep(self) -> None:
        sweep(self._target.parent)

    def borrow(self, names: Iterable[str], source: Path | Url) -> None:
        """Our files are never changed in place, so they can be shared."""
        assert isinstance(source, Path)
        for name in names:
            try:
                os.link(source / name, self.data / name)
            except OSError:  # the filesystem has no hard links
                shutil.copyfile(source / name, self.data / name)
                with open(self.data / name, "r+b") as copy:
                    os.fsync(copy.fileno())

    def publish_file(self) -> None:
        replace(self.file, self._target)

    def publish_directory(self, manifest: bytes, outdated: Iterable[str]) -> None:
        root, target = self._root, self._target
        with StreamedFile(root / MANIFEST) as file:
            file.write_at(0, memoryview(manifest))
        sync_directory(self.data)
        sync_directory(root)
        if not is_real_directory(target):
            replace(root, target)
            return
        # This overwrites a directory on any filesystem: the data moves in beside the old, and then the manifest.
        os.rename(self.data, target / self.id)
        sync_directory(target)
        os.replace(root / MANIFEST, target / MANIFEST)
        sync_directory(target)
        for name in outdated:
            if not is_claimed(target.parent, name):  # another job may be about to commit it
                with suppress(OSError):
                    os.rename(target / name, root / name)  # to be deleted, or swept, with the staging directory

    def close(self) -> None:
        if self._staging is not None:
            self._staging.close()


def is_real_directory(path: Path | Url) -> bool:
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
