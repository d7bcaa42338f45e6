"""Keeps a save or a deletion from destroying a directory that is not a checkpoint.

Another job may be overwriting the same name, so any entry may vanish while it is looked at. These functions run on one
rank, in whichever thread claims, publishes or deletes.
"""

import re

from lightning_ckpt.errors import CheckpointError, RefusedError, StoreError
from lightning_ckpt.formats.dcp.directory import stock_files
from lightning_ckpt.formats.sharded.directory import INDEX, SKELETON
from lightning_ckpt.formats.sharded.manifest import is_our_manifest
from lightning_ckpt.storage import StoragePath, is_real_directory, names_in
from lightning_ckpt.storage.names import MANIFEST, SAVE_ID

# The patterns are exact, since a match gets its whole subdirectory deleted, and users name directories by hashes too.
_FILE_OF_A_RANK = re.compile(r"(weights|state)-\d+\.safetensors|checksums-\d+\.json|rank-\d+\.bin|overlay-\d+\.pt")
_UNFINISHED_UPLOAD = re.compile(rf"\.tmp-{SAVE_ID.pattern}")  # Some stores give a file this name until it is whole.


def check_replaceable(target: StoragePath, layout: str, *, save_id: str | None = None) -> None:
    """Raises if saving at this path would replace a directory that is not a checkpoint. Only rank 0 calls it.

    The data under `save_id` does not count either way. In a store, other ranks may have begun to write it already.
    """
    try:
        if not is_real_directory(target):
            return
    except RefusedError:
        # Saving a file must work with write permission alone, and in an object store a file never replaces a directory
        # that is not ours.
        if layout == "file":
            return
        raise
    names = [name for name in names_in(target) if name != save_id]
    data = _data_among(names, target)
    ours = {*data, *([MANIFEST] if any(map(SAVE_ID.fullmatch, data)) or is_our_manifest(target) else [])}
    ignored = {"lost+found"} if layout == "shards" else set()  # A fresh ext4 volume has it, and shards go beside it.
    foreign = sorted(set(names) - ours - ignored)
    # A shard directory is overwritten in place, which leaves other files in it alone.
    keeps_foreign = layout == "shards" and ours and MANIFEST not in foreign
    if foreign and not keeps_foreign:
        raise CheckpointError(
            f"it is a directory that holds {foreign[0]!r}, which is no part of a checkpoint. "
            "Give the checkpoint's own path, such as <directory>/last.ckpt."
        )


def check_removable(target: StoragePath) -> None:
    """Raises if the path is a directory that is neither empty nor a checkpoint."""
    try:
        check_replaceable(target, "shards")
    except StoreError:
        raise
    except CheckpointError as error:
        raise CheckpointError(f"Could not delete {target}: {error}") from None


def data_in(target: StoragePath) -> list[str]:
    """Returns the names that earlier saves, ours or Lightning's, have put beside the manifest."""
    return _data_among(names_in(target), target) if is_real_directory(target) else []


def _data_among(names: list[str], target: StoragePath) -> list[str]:
    return [name for name in names if SAVE_ID.fullmatch(name) and _holds_our_files(target / name)] + stock_files(names)


def _holds_our_files(data: StoragePath) -> bool:
    """Returns whether a save's subdirectory holds any of our files, or nothing except unfinished uploads.

    One such file is enough, since a damaged checkpoint must be replaceable too.
    """
    if data.is_file():
        return False
    names = names_in(data)
    has_our_file = any(name in (INDEX, SKELETON) or _FILE_OF_A_RANK.fullmatch(name) for name in names)
    return has_our_file or all(map(_UNFINISHED_UPLOAD.fullmatch, names))
