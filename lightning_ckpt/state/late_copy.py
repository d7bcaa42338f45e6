"""Lets optimizer state be copied during the next forward and backward pass, without the program noticing.

Torch's copy-on-write keeps that safe. While the copy runs, we hold lazy clones, which share the tensors' memory.
Whatever writes to the tensor through torch first moves it to new memory, and leaves the old values with our clone.
Usually nothing does, since the next optimizer step waits for the copy and ends the sharing.

A raw pointer gets around that. So a tensor is copied late only if torch owns its memory, and nothing else refers to it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_ckpt.adapters import dtensor
from lightning_ckpt.engine.staging import LateCopy

_WORTH_IT = 1 << 16  # Checking a tensor of fewer bytes costs as much as copying it.


class LateOptimizers:
    """Offers the optimizers' state to one save's late copy. Only the training thread uses it.

    It is made just before the save, and must `protect` the state as soon as the save has returned.

    Attributes:
        copy: The offer, for the save's request.
        obstacle: Why some large tensor is not on offer, if one is not.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.obstacle: str | None = None
        self._tensors: list[torch.Tensor] = []
        sole_owner = _owner_counts(torch.ones(1))  # What the counts are for a fresh tensor depends on torch's version.
        for optimizer in optimizers:
            optimizer_obstacle = _obstacle_in_optimizer(optimizer)
            for tensor in _large_tensors(optimizer):
                if obstacle := optimizer_obstacle or _obstacle_in_tensor(tensor, sole_owner):
                    self.obstacle = self.obstacle or obstacle
                else:
                    self._tensors.append(tensor)
        self.copy = LateCopy({tensor.data_ptr(): tensor.nbytes for tensor in self._tensors})

    def protect(self) -> None:
        """Makes the memory on offer copy-on-write. It comes after the save, whose `data_ptr` would undo that."""
        if not (self.copy.moves or self.copy.events):
            return
        try:
            self.copy.owners += map(torch._lazy_clone, self._tensors)
        except RuntimeError:
            self.obstacle = "torch cannot share the memory of its allocator"
            self.finish()

    def finish(self) -> None:
        """Waits for the copy, or for a GPU makes its stream wait, and hands the memory back to the optimizers."""
        self.copy.fence()
        self.copy.owners.clear()
        while self._tensors:
            self._tensors.pop().data_ptr()  # With our clone gone, this ends copy-on-write without a copy.


def _large_tensors(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    state: Any = getattr(optimizer, "state", None)  # A facade for another library's optimizer may have none.
    for fields in state.values() if isinstance(state, dict) else ():
        for value in fields.values() if isinstance(fields, dict) else ():
            tensor = dtensor.local_tensor(value) if dtensor.is_dtensor(value) else value
            is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_contiguous()
            if is_dense and tensor.nbytes >= _WORTH_IT:
                yield tensor


def _obstacle_in_optimizer(optimizer: Optimizer) -> str | None:
    if not type(optimizer).__module__.startswith("torch.optim."):
        return f"{type(optimizer).__name__} is not one of torch's optimizers, and may keep raw pointers to it"
    if any(group.get("capturable") for group in optimizer.param_groups):
        return "a CUDA graph may write to the state of a capturable optimizer"
    return None


def _obstacle_in_tensor(tensor: torch.Tensor, sole_owner: tuple[int, int]) -> str | None:
    # A storage cannot be resized if its memory is NumPy's, a file's or a buffer's, or if NumPy has had a pointer to it.
    is_torchs = (tensor.is_cpu and not tensor.is_shared()) or tensor.is_cuda
    if not (is_torchs and tensor.untyped_storage().resizable()):
        return "some of it lies in memory that torch does not own alone"
    if _owner_counts(tensor) != sole_owner:
        return "something besides the optimizer refers to its memory"
    return None


def _owner_counts(tensor: torch.Tensor) -> tuple[int, int]:
    """Counts what holds the tensor in C++, such as a DLPack capsule, and what holds its storage, such as a view."""
    storage = tensor.untyped_storage()
    return tensor._use_count(), torch._C._storage_Use_Count(storage._cdata)  # type: ignore[attr-defined]
