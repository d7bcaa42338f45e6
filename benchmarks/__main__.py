"""Every figure of docs/benchmarks.md, as Markdown tables."""

import argparse
import os
import sys
import tempfile
import time
import traceback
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
    memory,
    reads,
    restart,
    saves,
    simulation,
    slow_disk,
    stopping,
    store,
    thread_or_spawn,
    traffic,
    trainer_loads,
    uploads,
)
from benchmarks.harness import DEVICE, has
from benchmarks.subjects import say_which_peers_are_missing

ON_A_GPU = {
    **{f"{state}{ranks}": partial(saves.run, state, ranks) for state in "AB" for ranks in (1, 2)},
    **{f"loads-{state}{ranks}": partial(loads.run, state, ranks) for state in "AB" for ranks in (1, 2)},
    "fits": fits.run,
    "fits-fsdp2": fits.run_sharded,
    "slow-disk": slow_disk.run,
    "memory": memory.run,
    "megatron": megatron_saves.run,
    "latency": latency.run,
}
PARTS = {  # The ranks of the other parts see no GPU.
    **ON_A_GPU,
    "trainer-loads": trainer_loads.run,
    "reads": reads.run,
    "restart": restart.run,
    "store": store.run,
    "uploads": uploads.run,
    "growth": growth.run,
    "commands": commands.run,
    "modes": thread_or_spawn.run,
    "traffic": traffic.run,
    "file-checks": simulation.print_file_checks,
    "simulation": simulation.run,
    "stopping": stopping.run,
}


def run_part(part: str, options: argparse.Namespace) -> None:
    environment = mock.patch.dict(os.environ, {} if part in ON_A_GPU else {"CUDA_VISIBLE_DEVICES": ""})
    with environment, tempfile.TemporaryDirectory(dir=options.directory) as directory:
        rows = PARTS[part](Path(directory).absolute())
    os.sync()  # The next part should not wait for this one's deletions.
    if part == "A1" and options.chart and has("matplotlib", "the chart"):
        chart.draw(rows, options.chart)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--directory", default=".", help="on the filesystem to measure")
    parser.add_argument("--chart", type=Path, help="where to draw the first table, as SVG")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(f"On {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}, with torch {torch.__version__}.")
    say_which_peers_are_missing()
    failed, run_start = [], time.monotonic()
    for part in options.parts:
        print(f"\n## {part}")
        start = time.monotonic()
        try:
            run_part(part, options)
        except Exception:
            failed.append(part)
            print(f"\nThe part {part} has FAILED.\n{traceback.format_exc()}")
        print(f"\nThe part {part} took {time.monotonic() - start:.0f} s.")
    print(f"\nAll parts took {(time.monotonic() - run_start) / 60:.1f} minutes.")
    if failed:
        sys.exit(f"These parts have failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
