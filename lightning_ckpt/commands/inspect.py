"""Implements `lightning-ckpt inspect`, which describes a checkpoint or lists the checkpoints of a run."""

import json
import math
from collections import Counter, defaultdict
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from typing import Any

from lightning_ckpt.commands import leftovers
from lightning_ckpt.commands.hyperparameters import hyperparameters_of
from lightning_ckpt.commands.report import Report, dtype_name, in_units, progress, table
from lightning_ckpt.engine.contents import Contents, Item, open_contents
from lightning_ckpt.engine.listing import checkpoints_in, monitors_of, step_of
from lightning_ckpt.engine.verification import again_if_replaced, reading
from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, ReplacedError, StoreError
from lightning_ckpt.formats.keys import FROZEN
from lightning_ckpt.formats.opening import check_unchanged, is_checkpoint_directory, is_directory
from lightning_ckpt.storage import StoragePath, is_published, locate, published_at, size_of, storage_for, version_of

_PARTS = {"state_dict": "weights", "optimizer_states": "optimizer"}
_RANK_LOCAL = "other ranks' own"
# The name of the writer by layout, for checkpoints that this package did not write.
_WRITERS = {"file": "torch.save", "dcp": "torch.distributed.checkpoint"}
_LONGEST_VALUE = 100  # A longer hyperparameter is cut short, except in JSON.


def run(path: str, tensors: bool, quick: bool) -> Report:
    """Describes one checkpoint, or lists those in a run's directory. With `quick`, it reads no tensor."""
    place = locate(path)
    if is_directory(place) and not is_checkpoint_directory(place):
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


def _describe(contents: Contents, tensors: bool) -> dict[str, Any]:
    items = list(contents.items(with_overlays=True).values())
    parts: dict[str, dict[str, int]] = {}
    overlay_names = {f"rank {rank}" for rank in contents.overlays}
    dtypes: Counter[str] = Counter()
    for item in (item for item in items if item.same_as is None):
        name = str(item.address[0]) if len(item.address) > 1 else "tensors"
        name = _RANK_LOCAL if name in overlay_names else name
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
    epoch, scores = contents.get("epoch"), {monitor.name: monitor.score for monitor in monitors_of(contents)}
    left_out = contents.get(FROZEN)
    return {
        "path": str(contents.path),
        "layout": contents.layout,
        "writer": "lightning_ckpt" if contents.written_by_us else _WRITERS.get(contents.layout, "safetensors"),
        "has_checksums": contents.has_checksums,
        "step": step_of(contents),
        "epoch": epoch if type(epoch) is int else None,
        "scores": {
            name: score if math.isfinite(score) else None for name, score in scores.items() if score is not None
        },
        "hyperparameters": hyperparameters_of(contents),
        "frozen_weights_left_out": len(left_out) if isinstance(left_out, dict) else 0,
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
        ("scores", _scores(data)),
        *([("left out", f"{count} frozen weights")] if (count := data["frozen_weights_left_out"]) else []),
        ("written by", data["writer"]),
        ("on disk", in_units(data["bytes"])),
        ("dtypes", ", ".join(f"{name} {in_units(size)}" for name, size in data["dtypes"].items()) or None),
        ("quantized tensors", ", ".join(f"{kind} in {count}" for kind, count in kinds.items()) or "none"),
    ]
    parts = [
        (name, part["tensors"], f"{part['values']:,}", in_units(part["bytes"])) for name, part in data["parts"].items()
    ]
    lines = [*table((), facts), "", *table(("part", "tensors", "values", "size"), parts)]
    lines += _hyperparameter_lines(data["hyperparameters"])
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
    places = list(checkpoints_in(directory))
    hidden = [
        leftover for parent in {directory, *(place.parent for place in places)} for leftover in leftovers.beside(parent)
    ]
    if not places and not hidden:
        raise CheckpointError(
            f"{directory} is no checkpoint, and holds no .ckpt. Name a checkpoint, or a run's directory."
        )
    rows = [row for place in places if (row := again_if_replaced(partial(_row, place, quick)))]
    rows.sort(key=lambda row: (row["saved"] or "", row["step"] or 0))
    _mark_best(rows)
    left = sorted(
        [*hidden, *(leftover for row in rows for leftover in row["leftovers"])], key=lambda left: left["path"]
    )
    cells = [
        (
            row["path"].removeprefix(f"{directory}/"),
            *(row["step"], _scores(row), row["layout"], row["world_size"], row["bytes"] and in_units(row["bytes"])),
            row["saved"] and row["saved"][:19].replace("T", " "),
            row["health"] + (f": {row['problem']}" if row["problem"] else ""),
        )
        for row in rows
    ]
    lines = table(("checkpoint", "step", "scores", "layout", "ranks", "size", "saved", "health"), cells)
    newest: dict[str, Any] = next((row["hyperparameters"] for row in reversed(rows) if row["hyperparameters"]), {})
    lines += _hyperparameter_lines(newest, "hyperparameter of the newest")
    lines += leftovers.lines(left, directory)
    damaged = [row["path"] for row in rows if row["health"] == "damaged"]
    complaint = f"{len(damaged)} of {len(rows)} checkpoints are damaged, such as {damaged[0]}." if damaged else ""
    return Report({"path": str(directory), "checkpoints": rows, "leftovers": left}, lines, complaint)


