"""Lets optimizer state be copied during the next forward and backward pass, without the program noticing.

`optimizer.state` remains the same dict object. Three things keep the copy safe:

1. A tensor is copied late only if torch owns its memory, and reference counts show that only that dict reaches it.
2. While the copy runs, a descriptor on torch's `Optimizer` makes any use of the `state` attribute wait for the copy.
3. The memory is copy-on-write meanwhile, for a program that goes around the attribute, as through `vars(optimizer)`.
   That alone would not do, since torch cannot resize such memory.
"""

import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_ckpt.adapters import dtensor
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.staging import LateCopy

_MIN_LATE_BYTES = 1 << 16  # Checking a tensor of fewer bytes than this costs as much as copying it.
_HELD_ELSEWHERE = "something besides the optimizer refers to it"

_late_by_optimizer: dict[int, "LateOptimizers"] = {}  # By the id of each optimizer whose state is being copied.
_finishing = threading.RLock()
os.register_at_fork(after_in_child=_late_by_optimizer.clear)  # A forked worker has its own copy of the state.


class _StateAttribute:
    """Replaces the `state` attribute of all optimizers while the state of any optimizer is being copied."""

    def __get__(self, optimizer: Optimizer | None, kind: type | None = None) -> Any:
        self._wait_for(optimizer)
        if optimizer is None or "state" not in vars(optimizer):
            raise AttributeError("state")
        return vars(optimizer)["state"]

    def __set__(self, optimizer: Optimizer, state: object) -> None:
        self._wait_for(optimizer)
        vars(optimizer)["state"] = state

    def __delete__(self, optimizer: Optimizer) -> None:
        self._wait_for(optimizer)
        del vars(optimizer)["state"]

    def _wait_for(self, optimizer: Optimizer | None) -> None:
        if (late := _late_by_optimizer.get(id(optimizer))) is not None:
            late.finish()


class LateOptimizers:
    """Offers the optimizers' state to one save's late copy. The training thread makes it, just before the save.

    The caller must call `protect` as soon as the save has returned, and `confirm` once it has dropped the saved dict.

    Attributes:
        copy: The memory that may be copied late, to be passed in the save's request.
        obstacle: The reason why some large tensor is not copied late, or None if there is no such tensor.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.obstacle: str | None = None
        self._optimizers: list[Optimizer] = []
        self._tensors: dict[int, torch.Tensor] = {}  # By id.
        sole_owner = _owner_counts(torch.ones(1))  # The counts of a fresh tensor depend on torch's version.
        for optimizer in optimizers:
            optimizer_obstacle, count_before = _obstacle_in_optimizer(optimizer), len(self._tensors)
            for _, _, tensor in _large_fields(getattr(optimizer, "state", None)):  # A facade may have no state.
                if obstacle := optimizer_obstacle or _obstacle_in_tensor(tensor, sole_owner):
                    self.obstacle = self.obstacle or obstacle
                else:
                    self._tensors[id(tensor)] = tensor
            self._optimizers += [optimizer] * (len(self._tensors) > count_before)
        self.copy = LateCopy({tensor.data_ptr(): tensor.nbytes for tensor in self._tensors.values()})

    def protect(self) -> None:
        """Starts guarding the state.

        This must come after the save has read the tensors' data pointers, because reading them ends copy-on-write.
        """
        if not (self.copy.moves or self.copy.events):
            self.finish()
            return
        _late_by_optimizer.update(dict.fromkeys(map(id, self._optimizers), self))
        setattr(Optimizer, "state", _StateAttribute())  # noqa: B010
        try:
            self.copy.owners += map(torch._lazy_clone, self._tensors.values())
        except RuntimeError:
            self.obstacle = "torch cannot share the memory of its allocator"
            self.finish()

    def confirm(self) -> None:
        """Finishes the copy now if the program has kept a reference to the state, such as to its dict or a tensor."""
        if not all(map(self._has_no_other_references, list(self._optimizers))):
            self.obstacle = _HELD_ELSEWHERE
            self.finish()

    def finish(self) -> None:
        """Waits for the copy, or on a GPU makes the stream wait, and ends copy-on-write. Any thread may call it."""
        with _finishing:
            self.copy.fence()
            self.copy.owners.clear()
            while self._tensors:
                self._tensors.popitem()[1].data_ptr()  # With our clone gone, this ends copy-on-write without a copy.
            while self._optimizers:
                _late_by_optimizer.pop(id(self._optimizers.pop()), None)
            if not _late_by_optimizer and isinstance(vars(Optimizer).get("state"), _StateAttribute):
                delattr(Optimizer, "state")

    def _has_no_other_references(self, optimizer: Optimizer) -> bool:
        attributes, sole_count = vars(optimizer), _references({0: {}}, 0)
        if _references(attributes, "state") != sole_count:
            return False
        # Only keys and ids are kept, so that these loops do not add to the reference counts.
        places = [(key, field, id(tensor)) for key, field, tensor in _large_fields(attributes["state"])]
        for key, field, tensor_id in (place for place in places if place[2] in self._tensors):
            is_wrapped = id(attributes["state"][key][field]) != tensor_id  # It is a DTensor's local tensor.
            if (
                _references(attributes["state"], key) != sole_count
                or _references(self._tensors, tensor_id) != sole_count + 1
                or (is_wrapped and _references(attributes["state"][key], field) != sole_count)
                or weakref.getweakrefcount(self._tensors[tensor_id])
            ):
                return False
        return True


def is_possible() -> bool:
    """Returns whether this release of torch has the private names that a late copy needs."""
    return (
        hasattr(torch._C, "_storage_Use_Count")
        and hasattr(torch.Tensor, "_use_count")
        and hasattr(torch, "_lazy_clone")
    )


@contextmanager
def offering(optimizers: Sequence[Optimizer], engine: Engine) -> Iterator[LateOptimizers]:
    """Offers the optimizers' state to the save made within the block, then protects the state until that save ends."""
    late = LateOptimizers(optimizers)
    try:
        yield late
        late.protect()
    except BaseException:
        late.finish()
        raise
    if (save := engine.unreported_save) is None:
        late.finish()
    else:
        save.on_done(lambda succeeded: late.finish())


