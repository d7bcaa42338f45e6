"""Implements `lightning-ckpt diff`, which compares the tensors of two checkpoints of any layouts."""

import math
from typing import Any

import torch

from lightning_ckpt.commands.report import Report, chunks, dtype_name, progress, table, widened
from lightning_ckpt.engine.contents import Contents, open_contents
from lightning_ckpt.formats import inert
from lightning_ckpt.formats.keys import FROZEN, WEIGHTS_PREFIX, plain_name
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.storage import locate


def run(a: str, b: str) -> Report:
    """Compares the tensors of two checkpoints by key, one pair at a time. Values that are not tensors are ignored.

    The exit code is 1 if any tensor differs, or is in only one of the checkpoints.
    """
    places = locate(a), locate(b)
    with (
        progress("comparing", *places) as advance,
        open_contents(places[0], advance) as first,
        open_contents(places[1], advance) as second,
    ):
        _key_optimizers_alike(first, second)
        tensors_a = _tensors_by_name(first)
        tensors_b = _tensors_by_name(second)
        left_out_a, left_out_b = _left_out(first), _left_out(second)
        changes = {key: _compare(tensors_a[key], tensors_b[key]) for key in tensors_a if key in tensors_b}

    # Frozen weights that both checkpoints leave out can be compared only by their recorded hashes.
    changes |= {
        key: {} if left_out_a[key] == left_out_b[key] else {"frozen": True} for key in left_out_a if key in left_out_b
    }
    different = {key: change for key, change in changes.items() if change}
    only_in_a = [key for key in (*tensors_a, *left_out_a) if key not in changes]
    only_in_b = [key for key in (*tensors_b, *left_out_b) if key not in changes]
    same = len(changes) - len(different)
    data = {"a": a, "b": b, "same": same, "different": different, "only_in_a": only_in_a, "only_in_b": only_in_b}

    rows = [(key, *_cells(change)) for key, change in different.items()]
    rows += [(key, None, None, None, f"only in {a}") for key in only_in_a]
    rows += [(key, None, None, None, f"only in {b}") for key in only_in_b]
    if not rows:
        return Report(data, [f"All {same} tensors are the same, bit for bit."])
    one_sided = len(only_in_a) + len(only_in_b)
    summary = f"{len(different)} tensors differ, {same} are the same, and {one_sided} are on one side only."
    header = ("tensor", "values that differ", "largest difference", "relative norm", "")
    return Report(data, [*table(header, rows), "", summary], fails=True)


def _tensors_by_name(contents: Contents) -> dict[str, StoredTensor]:
    """Returns the tensors by their plain keys, so that a compiled model's keys match those of the uncompiled model."""
    return {plain_name(key): item.tensor for key, item in contents.items(with_overlays=True).items()}


def _left_out(contents: Contents) -> dict[str, object]:
    """Returns the description of each frozen weight that a checkpoint leaves out, by the key that it would have."""
    return {f"{WEIGHTS_PREFIX}{name}": entry for name, entry in inert.children(contents.get(FROZEN))}


def _key_optimizers_alike(first: Contents, second: Contents) -> None:
    """Rekeys an optimizer's state by name where the other checkpoint has the same optimizer keyed that way.

    The sharding strategies key an optimizer's state by its parameters' names, and other strategies by their positions.
    """
    second_optimizers = second.optimizers()
    for address, first_optimizer in first.optimizers().items():
        if address not in second_optimizers:
            continue
        second_optimizer = second_optimizers[address]
        first_keys = _parameter_keys(first_optimizer)
        second_keys = _parameter_keys(second_optimizer)
        if len(first_keys) != len(second_keys) or set(map(type, first_keys)) == set(map(type, second_keys)):
            continue
        if isinstance(first_keys[0], int):
            numbered, positions, names = first_optimizer, first_keys, second_keys
        else:
            numbered, positions, names = second_optimizer, second_keys, first_keys
        name_by_position = dict(zip(positions, names, strict=True))
        numbered["state"] = {name_by_position.get(key, key): state for key, state in numbered["state"].items()}


def _parameter_keys(optimizer: dict[str, Any]) -> list[Any]:
    return [key for group in optimizer["param_groups"] for key in group.get("params", ())]


def _compare(old: StoredTensor, new: StoredTensor) -> dict[str, Any]:
    """Returns how two tensors differ, in the form that --json prints. It is empty if they are the same, bit for bit."""
    if old.shape != new.shape:
        return {"shapes": [old.shape, new.shape]}
    same_dtype = old.dtype == new.dtype
    count = 0  # How many values differ.
    not_finite = 0  # How many of those differ by NaN or Inf. `largest` and `squared_distance` leave them out.
    largest = 0.0
    squared_distance = 0.0
    squared_norm = 0.0  # The squared norm of the old tensor's finite values.
    for old_chunk, new_chunk in zip(chunks(old), chunks(new), strict=True):
        before, after = widened(old_chunk), widened(new_chunk)
        if same_dtype:
            # Comparing bytes tells 0.0 from -0.0, and finds a NaN equal to itself.
            bytes_differ = old_chunk.view(torch.uint8) != new_chunk.view(torch.uint8)
            differs = bytes_differ.view(-1, old.dtype.itemsize).any(1)
        else:
            differs = (before != after) & ~(before.isnan() & after.isnan())
        squared_norm += float(before[before.isfinite()].abs().square().sum())
        if differs.any():
            gaps = (after[differs] - before[differs]).abs()
            finite_gaps = gaps[gaps.isfinite()]
            count += len(gaps)
            not_finite += len(gaps) - len(finite_gaps)
            if len(finite_gaps):
                largest = max(largest, float(finite_gaps.max()))
            squared_distance += float(finite_gaps.square().sum())
    if not count and same_dtype:
        return {}

    relative = None
    if squared_norm and math.isfinite(squared_distance / squared_norm):
        relative = math.sqrt(squared_distance / squared_norm)
    change: dict[str, Any] = {
        "count": count,
        "of": math.prod(old.shape),
        "largest": largest,
        "relative": relative,
        "not_finite": not_finite,
    }
    if not same_dtype:
        change["dtypes"] = [dtype_name(old.dtype), dtype_name(new.dtype)]
    return change


def _cells(change: dict[str, Any]) -> list[object]:
    """Formats a result of `_compare` as the cells of the table that follow the tensor's name."""
    if "frozen" in change:
        return [None, None, None, "both leave it out, and their bases differ"]
    if "shapes" in change:
        old_shape, new_shape = change["shapes"]
        return [None, None, None, f"shapes {list(old_shape)} and {list(new_shape)}"]
    notes = []
    if "dtypes" in change:
        old_dtype, new_dtype = change["dtypes"]
        notes.append(f"{old_dtype} and {new_dtype}")
    if change["not_finite"]:
        notes.append(f"{change['not_finite']} with NaN or Inf")
    relative = None if change["relative"] is None else f"{change['relative']:.3g}"
    return [f"{change['count']:,} of {change['of']:,}", f"{change['largest']:.3g}", relative, ", ".join(notes)]
