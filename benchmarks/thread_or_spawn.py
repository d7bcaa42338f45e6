"""The training time that a background save costs in each mode, which is what mode="auto" chooses by.

python -m benchmarks.thread_or_spawn [--directory DIR] [--rounds N]
"""

import argparse
import logging
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from lightning_ckpt import SafeCheckpointIO

SIZE = 1 << 30
COUNTS = (500, 2_000, 8_000, 32_000)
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
    while io._saver.background.is_busy:
        step()
        steps += 1
    middle = time.perf_counter()
    for _ in range(steps):
        step()
    end = time.perf_counter()
    io.wait()
    io.remove_checkpoint(path)
    return (middle - start) - (end - middle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default=".", help="on the filesystem to measure")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    cases = [(layout, step) for layout in ("file", "shards") for step in (launching_step, waiting_step)]
    print("Time lost with spawn / with thread, and the seconds with thread.\n")
    print("| Tensors | " + " | ".join(f"{layout}, {step.__name__.split('_')[0]}" for layout, step in cases) + " |")
    print("|---" * (len(cases) + 1) + "|")
    for count in COUNTS:
        state, cells = {"state_dict": {str(index): torch.rand(SIZE // 4 // count) for index in range(count)}}, []
        for layout, step in cases:
            ios, lost = {mode: SafeCheckpointIO(mode=mode, layout=layout) for mode in MODES}, defaultdict(list)
            with tempfile.TemporaryDirectory(dir=options.directory) as directory:
                for _ in range(options.rounds + 1):
                    for mode, io in ios.items():
                        lost[mode].append(lost_seconds(io, state, Path(directory) / "a.ckpt", step))
            for io in ios.values():
                io.teardown()
            thread, spawn = (statistics.median(lost[mode][1:]) for mode in MODES)
            cells.append(f"{spawn / thread:.2f} ({thread:.3f})")
        print(f"| {count:,} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
