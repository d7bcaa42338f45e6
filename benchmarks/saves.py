"""One save, beside the machine's limits."""

import math
import os
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import disk
from benchmarks.harness import (
    DEVICE,
    Clock,
    can_run_on,
    count_of_ranks,
    on_ranks,
    print_table,
    remove,
    tolerating,
    warm_free_memory,
)
from benchmarks.states import local_tensors, make_state
from benchmarks.subjects import subjects

LATER_ROUNDS = 5
PEER_SECONDS = 1.5  # A peer gets no more rounds when its later ones have taken this long.
HEADER = ["", "Stall / copy", "First stall / copy", "Durable / raw write"]


def keys_for(name: str, ranks: int) -> list[str]:
    """DCP's writer process takes a file descriptor for each tensor, and runs out of them on state B."""
    return [key for key in subjects(ranks > 1) if name == "State A" or key != "dcp.async_save, process"]


def time_saves(name: str, directory: Path, rounds: int, keys: list[str] | None = None) -> dict[str, float]:
    """The subjects take turns, so that a busy spell of the machine hits them all. All ranks call this together."""
    state, clock, ranks = make_state(name, DEVICE), Clock(), dist.get_world_size()
    tensors = local_tensors(state)
    copies = [torch.zeros(tensor.shape, pin_memory=DEVICE == "cuda") for tensor in tensors]
    raw, raw_path = disk.raw_buffer(sum(tensor.nbytes for tensor in tensors)), directory / f"raw{dist.get_rank()}"
    raw_writes = {"cached": 0} | ({"direct": os.O_DIRECT} if disk.allows_direct_io(raw_path) else {})
    makers, keys, running, failed = subjects(ranks > 1), keys or keys_for(name, ranks), {}, set()
    for _ in range(rounds + 1):
        with clock.timing("copy"):
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
        for kind, flags in raw_writes.items():
            warm_free_memory(2 * len(raw))
            with clock.timing(f"{kind} write"):
                disk.write_raw(raw_path, raw, flags)
            raw_path.unlink()
            remove(raw_path)  # This waits for all ranks, and for the disk.
        for number, key in enumerate(keys):
            if key in failed or ("ours" not in key and clock.later_seconds(f"{key} durable") > PEER_SECONDS):
                continue
            path = directory / f"{number}.ckpt"
            with tolerating(key, failed):
                subject = running[key] = running.get(key) or makers[key]()
                warm_free_memory(2 * len(raw))
                with clock.timing(f"{key} durable") as split:
                    subject.save(state, path)
                    subject.wait_for_copy()
                    split(f"{key} stall")
                    subject.finish(path)
            remove(path)
    seconds = clock.medians()
    seconds["raw write"] = min(seconds.get("direct write", math.inf), seconds["cached write"])
    for key in failed:
        seconds.pop(f"{key} stall", None)
    return {**seconds, "bytes": len(raw) * ranks, "tensors": len(tensors)}


def rows_of(seconds: dict[str, float], keys: list[str]) -> dict[str, list[float]]:
    """Returns the columns of `HEADER` for each subject that has not failed."""
    return {
        key: [
            seconds[f"{key} stall"] / seconds["copy"],
            seconds[f"first {key} stall"] / seconds["copy"],
            seconds[f"{key} durable"] / seconds["raw write"],
        ]
        for key in keys
        if f"{key} stall" in seconds
    }


def run(name: str, ranks: int, directory: Path) -> dict[str, list[float]] | None:
    if not can_run_on(ranks):
        return None
    seconds, keys = on_ranks(ranks, time_saves, name, directory, LATER_ROUNDS), keys_for(name, ranks)
    rows = rows_of(seconds, keys)
    print_table(
        f"{name} on {count_of_ranks(ranks)}: {seconds['bytes'] / 1e9:.2f} GB in {seconds['tensors']:,} tensors. "
        f"The copy took {seconds['copy']:.3f} s, and the raw write {seconds['raw write']:.3f} s, which is "
        f"{seconds['bytes'] / seconds['raw write'] / 1e9:.1f} GB/s.",
        HEADER,
        ([key, *rows.get(key, ["failed"])] for key in keys),
    )
    return rows
