"""`lightning-ckpt inspect`."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from typing import Any

from lightning_ckpt.commands import leftovers
from lightning_ckpt.commands.report import Report, dtype_name, in_units, progress, table
from lightning_ckpt.engine.contents import Contents, Item, open_contents
from lightning_ckpt.engine.verification import again_if_replaced, reading
from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, ReplacedError, StoreError
from lightning_ckpt.formats.dcp.directory import is_stock_directory
from lightning_ckpt.formats.opening import check_unchanged, is_directory, shards_in
from lightning_ckpt.storage import StoragePath, is_published, locate, published_at, size_of, storage_for, version_of
from lightning_ckpt.storage.names import MANIFEST, SAVE_ID

_PARTS = {"state_dict": "weights", "optimizer_states": "optimizer"}
_RANK_LOCAL = "other ranks' own"
_DEEPEST = 5  # That reaches lightning_logs/version_0/checkpoints/val/loss=0.1.ckpt.


def run(path: str, tensors: bool, quick: bool) -> Report:
    """Describes one checkpoint, or lists those in a run's directory. With `quick`, it reads no tensor."""
    place = locate(path)
    if is_directory(place) and not _is_checkpoint(place):
        return _list_run(place, quick)
    with (
        nullcontext() if quick else progress("verifying", place) as advance,
        reading(place),
        open_contents(place, advance) as contents,
    ):
        data = _describe(contents, tensors)
        if is_checked := contents.has_checksums and not quick:
            contents.verify()
    data["health"] = "intact" if is_checked else "unchecked"
    return Report(data, [*_lines(data), *leftovers.lines(data["leftovers"], place.parent)])


def _is_checkpoint(place: StoragePath) -> bool:
    return place.name.endswith(".ckpt") or (shards_in(place) / MANIFEST).is_file() or is_stock_directory(place)


def _describe(contents: Contents, tensors: bool) -> dict[str, Any]:
    items = list(contents.items(with_overlays=True).values())
    parts: dict[str, dict[str, int]] = {}
    own_parts = {f"rank {rank}" for rank in contents.overlays}
    dtypes: Counter[str] = Counter()
    for item in (item for item in items if item.same_as is None):
        name = str(item.address[0]) if len(item.address) > 1 else "tensors"
        name = _RANK_LOCAL if name in own_parts else name
        part = parts.setdefault(_PARTS.get(name, name), Counter())
        part.update(tensors=1, values=math.prod(item.tensor.shape), bytes=item.tensor.nbytes)
        dtypes[dtype_name(item.tensor.dtype)] += item.tensor.nbytes
    return {
        **_summary(contents),
        "parts": parts,
        "dtypes": dict(dtypes.most_common()),
        "quantized": {item.key: kind for item in items if (kind := item.tensor.quantized or item.part_of)},
        **({"tensors": list(map(_tensor, items))} if tensors else {}),
    }


def _summary(contents: Contents) -> dict[str, Any]:
    step, epoch = (value if type(value) is int else None for value in map(contents.get, ("global_step", "epoch")))
    return {
        "path": str(contents.path),
        "layout": contents.layout,
        "writer": "lightning_ckpt" if contents.written_by_us else "torch.save",
        "has_checksums": contents.has_checksums,
        "step": step,
        "epoch": epoch,
        "world_size": contents.world_size,
        "bytes": size_of(contents.path),
        "leftovers": leftovers.inside(contents.path),
    }


def _tensor(item: Item) -> dict[str, Any]:
    tensor = item.tensor
    fields = {"key": item.key, "dtype": dtype_name(tensor.dtype), "shape": tensor.shape, "bytes": tensor.nbytes}
    return {**fields, "quantized": tensor.quantized, "part_of": item.part_of, "same_as": item.same_as}


def _lines(data: dict[str, Any]) -> list[str]:
    kinds = Counter(data["quantized"].values())
    facts = [
        *((name.replace("_", " "), data[name]) for name in ("path", "health", "step", "epoch", "layout", "world_size")),
        ("written by", data["writer"]),
        ("on disk", in_units(data["bytes"])),
        ("dtypes", ", ".join(f"{name} {in_units(size)}" for name, size in data["dtypes"].items()) or None),
        ("quantized tensors", ", ".join(f"{kind} in {count}" for kind, count in kinds.items()) or "none"),
    ]
    parts = [
        (name, part["tensors"], f"{part['values']:,}", in_units(part["bytes"])) for name, part in data["parts"].items()
    ]
    lines = [*table((), facts), "", *table(("part", "tensors", "values", "size"), parts)]
    if "tensors" in data:
        notes = {"quantized": "the values of a {}", "part_of": "a part of a {}", "same_as": "tied to {}"}
        rows = [
            (
                *(tensor["key"], tensor["dtype"], list(tensor["shape"]), in_units(tensor["bytes"])),
                ", ".join(note.format(tensor[field]) for field, note in notes.items() if tensor[field]),
            )
            for tensor in data["tensors"]
        ]
        lines += ["", *table(("tensor", "dtype", "shape", "size", ""), rows)]
    elif kinds:
        lines += ["", "--tensors says which are quantized."]
    return lines


