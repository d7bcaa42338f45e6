"""Loads from a cold disk, and the memory and the bytes that a Trainer's loads take."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning as L
import torch

import lightning_ckpt
from benchmarks.harness import Clock, extra_memory, on_ranks, print_table, warm_free_memory
from benchmarks.states import GPT2_SHAPES, gpt2_with_adam

LAYOUTS = ("file", "shards")
_READ_SIZE, _IN_FLIGHT = 8 << 20, 8


def files_of(path: Path) -> list[Path]:
    return list(filter(Path.is_file, (path, *path.rglob("*"))))


def evict(path: Path) -> None:
    for file in files_of(path):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path: Path) -> None:
    for file in files_of(path):
        with file.open("rb") as stream:
            while stream.read(_READ_SIZE):
                pass


def read_raw(file: Path, memory: memoryview) -> None:
    """The fastest read: direct, with several in flight, into memory that is faulted in already."""
    descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
    with ThreadPoolExecutor(_IN_FLIGHT) as pool:
        for start in range(0, file.stat().st_size, _READ_SIZE):
            pool.submit(os.preadv, descriptor, [memory[start : start + _READ_SIZE]], start)
    os.close(descriptor)


def time_loads(directory: Path, rounds: int) -> dict[str, float]:
    paths, clock = {layout: directory / f"{layout}.ckpt" for layout in LAYOUTS}, Clock()
    for layout, path in paths.items():
        lightning_ckpt.SafeCheckpointIO(layout=layout).save_checkpoint(gpt2_with_adam(), path)
    memory = mmap.mmap(-1, paths["file"].stat().st_size + _READ_SIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    loads = {f"ours, {layout}": (lightning_ckpt.load, path) for layout, path in paths.items()}
    loads["torch.load"] = torch.load, paths["file"]
    for _ in range(rounds + 1):
        with clock.timing("raw"):
            read_raw(paths["file"], memoryview(memory))
        for name, (load, path) in loads.items():
            for prepare in (evict, warm):
                prepare(path)
                warm_free_memory()
                with clock.timing(f"{name} {prepare.__name__}"):
                    loaded = load(path)
                del loaded
    return clock.medians()


class Gpt2Shaped(L.LightningModule):
    """Has state A's weights, and does nothing with them."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(map(torch.rand, GPT2_SHAPES))

    def training_step(self, batch: object) -> torch.Tensor:
        return sum(weight.sum() for weight in self.weights)

    def test_step(self, batch: object) -> None:
        pass

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def make_trainer(layout: str | None) -> L.Trainer:
    plugins = [lightning_ckpt.SafeCheckpointIO(layout=layout)] if layout else []
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(accelerator="cpu", devices=1, max_steps=1, plugins=plugins, **quiet)


def train_one_step(layout: str | None, path: Path) -> None:
    (trainer := make_trainer(layout)).fit(Gpt2Shaped(), [0])
    trainer.save_checkpoint(path)


def bytes_from_disk() -> int:
    lines = Path("/proc/self/io").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("read_bytes"))


def measure_trainer(layout: str | None, path: Path, stage: str) -> tuple[float, float]:
    """The peak of memory above the live state, and the bytes read from the disk, both against the weights."""
    module, trainer = Gpt2Shaped(), make_trainer(layout)
    size = sum(weight.nbytes for weight in module.parameters())
    evict(path)
    before = bytes_from_disk()
    peak = extra_memory(lambda: getattr(trainer, stage)(module, [0], ckpt_path=path))  # The fit has no step left.
    return peak / size - (2 if stage == "fit" else 0), (bytes_from_disk() - before) / size


def run(directory: Path) -> None:
    seconds = on_ranks(1, time_loads, directory, 5)
    names = [*(f"ours, {layout}" for layout in LAYOUTS), "torch.load"]
    rows = [[name, *(seconds[f"{name} {state}"] / seconds["raw"] for state in ("evict", "warm"))] for name in names]
    print_table(f"Loads of state A. The raw read took {seconds['raw']:.3f} s.", ["", "Cold / raw", "Warm / raw"], rows)
    rows = []
    for layout in (*LAYOUTS, None):
        on_ranks(1, train_one_step, layout, path := directory / f"trained-{layout}.ckpt")
        figures = (on_ranks(1, measure_trainer, layout, path, stage) for stage in ("fit", "test"))
        rows.append([f"ours, {layout}" if layout else "TorchCheckpointIO", *(x for pair in figures for x in pair)])
    header = ["", "Resume: extra memory", "Resume: read", "Test: extra memory", "Test: read"]
    print_table("A Trainer's cold load of state A, against the weights.", header, rows)
