"""Tracks values that the epoch hooks change in place.

Those are the numbers in a small dict such as `hparams`, and small tensors that are not in the state dict.

It is rank-local and runs in the training thread.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from lightning_ckpt.plugin.resume.attributes import (
    Objects,
    attributes_of,
    is_from_torch_or_lightning,
    is_process_specific,
)

# Where one tracked value lives: either (dict, key) or (tensor, None).
_Cell = tuple[Any, Any]
_MOST_ITEMS = 256
# `_hparams_initial` is Lightning's copy of the hyperparameters. The other three dicts are in the checkpoint already.
_NOT_FOLLOWED = ("_hparams_initial", "_buffers", "_parameters", "_modules")


class ContentLog:
    """Records which dict entries and tensors change while it watches, as `ChangeLog` does for attributes."""

    def __init__(self) -> None:
        self._before: dict[str, tuple[_Cell, object]] = {}
        self._first_values: dict[str, object] = {}
        self._changed: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(ContentLog())  # A Trainer may be pickled, and the user's dicts may hold what cannot be.

    @property
    def is_empty(self) -> bool:
        """Whether it has seen no change, and is not watching."""
        return not (self._changed or self._before)

    def begin(self, objects: Objects) -> None:
        """Records the values that a new process starts with. A value that appears later is not tracked."""
        self._first_values = {path: value for path, cell in _cells(objects) if (value := _read(cell)) is not None}

    def watch(self, objects: Objects) -> None:
        """Starts watching these objects. Pass an empty mapping to stop watching."""
        self._before = {path: (cell, _read(cell)) for path, cell in _cells(objects) if path in self._first_values}

    def note_changes(self) -> None:
        """Records what has changed since `watch`."""
        for path, (cell, before) in self._before.items():
            if not _are_equal(_read(cell), before):
                self._changed.add(path)

    def changes(self, objects: Objects) -> dict[str, tuple[object, object]]:
        """Returns the first and the present value of whatever has changed."""
        self.note_changes()
        cells = dict(_cells(objects)) if self._changed else {}
        present = {path: _read(cells[path]) for path in sorted(self._changed) if path in cells}
        return {path: (self._first_values[path], value) for path, value in present.items() if value is not None}

    def restore(self, objects: Objects, changes: Mapping[str, tuple[object, object]]) -> list[str]:
        """Applies the saved run's `changes`, and returns the paths that could not be given their saved value.

        An entry that no longer has its first value is left alone, since the user's code has restored or changed it.
        """
        cells, missed = dict(_cells(objects)) if changes else {}, []
        for path, (first, saved) in changes.items():
            self._first_values[path] = first
            self._changed.add(path)
            if path in cells and _are_equal(_read(cells[path]), first):
                _write(cells[path], saved)
            if path not in cells or not _are_equal(_read(cells[path]), saved):
                missed.append(path)
        return missed


def _cells(objects: Objects) -> Iterator[tuple[str, _Cell]]:
    for owner_path, owner in objects.items():
        if is_from_torch_or_lightning(owner):
            continue
        values = attributes_of(owner)
        unsaved = {name: values["_buffers"].get(name) for name in values.get("_non_persistent_buffers_set", ())}
        for name, value in (values | unsaved).items():
            if type(value) is torch.Tensor:
                yield f"{owner_path}.{name}", (value, None)
            elif issubclass(type(value), dict) and name not in _NOT_FOLLOWED and dict.__len__(value) <= _MOST_ITEMS:
                for key in dict.keys(value):
                    if type(key) in (str, int) and not is_process_specific(str(key)):
                        yield f"{owner_path}.{name}[{key!r}]", (value, key)


def _read(cell: _Cell) -> object:
    """Returns the cell's value in a form that loads under `weights_only`, or None if such a value is not tracked."""
    holder, key = cell
    if key is not None:
        value: Any = dict.get(holder, key)
        if issubclass(type(value), float):  # NumPy's float64 derives from it.
            return float.__float__(value)
        return value if type(value) is int else None
    if holder.requires_grad or holder.layout != torch.strided or holder.is_meta or holder.is_nested:
        return None
    with suppress(Exception):  # Some dtypes cannot be listed.
        # FSDP frees a tensor's memory and keeps its shape, and a view of a larger tensor may be a view of the weights.
        is_whole = holder.untyped_storage().nbytes() == holder.numel() * holder.element_size()
        if is_whole and holder.numel() <= _MOST_ITEMS and not holder.is_complex():
            return holder.flatten().tolist()
    return None


def _write(cell: _Cell, value: Any) -> None:
    holder, key = cell
    if key is not None:
        holder[key] = value
    elif holder.numel() == len(value) and not holder.is_inference():
        holder.copy_(torch.tensor(value, dtype=holder.dtype).reshape(holder.shape))


def _are_equal(left: object, right: object) -> bool:
    return repr(left) == repr(right)  # Comparing the text makes a NaN equal to itself.
