"""Tells whether plain tensors still have the classes, dtypes, shapes and strides that a plan was made for.

Reading these traits from Python costs more than copying a small tensor. `torch.compile` makes the same check on its
inputs with `TensorGuards`, which handles a whole list in C++. That class is private, so it is used only if it passes a
self-test. A match that it reports is trusted, and a mismatch is checked again in Python.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

_PROBES: list[Any] = [
    type,
    # `is_cpu` is enough for the device, because a tensor's data pointer tells GPUs apart.
    operator.attrgetter("dtype", "shape", "is_cpu", "requires_grad", "is_quantized"),
    *(getattr(torch.Tensor, name) for name in ("stride", "is_conj", "is_neg")),
]


class Traits:
    """Records the properties of plain dense tensors that a plan depends on, except their memory addresses.

    It keeps no reference to the tensors.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._count, self._values = len(tensors), _probe(tensors)
        self._guards = _new_guards(tensors) if _guards_work() else None

    def fit(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Returns whether these tensors have the same traits, in the same order."""
        if len(tensors) != self._count:
            return False
        # The guards also report a mismatch for reasons that do not matter here, such as `inference_mode`.
        return (self._guards is not None and self._guards.check(*tensors)) or _probe(tensors) == self._values


def _probe(tensors: Sequence[torch.Tensor]) -> list[list[Any]]:
    return [list(map(probe, tensors)) for probe in _PROBES]


def _new_guards(tensors: Sequence[torch.Tensor]) -> Any:
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


@functools.cache
def _guards_work() -> bool:
    """Returns whether this release of torch has the guards, and they notice a change of each trait."""
    try:
        tensor = torch.empty(2, 2, dtype=torch.complex64, device="cpu")
        changed = [
            torch.nn.Parameter(tensor, requires_grad=False),
            tensor.view(torch.float64),
            tensor[:1],
            tensor.to("meta"),
            tensor.detach().requires_grad_(),
            tensor.t(),
            tensor.conj(),
            torch._neg_view(tensor),
        ]
        guards = _new_guards([tensor])
        return guards.check(tensor.detach()) and not any(map(guards.check, changed))
    except Exception:
        return False
