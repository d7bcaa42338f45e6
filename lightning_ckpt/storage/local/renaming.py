"""Makes a checkpoint appear on a filesystem in one step, so that its name is never seen unfinished."""

import ctypes
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from typing_extensions import override

from lightning_ckpt.storage.local.claims import Claim, discard, hidden_path, is_claimed, sweep
from lightning_ckpt.storage.local.files import StreamedFile, make_directories, sync_directory
from lightning_ckpt.storage.names import MANIFEST, new_id
from lightning_ckpt.storage.protocols import StoragePath, Transaction

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class LocalTransaction(Transaction):
    """Collects the files in a hidden directory beside the target, and renames them into place."""

    def __init__(self, target: Path, save_id: str) -> None:
        self.id = save_id
        self._target = target
        self._root = hidden_path(target.parent, save_id)
        # Only rank 0 holds the claim. Any other rank could delete what is just being published.
        self._claim: Claim | None = None

    @property
    @override
    def data(self) -> Path:
        return self._root / self.id

    @property
    @override
    def file(self) -> Path:
        return self.data / "archive"

    @override
    def claim(self) -> None:
        make_directories(self._target.parent)
        self._claim = Claim(self._target.parent, self.id)
        self.data.mkdir(parents=True)

    @override
    def claim_plain_directory(self) -> Path:
        self.claim()
        return self.data

    @override
    def sweep(self) -> None:
        sweep(self._target.parent)

    @override
    def borrow(self, names: Iterable[str], source: StoragePath) -> None:
        assert isinstance(source, Path)
        for name in names:
            try:
                os.link(source / name, self.data / name)  # Our files never change in place, so they can be shared.
            except OSError:  # The filesystem has no hard links.
                shutil.copyfile(source / name, self.data / name)
                with open(self.data / name, "r+b") as copy:
                    os.fsync(copy.fileno())

    @override
    def publish_file(self) -> None:
        replace(self.file, self._target)

    @override
    def publish_directory(self, manifest: bytes, outdated: Iterable[str]) -> None:
        root, target = self._root, self._target
        with StreamedFile(root / MANIFEST) as file:
            file.write_at(0, memoryview(manifest))
        sync_directory(self.data)
        sync_directory(root)
        if not is_real_directory(target):
            replace(root, target)
            return
        # This overwrites a directory on any filesystem: the new data moves in beside the old, and then the manifest.
        os.rename(self.data, target / self.id)
        sync_directory(target)
        os.replace(root / MANIFEST, target / MANIFEST)
        sync_directory(target)
        for name in outdated:
            if not is_claimed(target.parent, name):  # Otherwise another job may be about to commit it.
                with suppress(OSError):
                    os.rename(target / name, root / name)  # It is deleted, or swept, with the hidden directory.

    @override
    def publish_plain_directory(self) -> None:
        sync_directory(self.data)
        replace(self.data, self._target)

    @override
    def close(self) -> None:
        if self._claim is not None:
            self._claim.close()


def is_real_directory(path: Path) -> bool:
    """Returns whether the path is a directory, and not a link to one."""
    return path.is_dir() and not path.is_symlink()


def replace(staged: Path, target: Path) -> None:
    """Durably puts a finished file, link or directory at `target`, in place of whatever is there."""
    if not os.path.lexists(target) or not (is_real_directory(staged) or is_real_directory(target)):
        os.replace(staged, target)
        sync_directory(target.parent)
        return
    # A rename can neither put a directory over a file nor anything over a directory.
    if not _exchange(staged, target):
        old = target.with_name(f".old-{new_id()}")  # This name is never swept, since for a moment it is the only copy.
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


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two names atomically, and returns whether it could. Linux can on local filesystems, but not on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and not renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
