"""Finds the live objects inside the dicts and lists of a plain loop's state. They would otherwise be pickled whole."""

import warnings
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_ckpt import adapters
from lightning_ckpt.checkpointer import megatron
from lightning_ckpt.checkpointer.live_objects import is_stateful
from lightning_ckpt.errors import CheckpointError


class FlatState(dict[Any, Any]):
    """A state in which each container with a live object has given way to its entries, under keys such as "heads.0"."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        super().__init__()
        if not isinstance(state, Mapping):
            raise TypeError(f"The state is a {type(state).__name__}. Give a dict, such as {{'model': model}}.")
        self._places: dict[Any, tuple[Any, Any]] = {}  # The container and the position of each plain value.
        self._containers: list[Any] = []  # The keys of the containers that have given way, the outer ones first.
        for key in state:
            self._add(key, state, key)

    def flatten_alike(self, checkpoint: dict[Any, Any]) -> None:
        """Replaces the same containers by their entries in a checkpoint that `torch.save` or DCP has kept nested."""
        for key in self._containers:
            if isinstance(saved := checkpoint.get(key), dict | list | tuple):
                del checkpoint[key]
                checkpoint.update({f"{key}.{step}": saved[step] for step in _steps_of(saved)})

    def warn_of_state_dicts(self) -> None:
        """Warns if the state has a module's state dict and no module. DCP would fill that in place, but we do not."""
        keys = [key for key in self._places if isinstance(self[key], OrderedDict) and hasattr(self[key], "_metadata")]
        if keys and not any(isinstance(value, nn.Module) or megatron.is_chunk_list(value) for value in self.values()):
            warnings.warn(
                f"lightning_ckpt: {keys[0]!r} is a module's state dict, so a load replaces that entry and leaves the "
                "module unchanged. To load into the module, put the module itself into the state.",
                stacklevel=3,
            )

    def write_back(self) -> None:
        """Puts the plain values that a load has replaced here into the program's own containers."""
        for key, (holder, step) in self._places.items():
            if holder[step] is not self[key]:
                holder[step] = self[key]

    def _add(self, key: Any, holder: Any, step: Any) -> None:
        value = holder[step]
        if _is_container(value) and _holds_live_object(value):
            self._containers.append(key)
            for inner_step in _steps_of(value):
                self._add(f"{key}.{inner_step}", value, inner_step)
            return
        if key in self:
            raise CheckpointError(f"Two entries of the state would both be saved as {key!r}. Rename one of them.")
        self[key] = _as_stateful(key, value)
        if not _is_live(value):
            if isinstance(holder, tuple) and value is not None:
                raise CheckpointError(f"{key!r} lies in a tuple, so a load could not replace it. Use a list.")
            self._places[key] = holder, step


def _steps_of(container: Any) -> Iterable[Any]:
    return container.keys() if isinstance(container, dict) else range(len(container))


def _is_live(value: object) -> bool:
    return (
        is_stateful(value) or isinstance(value, torch.Generator) or _is_trained(value) or megatron.is_chunk_list(value)
    )


def _is_trained(value: object) -> bool:
    """Returns whether it is a tensor that an optimizer may refer to, and that a load must therefore not replace."""
    return isinstance(value, nn.Parameter) or (
        isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad
    )


def _as_stateful(key: object, value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return _GeneratorState(value)
    return _ParameterState(key, value) if _is_trained(value) else value


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list | tuple) and not _is_live(value)


def _holds_live_object(container: Any, outer: tuple[int, ...] = ()) -> bool:
    """`outer` has the ids of the containers around this one, since they may form a loop."""
    children = container.values() if isinstance(container, dict) else container
    return any(
        _is_live(child)
        or (_is_container(child) and id(child) not in outer and _holds_live_object(child, (*outer, id(container))))
        for child in children
        if not isinstance(child, int | float | str)
    )


class _ParameterState:
    """Makes a parameter that no module holds stateful. Its state is the tensor itself."""

    def __init__(self, key: object, parameter: torch.Tensor) -> None:
        self._key, self._parameter = key, parameter

    def state_dict(self) -> torch.Tensor:
        return self._parameter.detach()

    @torch.no_grad()
    def load_state_dict(self, saved: object) -> None:
        if not isinstance(saved, torch.Tensor) or saved.shape != self._parameter.shape:
            raise CheckpointError(
                f"The checkpoint's {self._key!r} is no tensor of shape {list(self._parameter.shape)}."
            )
        self._parameter.copy_(adapters.distribute_like(saved, self._parameter, str(self._key)))


class _GeneratorState:
    """Makes one of torch's generators stateful. It gives bytes, since a new tensor would need a new plan."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, bytes]:
        return {"state": self._generator.get_state().numpy().tobytes()}

    def load_state_dict(self, saved: dict[str, bytes] | torch.Tensor) -> None:
        if not isinstance(saved, torch.Tensor):  # A loop that used `torch.save` has saved the tensor from `get_state`.
            saved = torch.frombuffer(bytearray(saved["state"]), dtype=torch.uint8)
        self._generator.set_state(saved)
