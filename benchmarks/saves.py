"""One save and one load, beside the machine's limits."""

import math
import mmap
import os
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.harness import (
    DEVICE,
    Clock,
    can_run_on,
    extra_memory,
    has,
    on_ranks,
    print_table,
    remove,
    warm_free_memory,
)
from benchmarks.states import STATES, local_tensors
from benchmarks.subjects import subjects


def make_state(name: str) -> dict:
    size = dist.get_world_size()
    return STATES[name](DEVICE, init_device_mesh(DEVICE, (size,)) if size > 1 else None)


def raw_buffer(size: int) -> memoryview:
    memory = mmap.mmap(-1, size - size % -4096, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Not every kernel has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    torch.frombuffer(memory, dtype=torch.int64).random_()
    return memoryview(memory)


def write_raw(path: Path, data: memoryview, flags: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
    while data:
        data = data[os.write(descriptor, data[: 64 << 20]) :]
    os.fsync(descriptor)
    os.close(descriptor)


def writes_directly(directory: Path) -> bool:
    try:
        write_raw(directory / f"raw{dist.get_rank()}", raw_buffer(4096), os.O_DIRECT)
    except OSError:
        return False
    finally:
        (directory / f"raw{dist.get_rank()}").unlink(missing_ok=True)
    return True


def keys_for(name: str, ranks: int) -> list[str]:
    """DCP's writer process takes a file descriptor for each tensor, and runs out of them on state B."""
    return [key for key in subjects(ranks > 1) if (name, key) != ("B", "dcp.async_save, process")]


def time_saves(name: str, directory: Path, rounds: int) -> dict[str, float]:
    """The subjects take turns, so that a busy spell of the machine hits them all."""
    state, clock, path = make_state(name), Clock(), directory / "a.ckpt"
    tensors = local_tensors(state)
    copies = [torch.zeros(tensor.shape, pin_memory=DEVICE == "cuda") for tensor in tensors]
    raw = raw_buffer(sum(tensor.nbytes for tensor in tensors))
    raw_writes = {"cached": 0} | ({"direct": os.O_DIRECT} if writes_directly(directory) else {})
    running = {
        key: make()
        for key, make in subjects(dist.get_world_size() > 1).items()
        if key in keys_for(name, dist.get_world_size())
    }
    for _ in range(rounds + 1):
        with clock.timing("copy"):
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
        for kind, flags in raw_writes.items():
            with clock.timing(f"{kind} write"):
                write_raw(directory / f"raw{dist.get_rank()}", raw, flags)
            (directory / f"raw{dist.get_rank()}").unlink()
            remove(path)
        for key, subject in running.items():
            warm_free_memory()
            with clock.timing(f"{key} durable") as split:
                subject.save(state, path)
                split(f"{key} stall")
                subject.finish(path)
            if "spawn" not in key and (load := subject.loader(path, state)):
                for file in filter(Path.is_file, [path, *path.rglob("*")]):
                    with file.open("rb", buffering=0) as stream:  # into the page cache
                        while stream.readinto(raw[: 1 << 20]):
                            pass
                warm_free_memory()
                with clock.timing(f"{key} load"):
                    loaded = load()
                del loaded
            remove(path)
    return {**clock.medians(), "bytes": len(raw), "tensors": len(tensors)}


def measure_memory(key: str, directory: Path) -> float:
    state, path = make_state("A"), directory / "a.ckpt"
    subject = subjects(dist.get_world_size() > 1)[key]()

    def save_twice() -> None:
        for _ in range(2):
            subject.save(state, path)
            subject.finish(path)
            remove(path)

    return extra_memory(save_twice) / sum(tensor.nbytes for tensor in local_tensors(state))


def run_memory(directory: Path) -> None:
    sizes = list(filter(can_run_on, (1, 2)))

    def cell(key: str, ranks: int) -> object:
        runs = ranks in sizes and key in keys_for("A", ranks)
        return on_ranks(ranks, measure_memory, key, directory) if runs else None

    rows = [[key, cell(key, 1), cell(key, 2)] for key in keys_for("A", 1)]
    print_table(
        "Peak extra memory over two saves of state A, against the rank's share.", ["", "1 rank", "2 ranks"], rows
    )


def run(name: str, sizes: tuple[int, ...], directory: Path) -> dict[str, dict[str, list]]:
    tables = {}
    has("safetensors", "that peer")
    for ranks in sizes:
        if not can_run_on(ranks):
            continue
        seconds = on_ranks(ranks, time_saves, name, directory, 5 if name == "A" else 2)
        copy, raw = seconds["copy"], min(seconds.get("direct write", math.inf), seconds["cached write"])
        keys = keys_for(name, ranks)
        slower = seconds.get("dcp.save load", 1)
        tables[name, ranks] = rows = {
            key: [
                seconds[f"{key} stall"] / copy,
                seconds[f"first {key} stall"] / copy,
                seconds[f"{key} durable"] / raw,
                seconds[f"{key} load"] / slower if f"{key} load" in seconds else None,
            ]
            for key in keys
        }
        print_table(
            f"State {name} on {ranks} rank(s): {seconds['bytes'] / 1e9:.2f} GB in {seconds['tensors']:,} tensors. "
            f"Copy {copy:.3f} s, raw write {raw:.3f} s, dcp.load {slower:.3f} s.",
            [
                "",
                "Stall / copy",
                "First stall / copy",
                "Durable / raw write",
                "Load / dcp.load",
            ],
            ([key, *row] for key, row in rows.items()),
        )
    return tables
