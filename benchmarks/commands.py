"""The memory of each command, against loading the checkpoint."""

import contextlib
import io
from pathlib import Path

import lightning_ckpt
from benchmarks.harness import extra_memory, on_ranks, print_table, remove
from benchmarks.states import flattened, gpt2_with_adam
from lightning_ckpt.commands import diff, export, inspect, verify  # noqa: F401  # so that importing them is not counted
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
    return max(tensor.nbytes for tensor in flattened(state).values())


def measure(command: str, path: Path) -> int:
    name, *options = command.split()
    others = {"diff": [path.with_name("file.ckpt")], "export": [path.with_name("out")]}.get(name, [])

    def work() -> None:
        if name == "load":
            lightning_ckpt.load(path)
            return
        with contextlib.redirect_stdout(io.StringIO()):
            assert main([name, *map(str, (path, *others)), *options]) == 0

    memory = extra_memory(work)
    if name == "export":
        remove(others[0])
    return memory


def run(directory: Path) -> None:
    largest, paths = on_ranks(1, write, directory), [directory / f"{layout}.ckpt" for layout in ("file", "shards")]
    rows = [[name, *(on_ranks(1, measure, name, path) / largest for path in paths)] for name in ("load", *COMMANDS)]
    print_table(f"Extra memory / the largest tensor of state A, {largest / 1e6:.0f} MB.", ["", "file", "shards"], rows)