def _list_run(directory: StoragePath, quick: bool) -> Report:
    places = list(_checkpoints_in(directory, _DEEPEST))
    hidden = [
        leftover for parent in {directory, *(place.parent for place in places)} for leftover in leftovers.beside(parent)
    ]
    if not places and not hidden:
        raise CheckpointError(
            f"{directory} is no checkpoint, and holds no .ckpt. Name a checkpoint, or a run's directory."
        )
    rows = [row for place in places if (row := again_if_replaced(partial(_row, place, quick)))]
    rows.sort(key=lambda row: (row["saved"] or "", row["step"] or 0))
    left = sorted(
        [*hidden, *(leftover for row in rows for leftover in row["leftovers"])], key=lambda left: left["path"]
    )
    cells = [
        (
            row["path"].removeprefix(f"{directory}/"),
            *(row["step"], row["layout"], row["world_size"], row["bytes"] and in_units(row["bytes"])),
            row["saved"] and row["saved"][:19].replace("T", " "),
            row["health"] + (f": {row['problem']}" if row["problem"] else ""),
        )
        for row in rows
    ]
    lines = table(("checkpoint", "step", "layout", "ranks", "size", "saved", "health"), cells)
    lines += leftovers.lines(left, directory)
    damaged = [row["path"] for row in rows if row["health"] == "damaged"]
    complaint = f"{len(damaged)} of {len(rows)} checkpoints are damaged, such as {damaged[0]}." if damaged else ""
    return Report({"path": str(directory), "checkpoints": rows, "leftovers": left}, lines, complaint)


def _checkpoints_in(directory: StoragePath, depth: int) -> Iterator[StoragePath]:
    for child in (directory / name for name in leftovers.names_in(directory)):
        if child.name.startswith("."):
            continue
        if child.name.endswith(".ckpt") or (child.is_dir() and _is_checkpoint(child)):
            yield child
        elif depth > 1 and child.is_dir() and not child.is_symlink():
            yield from _checkpoints_in(child, depth - 1)


def _is_foreign(place: StoragePath) -> bool:
    """Returns whether it is a directory with files but no trace of ours, such as DeepSpeed's."""
    names = leftovers.names_in(shards_in(place))
    return bool(names) and not any(name == MANIFEST or SAVE_ID.fullmatch(name) for name in names)


def _row(place: StoragePath, quick: bool) -> dict[str, Any] | None:
    """Describes one of a run's checkpoints, or returns None if the run has deleted it since it was listed."""
    row: dict[str, Any] = dict.fromkeys(("path", "layout", "writer", "step", "epoch", "world_size", "bytes", "saved"))
    row.update(path=str(place), health="unchecked" if quick else "intact", problem=None, leftovers=[])
    version = version_of(place)
    try:
        if is_published(place):
            row["saved"] = datetime.fromtimestamp(published_at(place)).astimezone().isoformat(timespec="milliseconds")
        with (
            nullcontext() if quick else progress(place.name, place) as advance,
            open_contents(place, advance) as contents,
        ):
            row.update(_summary(contents))
            if not quick:
                contents.verify()
    except (StoreError, ReplacedError):
        raise
    except (CheckpointError, OSError) as error:
        if storage_for(place).is_unfinished(place):
            return {**row, "health": "unfinished", "problem": "it is being saved or deleted, or its job was killed"}
        if not (place.exists() or place.is_symlink()):
            return None
        check_unchanged(place, version)
        is_damaged = isinstance(error, CorruptCheckpointError | FileNotFoundError) and not _is_foreign(place)
        problem = str(error).removeprefix(f"{place} is damaged: ").removeprefix(f"{place} ")
        problem = "it has another layout than ours" if _is_foreign(place) else problem
        row.update(health="damaged" if is_damaged else "unchecked", problem=problem)
    return row
