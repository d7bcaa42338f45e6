"""Which rank writes which shard. Ranks plan together once, and again only when their tensors change."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import torch

from lightning_ckpt.adapters.wrappers import RECIPE
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.split import HeldTensor
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import display_name
from lightning_ckpt.formats.sharded.index import Entry, StoredBox, encode_index
from lightning_ckpt.shard import Box, TensorInfo, tiles_exactly
from lightning_ckpt.storage import StoragePath

Choice = tuple[int, int]  # a tensor's position in a rank's offer, and a shard's position in that tensor


class Plan(NamedTuple):
    outline: object  # what it was made for
    mine: list[Choice]
    encoded_index: bytes  # this and the size in bytes are on rank 0 only
    size: int


def outline(tensors: Sequence[HeldTensor], coordinator: Coordinator) -> object:
    return coordinator, [(tensor.info, [shard.box for shard in tensor.shards]) for tensor in tensors]


def make_plan(
    split: Callable[[], tuple[list[HeldTensor], list[HeldTensor]]], coordinator: Coordinator, target: StoragePath
) -> Plan:
    """`split` gives the tensors to share out, which several ranks hold in whole or in part, and rank 0's own."""
    entries: list[Entry] = []

    def decide(offers: list[Any]) -> list[list[Choice]]:
        tensors, own = split()
        choices, planned = assign([tensor.info for tensor in tensors], {tensor.info.key for tensor in own}, offers)
        entries.extend(planned)
        return choices

    mine = coordinator.exchange("plan", target, lambda: offer_of(split()[0]), decide)
    size = sum(math.prod(info.shape) * info.dtype.itemsize for info, stored in entries if stored)
    return Plan(outline(split()[0], coordinator), mine, encode_index(entries), size)


def offer_of(tensors: Sequence[HeldTensor]) -> list[Any]:
    return [
        (
            *(info.key, str(info.dtype), info.shape, [shard.box for shard in shards]),
            info.scattered and (info.address, info.same_as, info.quantized),
        )
        for info, shards in tensors
    ]


def assign(
    infos: Sequence[TensorInfo], kept: Set[str], offers: Sequence[Any]
) -> tuple[list[list[Choice]], list[Entry]]:
    """Give each box to one of the ranks that hold it, evening out the bytes. `infos` are rank 0's tensors."""
    entries = {info.key: Entry(info, []) for info in infos}
    holders: dict[tuple[str, Box], dict[int, Choice]] = defaultdict(dict)
    for rank, offer in enumerate(offers):
        for position, (key, dtype, shape, boxes, scattered) in enumerate(offer):
            if key in kept and not scattered:  # a hook has replaced it on rank 0 alone
                continue
            if scattered and key not in entries:  # another pipeline stage's
                kind = getattr(torch, dtype.removeprefix("torch."))
                address, same_as, quantized = scattered
                info = TensorInfo(key, tuple(address), kind, tuple(shape), None, same_as, True, True, None, quantized)
                entries[key] = Entry(info, [])
            if scattered and key.endswith(RECIPE) and tuple(shape) != entries[key].info.shape:
                continue  # a replica's recipe may name another device
            _check_agreement(entries.get(key), key, rank, dtype, tuple(shape))
            for nth, (offset, size) in enumerate(boxes):
                holders[key, Box(tuple(offset), tuple(size))][rank] = (position, nth)

    def size_of(item: tuple[str, Box]) -> int:
        return math.prod(item[1].shape) * entries[item[0]].info.dtype.itemsize

    loads = [0] * len(offers)
    choices: list[list[Choice]] = [[] for _ in offers]
    # Boxes with a single holder go first, then the largest, so that the small ones can even things out.
    for key, box in sorted(holders, key=lambda item: (len(holders[item]) > 1, -size_of(item))):
        if entries[key].info.same_as is None:
            rank = min(holders[key, box], key=loads.__getitem__)
            loads[rank] += size_of((key, box))
            choices[rank].append(holders[key, box][rank])
            entries[key].stored.append(StoredBox(rank, box))
    for info, stored in entries.values():
        if info.same_as is None and not tiles_exactly(info.shape, [box for _, box in stored]):
            raise CheckpointError(
                f"the ranks' shards do not cover {display_name(info.key)!r} exactly once. "
                "Every rank must pass its part of the tensor under the same key, with the same placements."
            )
    return choices, list(entries.values())


def _check_agreement(entry: Entry | None, key: str, rank: int, dtype: str, shape: tuple[int, ...]) -> None:
    if entry is None:
        raise CheckpointError(
            f"rank {rank} holds {display_name(key)!r} and rank 0 does not, so it would be lost. "
            "Every rank's state must have the same keys."
        )
    if (dtype, shape) != (str(entry.info.dtype), entry.info.shape):
        raise CheckpointError(
            f"{display_name(key)!r} is {dtype} {shape} on rank {rank}, but {entry.info.dtype} {entry.info.shape} on "
            "rank 0. Make a tensor that differs between the ranks a DTensor."
        )
