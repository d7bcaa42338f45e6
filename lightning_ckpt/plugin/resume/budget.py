"""Limits the tensor data in a record, because the file layout sends every rank's record through rank 0."""

from collections.abc import Iterable

import torch

# The limit applies to each kind of content separately, such as gradients, and to the total over all ranks.
LIMIT_BYTES = 32 * 2**20


def fits(tensors: Iterable[torch.Tensor], world_size: int) -> bool:
    """Returns whether a rank may put these tensors into its record.

    They must be small enough, and must not be tensor subclasses, which would not load under `weights_only`.
    """
    tensors = list(tensors)
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return all(type(tensor) is torch.Tensor for tensor in tensors) and size * world_size <= LIMIT_BYTES


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a CPU copy for a record. Saving a view instead would save its whole storage."""
    return tensor.detach().to("cpu", copy=True)