def _mark_best(rows: list[dict[str, Any]]) -> None:
    """Marks the checkpoint with the best score for each monitor and directory. The oldest checkpoint wins a tie."""
    contestants: dict[tuple[str, str, str], list[tuple[float, dict[str, Any]]]] = defaultdict(list)
    for row in rows:
        row["best"], row["best_of"] = False, []
        for monitor in row.pop("monitors", ()):
            if monitor.score is not None and not math.isnan(monitor.score) and row["health"] != "damaged":
                loss = monitor.score if monitor.mode == "min" else -monitor.score
                contestants[monitor.directory, monitor.name, monitor.mode].append((loss, row))
    for (_, name, _), scored in contestants.items():
        _, best = min(scored, key=lambda pair: pair[0])
        best["best"], best["best_of"] = True, [*best["best_of"], name]


def _scores(row: dict[str, Any]) -> str | None:
    def text(name: str, score: float | None) -> str:
        return f"{name}={'not finite' if score is None else format(score, '.6g')}" + " (best)" * (
            name in row.get("best_of", ())
        )

    return ", ".join(text(*item) for item in row["scores"].items()) or None


def _hyperparameter_lines(hyperparameters: dict[str, Any], title: str = "hyperparameter") -> list[str]:
    texts = [
        (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in hyperparameters.items()
    ]
    rows = [(name, text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}...") for name, text in texts]
    return ["", *table((title, "value"), rows)] if rows else []


def _row(place: StoragePath, quick: bool) -> dict[str, Any] | None:
    """Describes one of a run's checkpoints, or returns None if the run has deleted it since it was listed."""
    row: dict[str, Any] = dict.fromkeys(("path", "layout", "writer", "step", "epoch", "world_size", "bytes", "saved"))
    row.update(path=str(place), health="unchecked" if quick else "intact", problem=None, leftovers=[])
    row.update(scores={}, hyperparameters={})
    version = version_of(place)
    try:
        if is_published(place):
            row["saved"] = datetime.fromtimestamp(published_at(place)).astimezone().isoformat(timespec="milliseconds")
        with (
            nullcontext() if quick else progress(place.name, place) as advance,
            open_contents(place, advance) as contents,
        ):
            row.update(_summary(contents), monitors=monitors_of(contents))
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
        is_damaged = isinstance(error, CorruptCheckpointError | FileNotFoundError)
        problem = str(error).removeprefix(f"{place} is damaged: ").removeprefix(f"{place} ")
        row.update(health="damaged" if is_damaged else "unchecked", problem=problem)
    return row
