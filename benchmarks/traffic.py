"""What a later save sends between real ranks."""

from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.harness import has, on_ranks, print_table, remove
from benchmarks.states import many_experts
from lightning_ckpt.engine.coordinator import StoreCoordinator
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.requests import SaveRequest
from lightning_ckpt.options import EngineOptions


class CountingStore:
    """Counts calls, and the bytes of values, but not the heartbeat or the polling of a rank that waits."""

    def __init__(self, store: object, counts: Counter) -> None:
        self._store, self._counts = store, counts

    def __getattr__(self, name: str) -> object:
        def call(*arguments: object) -> object:
            result = getattr(self._store, name)(*arguments)
            if name != "check" and not (name == "add" and (arguments[1] == 0 or "heartbeat" in arguments[0])):
                values = [v for value in (*arguments[1:], result) for v in (value if type(value) is list else [value])]
                self._counts["messages"] += 1
                self._counts["bytes"] += sum(len(value) for value in values if isinstance(value, str | bytes))
            return result

        return call


def count_pickles(counts: Counter) -> None:
    """Every object collective goes through these two."""
    c10d = dist.distributed_c10d
    dumps, loads = c10d._object_to_tensor, c10d._tensor_to_object

    def sent(*arguments: object) -> tuple:
        tensor, size = dumps(*arguments)
        counts.update(messages=1, bytes=int(size), pickles=1)
        return tensor, size

    def received(tensor: torch.Tensor, size: int, *arguments: object) -> object:
        counts.update(messages=1, bytes=int(size), pickles=1)
        return loads(tensor, size, *arguments)

    c10d._object_to_tensor, c10d._tensor_to_object = sent, received


def later_save(subject: str, directory: Path) -> list[Counter]:
    """Each rank's counts."""
    size, rank, counts = dist.get_world_size(), dist.get_rank(), Counter()
    state = many_experts(mesh=init_device_mesh("cpu", (size,)), count=200)
    if subject == "ours":
        store = CountingStore(dist.PrefixStore("traffic", dist.distributed_c10d._get_default_store()), counts)
        engine, coordinator = Engine(EngineOptions()), StoreCoordinator(store, rank=rank, size=size, timeout=60)

        def save(state: dict, path: Path) -> None:
            engine.save(SaveRequest(state=state, path=path, coordinator=coordinator))
    elif subject == "Megatron":
        from examples import megatron_on_cpu

        megatron_on_cpu.install()
        from megatron.core import dist_checkpointing

        def save(state: dict, path: Path) -> None:
            path.mkdir(exist_ok=True)
            describe = dist_checkpointing.ShardedTensor.from_rank_offsets
            tensors = {key: describe(key, t.to_local(), (0, rank, size)) for key, t in state["state_dict"].items()}
            dist_checkpointing.save(tensors, str(path))
    else:
        planner = dcp.DefaultSavePlanner(enable_plan_caching="cached" in subject)

        def save(state: dict, path: Path) -> None:
            dcp.save(state, checkpoint_id=path, planner=planner)

    count_pickles(counts)
    for _ in range(2):
        counts.clear()
        save(state, directory / "a.ckpt")
        own = counts.copy()
        remove(directory / "a.ckpt")
    dist.all_gather_object(everyone := [None] * size, own)
    return everyone


def run(directory: Path) -> None:
    rows = []
    for subject in ("ours", "DCP", "DCP, plans cached", *(["Megatron"] if has("megatron", "that peer") else [])):
        busiest = [max(on_ranks(size, later_save, subject, directory), key=lambda c: c["bytes"]) for size in (2, 4, 8)]
        rows.append([subject, *(f"{c['messages']}, {c['bytes']:,} B, {c['pickles']}" for c in busiest)])
    title = "A later save of 200 tensors: the busiest rank's messages, their bytes, and how many are pickles."
    print_table(title, ["", "2 ranks", "4 ranks", "8 ranks"], rows)
