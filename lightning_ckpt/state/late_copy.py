"""Lets optimizer state be copied during the next forward and backward pass, where nothing can change it meanwhile.

That holds if `optimizer.state` is the only way to its memory, which reference counts prove. A stand-in then takes
that attribute's place, and whoever touches it first waits for the copy. Usually that is the next optimizer step.
"""

import os
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_ckpt.adapters import dtensor
from lightning_ckpt.engine.staging import LateCopy

_WORTH_IT = 1 << 16  # Checking a tensor of fewer bytes costs as much as copying it.


class _Fence(MutableMapping[Any, Any]):
    """Stands in for `optimizer.state`. Any use that could reach a tensor first waits for the late copy."""

    def __init__(self, optimizer: Optimizer, copy: LateCopy) -> None:
        self._optimizer, self._copy, self._process = optimizer, copy, os.getpid()
        self.held = [optimizer.state]  # In a list, its references can be counted without adding one.
        optimizer.state = self  # type: ignore[assignment]

    def lift(self) -> Any:
        """Waits for the copy, puts the real state back, and returns it."""
        if os.getpid() == self._process:  # A forked worker has no buffer, and has its own copy of the state.
            self._copy.fence()
        if vars(self._optimizer)["state"] is self:
            self._optimizer.state = self.held[0]
        return self.held[0]

    def __getitem__(self, key: Any) -> Any:
        return self.lift()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.lift()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.lift()[key]

    def __iter__(self) -> Iterator[Any]:
        keys: Iterator[Any] = iter(self.lift())
        return keys

    def __len__(self) -> int:
        return len(self.held[0])

    # The mixins would go through `__getitem__`, which adds the key to a defaultdict.
    def __contains__(self, key: object) -> bool:
        return key in self.held[0]

    def get(self, key: Any, default: Any = None) -> Any:
        return self.lift().get(key, default)

    def pop(self, *arguments: Any) -> Any:
        return self.lift().pop(*arguments)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self.lift().setdefault(key, default)

    def copy(self) -> Any:
        return self.lift().copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.lift().__reduce_ex__(protocol)


class LateOptimizers:
    """Offers the optimizers' state to one save's late copy, and fences it. Only the training thread uses it.

    It is made once the checkpoint has been collected, confirmed once the checkpoint has been dropped, and lifted once
    the save is over.

    Attributes:
        copy: The offer, for the save's request.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        eligible = list(filter(_is_eligible, optimizers))
        tensors = [_local(fields[field]) for optimizer in eligible for fields, field in _large_fields(optimizer.state)]
        self.copy = LateCopy({tensor.data_ptr(): tensor.nbytes for tensor in tensors})
        self._fences = [_Fence(optimizer, self.copy) for optimizer in eligible if tensors]
        self.copy.owners += self._fences

    def confirm(self) -> None:
        """Finishes the copy at once, unless reference counts prove that the fences are the only way to its memory."""
        if not all(_is_only_way(fence.held) for fence in self._fences):
            self.lift()

    def lift(self) -> None:
        """Waits for the copy, and gives the optimizers their real state back."""
        for fence in self._fences:
            fence.lift()
        self.copy.owners.clear()


def _is_eligible(optimizer: Optimizer) -> bool:
    # Other libraries' optimizers, and CUDA graphs, may keep raw pointers, which no reference count shows.
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and not any(group.get("capturable") for group in optimizer.param_groups)


def state_of(optimizer: Optimizer) -> Any:
    """Returns an optimizer's real state without waiting for a late copy. The caller must change nothing in it."""
    return optimizer.state.held[0] if isinstance(optimizer.state, _Fence) else optimizer.state


def _local(tensor: Any) -> Any:
    return dtensor.local_tensor(tensor) if dtensor.is_dtensor(tensor) else tensor


def _large_fields(state: Any) -> Iterator[tuple[dict[str, Any], str]]:
    for fields in state.values():
        for field in fields if isinstance(fields, dict) else ():
            if type(_local(fields[field])) is torch.Tensor and _is_large(_local(fields[field])):
                yield fields, field


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.nbytes >= _WORTH_IT and tensor.is_contiguous()


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


def _users(holder: Any, key: Any) -> tuple[int, ...]:
    """Counts the users of a tensor's Python object, its C++ object, its storage's Python object, and its memory."""
    storage = [holder[key].untyped_storage()]
    counts = _references(holder, key), holder[key]._use_count(), _references(storage, 0)
    return *counts, torch._C._storage_Use_Count(storage[0]._cdata)


def _is_only_way(held: list[Any]) -> bool:
    """Returns whether nothing but this list leads to the state in it, to its dicts, or to their large tensors."""
    # What the counts are for an object with one holder depends on the versions of Python and torch.
    sole_reference, sole_users = _references([object()], 0), _users([torch.ones(1)], 0)
    if _references(held, 0) != sole_reference or any(_references(held[0], key) != sole_reference for key in held[0]):
        return False
    for fields, field in _large_fields(held[0]):
        if not dtensor.is_dtensor(fields[field]):
            if _users(fields, field) != sole_users:
                return False
        elif (
            (_references(fields, field), fields[field]._use_count()) != sole_users[:2]
            or dtensor.local_references(fields[field]) != sole_reference
            or _users([dtensor.local_tensor(fields[field])], 0)[1:] != sole_users[1:]
        ):
            return False
    return True
