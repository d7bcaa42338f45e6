"""A simulation: Qwen3-30B-A3B under Megatron with TP 4 and EP 8, on meta tensors, through the real engine code.

One process plays every rank. No tensor is written, and no message crosses a network.
"""

import functools
import gc
import json
import math
import os
import pickle
import statistics
import threading
import time
import timeit
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from benchmarks.harness import print_table
from benchmarks.traffic import CountingStore
from lightning_ckpt.adapters.megatron.sharding import Part, add
from lightning_ckpt.engine.assignment import assign, offer_of
from lightning_ckpt.engine.commit import Commit
from lightning_ckpt.engine.completeness import digest_of, sizes_in
from lightning_ckpt.engine.coordinator import StoreCoordinator
from lightning_ckpt.engine.plan import SavePlan as OurPlan
from lightning_ckpt.engine.rank_local.comparison import Comparison
from lightning_ckpt.engine.requests import LiveState
from lightning_ckpt.engine.split import HeldTensor, ShardsSplit, find_tensors
from lightning_ckpt.formats.sharded.directory import reads_for
from lightning_ckpt.formats.sharded.index import decode_index, encode_index
from lightning_ckpt.shard import Box

TP, EP, LAYERS, EXPERTS, WIDTH, VOCABULARY = 4, 8, 48, 128, 2048, 151_936
COMPARED_SIZE = 64  # DCP's planner would take minutes for all sizes.
DENSE = {  # each one's shape, and the dimension that tensor parallelism cuts
    "qkv": ((5120, WIDTH), 0),
    "projection": ((WIDTH, 4096), 1),
    "router": ((EXPERTS, WIDTH), None),
    **dict.fromkeys(("norm1", "norm2"), ((WIDTH,), None)),
    **dict.fromkeys(("q_norm", "k_norm"), ((128,), None)),
}


