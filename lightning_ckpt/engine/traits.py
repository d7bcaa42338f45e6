"""Tells whether plain tensors still have the classes, dtypes, shapes and strides that a plan was made for.

Asking torch for each trait from Python costs more than copying a small tensor. `torch.compile` has the same question
for its inputs, and answers it for a whole list in C++. That class is private, so it is used only if it passes a trial,
and only its "yes" is believed.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

_PROBES: list[Any] = [
    type,
    operator.attrgetter("dtype", "shape", "is_cpu", "requires_grad", "is_quantized"),  # An address tells GPUs apart.
    *(getattr(torch.Tensor, name) for name in ("stride", "is_conj", "is_neg")),
]


class Traits:
    """All that a plan depends on in a list of plain dense tensors, except where they lie. It holds none of them."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._count, self._values = len(tensors), _probe(tensors)
        self._guards = _new_guards(tensors) if _guards_work() else None

    def fit(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Returns whether these tensors have the same traits, in the same order."""
        if len(tensors) != self._count:
            return False
        # The guards also say "no" for reasons that do not matter here, as within `inference_mode`.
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
