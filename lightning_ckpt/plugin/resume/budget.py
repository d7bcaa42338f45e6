"""How much tensor data a record may hold. The file layout sends every rank's record through rank 0."""

from collections.abc import Iterable

import torch

# This holds for each kind of content, such as gradients, and for all ranks together.
LIMIT_BYTES = 32 * 2**20


def fits(tensors: Iterable[torch.Tensor], world_size: int) -> bool:
    """Returns whether a rank may put these tensors into its record. Subclasses would not load under `weights_only`."""
    tensors = list(tensors)
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return all(type(tensor) is torch.Tensor for tensor in tensors) and size * world_size <= LIMIT_BYTES


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy for a record. A view would bring its whole storage along."""
    return tensor.detach().to("cpu", copy=True)
