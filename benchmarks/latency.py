"""A load into GPU shards from a filesystem on which every read waits. Without a GPU, the CPU plays one."""

import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch

from benchmarks.harness import DEVICE, Clock, on_ranks, print_table
from benchmarks.states import GPT2_SHAPES, weights_of
from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.formats.opening import open_checkpoint
from lightning_ckpt.shard import Shard
from lightning_ckpt.storage.local import files
from tests.support.pretend_gpu import pretend_gpu, to_gpu

LATENCY, ROUNDS = 0.005, 3
SHARDS = 8  # The state is as one of so many ranks holds it, since smaller tensors wait more for their size.


def load(path: Path, targets: dict[str, torch.Tensor], in_turn: bool) -> None:
    with open_checkpoint(path) as reader:
        for key, target in targets.items():
            reader.tensors.start_reading(key, [Shard((0,) * target.ndim, target)])
            if in_turn:
                reader.tensors.finish_reading()
        reader.tensors.finish_reading()


def measure(directory: Path) -> dict[str, float]:
    weights, path, clock = weights_of(GPT2_SHAPES), directory / "a.ckpt", Clock()
    state = {f"{name}.{copy}": value.chunk(SHARDS)[0].clone() for name, value in weights.items() for copy in range(3)}
    SafeCheckpointIO(layout="shards").save_checkpoint(state, path)
    on_host = {key: torch.zeros_like(value) for key, value in state.items()}
    on_gpu = {key: value.cuda() if DEVICE == "cuda" else to_gpu(value.clone()) for key, value in on_host.items()}
    ways = {"host": (on_host, False), "overlapped": (on_gpu, False), "in turn": (on_gpu, True)}
    read_into = files.Reader.read_into

    def read_slowly(file: files.Reader, offset: int, into: memoryview) -> int:
        time.sleep(LATENCY)
        return read_into(file, offset, into)

    with mock.patch.object(files.Reader, "read_into", read_slowly):
        for _ in range(ROUNDS + 1):
            for name, (targets, in_turn) in ways.items():
                with clock.timing(name), nullcontext() if DEVICE == "cuda" else pretend_gpu():
                    load(path, targets, in_turn)
    assert all(torch.equal(on_gpu[key].cpu(), value) for key, value in state.items())
    return {**clock.medians(), "bytes": sum(value.nbytes for value in state.values()), "tensors": len(state)}


def run(directory: Path) -> None:
    seconds = on_ranks(1, measure, directory)
    print_table(
        f"A load of {seconds['bytes'] / 1e9:.2f} GB in {seconds['tensors']} tensors, with {LATENCY * 1e3:.0f} ms for "
        f"each read. Into host memory it takes {seconds['host']:.2f} s.",
        ["Into GPU shards", "Against a load into host memory"],
        [[name, seconds[name] / seconds["host"]] for name in ("overlapped", "in turn")],
    )
