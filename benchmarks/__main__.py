"""Every figure of docs/benchmarks.md, as Markdown tables."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import chart, fits, growth, saves, simulation, thread_or_spawn, traffic

PARTS = {
    "saves": saves,
    "fits": fits,
    "modes": thread_or_spawn,
    "growth": growth,
    "traffic": traffic,
    "simulation": simulation,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--directory", default=".", help="on the filesystem to measure")
    parser.add_argument("--chart", type=Path, help="where to draw the first table, as SVG")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            tables = PARTS[part].run(Path(directory).absolute())
        if part == "saves" and options.chart:
            chart.draw(tables["A", 1], options.chart)
