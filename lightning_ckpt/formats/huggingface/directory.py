"""Finds the files that hold a model's weights in a Hugging Face directory."""

import json
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from lightning_ckpt.errors import CheckpointError, damaged
from lightning_ckpt.formats import parsing
from lightning_ckpt.formats.limits import past_limit
from lightning_ckpt.storage import StoragePath, size_of

_MAX_INDEX_SIZE = 100_000_000
_SERIES = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})\.safetensors")
# The names that transformers looks for, in its order of preference. A directory may hold the same weights in several of
# these forms.
_USUAL = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


class WeightFiles(NamedTuple):
    """The files of one model.

    Attributes:
        names: Their paths inside the directory.
        file_of: The file that holds each tensor, by the tensor's name. It is empty if there is no index.
    """

    names: list[str]
    file_of: dict[str, str]


def holds_weights(names: Sequence[str]) -> bool:
    """Returns whether a directory with these entries holds a model's weights, and not a run's checkpoints."""
    has_weights = any(name in _USUAL or name.endswith((".safetensors", ".safetensors.index.json")) for name in names)
    return has_weights and (not any(name.endswith(".ckpt") for name in names) or "config.json" in names)


def weight_files(directory: StoragePath, names: Sequence[str]) -> WeightFiles:
    """Returns the files to read from a directory for which `holds_weights` is true.

    It raises if the directory holds the weights of several models, or if a file is missing.
    """
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    files = sorted(name for name in names if name.endswith(".safetensors") and not name.startswith("."))
    usual = [name for name in _USUAL if name in names and ("safetensors" in name or not (indexes or files))]
    if usual or len(indexes) == 1:
        chosen = (usual or indexes)[0]
        found = _from_index(directory, chosen) if chosen.endswith(".json") else WeightFiles([chosen], {})
    else:
        found = WeightFiles(_without_index(directory, files), {})
    for name in found.names:
        if not (directory / name).is_file():
            raise damaged(directory, f"{name} is missing, so its download or its copy probably never finished")
    return found


def _from_index(directory: StoragePath, name: str) -> WeightFiles:
    if size_of(directory / name) > _MAX_INDEX_SIZE:
        raise past_limit(directory, f"{name} has more than {_MAX_INDEX_SIZE:,} bytes")
    with parsing(damaged(directory, f"{name} cannot be parsed")):
        file_of = dict(json.loads((directory / name).read_bytes())["weight_map"].items())
        files = sorted(set(file_of.values()))
        for file in files:
            refuse_outside(directory, name, file)
    return WeightFiles(files, file_of)


def refuse_outside(directory: StoragePath, listing: str, name: str) -> None:
    """Raises if `name`, a path that was read from the file `listing`, points outside the directory.

    Only the text of the path is checked. A symbolic link may lead anywhere, since the Hub's cache is made of links.
    """
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable() or len(name) > 255:
        raise CheckpointError(
            f"{listing} in {directory} points outside its directory, at {name[:255]!r}. Do not trust it."
        )


def _without_index(directory: StoragePath, files: list[str]) -> list[str]:
    """Picks the files of a directory without an index: its only numbered series, or else its only file."""
    series = {(match["stem"], int(match["count"])) for match in map(_SERIES.fullmatch, files) if match}
    if len(series) == 1:
        stem, count = series.pop()
        first = int(f"{stem}-00000-of-{count:05d}.safetensors" not in files)  # Some writers count from 0.
        last = count if first or f"{stem}-{count:05d}-of-{count:05d}.safetensors" in files else count - 1
        return [f"{stem}-{number:05d}-of-{count:05d}.safetensors" for number in range(first, last + 1)]
    if len(files) != 1:
        raise CheckpointError(f"{directory} holds several models' weights, {files[:8]}. Name one of these files.")
    return files
