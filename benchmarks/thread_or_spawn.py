"""The training time that a background save costs in each mode, which is what mode="auto" chooses by."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.harness import on_ranks, print_table
from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.plugin.io import engine_of

SIZE = 1 << 30
COUNTS = (500, 8_000, 32_000)
MODES = ("thread", "spawn")


def launching_step(tensor: torch.Tensor = torch.ones(8)) -> None:  # noqa: B008
    """Many tiny operators, each of which hands the GIL over, as where Python cannot keep a GPU busy."""
    for _ in range(2000):
        tensor.add(1)


def waiting_step() -> None:
    """Mostly waits, as for a busy GPU."""
    time.sleep(0.004)


def lost_seconds(io: SafeCheckpointIO, state: dict, path: Path, step: Callable[[], None]) -> float:
    """The stall, and how much longer the steps take until the save is over than as many take with no save."""
    start, steps = time.perf_counter(), 0
    io.save_checkpoint(state, path, {"background": True})
    while engine_of(io).is_busy:
        step()
        steps += 1
    middle = time.perf_counter()
    for _ in range(steps):
        step()
    end = time.perf_counter()
    io.wait()
    io.remove_checkpoint(path)
    return (middle - start) - (end - middle)


def compare(count: int, layout: str, step: Callable[[], None], directory: Path) -> float:
    torch.set_num_threads(1)
    state = {"state_dict": {str(index): torch.rand(SIZE // 4 // count) for index in range(count)}}
    ios, lost = {mode: SafeCheckpointIO(mode=mode, layout=layout) for mode in MODES}, defaultdict(list)
    for _ in range(8):
        for mode, io in ios.items():
            lost[mode].append(lost_seconds(io, state, directory / "a.ckpt", step))
    thread, spawn = (statistics.median(lost[mode][1:]) for mode in MODES)
    return spawn / thread


def run(directory: Path) -> None:
    cases = [(layout, step) for layout in ("file", "shards") for step in (launching_step, waiting_step)]
    header = ["Tensors", *(f"{layout}, {step.__name__.split('_')[0]}" for layout, step in cases)]
    rows = [[f"{count:,}", *(on_ranks(1, compare, count, *case, directory) for case in cases)] for count in COUNTS]
    print_table("Time lost with spawn / with thread.", header, rows)
