"""Marks: small objects beside a checkpoint that give the status of the files under one of its save ids.

There are three kinds. A claim says that a save is writing the files. A trash mark says that the files may be deleted,
unless the manifest names their save id. A replacing mark says that the save has published a single file, and may be
deleting the directory of the same name.

Every mark contains the checkpoint's name, so that a later save can finish the work of a run that has died.
"""

import re
import time
from collections.abc import Iterator
from contextlib import suppress

from lightning_ckpt.storage.names import SAVE_ID, SURELY_DEAD
from lightning_ckpt.storage.remote.url import Url

_MARK = re.compile(rf"\.tmp-({SAVE_ID.pattern})\.lightning-ckpt-(claim|trash|replacing)")


def claim_of(target: Url, save_id: str) -> Url:
    """Returns where the claim on one of a checkpoint's save ids lies."""
    return target.parent / f".tmp-{save_id}.lightning-ckpt-claim"


def trash_mark_of(target: Url, save_id: str) -> Url:
    """Returns where the trash mark of one of a checkpoint's save ids lies."""
    return target.parent / f".tmp-{save_id}.lightning-ckpt-trash"


def replacing_mark_of(target: Url, save_id: str) -> Url:
    """Returns where a save marks that it is putting a file in place of a directory."""
    return target.parent / f".tmp-{save_id}.lightning-ckpt-replacing"


def mark_of_another_save(target: Url, kind: str, save_id: str) -> Url | None:
    """Returns a mark of this kind, "claim" or "replacing", that another save has on the checkpoint, if any."""
    for mark in target.parent.iterdir():
        if (match := _MARK.fullmatch(mark.name)) and match[2] == kind and match[1] != save_id:
            with suppress(FileNotFoundError):  # The job that made the mark has just deleted it.
                if mark.read_bytes() == target.name.encode():
                    return mark
    return None


def claimed_ids(directory: Url) -> set[str]:
    """Returns the ids of the saves into a directory that are under way, or that have died within the last day."""
    return {match[1] for url in directory.iterdir() if (match := _MARK.fullmatch(url.name)) and match[2] == "claim"}


def marked_ids(directory: Url) -> set[str]:
    """Returns the save ids in a directory that have a mark of any kind."""
    return {match[1] for url in directory.iterdir() if (match := _MARK.fullmatch(url.name))}


def abandoned(directory: Url) -> Iterator[tuple[Url, Url, str]]:
    """Yields each mark in a directory that is a day old, with its checkpoint and its save id."""
    for mark in directory.iterdir():
        try:
            if (match := _MARK.fullmatch(mark.name)) and _is_a_day_old(mark):
                name = mark.read_bytes().decode(errors="replace")
                if name not in ("", ".", "..") and "/" not in name:
                    yield mark, directory / name, match[1]
        except FileNotFoundError:  # The job that made the mark has just deleted it.
            continue


def _is_a_day_old(mark: Url) -> bool:
    """Returns whether a mark is over a day old. Without a modification time, it is taken for a live save's mark."""
    written_at = mark.modified()
    return written_at is not None and time.time() - written_at > SURELY_DEAD
