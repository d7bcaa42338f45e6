"""Finds what takes up space in a run's directory and belongs to no checkpoint, for `lightning-ckpt inspect`."""

import re
from contextlib import suppress
from typing import Any

from lightning_ckpt.commands.report import in_units, table
from lightning_ckpt.errors import CorruptCheckpointError, StoreError
from lightning_ckpt.formats.opening import shards_in
from lightning_ckpt.formats.sharded.manifest import read_manifest
from lightning_ckpt.storage import StoragePath, names_in, readable, size_of
from lightning_ckpt.storage.names import SAVE_ID, SPARE_PREFIX

Leftover = dict[str, Any]  # It has the fields "path", "bytes" and "kind". The kind is a key of `_MEANINGS`.

_MEANINGS = {
    "other save": "data that the manifest does not name",
    "unfinished": "a save that is running, or was killed",
    "spare": "a copy from an overwrite that is running, or was killed",
}
# Only the first release made names that start with ".old-".
_KIND_BY_PREFIX = {".tmp-": "unfinished", SPARE_PREFIX: "spare", ".old-": "spare"}
_HIDDEN = re.compile(f"({'|'.join(map(re.escape, _KIND_BY_PREFIX))}){SAVE_ID.pattern}")


def inside(checkpoint: StoragePath) -> list[Leftover]:
    """Returns the data of other saves inside a shard directory. Repeated copies of a live run leave such data."""
    directory = shards_in(readable(checkpoint))
    # A web server may serve a directory's files and refuse to list them.
    with suppress(CorruptCheckpointError, StoreError):
        ids = set(filter(SAVE_ID.fullmatch, names_in(directory) if directory.is_dir() else ()))
        if len(ids) > 1:
            others = sorted(ids - {read_manifest(directory).save_id})
            return [_leftover(directory / name, "other save") for name in others]
    return []


def beside(directory: StoragePath) -> list[Leftover]:
    """Returns the hidden files and directories that saves have left in a directory of checkpoints."""
    matches = filter(None, map(_HIDDEN.fullmatch, names_in(directory)))
    return [_leftover(directory / match[0], _KIND_BY_PREFIX[match[1]]) for match in matches]


def lines(leftovers: list[Leftover], root: StoragePath) -> list[str]:
    """Returns the lines of a table of the leftovers, with a blank line before it, or nothing if there are none."""
    rows = [
        (left["path"].removeprefix(f"{root}/"), in_units(left["bytes"]), _MEANINGS[left["kind"]]) for left in leftovers
    ]
    return ["", *table(("leftover", "size", "what it is"), rows)] if rows else []


def _leftover(path: StoragePath, kind: str) -> Leftover:
    return {"path": str(path), "bytes": size_of(path), "kind": kind}
