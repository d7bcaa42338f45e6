"""Every figure of docs/benchmarks.md, as Markdown tables."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import (
    chart,
    commands,
    fits,
    growth,
    saves,
    simulation,
    stopping,
    store,
    thread_or_spawn,
    traffic,
    uploads,
)

PARTS = {
    **{f"{state}{ranks}": partial(saves.run, state, (ranks,)) for state in "AB" for ranks in (1, 2)},
    "memory": saves.run_memory,
    "fits": fits.run,
    "modes": thread_or_spawn.run,
    "growth": growth.run,
    "traffic": traffic.run,
    "simulation": simulation.run,
    "store": store.run,
    "uploads": uploads.run,
    "commands": commands.run,
    "stopping": stopping.run,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--directory", default=".", help="on the filesystem to measure")
    parser.add_argument("--chart", type=Path, help="where to draw the first table, as SVG")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            tables = PARTS[part](Path(directory).absolute())
        if part == "A1" and options.chart:
            chart.draw(tables["A", 1], options.chart)