@functools.cache
def parts_of(tp: int, ep: int, layers: int) -> tuple[list[tuple[Part, bool]], list[tuple[Part, bool]]]:
    """A rank's dense and expert weights, and whether it is the first of those that hold each."""

    def part(key: str, stack: tuple, at: tuple, shape: tuple, cut: int | None) -> tuple[Part, bool]:
        size = tuple(n // TP if dim == cut else n for dim, n in enumerate(shape))
        offset = tuple(n * tp if dim == cut else 0 for dim, n in enumerate(size))
        box = Box(at + offset, (1,) * len(at) + size)
        return Part(key, stack + shape, box), cut is not None or len(at) == 2 or tp == 0

    dense = [part(key, (), (), (VOCABULARY, WIDTH), 0) for key in ("embedding", "output")]
    dense += [part(key, (layers,), (layer,), *facts) for layer in range(layers) for key, facts in DENSE.items()]
    return dense, [
        part(key, (layers, EXPERTS), (layer, expert), shape, None)
        for layer in range(layers)
        for expert in range(ep * EXPERTS // EP, (ep + 1) * EXPERTS // EP)
        for key, shape in (("fc1", (1536, WIDTH)), ("fc2", (WIDTH, 768)))
    ]


@functools.cache
def meta(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device="meta")


@functools.cache
def weights_of(tp: int, ep: int, layers: int) -> dict:
    weights = {}
    for part, _ in (item for parts in parts_of(tp, ep, layers) for item in parts):
        add(weights, part, torch.bfloat16, part.shards(meta(math.prod(part.box.shape), torch.bfloat16), 0))
    return weights


def held_by(rank: int, size: int, layers: int) -> list[HeldTensor]:
    """Its weights, and its range of the distributed optimizer's two flat buffers."""
    moments = {}
    for parts, group in zip(parts_of(rank % TP, rank % EP, layers), (TP, EP), strict=True):
        total, position = sum(math.prod(part.box.shape) for part, _ in parts), 0
        first, last = (total * (rank // group + end) // (size // group) for end in (0, 1))
        for part, is_first in parts:
            start, position = position, position + math.prod(part.box.shape)
            if is_first and (count := min(last, position) - max(first, start)) > 0:
                add(moments, part, torch.float32, part.shards(meta(count, torch.float32), max(first - start, 0)))
    fields = {field: pickle.loads(pickle.dumps(moments)) for field in ("fp32_param", "exp_avg", "exp_avg_sq")}
    state = {"state_dict": weights_of(rank % TP, rank % EP, layers), "optimizer_states": [{"sharded": fields}]}
    split = ShardsSplit(find_tensors(state))
    split.pickler().skeleton(state)
    return list(split.held.values())


def cpu_seconds(work: Callable[[], object]) -> tuple[float, object]:
    gc.disable()  # as in a save
    start, result = time.thread_time(), work()
    seconds = time.thread_time() - start
    gc.enable()
    return seconds, result


def our_plan(held: list[list[HeldTensor]]) -> tuple[float, bytes, list[int]]:
    """Rank 0's seconds, the index, and the bytes that each rank is to write."""
    offers = [json.dumps(offer_of(own)) for own in held]

    def plan() -> tuple[list, bytes]:
        choices, entries = assign([tensor.info for tensor in held[0]], set(), list(map(json.loads, offers)))
        list(map(json.dumps, choices))
        return choices, encode_index(entries)

    seconds, (choices, index) = cpu_seconds(plan)
    pairs = zip(held, choices, strict=True)
    return seconds, index, [sum(own[at].shards[nth].values.nbytes for at, nth in mine) for own, mine in pairs]


def dcp_plan(held: list[list[HeldTensor]]) -> float:
    """The coordinator's seconds, for the same boxes."""

    def item(info: object, box: Box) -> WriteItem:
        chunk = ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape))
        data = TensorWriteData(chunk, TensorProperties(info.dtype), torch.Size(info.shape))
        return WriteItem(MetadataIndex(info.key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)

    plans = [
        pickle.dumps(SavePlan([item(i, s.box) for i, shards in own for s in shards], planner_data={})) for own in held
    ]
    planner = DefaultSavePlanner()
    planner.set_up_planner({}, is_coordinator=True)
    return cpu_seconds(lambda: pickle.dumps(planner.create_global_plan(list(map(pickle.loads, plans)))))[0]


def later_save(size: int, index: bytes, directory: Path) -> tuple[float, Counter]:
    """Rank 0's seconds and messages for all steps of a save, with a thread for each other rank."""
    store, counts, seconds = dist.HashStore(), Counter(), []

    class Shared(CountingStore):
        def add(self, key: str, amount: int) -> int:
            """Rank 0 comes last to each step, so that it does not poll."""
            while key.endswith("/arrived") and not amount and store.add(key, 0) < size - 1:
                time.sleep(0.05)
            return self.__getattr__("add")(key, amount)

    def save(coordinator: StoreCoordinator) -> None:
        path, plan = directory / "a.ckpt", OurPlan(layout="shards", index=index)
        Comparison({}, LiveState(), set(), coordinator.open("compare", path), is_sharded=True).run(path, lambda: None)
        commit = Commit(coordinator.open("save", path), path, global_step=1, world_size=size)
        commit.begin("shards", usual_layout="shards")
        commit.finish(plan, lambda: commit.write(plan, lambda *_: {}))

    leader, *followers = [
        StoreCoordinator(Shared(store, Counter() if rank else counts), rank=rank, size=size, timeout=60)
        for rank in range(size)
    ]
    for _ in range(5):
        threads = [threading.Thread(target=save, args=(coordinator,)) for coordinator in followers]
        for thread in threads:
            thread.start()
        counts.clear()
        seconds.append(cpu_seconds(lambda: save(leader))[0])
        for thread in threads:
            thread.join()
    return statistics.median(seconds), counts


def load_planning(index: bytes, own: list[HeldTensor]) -> float:
    """One rank's seconds."""

    def plan() -> list:
        entries = decode_index(index)
        return [list(reads_for(entries[info.key], shards)) for info, shards in own]

    return cpu_seconds(plan)[0]


def file_check(size: int, directory: Path, latency: float) -> tuple[float, float]:
    """The seconds for rank 0's check of four files a rank, and for asking for their sizes one after another."""
    directory.mkdir(exist_ok=True)
    for number in range(4 * size):
        (directory / str(number)).touch()
    stat = os.stat

    def distant_stat(*arguments: object, **options: object) -> os.stat_result:
        time.sleep(latency)
        return stat(*arguments, **options)

    with mock.patch("os.stat", distant_stat if latency else stat):
        ours = min(timeit.repeat(lambda: digest_of(sizes_in(directory)), number=1, repeat=5))
        return ours, timeit.timeit(lambda: [path.stat() for path in directory.iterdir()], number=1)


def print_file_checks(directory: Path) -> None:
    rows = []
    for size in (8, 64, 512):
        (local, _), (distant, in_turn) = (file_check(size, directory / str(size), latency) for latency in (0, 0.001))
        rows.append([size, f"{local * 1000:.1f} ms", f"{distant * 1000:.0f} ms", distant / in_turn])
    header = ["Ranks", "Local disk", "1 ms a file", "Against asking in turn"]
    print_table("Rank 0's check that all files are there.", header, rows)


def run(directory: Path) -> None:
    rows = []
    for size in (8, 64, 512):
        held = [held_by(rank, size, LAYERS) for rank in range(size)]
        seconds, index, loads = our_plan(held)
        later, counts = later_save(size, index, directory)
        first = f"{seconds:.2f} s", seconds / dcp_plan(held) if size == COMPARED_SIZE else None
        traffic = f"{later * 1000:.1f} ms", f"{counts['messages']}, {counts['bytes']} B"
        rest = max(loads) * size / sum(loads), f"{len(index) / 1e6:.1f} MB", f"{load_planning(index, held[-1]):.2f} s"
        rows.append([size, *first, *traffic, *rest])
    header = ["Ranks", "First plan", "Against DCP's", "A later save", "Its messages", "Largest write / mean", "Index"]
    print_table(
        f"Simulated, {sum(loads) / 1e9:.0f} GB. Times are rank 0's CPU time.", [*header, "Planning a load"], rows
    )
