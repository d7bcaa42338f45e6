"""The memory and the bytes that Lightning's ways of loading take, with the plugin and without."""

from functools import partial
from pathlib import Path

import lightning_ckpt
from benchmarks import disk
from benchmarks.harness import extra_memory, on_ranks, print_table
from benchmarks.models import Gpt2Shaped, make_trainer, plugins_for, save_after_one_step
from benchmarks.states import GPT2_BYTES

# How many times the weights each way of loading has to allocate: Adam's two moments, nothing, and the module.
LIVE_STATE = {"fit": 2, "validate": 0, "load_from_checkpoint": 1}


def measure(layout: str | None, path: Path, way: str) -> tuple[float, float]:
    """Returns the peak of memory above the live state, and the bytes read from the disk, both against the weights."""
    if way != "load_from_checkpoint":
        trainer = make_trainer(plugins=plugins_for(layout), max_steps=1)  # The fit has no step left.
        load = partial(getattr(trainer, way), Gpt2Shaped(), [0], ckpt_path=path)
    elif layout is None:
        load = partial(Gpt2Shaped.load_from_checkpoint, path)
    else:
        load = partial(lightning_ckpt.load_from_checkpoint, Gpt2Shaped, path)
    disk.evict(path)
    before = disk.bytes_from_disk()
    peak = extra_memory(load)
    return peak / GPT2_BYTES - LIVE_STATE[way], (disk.bytes_from_disk() - before) / GPT2_BYTES


def run(directory: Path) -> None:
    rows = []
    for layout in ("file", "shards", None):
        on_ranks(1, save_after_one_step, path := directory / f"{layout}.ckpt", layout)
        figures = [figure for way in LIVE_STATE for figure in on_ranks(1, measure, layout, path, way)]
        rows.append([f"ours, {layout}" if layout else "stock", *figures])
    ways = ("Resume", "`validate`", "`load_from_checkpoint`")
    header = ["", *(f"{way}: {figure}" for way in ways for figure in ("extra memory", "read"))]
    print_table(f"Cold loads of state A, against its {GPT2_BYTES / 1e9:.2f} GB of weights.", header, rows)
