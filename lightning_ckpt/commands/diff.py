"""`lightning-ckpt diff`."""

import math
from typing import Any

import torch

from lightning_ckpt.commands.report import Report, chunks, dtype_name, progress, table, widened
from lightning_ckpt.engine.contents import Contents, open_contents
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.storage import locate


def run(a: str, b: str) -> Report:
    places = locate(a), locate(b)
    with (
        progress("comparing", *places) as advance,
        open_contents(places[0], advance) as first,
        open_contents(places[1], advance) as second,
    ):
        _key_optimizers_alike(first, second)
        old, new = ({plain_name(key): item.tensor for key, item in each.items().items()} for each in (first, second))
        changes = {key: _compare(old[key], new[key]) for key in old if key in new}
    different = {key: change for key, change in changes.items() if change}
    only = [[key for key in own if key not in changes] for own in (old, new)]
    same = len(changes) - len(different)
    data = {"a": a, "b": b, "same": same, "different": different, "only_in_a": only[0], "only_in_b": only[1]}
    rows = [(key, *_cells(change)) for key, change in different.items()]
    rows += [
        (key, None, None, None, f"only in {path}") for keys, path in zip(only, (a, b), strict=True) for key in keys
    ]
    if not rows:
        return Report(data, [f"All {same} tensors are the same, bit for bit."])
    summary = f"{len(different)} tensors differ, {same} are the same, and {sum(map(len, only))} are on one side only."
    header = ("tensor", "values that differ", "largest difference", "relative norm", "")
    return Report(data, [*table(header, rows), "", summary], fails=True)


def _key_optimizers_alike(first: Contents, second: Contents) -> None:
    """The sharding strategies key an optimizer's state by its parameters' names, and the others by their positions."""
    theirs = second.optimizers()
    for pair in ((own, theirs[address]) for address, own in first.optimizers().items() if address in theirs):
        old, new = ([key for group in own["param_groups"] for key in group.get("params", ())] for own in pair)
        if len(old) == len(new) and set(map(type, old)) != set(map(type, new)):
            numbered, names = (pair[1], dict(zip(new, old, strict=True)))
            if isinstance(old[0], int):
                numbered, names = pair[0], dict(zip(old, new, strict=True))
            numbered["state"] = {names.get(key, key): state for key, state in numbered["state"].items()}


def _compare(old: StoredTensor, new: StoredTensor) -> dict[str, Any]:
    if old.shape != new.shape:
        return {"shapes": [old.shape, new.shape]}
    count, largest, distance, norm, not_finite = 0, 0.0, 0.0, 0.0, 0
    for before, after in zip(chunks(old), chunks(new), strict=True):
        if old.dtype == new.dtype:
            differs = (before.view(torch.uint8) != after.view(torch.uint8)).view(-1, old.dtype.itemsize).any(1)
        before, after = widened(before), widened(after)
        if old.dtype != new.dtype:
            differs = (before != after) & ~(before.isnan() & after.isnan())
        norm += float(before[before.isfinite()].abs().square().sum())
        if differs.any():
            gaps = (after[differs] - before[differs]).abs()
            finite = gaps[gaps.isfinite()]
            count, not_finite = count + len(gaps), not_finite + len(gaps) - len(finite)
            largest = max(largest, float(finite.max()) if len(finite) else 0.0)
            distance += float(finite.square().sum())
    if not count and old.dtype == new.dtype:
        return {}
    relative = math.sqrt(distance / norm) if norm and math.isfinite(distance / norm) else None
    change = {"count": count, "of": math.prod(old.shape), "largest": largest, "relative": relative}
    dtypes = {} if old.dtype == new.dtype else {"dtypes": [dtype_name(old.dtype), dtype_name(new.dtype)]}
    return {**change, "not_finite": not_finite, **dtypes}


def _cells(change: dict[str, Any]) -> list[object]:
    if "shapes" in change:
        return [None, None, None, "shapes {} and {}".format(*map(list, change["shapes"]))]
    notes = ["{} and {}".format(*change["dtypes"])] if "dtypes" in change else []
    notes += [f"{change['not_finite']} with NaN or Inf"] if change["not_finite"] else []
    relative = None if change["relative"] is None else f"{change['relative']:.3g}"
    return [f"{change['count']:,} of {change['of']:,}", f"{change['largest']:.3g}", relative, ", ".join(notes)]
