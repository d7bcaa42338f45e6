"""Saves and deletes on mounts that cannot rename directories, or cannot rename at all, like most mounted buckets.

A shard directory is written under its final name, and counts as a checkpoint once its manifest exists, as in a store. A
file is renamed into place if the mount can rename files. Otherwise it is written under its final name, and counts once
it is whole. While anything is overwritten without a rename, a spare copy exists for readers to fall back on.
"""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from typing_extensions import override

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage.local.claims import NameClaim, claims_on
from lightning_ckpt.storage.local.files import copy_durably, discard, is_real_directory, sync_directory, write_whole
from lightning_ckpt.storage.local.spares import committed_id, discard_spares, is_whole, spare_path
from lightning_ckpt.storage.local.sweeping import discard_unpublished
from lightning_ckpt.storage.local.transaction import MountedTransaction
from lightning_ckpt.storage.names import MANIFEST, SAVE_ID, new_id


class InPlaceTransaction(MountedTransaction):
    """Writes under the target's own name, with a claim beside it that marks the work as unfinished."""

    _claim: NameClaim | None = None
    _must_clean_up = False
    _output: Path | None = None  # Where rank 0 writes a file or a plain directory.
    _has_taken_name = False  # Whether the target holds a file or a plain directory that this save has not finished.

    @property
    @override
    def data(self) -> Path:
        return self._target / self.id

    @property
    @override
    def file(self) -> Path:
        return self._output or self._hidden

    @property
    def _spare(self) -> Path:
        return spare_path(self._target, self.id)

    @override
    def claim(self, *, is_directory: bool) -> None:
        target, is_taken = self._target, os.path.lexists(self._target)
        if not self._abilities.replaces_target and is_directory != target.is_dir():
            found, wanted = ("file", "directory") if is_directory else ("directory", "file")
            raise CheckpointError(
                f"it is a {found} that cannot be replaced, such as a mount point, and this checkpoint is a {wanted}. "
                "Name a path inside a writable directory."
            )
        self._claim_name()
        if is_directory:
            if is_taken and not is_real_directory(target):
                self._set_file_aside()
            self.data.mkdir(parents=True)
        elif self._abilities.renames_files and not is_real_directory(target):
            self._output = self._hidden
        elif is_taken and self._abilities.deletes:
            self._spare.parent.mkdir()
            self._output = self._spare
        else:
            self._output, self._has_taken_name = target, not is_taken

    @override
    def claim_plain_directory(self) -> Path:
        self._claim_name()
        self._has_taken_name = not (self._target.exists() and any(self._target.iterdir()))
        self._output = self._target if self._has_taken_name else self._hidden
        self._output.mkdir(exist_ok=True)
        return self._output

    @override
    def refresh(self) -> None:
        # rclone caches a directory's listing for five minutes, or until the directory is renamed. Renaming it away and
        # back is safe, since nobody reads it before the commit.
        if self._abilities.random_writes:
            return
        try:
            os.rename(self.data, self._hidden)
        except OSError:
            return
        os.rename(self._hidden, self.data)

    @override
    def publish_file(self) -> None:
        if self.file == self._spare:
            self._has_taken_name = True
            if is_real_directory(self._target):
                remove_directory(self._target)
            self._move(self._spare, self._target)
        elif self.file == self._hidden:
            self._move(self._hidden, self._target)
        self._has_taken_name = False
        sync_directory(self._target.parent)
        discard_spares(self._target)

    @override
    def publish_directory(self, manifest: bytes, outdated: Iterable[str]) -> None:
        target = self._target
        sync_directory(self.data)
        if self._abilities.renames_files or (self._abilities.deletes and (target / MANIFEST).exists()):
            write_whole(self.data / MANIFEST, manifest)
            self._move(self.data / MANIFEST, target / MANIFEST)
        else:
            write_whole(target / MANIFEST, manifest)
        sync_directory(target)
        sync_directory(target.parent)
        for path in self._deletable(outdated):
            _discard_data(path)
        discard_spares(target)

    @override
    def publish_plain_directory(self) -> None:
        if self._output == self._hidden:
            # The small file that lists the other files is deleted first and moved in last, so that a mixture of old and
            # new files can never be loaded.
            for old in sorted(self._target.iterdir(), key=os.path.getsize):
                discard(old)
            self._target.mkdir(exist_ok=True)  # In a bucket, it has gone with its last file.
            for new in sorted(self._hidden.iterdir(), key=os.path.getsize, reverse=True):
                self._move(new, self._target / new.name)
        self._has_taken_name = False
        sync_directory(self._target)

    @override
    def close(self) -> None:
        if not self._must_clean_up:
            return
        if self._has_taken_name and not is_whole(self._target):
            discard(self._target)
        discard_unpublished(self._target, self.id)
        is_remnant_left = self._has_taken_name and _holds_anything(self._target) and not is_whole(self._target)
        # If a partial write could not be deleted, the claim stays, so that readers still see it as unfinished.
        if self._claim is not None and not is_remnant_left:
            self._claim.close()

    def _claim_name(self) -> None:
        # A claim could never be deleted here, so every save would leave another behind.
        if not self._abilities.deletes:
            return
        self._must_clean_up = True
        try:
            self._claim = NameClaim(self._target, self.id)
        except OSError:
            # A target that cannot be replaced may lie in a read-only directory, and is then written without a claim.
            if self._abilities.replaces_target:
                raise

    def _set_file_aside(self) -> None:
        """Frees the name for a directory. Readers get the file from its spare until the directory is whole."""
        if self._target.is_symlink() or not is_whole(self._target):
            self._target.unlink()
            return
        self._spare.parent.mkdir()
        self._move(self._target, self._spare)
        self._target.unlink(missing_ok=True)

    def _move(self, source: Path, target: Path) -> None:
        if self._abilities.renames_files:
            try:
                os.replace(source, target)
                return
            except OSError as error:
                if error.errno != errno.EXDEV:  # An export was written beside the mount point that it goes into.
                    raise
        with suppress(OSError):  # Some mounts allow a deletion and no overwrite, and others the reverse.
            target.unlink()
        copy_durably(source, target)
        discard(source)


def remove_directory(target: Path) -> None:
    """Deletes a directory under its own name. The manifest goes first, so that the rest never counts as whole."""
    claims = []
    for save_id in list(filter(SAVE_ID.fullmatch, os.listdir(target))) or [new_id()]:
        with suppress(OSError):  # A full disk must not stop a deletion.
            claims.append(NameClaim(target, save_id))
    try:
        for data in target.iterdir():
            if SAVE_ID.fullmatch(data.name):
                discard(data / MANIFEST)
        (target / MANIFEST).unlink(missing_ok=True)
        with suppress(OSError):  # In a bucket, the directory may have gone with it.
            sync_directory(target)
        discard(target)
    finally:
        # A mount may keep files that a reader has open. The claims then stay, so that a later sweep deletes those
        # files.
        if not os.path.lexists(target) or committed_id(target) is not None:
            for claim in claims:
                claim.close()
    if os.path.lexists(target) and not claims_on(target):
        target.rmdir()  # This raises an error that says why the directory could not be deleted.


def _holds_anything(path: Path) -> bool:
    with suppress(OSError):
        return bool(os.listdir(path))
    return os.path.lexists(path)


def _discard_data(data: Path) -> None:
    discard(data / MANIFEST)  # A spare manifest would make what is left count as whole.
    discard(data)
