"""Every figure of docs/benchmarks.md, as Markdown tables."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks import (
    chart,
    commands,
    fits,
    growth,
    latency,
    loads,
    megatron_saves,
    saves,
    simulation,
    stopping,
    store,
    thread_or_spawn,
    traffic,
    uploads,
)
from benchmarks.harness import DEVICE, has

PARTS = {
    **{f"{state}{ranks}": partial(saves.run, state, (ranks,)) for state in "AB" for ranks in (1, 2)},
    "loads": loads.run,
    "memory": saves.run_memory,
    "fits": fits.run,
    "megatron": megatron_saves.run,
    "latency": latency.run,
    "modes": thread_or_spawn.run,
    "growth": growth.run,
    "traffic": traffic.run,
    "simulation": simulation.run,
    "store": store.run,
    "uploads": uploads.run,
    "commands": commands.run,
    "stopping": stopping.run,
}
ON_A_GPU = {"A1", "A2", "B1", "B2", "memory", "fits", "megatron", "latency"}  # The other parts' ranks see none.

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--directory", default=".", help="on the filesystem to measure")
    parser.add_argument("--chart", type=Path, help="where to draw the first table, as SVG")
    options = parser.parse_args()
    print(f"On {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}, with torch {torch.__version__}.")
    for part in options.parts:
        environment = mock.patch.dict(os.environ, {} if part in ON_A_GPU else {"CUDA_VISIBLE_DEVICES": ""})
        with environment, tempfile.TemporaryDirectory(dir=options.directory) as directory:
            tables = PARTS[part](Path(directory).absolute())
        if part == "A1" and options.chart and has("matplotlib", "the chart"):
            chart.draw(tables["A", 1], options.chart)
