"""Guesses the size of a rank's snapshot, so that the buffer can be ready before the first save."""

from typing import Any

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, wrappers
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.state.model import Topology

_ALLOWANCE = 1.02  # This factor leaves room for headers, and for an uneven split between the ranks.


def estimate(weights: object, others: object, *, layout: str, topology: Topology) -> int:
    """Returns about how many bytes of these two trees of tensors this rank will write. Too low a guess is harmless."""
    if layout == "file" and topology.rank:
        return 0
    shares = [
        _share_of(tensor, is_weight=address[0] == "weights", is_file=layout == "file", topology=topology)
        for address, tensor in find_tensors({"weights": weights, "others": others}).values()
    ]
    return with_allowance(sum(shares))


def with_allowance(size: float) -> int:
    """Returns the buffer size to prepare for tensors of this many bytes."""
    return int(size * _ALLOWANCE)


def weight_size(local: Any) -> int:
    """Returns how many bytes are saved for a local weight. A quantized one has its values saved beside its codes."""
    local = wrappers.local_of(local)
    return _size_of_parts(local) + (torch.float32.itemsize * local.numel() if wrappers.is_quantized(local) else 0)


def _size_of_parts(local: Any) -> int:
    return sum(part.nbytes for part in wrappers.parts_of(local).values() or [local] if adapters.is_plain(part))


def _share_of(tensor: Any, *, is_weight: bool, is_file: bool, topology: Topology) -> float:
    local = wrappers.local_of(tensor)
    size: float = weight_size(local) if is_weight else _size_of_parts(local)
    if dtensor.is_dtensor(tensor):
        size *= tensor.numel() / max(1, local.numel())
    elif isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad and not is_file:
        return size if topology.rank == 0 else 0  # Frozen weights are not known to be equal, so rank 0 writes them.
    return size if is_file else size / topology.world_size
