"""Support for optimizers whose step can be captured in a CUDA graph.

Such an optimizer keeps its learning rate on the GPU, as a tensor in each parameter group. The FusedAdam of Transformer
Engine and of Apex keeps the step there too, and passes raw pointers to both tensors to its kernel. Torch's
`load_state_dict` moves an optimizer's state to the parameters' device, but leaves the tensors in the parameter groups
on the CPU, where they were loaded.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def keeping_settings_on_device(optimizers: Iterable[Any]) -> Iterator[None]:
    """A context for loading optimizers, which then moves their groups' settings to the device that needs them.

    It is rank-local and runs in the caller's thread.
    """
    before = [(optimizer, [dict(group) for group in _groups_of(optimizer)]) for optimizer in optimizers]
    yield
    for optimizer, old_groups in before:
        for old, group in zip(old_groups, _groups_of(optimizer), strict=False):
            for key in old.keys() & group.keys():
                if isinstance(old[key], torch.Tensor) and not old[key].is_cpu:
                    group[key] = _as_tensor(group[key], old[key].dtype).to(old[key].device)
            # A FusedAdam that has never stepped has no old step tensor to show the device, so a parameter's is used.
            if getattr(optimizer, "capturable", False) and "step" in group:
                parameters = group["params"] or [p for other in optimizer.param_groups for p in other["params"]]
                group["step"] = _as_tensor(group["step"], torch.int32).reshape(1).to(parameters[0].device)


def _groups_of(optimizer: Any) -> list[dict[str, Any]]:
    return getattr(optimizer, "param_groups", [])  # A facade for another library's optimizer may have none.


def _as_tensor(value: Any, dtype: torch.dtype) -> torch.Tensor:
    """Returns a setting as a tensor. It is a plain number if the run that saved it was not capturable."""
    return value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=dtype)
