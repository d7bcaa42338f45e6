"""Every figure of docs/benchmarks.md, as Markdown on stdout. Progress and the libraries' own logs go to stderr."""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import lightning as L
import torch

from benchmarks import (
    chart,
    commands,
    fine_tuning,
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

STATES_AND_RANKS = {
    "A1": ("State A", 1),
    "A2": ("State A", 2),
    "B1": ("State B", 1),
    "B2": ("A quarter of state B", 2),  # All of it, as DTensors, would take the peers many minutes.
}
ON_A_GPU = {
    **{name: partial(saves.run, *case) for name, case in STATES_AND_RANKS.items()},
    **{f"loads-{name}": partial(loads.run, *case) for name, case in STATES_AND_RANKS.items()},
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
    "fine-tuning": fine_tuning.run,
    "uploads": uploads.run,
    "growth": growth.run,
    "commands": commands.run,
    "modes": thread_or_spawn.run,
    "traffic": traffic.run,
    "file-checks": simulation.print_file_checks,
    "simulation": simulation.run,
    "stopping": stopping.run,
}


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "unnamed")
    memory_size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    gpu = torch.cuda.get_device_name() if DEVICE == "cuda" else "no GPU"
    return (
        f"The machine has {len(os.sched_getaffinity(0))} cores ({processor}), {memory_size / 1e9:.0f} GB of memory and "
        f"{gpu}. It runs torch {torch.__version__} and Lightning {L.__version__}."
    )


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
    # The files and the cgroup are then removed on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(describe_machine())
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
        print(f"The part {part} took {time.monotonic() - start:.0f} s.", file=sys.stderr)
    print(f"All parts took {(time.monotonic() - run_start) / 60:.1f} minutes.", file=sys.stderr)
    if failed:
        sys.exit(f"These parts have failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
