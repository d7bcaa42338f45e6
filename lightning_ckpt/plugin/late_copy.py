"""Let optimizer state be copied during the next forward and backward pass, where nothing can change it meanwhile.

That holds if `optimizer.state` is the only way to its memory, which reference counts prove. A stand-in then takes
that attribute's place, and whoever touches it first waits for the copy. Usually that is the next optimizer step.
"""

import os
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_ckpt.adapters import dtensor
from lightning_ckpt.engine.staging import LateCopy

_WORTH_IT = 1 << 16  # bytes. Checking a smaller tensor costs as much as copying it


class _Fence(MutableMapping[Any, Any]):
    def __init__(self, optimizer: Optimizer, copy: LateCopy) -> None:
        self._optimizer, self._copy, self._process = optimizer, copy, os.getpid()
        self.held = [optimizer.state]
        optimizer.state = self  # type: ignore[assignment]

    def lift(self) -> Any:
        if os.getpid() == self._process:  # a forked worker has no buffer, and its own copy of the state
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
    """Make it once the checkpoint has been collected, and `confirm` it once the checkpoint has been dropped."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        # Others, and CUDA graphs, may keep raw pointers, which no count shows.
        ours = [o for o in optimizers if type(o).__module__.startswith("torch.optim.")]
        ours = [o for o in ours if not any(group.get("capturable") for group in o.param_groups)]
        tensors = [_local(own[field]) for o in ours for own, field in _large_fields(o.state)]
        self.copy = LateCopy({tensor.data_ptr(): tensor.nbytes for tensor in tensors})
        self._fences = [_Fence(optimizer, self.copy) for optimizer in ours if tensors]
        self.copy.owners += self._fences

    def confirm(self) -> None:
        if not all(_is_only_way(fence.held) for fence in self._fences):
            self.lift()

    def lift(self) -> None:
        for fence in self._fences:
            fence.lift()
        self.copy.owners.clear()


def state_of(optimizer: Optimizer) -> Any:
    """Without waiting, for a look that changes nothing."""
    return optimizer.state.held[0] if isinstance(optimizer.state, _Fence) else optimizer.state


def _local(tensor: Any) -> Any:
    return dtensor.local_tensor(tensor) if dtensor.is_dtensor(tensor) else tensor


def _large_fields(state: Any) -> Iterator[tuple[dict[str, Any], str]]:
    for own in state.values():
        for field in own if isinstance(own, dict) else ():
            if type(_local(own[field])) is torch.Tensor and _is_large(_local(own[field])):
                yield own, field


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.nbytes >= _WORTH_IT and tensor.is_contiguous()


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


def _users(holder: Any, key: Any) -> tuple[int, ...]:
    """Of a tensor's Python object, its C++ object, its storage's Python object, and its memory."""
    storage = [holder[key].untyped_storage()]
    counts = _references(holder, key), holder[key]._use_count(), _references(storage, 0)
    return *counts, torch._C._storage_Use_Count(storage[0]._cdata)


def _is_only_way(held: list[Any]) -> bool:
    one, fresh = _references([object()], 0), _users([torch.ones(1)], 0)
    if _references(held, 0) != one or any(_references(held[0], key) != one for key in held[0]):
        return False
    for own, field in _large_fields(held[0]):
        if dtensor.is_dtensor(own[field]):
            if (_references(own, field), own[field]._use_count()) != fresh[:2] or dtensor.local_references(
                own[field]
            ) != one:
                return False
            if _users([dtensor.local_tensor(own[field])], 0)[1:] != fresh[1:]:
                return False
        elif _users(own, field) != fresh:
            return False
    return True
