"""Publishes and deletes checkpoints in a store, which cannot rename. A single request commits either change.

The files of a shard directory are written in place, and count once the manifest names their save id. Other jobs may be
saving under the same name, and a store has no locks, so the job that puts its manifest last wins. One rule keeps the
winner's files safe: a save id is deleted only if it has no claim, and a manifest that is read after that check does not
name it. A save drops its claim only when it will not publish any more, so no later manifest can name that id.

A file and a directory may have the same name, and each save deletes the other layout after it has published. A second
rule keeps two such saves from deleting each other's checkpoints. Each save first leaves a mark, then looks for the
other save's mark, and then makes sure that its checkpoint still exists. The save that looks later either sees the other
save's mark, or sees that its checkpoint has been deleted.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from typing_extensions import override

from lightning_ckpt.errors import CheckpointError, StoreError
from lightning_ckpt.storage.names import MANIFEST, SAVE_ID, SURELY_DEAD
from lightning_ckpt.storage.protocols import StoragePath, Transaction
from lightning_ckpt.storage.remote import claims
from lightning_ckpt.storage.remote.parallel import in_parallel
from lightning_ckpt.storage.remote.upload import HeldUrl, start_upload
from lightning_ckpt.storage.remote.url import Url

# The other ranks do not wait for rank 0's claim, so their files may appear before the claim does. Rank 0 writes these
# two files only after its claim. A save id that has either file and no claim has therefore ended.
_WITNESSES = ("index.jsonl", "skeleton.pt")


class RemoteTransaction(Transaction):
    """Uploads everything, but holds back the request that completes the file or the manifest until the commit."""

    def __init__(self, target: Url, save_id: str) -> None:
        self.id = save_id
        self._target = target
        self._claim = claims.claim_of(target, save_id)
        self._file = HeldUrl(target, _scratch_of(target, save_id))
        self._manifest = HeldUrl(target / MANIFEST, _scratch_of(target, save_id))
        self._is_plain_directory = False
        # This is None after a publishing request has failed, since it may still take effect. Nothing may be deleted
        # then.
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
        with suppress(OSError, CheckpointError):
            for mark, target, save_id in claims.abandoned(self._target.parent):
                if save_id != self.id:
                    _delete_unless_named(target, save_id)
                    _delete_scratch(target, save_id)
                    mark.unlink()
                    target.attempt("list", partial(target.client.abort_uploads, target.key, time.time() - SURELY_DEAD))

    @override
    def borrow(self, names: Iterable[str], source: StoragePath) -> None:
        assert isinstance(source, Url)
        data = self.data
        data.attempt("make room for", partial(data.client.make_directory, data.key))

        def copy(name: str) -> None:
            data.attempt("copy to", partial(data.client.copy, (source / name).key, (data / name).key))

        in_parallel(copy, [name for name in names if not name.startswith(".tmp-")])

    @override
    def publish_file(self) -> None:
        self._complete(self._file)
        with suppress(OSError, StoreError):
            # A directory that is not ours stays, since the store may have refused the check before the save.
            if any(child.name == MANIFEST or SAVE_ID.fullmatch(child.name) for child in self._target.iterdir()):
                self._delete_replaced_directory()

    @override
    def publish_directory(self, manifest: bytes, outdated: Iterable[str]) -> None:
        _write(self._manifest, manifest)
        self._complete(self._manifest)
        if self._target.is_file():
            self._delete_replaced_file()
        with suppress(OSError, StoreError):
            tree = self._target.tree()
            # Another job may have published since our caller looked for outdated data.
            if names := {*outdated, *_save_ids_with_a_witness(tree)} - {self.id}:
                _delete_outdated(self._target, names, tree)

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
            self._clean_up()
        self._target.forget_listings()

    def _delete_replaced_directory(self) -> None:
        """Deletes the directory that our file has replaced. If it stays, a load still takes the file."""
        mark = claims.replacing_mark_of(self._target, self.id)
        try:
            _write(mark, self._target.name.encode())
            if not claims.mark_of_another_save(self._target, "claim", self.id) and self._target.is_file():
                _remove_directory(self._target)
        finally:
            mark.unlink()

    def _delete_replaced_file(self) -> None:
        """Deletes the file that our directory has replaced.

        If the file must stay, the save fails, since a load would get the file and not the directory.
        """
        if mark := claims.mark_of_another_save(self._target, "replacing", self.id):
            raise CheckpointError(
                "another job is putting a file under this name, and that file stays. Give both jobs the same layout, "
                f"or different names. If no such job is running, delete {mark}."
            )
        if (self._target / MANIFEST).is_file():
            self._target.unlink()

    def _clean_up(self) -> None:
        if self._file.upload is not None:
            self._file.upload.abort()  # This does no harm if the upload has been completed after all.
        elif self._is_published is None:
            return
        if not self._is_published:
            _delete_unless_named(self._target, self.id)
            _delete_scratch(self._target, self.id)
        self._claim.unlink()
        if self._is_published and self._manifest.upload is not None:
            # Another job may have published after us. It could not delete our files while we held the claim, so we do.
            _delete_unless_named(self._target, self.id)

    def _complete(self, held: HeldUrl) -> None:
        assert held.upload is not None
        self._is_published = None
        held.upload.complete()
        self._is_published = True


def remove(target: Url) -> None:
    """Deletes a checkpoint, but not the files of a save that another job is making under its name.

    Raises:
        StoreError: The store has refused to delete some of it.
    """
    try:
        # The directory goes first. Otherwise it would become the checkpoint again once a file of the same name is gone.
        _remove_directory(target)
        if target.is_file():
            target.unlink()
    finally:
        target.forget_listings()


def is_claimed(target: Url) -> bool:
    """Returns whether some save or deletion, running or dead, has marked data under this name as its own."""
    save_ids = [child.name for child in target.iterdir() if SAVE_ID.fullmatch(child.name)]
    return bool(save_ids) and not claims.marked_ids(target.parent).isdisjoint(save_ids)


def _remove_directory(target: Url) -> None:
    """Deletes a shard directory. The manifest goes first, so that the remains never count as a checkpoint."""
    tree = target.tree()
    names = {path.partition("/")[0] for path in tree} - {"", MANIFEST}
    marks = {name: claims.trash_mark_of(target, name) for name in names if SAVE_ID.fullmatch(name)}
    for mark in marks.values():  # If this run dies halfway, a later sweep finishes the job.
        with suppress(StoreError):  # A full store must not stop a deletion.
            _write(mark, target.name.encode())
    if MANIFEST in tree:
        (target / MANIFEST).unlink()
    doubtful = _delete_outdated(target, names, tree) if names else set()
    for save_id in marks.keys() - doubtful:
        marks[save_id].unlink()
    if tree or target.is_dir():
        target.delete_empty_directory()


def _delete_outdated(target: Url, names: Iterable[str], tree: dict[str, int]) -> set[str]:
    """Deletes these names from a checkpoint's directory, but no save id that is live or that its manifest names.

    Args:
        target: The checkpoint.
        names: Save ids, and any other files or directories in it.
        tree: A listing of the checkpoint, taken before this call.

    Returns:
        The save ids that may belong to a save whose claim has yet to arrive. They are left for a later sweep.
    """
    claimed = claims.claimed_ids(target.parent)
    manifest = _read_manifest(target)
    present, witnessed = {path.partition("/")[0] for path in tree}, _save_ids_with_a_witness(tree)
    files, doubtful = [], set()
    for name in present.intersection(names) - claimed:
        if name in tree:
            files.append(target / name)
        elif not SAVE_ID.fullmatch(name):
            (target / name).delete_tree()
        elif name.encode() in manifest:
            continue
        elif name in witnessed:
            (target / name).delete_tree(last=_WITNESSES)  # A deletion that fails halfway can then be made again.
        else:
            doubtful.add(name)
            with suppress(StoreError):
                _write(claims.trash_mark_of(target, name), target.name.encode())
    in_parallel(Url.unlink, files)
    return doubtful


def _save_ids_with_a_witness(tree: dict[str, int]) -> set[str]:
    paths = (path.partition("/") for path in tree)
    return {name for name, _, file in paths if file in _WITNESSES and SAVE_ID.fullmatch(name)}


def _delete_unless_named(target: Url, save_id: str) -> None:
    """Deletes the files of a save that will not publish any more, unless the checkpoint's manifest names them."""
    if save_id.encode() not in (manifest := _read_manifest(target)) and (target / save_id).exists():
        (target / save_id).delete_tree(last=_WITNESSES)
        if not manifest:
            target.delete_empty_directory()


def _read_manifest(target: Url) -> bytes:
    try:
        return (target / MANIFEST).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""


def _scratch_of(target: Url, save_id: str) -> Url:
    """Returns the temporary key of an upload, for stores that cannot keep an unfinished upload invisible."""
    return target.parent / f".tmp-{save_id}"


def _delete_scratch(target: Url, save_id: str) -> None:
    scratch = _scratch_of(target, save_id)
    if scratch.is_file():
        scratch.unlink()
    else:
        scratch.delete_tree()


def _write(url: Url, content: bytes) -> None:
    with start_upload(url, len(content)) as file:
        file.write_at(0, memoryview(content))