def _references(holder: Any, key: object) -> int:
    return sys.getrefcount(holder[key])


def _large_fields(state: object) -> Iterator[tuple[object, object, torch.Tensor]]:
    """Yields the parameter, the field and the local tensor of each large entry of an optimizer's state."""
    for key, fields in state.items() if isinstance(state, dict) else ():
        for field, value in fields.items() if isinstance(fields, dict) else ():
            tensor = dtensor.local_tensor(value) if dtensor.is_dtensor(value) else value
            is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_contiguous()
            if is_dense and tensor.nbytes >= _MIN_LATE_BYTES:
                yield key, field, tensor


def _obstacle_in_optimizer(optimizer: Optimizer) -> str | None:
    if not type(optimizer).__module__.startswith("torch.optim."):
        return f"{type(optimizer).__name__} is not one of torch's optimizers, and may keep raw pointers to it"
    if any(group.get("capturable") for group in optimizer.param_groups):
        return "a CUDA graph may write to the state of a capturable optimizer"
    return None


def _obstacle_in_tensor(tensor: torch.Tensor, sole_owner: tuple[int, int, int]) -> str | None:
    # A storage cannot be resized if its memory is NumPy's, a file's or a buffer's, or if NumPy has had a pointer to it.
    is_torchs = (tensor.is_cpu and not tensor.is_shared()) or tensor.is_cuda
    if not (is_torchs and tensor.untyped_storage().resizable()):
        return "some of it lies in memory that torch does not own alone"
    return _HELD_ELSEWHERE if _owner_counts(tensor) != sole_owner else None


def _owner_counts(tensor: torch.Tensor) -> tuple[int, int, int]:
    """Counts the C++ references to a tensor, such as a DLPack capsule, and those to its storage, such as a view."""
    storage = tensor.untyped_storage()
    in_cpp = tensor._use_count(), torch._C._storage_Use_Count(storage._cdata)  # type: ignore[attr-defined]
    return *in_cpp, sys.getrefcount(storage)
