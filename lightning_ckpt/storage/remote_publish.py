"""Make checkpoints appear and disappear in a store, which cannot rename. One request does each.

A directory's files are written in place, and count once its manifest names them. A claim beside the checkpoint marks
them as garbage for as long as it does not.
"""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lightning_ckpt.errors import StoreError
from lightning_ckpt.storage.remote import Url, in_parallel
from lightning_ckpt.storage.staging import MANIFEST, SAVE_ID, SURELY_DEAD
from lightning_ckpt.storage.upload import Held, abort_uploads_under, start_upload

_CLAIM = re.compile(rf"\.tmp-({SAVE_ID.pattern})\.lightning-ckpt-claim")


class Workspace:
    def __init__(self, target: Url, save_id: str) -> None:
        self.id, self.data, self._target = save_id, target / save_id, target
        self._claim = target.parent / f".tmp-{save_id}.lightning-ckpt-claim"
        self.file = self._held(target)
        self._is_published: bool | None = False  # None while a request that has failed may still take effect

    def _held(self, url: Url) -> Held:
        held = Held(str(url))
        held.temporary = self._target.parent / f".tmp-{self.id}"
        return held

    def claim(self) -> None:
        _write(self._claim, self._target.name.encode())

    def sweep(self) -> None:
        with suppress(OSError, StoreError, NotImplementedError):
            for save_id, claim in _claims(self._target.parent).items():
                if save_id != self.id and time.time() - claim.modified() > SURELY_DEAD:
                    name = claim.read_bytes().decode(errors="replace")
                    if name not in ("", ".", "..") and "/" not in name:
                        Workspace(claim.parent / name, save_id)._delete_unless_published()
                        abort_uploads_under(claim.parent / name, time.time() - SURELY_DEAD)

    def borrow(self, names: Iterable[str], source: Path | Url) -> None:
        assert isinstance(source, Url)
        if not source.is_s3:
            self.data.fs.makedirs(self.data.key, exist_ok=True)

        def copy(name: str) -> None:
            self.data.attempt("copy to", lambda: source.fs.cp_file((source / name).key, (self.data / name).key))

        in_parallel(copy, names)

    def publish_file(self) -> None:
        outdated = [url for url in self._target.sizes() if url != self._target]  # a checkpoint of the other layout
        self._complete(self.file)
        in_parallel(Url.unlink, outdated)

    def publish_directory(self, manifest: bytes, outdated: Iterable[str]) -> None:
        outdated = list(outdated)
        claimed = _claims(self._target.parent) if outdated else {}  # another job may be about to commit those
        _write(held := self._held(self._target / MANIFEST), manifest)
        self._complete(held)
        if self._target.is_file():  # of two checkpoints with one name, the file counts
            self._target.unlink()
        with suppress(OSError, StoreError):
            for name in (name for name in outdated if name not in claimed and name != self.id):
                _delete_all(self._target / name)

    def _complete(self, held: Held) -> None:
        assert held.upload is not None
        self._is_published = None
        held.upload.complete()
        self._is_published = True

    def close(self) -> None:
        with suppress(Exception):
            if self._is_published:
                self._claim.unlink()
            elif self.file.upload is not None:  # which does no harm if it has been completed after all
                self.file.upload.abort()
                self._delete_unless_published()
            elif self._is_published is not None:
                self._delete_unless_published()
        self._target.forget_listings()

    def _delete_unless_published(self) -> None:
        manifest = self._target / MANIFEST
        if not (manifest.is_file() and self.id.encode() in manifest.read_bytes()):
            _delete_all(self.data)
        self.file.temporary.unlink()
        self._claim.unlink()


def remove(target: Url) -> None:
    """The manifest goes first, so that what is left of a directory never counts as a checkpoint."""
    parts = [Workspace(target, child.name) for child in target.iterdir() if SAVE_ID.fullmatch(child.name)]
    for part in parts:
        with suppress(StoreError):  # a full store must not stop a deletion
            part.claim()
    (target / MANIFEST).unlink()
    _delete_all(target)
    if target.is_file():
        target.unlink()
    for part in parts:
        part._claim.unlink()
    target.forget_listings()


def _claims(directory: Url) -> dict[str, Url]:
    return {match[1]: url for url in directory.iterdir() if (match := _CLAIM.fullmatch(url.name))}


def _write(url: Url, content: bytes) -> None:
    with start_upload(url, len(content)) as file:
        file.write_at(0, memoryview(content))


def _delete_all(prefix: Url) -> None:
    in_parallel(Url.unlink, prefix.sizes())
    for directory in (*prefix.iterdir(), prefix) if not prefix.is_s3 else ():  # some stores have real ones
        with suppress(OSError):
            directory.fs.rmdir(directory.key)
