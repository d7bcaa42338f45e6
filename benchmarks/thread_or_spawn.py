"""The training time that a background save costs in each mode, which is what mode="auto" chooses by."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.harness import on_ranks, print_table
from benchmarks.states import TINY
from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.plugin.io import engine_of

SIZE = 1 << 20 if TINY else 1 << 30
COUNTS = (50,) if TINY else (500, 8_000, 32_000)
MODES, LAYOUTS = ("thread", "spawn"), ("file", "shards")
ROUNDS = 3


def launching_step(tensor: torch.Tensor = torch.ones(8)) -> None:  # noqa: B008
    """Many tiny operators, each of which hands the GIL over, as where Python cannot keep a GPU busy."""
    for _ in range(2000):
        tensor.add(1)


def waiting_step() -> None:
    """Mostly waits, as for a busy GPU."""
    time.sleep(0.004)


STEPS = {"launching": launching_step, "waiting": waiting_step}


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


def compare(count: int, layout: str, directory: Path) -> list[float]:
    """Returns the time lost with spawn over that with thread, for each kind of step."""
    torch.set_num_threads(1)
    state = {"state_dict": {str(index): torch.ones(SIZE // 4 // count) for index in range(count)}}
    ios, lost = {mode: SafeCheckpointIO(mode=mode, layout=layout) for mode in MODES}, defaultdict(list)
    for io in ios.values():  # A first save also makes the buffer and the plan.
        io.save_checkpoint(state, directory / "a.ckpt", {"background": True})
        io.wait()
        io.remove_checkpoint(directory / "a.ckpt")
    for _ in range(ROUNDS):
        for kind, step in STEPS.items():
            for mode, io in ios.items():
                lost[kind, mode].append(lost_seconds(io, state, directory / "a.ckpt", step))
    return [statistics.median(lost[kind, "spawn"]) / statistics.median(lost[kind, "thread"]) for kind in STEPS]


def run(directory: Path) -> None:
    rows = [
        [f"{count:,}", *(ratio for layout in LAYOUTS for ratio in on_ranks(1, compare, count, layout, directory))]
        for count in COUNTS
    ]
    header = ["Tensors", *(f"{layout}, {kind}" for layout in LAYOUTS for kind in STEPS)]
    print_table(f"Time lost with spawn / with thread. Medians of {ROUNDS}.", header, rows)
