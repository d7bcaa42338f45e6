"""Finds a run's checkpoints and their scores. It runs no code that they name, and involves no other rank."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lightning_ckpt.engine.contents import Contents, open_contents
from lightning_ckpt.engine.verification import again_if_replaced
from lightning_ckpt.errors import CheckpointError, ReplacedError, StoreError
from lightning_ckpt.formats import inert
from lightning_ckpt.formats.dcp.directory import is_dcp
from lightning_ckpt.formats.opening import open_bytes, shards_in
from lightning_ckpt.formats.torch_zip.directory import read_own_directory
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.storage import StoragePath, is_published, locate, names_in, newest_first, open_file
from lightning_ckpt.storage.names import MANIFEST, SAVE_ID

_MAX_DEPTH = 5  # This is deep enough for lightning_logs/version_0/checkpoints/val/loss=0.1.ckpt.
# The names besides "*.ckpt" that a plain loop may give a checkpoint. Such a file is listed only if we wrote it.
_OTHER_NAMES = re.compile(r"[^.]*(\.(pt|pth|\d+))?")


@dataclass(frozen=True)
class ListedCheckpoint:
    """One finished checkpoint.

    Attributes:
        path: Its path or URL.
        step: The state's `global_step`, or else its `step`. It is None if the state has neither.
        scores: The value of each metric that a ModelCheckpoint monitors, by the metric's name.
    """

    path: str
    step: int | None
    scores: dict[str, float]


@dataclass(frozen=True)
class Monitor:
    """What one ModelCheckpoint ranks its checkpoints by, and what one checkpoint scored.

    Attributes:
        mode: "min" or "max".
        directory: Where it saves. Only checkpoints of one directory compete.
        score: This checkpoint's value of the metric, or None if it does not record one.
    """

    name: str
    mode: str
    directory: str
    score: float | None


def list_checkpoints(directory: str | os.PathLike[str]) -> list[ListedCheckpoint]:
    """Returns the finished checkpoints in a directory and below it, from the oldest to the newest.

    It reads no weights, and so checks none. One that cannot be opened is left out, with a warning. A directory that
    does not exist yet has none.
    """
    place = locate(directory)
    if place.is_file() or (shards_in(place) / MANIFEST).is_file():
        raise CheckpointError(f"{place} is a file or a checkpoint. Give the directory that holds it, {place.parent}.")
    listed = (again_if_replaced(partial(_listed, path)) for path in reversed(newest_first(checkpoints_in(place))))
    return [checkpoint for checkpoint in listed if checkpoint is not None]


def _listed(path: StoragePath) -> ListedCheckpoint | None:
    try:
        with open_contents(path) as contents:
            scores = {monitor.name: monitor.score for monitor in monitors_of(contents) if monitor.score is not None}
            return ListedCheckpoint(str(path), step_of(contents), scores)
    except (StoreError, ReplacedError):
        raise
    except (CheckpointError, OSError) as error:
        if is_published(path):  # Otherwise a live run has just deleted it.
            warnings.warn(f"lightning_ckpt: leaving out a checkpoint: {error}", stacklevel=1)
        return None


def checkpoints_in(directory: StoragePath, depth: int = _MAX_DEPTH) -> Iterator[StoragePath]:
    """Yields the paths in a directory and below it that look like checkpoints, whether or not they are finished."""
    for child in (directory / name for name in names_in(directory) if not name.startswith(".")):
        if child.name.endswith(".ckpt"):
            yield child
        elif not child.is_dir():
            if _is_our_file(child):
                yield child
        elif (shards_in(child) / MANIFEST).is_file() or is_dcp(names_in(child)):
            yield child
        elif depth > 1 and not (child.is_symlink() or SAVE_ID.fullmatch(child.name)):
            yield from checkpoints_in(child, depth - 1)


def _is_our_file(path: StoragePath) -> bool:
    if _OTHER_NAMES.fullmatch(path.name) and path.is_file():
        with suppress(OSError), closing(open_file(path)) as file:
            return read_own_directory(file) is not None
    return False


def step_of(contents: Contents) -> int | None:
    """Returns the step at which a checkpoint was saved, if its state says."""
    return next((step for step in map(contents.get, ("global_step", "step")) if type(step) is int), None)


def monitors_of(contents: Contents) -> list[Monitor]:
    """Returns the monitor of each ModelCheckpoint whose state a checkpoint holds."""
    monitors = []
    for key, state in inert.children(inert.as_dict(contents.get("callbacks"))):
        if isinstance(state, dict) and "best_k_models" in state and isinstance(name := state.get("monitor"), str):
            mode = "max" if "'mode': 'max'" in str(key) else "min"  # Only the state's key has it.
            monitors.append(Monitor(name, mode, str(state.get("dirpath")), _score(contents, name, state)))
    return monitors


def _score(contents: Contents, name: str, state: dict[str, Any]) -> float | None:
    """Returns the score of this very checkpoint. The state's `current_score` may be that of an earlier checkpoint."""
    own_path = f"/{contents.path.resolve()}"
    for path, score in inert.children(state["best_k_models"]):
        if own_path.endswith("/" + str(path).removeprefix(str(state.get("dirpath"))).lstrip("/")):
            return _number(score)
    with suppress(LookupError, TypeError), open_bytes(contents.path, contents.rank_records()[0] or b"") as record:
        return _number(record.inert_skeleton({})["metrics"][name])
    return None


def _number(value: object) -> float | None:
    if isinstance(value, StoredTensor) and value.nbytes == value.dtype.itemsize and not value.dtype.is_complex:
        return float(value.whole().to(torch.float64))
    return float(value) if isinstance(value, int | float) else None
