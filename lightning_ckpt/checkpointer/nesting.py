"""Finds the live objects inside the dicts and lists of a plain loop's state. They would otherwise be pickled whole."""

from collections.abc import Mapping
from typing import Any

import torch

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
        for key in state:
            self._add(key, state, key)

    def write_back(self) -> None:
        """Puts the plain values that a load has replaced here into the program's own containers."""
        for key, (holder, step) in self._places.items():
            if holder[step] is not self[key]:
                holder[step] = self[key]

    def _add(self, key: Any, holder: Any, step: Any) -> None:
        value = holder[step]
        if _is_container(value) and _holds_live_object(value):
            for inner_step in value if isinstance(value, dict) else range(len(value)):
                self._add(f"{key}.{inner_step}", value, inner_step)
            return
        if key in self:
            raise CheckpointError(f"Two entries of the state would both be saved as {key!r}. Rename one of them.")
        self[key] = _GeneratorState(value) if isinstance(value, torch.Generator) else value
        if not _is_live(value):
            if isinstance(holder, tuple) and value is not None:
                raise CheckpointError(f"{key!r} lies in a tuple, so a load could not replace it. Use a list.")
            self._places[key] = holder, step


def _is_live(value: object) -> bool:
    return is_stateful(value) or isinstance(value, torch.Generator) or megatron.is_chunk_list(value)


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


class _GeneratorState:
    """Makes one of torch's generators stateful. It gives bytes, since a new tensor would need a new plan."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, bytes]:
        return {"state": self._generator.get_state().numpy().tobytes()}

    def load_state_dict(self, saved: dict[str, bytes]) -> None:
        self._generator.set_state(torch.frombuffer(bytearray(saved["state"]), dtype=torch.uint8))
