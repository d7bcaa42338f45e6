"""What a save and a load cost in one process, beside the machine's limits and Lightning's own IO.

python benchmarks/save_and_load.py [--directory DIR] [--rounds N]
"""

import argparse
import logging
import mmap
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.storage.local import write_file

LAYOUTS = ("file", "shards")


def gpt2_with_adam() -> dict:
    d = 768
    block = [(d,), (d,), (d, 3 * d), (3 * d,), (d, d), (d,), (d,), (d,), (d, 4 * d), (4 * d,), (4 * d, d), (d,)]
    shapes = [(50257, d), (1024, d), *block * 12, (d,), (d,)]
    moments = {
        index: {"step": torch.tensor(1.0), "exp_avg": torch.rand(shape), "exp_avg_sq": torch.rand(shape)}
        for index, shape in enumerate(shapes)
    }
    weights = {f"layer{index}.weight": torch.rand(shape) for index, shape in enumerate(shapes)}
    return {"state_dict": weights, "optimizer_states": [{"state": moments}]}


def many_experts() -> dict:
    return {"state_dict": {f"experts.{index}.weight": torch.rand(64, 64) for index in range(20_000)}}


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(item)]


def files_in(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]


def measure(state: dict, directory: Path, rounds: int) -> dict[str, list[float]]:
    """Seconds by name. The subjects take turns, so that a busy spell of the machine hits them all."""
    seconds = defaultdict(list)

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name].append(time.perf_counter() - start)

    def time_load(name: str, io: SafeCheckpointIO | TorchCheckpointIO, path: Path) -> None:
        for file in files_in(path):
            file.read_bytes()  # into the page cache
        with timed(f"{name} load"):
            loaded = io.load_checkpoint(path)
        assert all(map(torch.equal, tensors_in(loaded), tensors))
        io.remove_checkpoint(path)
        os.sync()

    tensors = tensors_in(state)
    copies = [tensor.clone() for tensor in tensors]
    raw = mmap.mmap(-1, sum(tensor.nbytes for tensor in tensors), flags=mmap.MAP_PRIVATE)
    raw.madvise(mmap.MADV_HUGEPAGE)
    torch.frombuffer(raw, dtype=torch.uint8).random_()
    ours, stock = {layout: SafeCheckpointIO(layout=layout) for layout in LAYOUTS}, TorchCheckpointIO()
    path = directory / "benchmark.ckpt"
    for _ in range(rounds + 1):
        with timed("copy"):
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor)
        with timed("raw write"):
            write_file(path, aligned=memoryview(raw))
        path.unlink()
        os.sync()
        for layout, io in ours.items():
            with timed(f"{layout} durable"):
                with timed(f"{layout} stall"):
                    io.save_checkpoint(state, path, {"background": True})
                io.wait()
            time_load(layout, io, path)
        with timed("stock durable"):
            with timed("stock stall"):
                stock.save_checkpoint(state, path)
            with path.open("rb") as file:
                os.fsync(file.fileno())
        time_load("stock", stock, path)
    return seconds


def report(title: str, state: dict, seconds: dict[str, list[float]]) -> None:
    later = {name: statistics.median(values[1:]) for name, values in seconds.items()}
    tensors = tensors_in(state)
    print(f"\n{title}: {sum(tensor.nbytes for tensor in tensors) / 1e9:.2f} GB in {len(tensors):,} tensors.")
    print(
        f"Copy {later['copy']:.3f} s, raw write {later['raw write']:.3f} s, stock load {later['stock load']:.3f} s.\n"
    )
    print("| | Stall / copy | First stall / copy | Durable / raw write | Load / stock load |\n|---|---|---|---|---|")
    for name in (*LAYOUTS, "stock"):
        ratios = (
            later[f"{name} stall"] / later["copy"],
            seconds[f"{name} stall"][0] / later["copy"],
            later[f"{name} durable"] / later["raw write"],
            later[f"{name} load"] / later["stock load"],
        )
        print(f"| {name} | " + " | ".join(f"{ratio:.2f}" for ratio in ratios) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default=".", help="on the filesystem to measure")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    for title, make_state in (("GPT-2 small with Adam", gpt2_with_adam), ("Many experts", many_experts)):
        state = make_state()
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            report(title, state, measure(state, Path(directory), options.rounds))


if __name__ == "__main__":
    main()
