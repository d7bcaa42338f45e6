"""Decides which rank writes which shard in the shards layout.

Each rank offers the boxes that it holds, and rank 0 gives every box to one of its holders. The ranks plan together
once, and again only when their tensors change.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import torch

from lightning_ckpt.adapters.wrappers import RECIPE
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.split import HeldTensor
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import display_name
from lightning_ckpt.formats.sharded.index import Entry, StoredBox, encode_index
from lightning_ckpt.shard import Box, TensorInfo, tiles_exactly

# Names a shard for a rank to write: (the tensor's position in that rank's offer, the shard's position in that tensor).
Choice = tuple[int, int]


class Assignment(NamedTuple):
    """One rank's part of what the ranks have agreed on. It holds no tensors, so it can be kept for later saves.

    Attributes:
        outline: What `outline_of` returned for the tensors that it was made for.
        choices: The shards that this rank writes.
        encoded_index: The index's lines for the tensors that were shared out. Only rank 0 gets them.
        size: The size of those tensors in bytes. It is 0 except on rank 0.
    """

    outline: object
    choices: list[Choice]
    encoded_index: bytes
    size: int


def outline_of(tensors: Sequence[HeldTensor], coordinator: Coordinator) -> object:
    """Returns everything about this rank's tensors that an assignment depends on.

    An assignment stays valid for as long as this value stays equal on every rank.
    """
    return coordinator, [(tensor.info, [shard.box for shard in tensor.shards]) for tensor in tensors]


def assign_together(
    channel: Channel,
    coordinator: Coordinator,
    *,
    shared: Callable[[], list[HeldTensor]],
    private: Callable[[], list[HeldTensor]],
) -> Assignment:
    """Agrees with the other ranks on who writes what. All ranks must call it together, on the training thread.

    `shared` and `private` are first called within the channel's step, so that if one fails, every rank raises.

    Args:
        channel: The save's channel.
        coordinator: The ranks for which the result holds.
        shared: Returns the tensors to share out, which several ranks hold in whole or in part.
        private: Returns the tensors that rank 0 writes alone.
    """
    entries: list[Entry] = []  # Only rank 0 runs `decide`, so this stays empty on the others.

    def decide(offers: list[Any]) -> list[list[Choice]]:
        infos = [tensor.info for tensor in shared()]
        choices, assigned_entries = assign(infos, {tensor.info.key for tensor in private()}, offers)
        entries.extend(assigned_entries)
        return choices

    choices = channel.exchange("plan", lambda: offer_of(shared()), decide)
    return Assignment(
        outline=outline_of(shared(), coordinator),
        choices=choices,
        encoded_index=encode_index(entries),
        # A tensor that is tied to another has no stored boxes, and takes up no room.
        size=sum(math.prod(info.shape) * info.dtype.itemsize for info, stored in entries if stored),
    )


def offer_of(tensors: Sequence[HeldTensor]) -> list[Any]:
    """Returns what a rank tells rank 0 about its tensors.

    Each tensor is a plain tuple (key, dtype, shape, boxes, scattered), since it travels as JSON. The last field is
    usually False. For a scattered tensor, which rank 0's state may lack, it is (address, same_as, quantized).
    """
    offer = []
    for info, shards in tensors:
        boxes = [shard.box for shard in shards]
        scattered = (info.address, info.same_as, info.quantized) if info.scattered else False
        offer.append((info.key, str(info.dtype), info.shape, boxes, scattered))
    return offer


def assign(
    infos: Sequence[TensorInfo], kept: Set[str], offers: Sequence[Any]
) -> tuple[list[list[Choice]], list[Entry]]:
    """Gives each box to one of the ranks that hold it, so that all write about as many bytes. Only rank 0 runs it.

    Args:
        infos: Rank 0's tensors to share out.
        kept: The keys of the tensors that rank 0 writes alone.
        offers: What `offer_of` returned on each rank, after its trip through JSON.

    Returns:
        The shards that each rank is to write, and the index's entries.

    Raises:
        CheckpointError: The ranks disagree about a tensor, or their boxes do not cover it exactly once.
    """
    entries = {info.key: Entry(info, []) for info in infos}
    holders = _find_holders(entries, kept, offers)

    def size_of(key_and_box: tuple[str, Box]) -> int:
        key, box = key_and_box
        return math.prod(box.shape) * entries[key].info.dtype.itemsize

    def priority(key_and_box: tuple[str, Box]) -> tuple[bool, int]:
        # Boxes with a single holder go first, then the largest, so that the small ones can even things out.
        return len(holders[key_and_box]) > 1, -size_of(key_and_box)

    bytes_by_rank = [0] * len(offers)
    choices: list[list[Choice]] = [[] for _ in offers]
    for key, box in sorted(holders, key=priority):
        entry = entries[key]
        if entry.info.same_as is None:
            choice_by_rank = holders[key, box]
            rank = min(choice_by_rank, key=bytes_by_rank.__getitem__)
            bytes_by_rank[rank] += size_of((key, box))
            choices[rank].append(choice_by_rank[rank])
            entry.stored.append(StoredBox(rank, box))

    for info, stored in entries.values():
        if info.same_as is None and not tiles_exactly(info.shape, [box for _, box in stored]):
            raise CheckpointError(
                f"the ranks' shards do not cover {display_name(info.key)!r} exactly once. "
                "Every rank must pass its part of the tensor under the same key, with the same placements."
            )
    return choices, list(entries.values())


def _find_holders(
    entries: dict[str, Entry], kept: Set[str], offers: Sequence[Any]
) -> dict[tuple[str, Box], dict[int, Choice]]:
    """Maps each (key, box) to the ranks that hold it, and to its position in each of those ranks' offers.

    It also adds to `entries` the scattered tensors that rank 0 lacks, such as those of another pipeline stage.
    """
    holders: dict[tuple[str, Box], dict[int, Choice]] = defaultdict(dict)
    for rank, offer in enumerate(offers):
        for tensor_position, (key, dtype, shape, boxes, scattered) in enumerate(offer):
            # A hook has replaced the tensor on rank 0 alone, and rank 0's version is the one that is saved.
            if key in kept and not scattered:
                continue
            if scattered and key not in entries:
                address, same_as, quantized = scattered
                info = TensorInfo(
                    key=key,
                    address=tuple(address),
                    dtype=getattr(torch, dtype.removeprefix("torch.")),
                    shape=tuple(shape),
                    same_as=same_as,
                    distributed=True,
                    scattered=True,
                    quantized=quantized,
                )
                entries[key] = Entry(info, [])
            if scattered and key.endswith(RECIPE) and tuple(shape) != entries[key].info.shape:
                # A replica's recipe may name another device, and so have another length. Any replica's recipe will do.
                continue
            _check_agreement(entries.get(key), key, rank, dtype, tuple(shape))
            for shard_position, (offset, box_shape) in enumerate(boxes):
                box = Box(tuple(offset), tuple(box_shape))
                holders[key, box][rank] = (tensor_position, shard_position)
    return holders


def _check_agreement(entry: Entry | None, key: str, rank: int, dtype: str, shape: tuple[int, ...]) -> None:
    """Raises unless the tensor that a rank offers has an entry, with the same dtype and shape."""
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
