"""The memory and time of each command, against loading the checkpoint."""

import contextlib
import io
import time
from pathlib import Path

import lightning_ckpt
from benchmarks.harness import extra_memory, on_ranks, print_table, remove
from benchmarks.states import flattened, gpt2_with_adam
from lightning_ckpt.commands import diff, export, inspect, verify  # noqa: F401  # so that importing them is not timed
from lightning_ckpt.commands.main import main

COMMANDS = [
    "inspect",
    "verify",
    "verify --finite",
    "diff",
    *(f"export --to {to}" for to in ("hf", "ckpt", "dcp", "megatron")),
]


def write(directory: Path) -> int:
    state = gpt2_with_adam()
    for layout in ("file", "shards"):
        lightning_ckpt.SafeCheckpointIO(layout=layout).save_checkpoint(state, directory / f"{layout}.ckpt")
        lightning_ckpt.verify(directory / f"{layout}.ckpt")  # into the page cache
    return max(tensor.nbytes for tensor in flattened(state).values())


def measure(command: str, path: Path) -> tuple[int, float]:
    name, *options = command.split()
    others = {"diff": [path.with_name("file.ckpt")], "export": [path.with_name("out")]}.get(name, [])

    def work() -> None:
        if name == "load":
            lightning_ckpt.load(path)
            return
        with contextlib.redirect_stdout(io.StringIO()):
            assert main([name, *map(str, (path, *others)), *options]) == 0

    start = time.perf_counter()
    memory = extra_memory(work)
    seconds = time.perf_counter() - start
    if name == "export":
        remove(others[0])
    return memory, seconds


def run(directory: Path) -> None:
    largest, rows = on_ranks(1, write, directory), []
    for command in ("load", *COMMANDS):
        rows.append([command, *(on_ranks(1, measure, command, directory / f"{n}.ckpt") for n in ("file", "shards"))])
    _, (_, file), (_, shards) = rows[0]
    cells = [[name, a[0] / largest, b[0] / largest, a[1] / file, b[1] / shards] for name, a, b in rows]
    header = ["", "Memory / largest tensor, file", "shards", "Time / load, file", "shards"]
    print_table(f"State A, whose largest tensor has {largest / 1e6:.0f} MB. A load took {file:.2f} s.", header, cells)
