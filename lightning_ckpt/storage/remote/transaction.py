"""Makes checkpoints appear and disappear in a store, which cannot rename. One request does each.

The files of a shard checkpoint are written in place, and count once its manifest names them. Until then, a claim
beside the checkpoint marks them as garbage, so that a later save can sweep them if this run dies.
"""

import re
import time
from collections.abc import Iterable
from contextlib import suppress

from typing_extensions import override

from lightning_ckpt.errors import CheckpointError, StoreError
from lightning_ckpt.storage.names import MANIFEST, SAVE_ID, SURELY_DEAD
from lightning_ckpt.storage.protocols import StoragePath, Transaction
from lightning_ckpt.storage.remote.upload import HeldUrl, abort_uploads_under, start_upload
from lightning_ckpt.storage.remote.url import Url, in_parallel

_CLAIM = re.compile(rf"\.tmp-({SAVE_ID.pattern})\.lightning-ckpt-claim")


class RemoteTransaction(Transaction):
    """Uploads everything, but holds back the request that completes the file or the manifest until the commit."""

    def __init__(self, target: Url, save_id: str) -> None:
        self.id = save_id
        self._target = target
        self._claim = _claim_of(target, save_id)
        self._file = self._held(target)
        self._is_plain_directory = False
        # This is None while a request that has failed may still take effect. Nothing may be deleted then.
        self._is_published: bool | None = False

    @property
    @override
    def data(self) -> Url:
        return self._target / self.id

    @property
    @override
    def file(self) -> Url:
        return self._file

    @override
    def claim(self, *, is_directory: bool) -> None:
        _write(self._claim, self._target.name.encode())

    @override
    def claim_plain_directory(self) -> Url:
        # With neither a rename nor a manifest, the caller must write last the file that names the others.
        self._is_plain_directory = True
        return self._target

    @override
    def join(self) -> bool:
        return True

    @override
    def refresh(self) -> None:
        pass  # No listing is cached.

    @override
    def sweep(self) -> None:
        with suppress(OSError, StoreError, NotImplementedError):
            for save_id, claim in _claims(self._target.parent).items():
                if save_id != self.id and time.time() - claim.modified() > SURELY_DEAD:
                    name = claim.read_bytes().decode(errors="replace")
                    if name not in ("", ".", "..") and "/" not in name:
                        RemoteTransaction(claim.parent / name, save_id).delete_unless_published()
                        abort_uploads_under(claim.parent / name, before=time.time() - SURELY_DEAD)

    @override
    def borrow(self, names: Iterable[str], source: StoragePath) -> None:
        assert isinstance(source, Url)
        if not source.is_s3:
            self.data.fs.makedirs(self.data.key, exist_ok=True)

        def copy(name: str) -> None:
            self.data.attempt("copy to", lambda: source.fs.cp_file((source / name).key, (self.data / name).key))

        in_parallel(copy, names)

    @override
    def publish_file(self) -> None:
        # These are the files of a shard checkpoint that has the same name.
        outdated = [url for url in self._target.sizes() if url != self._target]
        self._complete(self._file)
        in_parallel(Url.unlink, outdated)

    @override
    def publish_directory(self, manifest: bytes, outdated: Iterable[str]) -> None:
        outdated = list(outdated)
        claimed = _claims(self._target.parent) if outdated else {}  # Another job may be about to commit those.
        held_manifest = self._held(self._target / MANIFEST)
        _write(held_manifest, manifest)
        self._complete(held_manifest)
        if self._target.is_file():  # Of two checkpoints with one name, a load would take the file.
            self._target.unlink()
        with suppress(OSError, StoreError):
            for name in outdated:
                if name not in claimed and name != self.id:
                    _delete_all(self._target / name)

    @override
    def publish_plain_directory(self) -> None:
        self._is_published = True

    @override
    def close(self) -> None:
        if self._is_plain_directory:
            if not self._is_published:
                with suppress(CheckpointError, OSError):
                    remove(self._target)
            return
        with suppress(Exception):
            if self._is_published:
                self._claim.unlink()
            elif self._file.upload is not None:
                self._file.upload.abort()  # This does no harm if the upload has been completed after all.
                self.delete_unless_published()
            elif self._is_published is not None:
                self.delete_unless_published()
        self._target.forget_listings()

    def delete_unless_published(self) -> None:
        """Deletes this save's claim, and its files too unless the target's manifest names them."""
        manifest = self._target / MANIFEST
        if not (manifest.is_file() and self.id.encode() in manifest.read_bytes()):
            _delete_all(self.data)
        self._file.temporary.unlink()
        self._claim.unlink()

    def _held(self, url: Url) -> HeldUrl:
        return HeldUrl(str(url), temporary=self._target.parent / f".tmp-{self.id}")

    def _complete(self, held: HeldUrl) -> None:
        assert held.upload is not None
        self._is_published = None
        held.upload.complete()
        self._is_published = True


def remove(target: Url) -> None:
    """Deletes a checkpoint. The manifest goes first, so that what is left of a directory never counts as one."""
    claims = [_claim_of(target, child.name) for child in target.iterdir() if SAVE_ID.fullmatch(child.name)]
    for claim in claims:  # If this run dies halfway, a later sweep finishes the job.
        with suppress(StoreError):  # A full store must not stop a deletion.
            _write(claim, target.name.encode())
    (target / MANIFEST).unlink()
    _delete_all(target)
    if target.is_file():
        target.unlink()
    for claim in claims:
        claim.unlink()
    target.forget_listings()


def is_claimed(target: Url) -> bool:
    """Returns whether some save or deletion, running or dead, has a claim on data under this name."""
    return any(_claim_of(target, child.name).exists() for child in target.iterdir() if SAVE_ID.fullmatch(child.name))


def _claim_of(target: Url, save_id: str) -> Url:
    return target.parent / f".tmp-{save_id}.lightning-ckpt-claim"


def _claims(directory: Url) -> dict[str, Url]:
    """Returns the claims in a directory, by save id."""
    return {match[1]: url for url in directory.iterdir() if (match := _CLAIM.fullmatch(url.name))}


def _write(url: Url, content: bytes) -> None:
    with start_upload(url, len(content)) as file:
        file.write_at(0, memoryview(content))


def _delete_all(prefix: Url) -> None:
    in_parallel(Url.unlink, prefix.sizes())
    if not prefix.is_s3:  # Some stores have real directories.
        for directory in (*prefix.iterdir(), prefix):
            with suppress(OSError):
                directory.fs.rmdir(directory.key)
