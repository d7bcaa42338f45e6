"""Implements `lightning-ckpt verify`, which checks a checkpoint's checksums and can look for NaN and Inf."""

import math
from typing import Any

from lightning_ckpt.commands.report import Report, chunks, progress, widened
from lightning_ckpt.engine.contents import Item, open_contents
from lightning_ckpt.engine.verification import ONLY_COMPLETE, reading, verify_whole
from lightning_ckpt.storage import locate


def run(path: str, finite: bool) -> Report:
    """Verifies a checkpoint and, with `finite`, also looks for NaN and Inf in its tensors."""
    place = locate(path)
    with progress("verifying", place) as advance, reading(place):
        has_checksums = verify_whole(place, advance)
    data: dict[str, Any] = {"path": path, "intact": True} | ({} if has_checksums else {"has_checksums": False})
    caveats = [] if has_checksums else [f"{path} {ONLY_COMPLETE}"]
    if not finite:
        return Report(data, caveats or [f"{path} is intact."])
    with progress("looking for NaN", place) as advance, open_contents(place, advance) as contents:
        counts = {
            item.key: _count(item) for item in contents.items(with_overlays=True).values() if _should_be_finite(item)
        }
    found = {key: count for key, count in counts.items() if any(count.values())}
    data |= {"finite": not found, "not_finite": found}
    if not found:
        summary = "Its values are finite." if caveats else f"{path} is intact, and its values are finite."
        return Report(data, [*caveats, summary])
    lines = [f"{key}: {count['nan']} NaN, {count['inf']} Inf" for key, count in found.items()]
    return Report(data, lines, f"{path} is intact, but holds NaN or Inf in {len(found)} of its tensors.")


def _should_be_finite(item: Item) -> bool:
    # A callback's score starts at infinity, which is not a fault.
    is_score = "callbacks" in item.address[:2] and math.prod(item.tensor.shape) == 1
    return (item.tensor.dtype.is_floating_point or item.tensor.dtype.is_complex) and not (is_score or item.same_as)


def _count(item: Item) -> dict[str, int]:
    """Counts the NaNs and the infinities in a tensor."""
    count = {"nan": 0, "inf": 0}
    for values in chunks(item.tensor):
        values = widened(values) if values.itemsize == 1 else values
        if not values.isfinite().all():
            count["nan"] += int(values.isnan().sum())
            count["inf"] += int(values.isinf().sum())
    return count
