"""One load into new tensors, from a cold disk and from the page cache, beside the fastest raw read."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import disk
from benchmarks.harness import (
    DEVICE,
    Clock,
    can_run_on,
    count_of_ranks,
    on_first_rank,
    on_ranks,
    print_table,
    tolerating,
    warm_free_memory,
)
from benchmarks.states import flattened, local_tensor, local_tensors, make_state
from benchmarks.subjects import Safetensors, Subject, is_installed, subjects

LATER_ROUNDS, RAW_READS_A_ROUND = 3, 3
PEER_SECONDS = 2.5  # A peer gets no more rounds when its loads have taken this long.
SAVED_BY = {
    "ours, file": "ours, file, thread",
    "ours, shards": "ours, shards, thread",
    "TorchCheckpointIO": "TorchCheckpointIO",
    "safetensors, read": "safetensors",
    "dcp.load": "dcp.save",
    "TorchSnapshot": "TorchSnapshot",
    "torch_checkpointing": "torch_checkpointing",
}


def loaders(sharded: bool) -> dict[str, Callable[[], Subject]]:
    savers = subjects(sharded)
    makers = {key: savers[saver] for key, saver in SAVED_BY.items() if saver in savers}
    if not sharded and is_installed("safetensors"):
        makers["safetensors, mapped and copied"] = partial(Safetensors, maps=True)
    return makers


def check_loaded(loaded: dict, state: dict) -> None:
    """Raises unless the load has made new tensors with the state's values. One that did less would look too fast."""
    found = {key.lstrip("."): local_tensor(tensor) for key, tensor in flattened(loaded).items()}
    for key, tensor in flattened(state).items():
        new, old = found[key.lstrip(".")], local_tensor(tensor)
        if new.data_ptr() == old.data_ptr() or not torch.equal(new.to(old.device), old):
            raise RuntimeError(f"{key} has not been loaded into a new tensor")


def time_loads(name: str, directory: Path, rounds: int) -> dict[str, float]:
    """The subjects take turns, and each loads what it has saved. All ranks call this together."""
    state, clock, ranks = make_state(name, DEVICE), Clock(), dist.get_world_size()
    raw_path = directory / f"raw{dist.get_rank()}"
    flags = os.O_DIRECT if disk.allows_direct_io(raw_path) else 0
    memory = disk.raw_buffer(sum(tensor.nbytes for tensor in local_tensors(state)))
    disk.write_raw(raw_path, memory, flags)
    loads, failed = {}, set()
    for number, (key, make) in enumerate(loaders(ranks > 1).items()):
        with tolerating(key, failed):
            subject, path = make(), directory / f"{number}.ckpt"
            subject.save(state, path)
            subject.finish(path)
            on_first_rank(disk.read_once, path)
            loads[key] = path, subject.loader(path, state)

    for turn in range(rounds + 1):
        for _ in range(RAW_READS_A_ROUND):
            disk.evict(raw_path)
            with clock.timing("raw"):
                disk.read_raw(raw_path, memory, flags, max(1, disk.READS_IN_FLIGHT // ranks))
        for key, (path, load) in loads.items():
            spent = sum(clock.seconds.get(f"{key} cold", []) + clock.seconds.get(f"{key} warm", []))
            if key in failed or ("ours" not in key and spent > PEER_SECONDS):
                continue
            with tolerating(key, failed):
                for kind, prepare in (("cold", disk.evict), ("warm", disk.cache)):
                    on_first_rank(prepare, path)
                    warm_free_memory(2 * len(memory))
                    with clock.timing(f"{key} {kind}"):
                        loaded = load()
                    if (turn, kind) == (0, "cold"):
                        check_loaded(loaded, state)
                    del loaded
                on_first_rank(disk.evict, path)  # All subjects' files together would crowd the memory.
    seconds = {name: value for name, value in clock.medians().items() if name.rpartition(" ")[0] not in failed}
    return {**seconds, "raw": min(clock.seconds["raw"]), "usual raw": seconds["raw"]}


def run(name: str, ranks: int, directory: Path) -> None:
    if not can_run_on(ranks):
        return
    seconds, keys = on_ranks(ranks, time_loads, name, directory, LATER_ROUNDS), list(loaders(ranks > 1))
    colds = {key: seconds[f"{key} cold"] for key in keys if f"{key} cold" in seconds}
    peer = "safetensors" if any(key.startswith("safetensors") for key in colds) else "dcp.load"
    peer_seconds = min((cold for key, cold in colds.items() if key.startswith(peer)), default=float("nan"))
    print_table(
        f"{name} on {count_of_ranks(ranks)}: the fastest raw read took {seconds['raw']:.3f} s, and the median "
        f"one {seconds['usual raw']:.3f} s. A cold load by {peer} took {peer_seconds:.3f} s.",
        ["", "Cold / raw read", "Warm / raw read", f"Cold / {peer}"],
        (
            [key, colds[key] / seconds["raw"], seconds[f"{key} warm"] / seconds["raw"], colds[key] / peer_seconds]
            if key in colds
            else [key, "failed"]
            for key in keys
        ),
    )
