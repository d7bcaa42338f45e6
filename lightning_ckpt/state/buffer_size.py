"""Guesses the size of a rank's snapshot, so that the buffer can be ready before the first save."""

import math
from typing import Any

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, wrappers
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.shard import ScatteredTensor
from lightning_ckpt.state.model import Topology

_ALLOWANCE = 1.02  # It covers headers, and an uneven share.


def estimate(weights: object, others: object, *, layout: str, topology: Topology) -> int:
    """Returns about how many bytes of these two trees of tensors this rank will write. Too low a guess is harmless."""
    if layout == "file" and topology.rank:
        return 0
    shares = [
        _share_of(tensor, is_weight=address[0] == "weights", is_file=layout == "file", topology=topology)
        for address, tensor in find_tensors({"weights": weights, "others": others}).values()
    ]
    return int(sum(shares) * _ALLOWANCE)


def _share_of(tensor: Any, *, is_weight: bool, is_file: bool, topology: Topology) -> float:
    if isinstance(tensor, ScatteredTensor):
        held = sum(shard.values.nbytes for shard in tensor.shards)
        even_share = math.prod(tensor.shape) * tensor.dtype.itemsize / topology.world_size
        return min(held, even_share) if is_weight else held  # A weight's replicas share the writing.
    local = wrappers.local_of(tensor)
    size: float = sum(part.nbytes for part in wrappers.parts_of(local).values() or [local] if adapters.is_plain(part))
    if is_weight and wrappers.is_quantized(local):
        size += torch.float32.itemsize * local.numel()  # Its values are saved beside its codes.
    if dtensor.is_dtensor(tensor):
        size *= tensor.numel() / max(1, local.numel())
    elif isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad and not is_file:
        return size if topology.rank == 0 else 0  # Frozen weights are not known to be equal, so rank 0 writes them.
    return size if is_file else size / topology.world_size
