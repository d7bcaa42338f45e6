"""Finds the spare copy that readers get during an overwrite, on a mount that cannot overwrite in one step.

On such a mount, a whole copy lies at `.spare-<id>/<name>` for as long as the checkpoint itself is missing or half
written. The spare of a manifest lies in the data directory that the manifest names. A spare outlives its overwrite only
if that was killed. Readers then use it until the next save or deletion of the checkpoint.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lightning_ckpt.storage.local.claims import claims_on
from lightning_ckpt.storage.local.files import discard
from lightning_ckpt.storage.names import MANIFEST, SAVE_ID, SPARE_PREFIX

_ZIP_END, _ZIP_END_SIZE = b"PK\x05\x06", 22  # The last record of every file that we or torch.save write.


def spare_path(target: Path, save_id: str) -> Path:
    """Returns where a save keeps its spare.

    The spare lies in a subdirectory, since a name with `ckpt_` in it beside the target would confuse Lightning.
    """
    return target.parent / f"{SPARE_PREFIX}{save_id}" / target.name


def readable(path: Path) -> Path:
    """Returns the path itself, unless it is missing or unfinished and has a whole spare."""
    if path.exists() and not is_unfinished(path):
        return path
    return _newest(filter(is_whole, _spares_of(path))) or path


def manifest_of(checkpoint: Path) -> Path:
    """Returns a directory's manifest, unless that is missing or cut short and has a whole spare."""
    manifest = checkpoint / MANIFEST
    if _id_in(manifest) is None:
        with suppress(OSError):
            spares = [data / MANIFEST for data in checkpoint.iterdir() if SAVE_ID.fullmatch(data.name)]
            return _newest(filter(_id_in, spares)) or manifest
    return manifest


def committed_id(checkpoint: Path) -> str | None:
    """Returns the id of the save that a reader of this directory gets, if there is one."""
    return _id_in(manifest_of(checkpoint))


def is_whole(path: Path) -> bool:
    """Returns whether a checkpoint has been written to its end. It says nothing about damage."""
    if path.is_dir():
        return committed_id(path) is not None
    with suppress(OSError), open(path, "rb") as file:
        file.seek(-_ZIP_END_SIZE, os.SEEK_END)
        return file.read(len(_ZIP_END)) == _ZIP_END
    return False


def is_unfinished(path: Path) -> bool:
    """Returns whether the path is not whole, and is claimed by a save or a deletion that is running or was killed."""
    if is_whole(path) or not claims_on(path):
        return False
    with suppress(OSError):  # A directory that Lightning wrote has no manifest, and is good until ours is there.
        return not any(name.endswith(".distcp") for name in os.listdir(path))
    return True


def discard_spares(target: Path) -> None:
    """Deletes the whole spares of a checkpoint. A partial spare may be another job's, and is left to a sweep."""
    for spare in filter(is_whole, _spares_of(target)):
        discard(spare.parent)


def _spares_of(target: Path) -> list[Path]:
    with suppress(OSError):
        ids = (name.removeprefix(SPARE_PREFIX) for name in os.listdir(target.parent) if name.startswith(SPARE_PREFIX))
        return [spare_path(target, save_id) for save_id in ids if SAVE_ID.fullmatch(save_id)]
    return []


def _id_in(manifest: Path) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        save_id = json.loads(manifest.read_bytes())["save_id"]
        return save_id if SAVE_ID.fullmatch(save_id) else None
    return None


def _newest(paths: Iterable[Path]) -> Path | None:
    try:
        return max(paths, key=os.path.getmtime, default=None)
    except OSError:  # A spare has just gone, so its overwrite has ended.
        return None
