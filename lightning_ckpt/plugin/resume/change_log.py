"""Tracks the scalar attributes that change on the user's objects, and repeats those changes on a resume.

It is rank-local and runs in the training thread. `restore` may call an object's `set_epoch`.
"""

from collections.abc import Mapping
from typing import Any

from lightning_ckpt.plugin.resume.attributes import (
    SCALAR_TYPES,
    UNSET,
    Objects,
    as_python_scalar,
    assign,
    attributes_of,
    has_type,
    is_from_torch_or_lightning,
    is_process_specific,
    numbers,
    value_at,
)

# `Settings` tracks `training` separately, and `_current_fx_name` is where Lightning notes the hook that it is calling.
_NOT_LOGGED = ("training", "_current_fx_name")


class ChangeLog:
    """Records which attributes change while it watches, so that a resume can make the same changes.

    It restores only scalars, with two exceptions:

    A scalar is not restored if another attribute of the same object was given a value that is not a scalar. A counter
    or a flag may describe that value, a cache for instance, which the resumed run does not have.

    A boolean on an object of the user's is not restored either, because such a flag often says that a one-time setup
    has been done.
    """

    def __init__(self) -> None:
        self._before: dict[str, tuple[object, dict[str, Any]]] = {}
        self._owners: dict[str, object] = {}
        self._first_values: dict[str, object] = {}
        self._replaced: set[str] = set()
        self._at_begin: dict[str, object] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A Trainer may be pickled at any time, and the log may hold unpicklable values that the user's objects leave
        # out of their own pickles. So the log is pickled empty.
        return vars(ChangeLog())

    def begin(self, objects: Objects) -> None:
        """Records the numeric attributes that a new process starts with.

        They must be taken this early, because training steps may change a number before an epoch hook resets it.
        """
        self._at_begin = dict(numbers(objects))

    def watch(self, objects: Objects) -> None:
        """Starts watching these objects. Pass an empty mapping to stop watching."""
        self._before = {path: (owner, dict(attributes_of(owner))) for path, owner in objects.items()}

    def note_changes(self) -> set[str]:
        """Records what has changed since `watch`, and returns the changed attributes that are or were not scalars."""
        replaced = set()
        for owner_path, (owner, before) in self._before.items():
            for name, value in attributes_of(owner).items():
                old = before.get(name, UNSET)
                if value is old or not _is_logged(owner, name):
                    continue
                path, old, value = f"{owner_path}.{name}", as_python_scalar(old), as_python_scalar(value)
                if self._owners.get(owner_path) is not owner:
                    self._switch_owner(owner_path, owner)
                if type(old) in SCALAR_TYPES and type(value) in SCALAR_TYPES:
                    self._first_values.setdefault(path, self._at_begin.get(path, old))
                # An emptied container holds nothing that a resumed run would lack.
                elif not (has_type(value, list, dict, set) and not value):
                    replaced.add(path)
        self._replaced |= replaced
        return replaced

    def _switch_owner(self, owner_path: str, owner: object) -> None:
        """Forgets the changes to an earlier object at this path, such as the dataset of a loader that was reloaded."""
        self._owners[owner_path] = owner
        self._first_values = {
            path: value for path, value in self._first_values.items() if _owner_of(path) != owner_path
        }
        self._replaced = {path for path in self._replaced if _owner_of(path) != owner_path}

    @property
    def is_empty(self) -> bool:
        """Whether it has seen no scalar change, and is not watching."""
        return not (self._first_values or self._before)

    def changes(self, objects: Objects) -> dict[str, tuple[object, object, bool]]:
        """Returns (first value, present value, whether it is safe to restore) for each scalar that has changed."""
        self.note_changes()
        unsafe_owners = set(map(_owner_of, self._replaced))
        changes = {}
        for path, first in self._first_values.items():
            owner_path = _owner_of(path)
            if objects.get(owner_path) is self._owners[owner_path]:
                present = value_at(objects, path)
                if type(present) in SCALAR_TYPES and present != first:
                    is_users_flag = type(present) is bool and not is_from_torch_or_lightning(objects[owner_path])
                    changes[path] = (first, present, owner_path not in unsafe_owners and not is_users_flag)
        return changes

    def restore(self, objects: Objects, changes: Mapping[str, tuple[object, object, bool]]) -> list[str]:
        """Applies the saved run's `changes`, and returns the attributes that could not be given their saved value.

        An attribute that no longer has its first value is left alone, since the user's code has restored or changed it.
        """
        missed = []
        for path, (first, saved, is_safe) in changes.items():
            owner_path, _, name = path.rpartition(".")
            if (owner := objects.get(owner_path)) is None:
                continue
            if self._owners.get(owner_path) is not owner:
                self._switch_owner(owner_path, owner)
            self._first_values[path] = first
            if _equals(value_at(objects, path), first):
                if name.lstrip("_") == "epoch" and hasattr(owner, "set_epoch"):
                    owner.set_epoch(saved)  # `set_epoch` may do more than store the number.
                elif is_safe:
                    assign(objects, path, saved)
            if not _equals(value_at(objects, path), saved):
                missed.append(path)
        return missed


def _is_logged(owner: object, name: str) -> bool:
    is_internal = name.startswith("_") and is_from_torch_or_lightning(owner)
    return not (is_internal or name in _NOT_LOGGED or is_process_specific(name))


def _owner_of(path: str) -> str:
    return path.rpartition(".")[0]


def _equals(value: object, scalar: object) -> bool:
    return type(value) in SCALAR_TYPES and value == scalar
