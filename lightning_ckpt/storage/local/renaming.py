"""Makes a checkpoint appear on a filesystem in one step, so that its name is never seen unfinished."""

import ctypes
import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from typing_extensions import override

from lightning_ckpt.storage.local.claims import Claim
from lightning_ckpt.storage.local.files import discard, is_real_directory, sync_directory, write_whole
from lightning_ckpt.storage.local.spares import discard_spares, spare_path
from lightning_ckpt.storage.local.transaction import MountedTransaction
from lightning_ckpt.storage.names import MANIFEST, new_id

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class RenamingTransaction(MountedTransaction):
    """Collects the files in a hidden directory beside the target, and renames them into place."""

    # Only rank 0 holds the claim. Closing a claim deletes the hidden directory, so another rank with a claim could
    # delete the files while rank 0 publishes them.
    _claim: Claim | None = None

    @property
    @override
    def data(self) -> Path:
        return self._hidden / self.id

    @property
    @override
    def file(self) -> Path:
        return self.data / "archive"

    @override
    def claim(self, *, is_directory: bool) -> None:
        self._claim = Claim(self._target.parent, self.id)
        self.data.mkdir(parents=True)

    @override
    def claim_plain_directory(self) -> Path:
        self.claim(is_directory=True)
        return self.data

    @override
    def refresh(self) -> None:
        pass  # On these mounts, rank 0's write of the skeleton has already refreshed the listing.

    @override
    def publish_file(self) -> None:
        replace(self.file, self._target)

    @override
    def publish_directory(self, manifest: bytes, outdated: Iterable[str]) -> None:
        if is_real_directory(self._target):
            write_whole(self.data / MANIFEST, manifest)
        elif self._publish_as_new(manifest):
            return
        # The manifest moves into the target inside the data directory, so that another job's change to the target
        # cannot separate the manifest from its data.
        target = self._target
        sync_directory(self.data)
        os.rename(self.data, target / self.id)
        sync_directory(target)
        os.replace(target / self.id / MANIFEST, target / MANIFEST)
        sync_directory(target)
        for path in self._deletable(outdated):
            try:
                os.rename(path, self._hidden / path.name)  # It is deleted, or swept, with the hidden directory.
            except OSError:  # A directory that came with a container's image cannot be renamed.
                discard(path)

    def _publish_as_new(self, manifest: bytes) -> bool:
        """Renames the hidden directory to the target, and returns whether that succeeded.

        It returns False if another job has just put a directory at the target. The manifest is then left in `data`.
        """
        write_whole(self._hidden / MANIFEST, manifest)
        sync_directory(self.data)
        sync_directory(self._hidden)
        try:
            replace(self._hidden, self._target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            os.rename(self._hidden / MANIFEST, self.data / MANIFEST)
            return False
        return True

    @override
    def publish_plain_directory(self) -> None:
        sync_directory(self.data)
        replace(self.data, self._target)

    @override
    def close(self) -> None:
        if self._claim is not None:
            self._claim.close()


def replace(staged: Path, target: Path) -> None:
    """Durably puts a finished file, link or directory at `target`, in place of whatever is there."""
    if not os.path.lexists(target) or not (is_real_directory(staged) or is_real_directory(target)):
        os.replace(staged, target)
        sync_directory(target.parent)
    elif _exchange(staged, target):  # A rename can neither put a directory over a file nor anything over a directory.
        sync_directory(target.parent)
        discard(staged)
    else:
        _replace_in_two_steps(staged, target)
    discard_spares(target)


def _replace_in_two_steps(staged: Path, target: Path) -> None:
    spare = spare_path(target, new_id())  # No sweep touches it, since for a moment it is the only copy.
    spare.parent.mkdir()
    try:
        os.rename(target, spare)
        try:
            os.rename(staged, target)
        except OSError:
            os.rename(spare, target)
            raise
        sync_directory(target.parent)
        os.rename(spare, staged)
        discard(staged)
    finally:
        with suppress(OSError):
            spare.parent.rmdir()


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two names atomically, and returns whether it could. Linux can on local filesystems, but not on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and not renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
