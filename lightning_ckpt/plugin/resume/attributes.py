"""Looks at the attributes of a user's objects, such as samplers and modules, whose state no checkpoint holds.

An object goes by its path from a root, as in "loader0.dataset", and an attribute by that path and its name. Nothing
here calls a user's code, except `ChangeLog.restore`. That rules out `isinstance` and `getattr`, which a proxy answers
with code of its own. Everything is rank-local and runs in the training thread.
"""

import io
import re
import sys
import zlib
from collections import deque
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import MemberDescriptorType
from typing import Any

import numpy
import torch
from lightning.pytorch import LightningDataModule
from torch.distributed.tensor import DTensor
from torch.utils.data import Dataset, Sampler

from lightning_ckpt.plugin.compat import PACKAGES, standalone_class
from lightning_ckpt.plugin.resume import random_state

Objects = Mapping[str, Any]

# Samplers and datasets need no base class, so they are also known by the names under which they are kept.
_NAME_OF_A_PART = re.compile("sampler|dataset|data_source|transform|augment|collat")
_NAME_OF_THE_PROCESS = re.compile(r"(^|_)(pid|port|t0|tic|time|timeout|timestamp)(_|$)")
_MOST_PARTS = 200
_MOST_ITEMS = 16
_SAMPLED_ELEMENTS = 64
_SCALAR_TYPES = (bool, int, float, str, type(None))
_UNSET = "<unset>"
# `settings` follows a module's mode by itself, and the other is where Lightning notes the hook that it is calling.
_NOT_LOGGED = ("training", "_current_fx_name")
# Every module has torch's tables of hooks and children, and Lightning keeps a loader's arguments to build it again.
_NOT_SEARCHED = frozenset([*vars(torch.nn.Module()), "__pl_saved_args", "__pl_saved_kwargs"])


def _is(value: object, *kinds: type) -> bool:
    return issubclass(type(value), kinds)


def _is_data_module(value: object) -> bool:
    return _is(value, LightningDataModule, standalone_class(LightningDataModule) or LightningDataModule)


def parts_of(loader: object, name: str) -> dict[str, Any]:
    """Returns a loader, and the samplers, datasets and transforms that it leads to, each once and nearest first."""
    parts: dict[str, Any] = {}
    seen, queue = {id(loader)}, deque([(name, loader)])
    while queue and len(parts) < _MOST_PARTS:
        path, part = queue.popleft()
        parts[path] = part
        if _is_data_module(part):  # A sampler may read its offset there, but its other data is no part.
            continue
        for child_name, child in _children(part):
            is_part = _is(child, Dataset, Sampler) or _is_data_module(child)
            if id(child) not in seen and (is_part or (_NAME_OF_A_PART.search(child_name) and _is_instance(child))):
                seen.add(id(child))
                queue.append((f"{path}.{child_name}", child))
    return parts


def _children(owner: object) -> Iterator[tuple[str, object]]:
    for name, value in attributes_of(owner).items():
        if name.startswith("__"):  # Lightning keeps a loader's arguments there, to build it again.
            continue
        if type(value) in (list, tuple):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value[:_MOST_ITEMS]))
        else:
            yield name, value


def _is_instance(value: object) -> bool:
    """Returns False for functions, classes, containers and whatever else the standard library defines."""
    is_standard = str(type(value).__module__).partition(".")[0] in sys.stdlib_module_names
    return not (is_standard or _is(value, type)) and bool(type(value).__dictoffset__ or _slots_of(type(value)))


def _slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    members = (item for base in kind.__mro__ if vars(base).get("__slots__") for item in vars(base).items())
    return {name: member for name, member in members if type(member) is MemberDescriptorType}


def _dict_of(owner: object) -> dict[str, Any]:
    with suppress(Exception):  # A proxy's `__dict__` may be a property.
        if type(attributes := object.__getattribute__(owner, "__dict__")) is dict:
            return attributes
    return {}


def attributes_of(owner: object) -> dict[str, Any]:
    """Returns the object's own attributes and slots, of which a list or a range has none. Use `assign` to set one."""
    in_slots = {}
    for name, slot in _slots_of(type(owner)).items():
        with suppress(AttributeError):
            in_slots[name] = slot.__get__(owner)
    return in_slots | _dict_of(owner) if in_slots else _dict_of(owner)


def is_from_torch_or_lightning(value: object) -> bool:
    """Returns whether the value's very class is one of theirs, so that we know how it behaves."""
    return str(type(value).__module__).startswith(("torch.", "torchdata.", "lightning_ckpt.", *PACKAGES))


def _walk(objects: Objects) -> Iterator[tuple[str, Any]]:
    for path, owner in objects.items():
        for name, value in attributes_of(owner).items():
            yield f"{path}.{name}", value


def _as_plain(value: Any) -> Any:
    return value.item() if _is(value, numpy.integer, numpy.floating, numpy.bool_) else value


def numbers(objects: Objects) -> dict[str, int | float]:
    """Returns every attribute that is an integer or a float."""
    values = ((path, _as_plain(value)) for path, value in _walk(objects))
    return {path: value for path, value in values if type(value) in (int, float) and value == value}


def assign(objects: Objects, path: str, value: object) -> None:
    """Sets an attribute. It passes by `__setattr__`, since that is how the value was read."""
    owner_path, _, name = path.rpartition(".")
    owner = objects[owner_path]
    if slot := _slots_of(type(owner)).get(name):
        slot.__set__(owner, value)
    else:
        _dict_of(owner)[name] = value


def with_generators(objects: Objects) -> Objects:
    """Returns those of the objects that own a random generator."""
    return {path: owner for path, owner in objects.items() if generators({path: owner})}


def generators(objects: Objects) -> dict[str, Any]:
    """Returns the random generators that are attributes, or lie in one that is a small container or a helper."""
    found = {}
    for path, value in _walk(objects):
        if random_state.is_generator(value):
            found[path] = value
        elif type(value) not in _SCALAR_TYPES and (name := path.rpartition(".")[2]) not in _NOT_SEARCHED:
            found |= {path + step: item for step, item in _inside(name, value) if random_state.is_generator(item)}
    return found


def _inside(name: str, value: Any) -> Iterator[tuple[str, object]]:
    """Yields what a small container, a `partial` or a helper object holds, each with the rest of its path."""
    if type(value) in (list, tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value[:_MOST_ITEMS]))
    elif type(value) is partial:
        yield from _inside(name, value.args)
        yield from _inside(name, value.keywords)
    elif type(value) is dict:
        yield from ((f"[{key}]", item) for key, item in islice(value.items(), _MOST_ITEMS) if type(key) in (str, int))
    elif _is_helper(name, value):
        yield from ((f".{inner}", item) for inner, item in attributes_of(value).items())


def _is_helper(name: str, value: object) -> bool:
    # A sampler's generator goes back to the start of its epoch, so it must be reached only through its loader.
    has_own_path = "sampler" in name or _is(value, Dataset, Sampler, torch.nn.Module)
    return not (has_own_path or is_from_torch_or_lightning(value)) and _is_instance(value)


def iterators(objects: Objects) -> list[str]:
    """Returns the attributes of the user's own classes that hold an iterator, whose place cannot be saved."""
    return [
        path
        for path, value in _walk({path: each for path, each in objects.items() if not is_from_torch_or_lightning(each)})
        if _is(value, Iterator) and not _is(value, io.IOBase) and not any(value is each for each in objects.values())
        if not path.endswith("._iterator")  # A DataLoader keeps its persistent workers there.
    ]


def generator_states(objects: Objects) -> dict[str, Any]:
    """Returns the state of each of the objects' `generators`."""
    return {path: random_state.state_of(value) for path, value in generators(objects).items()}


def set_generator_states(objects: Objects, states: Mapping[str, Any], *, but: Container[object] = ()) -> list[str]:
    """Sets the generators to what `generator_states` returned, and returns the paths of those that it could not set.

    Args:
        but: Generators to leave as they are.
    """
    present = generators(objects)
    return [
        path
        for path, state in states.items()
        if path not in present or not (present[path] in but or random_state.set_state(present[path], state))
    ]


def sequence_fingerprints(objects: Objects) -> dict[str, tuple[int, int]]:
    """Returns the length and the fingerprint of each list, range, array or tensor among the objects or in them."""
    fingerprints = {}
    for path, value in (*objects.items(), *_walk(objects)):
        if type(value) in (list, tuple, range, torch.Tensor, numpy.ndarray):
            with suppress(Exception):  # A scalar or a nested tensor has no length, and a range's may overflow.
                fingerprints[path] = (len(value), fingerprint(value))
    return fingerprints


def is_empty_cache(objects: Objects, path: str) -> bool:
    """Returns whether an attribute is a list that seems to hold nothing but None."""
    value: Any = _value_at(objects, path)
    return type(value) is list and all(item is None for item in value[:: max(1, len(value) // _SAMPLED_ELEMENTS)])


def fingerprint(value: object) -> int:
    """Returns a checksum of a few of the value's elements. It takes about the same time for a value of any size."""
    try:
        return zlib.crc32(repr(_sample(value, _SAMPLED_ELEMENTS)).encode())
    except Exception:  # No save may fail over a value that cannot be read, such as a tensor of packed bits.
        return 0


def _sample(value: Any, count: int) -> object:
    """Returns about `count` evenly spaced elements, and fewer of whatever is nested in them."""
    value = value._local_tensor if _is(value, DTensor) else _as_plain(value)
    if _is(value, str):
        return str.rpartition(value, "/")[2][-32:]  # The same files may lie in another directory.
    if type(value) in _SCALAR_TYPES:
        return value
    if count and type(value) in (list, tuple, range):
        return [_sample(item, count // 4) for item in value[:: max(1, len(value) // count)]]
    if count and _is(value, dict):
        return [_sample(item, count // 4) for item in islice(dict.values(value), count)]
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        if value.layout != torch.strided or value.is_meta or value.is_nested or value.is_quantized:
            return None
        if not value.untyped_storage().nbytes():  # FSDP and offloading free a tensor's memory, and keep its shape.
            return None
        value = value.detach().view(torch.uint8) if value.element_size() == 1 else value.detach()
    elif type(value) is not numpy.ndarray:
        return type(value).__name__
    if value.ndim == 0 or 0 in value.shape:
        return _sample(value.tolist(), 0)
    while value.ndim > 1:
        value = value[:, value.shape[1] // 2]
    return [_sample(item, 0) for item in value[:: max(1, len(value) // max(1, count))].tolist()]


class ChangeLog:
    """Notes which attributes change while it watches, so that a resume can change them in the same way.

    It puts back only scalars, and only on an object of which no other attribute was replaced. A counter or a flag may
    describe such an attribute, a cache for instance, which the resumed run does not have. Nor does it put back a user's
    flag, which tends to say that something has been set up once and for all.
    """

    def __init__(self) -> None:
        self._before: dict[str, tuple[object, dict[str, Any]]] = {}
        self._owners: dict[str, object] = {}
        self._first_values: dict[str, object] = {}
        self._replaced: set[str] = set()
        self._at_begin: dict[str, object] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A Trainer may be pickled at any time, and these hold whatever the user's objects leave out of their pickles.
        return vars(ChangeLog())

    def begin(self, objects: Objects) -> None:
        """Notes the numbers that a new process starts with, since batches may change one before a hook resets it."""
        self._at_begin = dict(numbers(objects))

    def watch(self, objects: Objects) -> None:
        """Begins to watch these objects. An empty mapping ends that."""
        self._before = {path: (owner, dict(attributes_of(owner))) for path, owner in objects.items()}

    def note_changes(self) -> set[str]:
        """Takes in what has changed since `watch`, and returns the attributes that got a value that is no scalar."""
        replaced = set()
        for owner_path, (owner, before) in self._before.items():
            for name, value in attributes_of(owner).items():
                old = before.get(name, _UNSET)
                if value is old or not _is_logged(owner, name):
                    continue
                path, old, value = f"{owner_path}.{name}", _as_plain(old), _as_plain(value)
                if self._owners.get(owner_path) is not owner:
                    self._adopt(owner_path, owner)
                if type(old) in _SCALAR_TYPES and type(value) in _SCALAR_TYPES:
                    self._first_values.setdefault(path, self._at_begin.get(path, old))
                elif not (_is(value, list, dict, set) and not value):  # Emptying a list sets nothing up.
                    replaced.add(path)
        self._replaced |= replaced
        return replaced

    def _adopt(self, owner_path: str, owner: object) -> None:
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
        """Returns each changed scalar's first value, its present value, and whether it is safe to put that back."""
        self.note_changes()
        unsafe_owners = set(map(_owner_of, self._replaced))
        changes = {}
        for path, first in self._first_values.items():
            owner_path = _owner_of(path)
            if objects.get(owner_path) is self._owners[owner_path]:
                present = _value_at(objects, path)
                if type(present) in _SCALAR_TYPES and present != first:
                    is_users_flag = type(present) is bool and not is_from_torch_or_lightning(objects[owner_path])
                    changes[path] = (first, present, owner_path not in unsafe_owners and not is_users_flag)
        return changes

    def restore(self, objects: Objects, changes: Mapping[str, tuple[object, object, bool]]) -> list[str]:
        """Repeats what `changes` returned in the saved run, and returns the attributes for which it could not.

        An attribute that no longer has its first value is left alone, since the user has restored or changed it.
        """
        missed = []
        for path, (first, saved, is_safe) in changes.items():
            owner_path, _, name = path.rpartition(".")
            if (owner := objects.get(owner_path)) is None:
                continue
            if self._owners.get(owner_path) is not owner:
                self._adopt(owner_path, owner)
            self._first_values[path] = first
            if _equals(_value_at(objects, path), first):
                if name.lstrip("_") == "epoch" and hasattr(owner, "set_epoch"):
                    owner.set_epoch(saved)  # It may do more than keep the number.
                elif is_safe:
                    assign(objects, path, saved)
            if not _equals(_value_at(objects, path), saved):
                missed.append(path)
        return missed


def _is_logged(owner: object, name: str) -> bool:
    is_internal = name.startswith("_") and is_from_torch_or_lightning(owner)
    return not (is_internal or name in _NOT_LOGGED or belongs_to_the_process(name))


def belongs_to_the_process(name: str) -> bool:
    """Returns whether an attribute is named like something that differs between any two processes."""
    return _NAME_OF_THE_PROCESS.search(name) is not None


def _owner_of(path: str) -> str:
    return path.rpartition(".")[0]


def _value_at(objects: Objects, path: str) -> Any:
    owner_path, _, name = path.rpartition(".")
    return _as_plain(attributes_of(objects.get(owner_path)).get(name, _UNSET))


def _equals(value: object, scalar: object) -> bool:
    return type(value) in _SCALAR_TYPES and value == scalar


def fingerprint_at(objects: Objects, path: str) -> int:
    """Returns the fingerprint of one attribute, which may be missing."""
    return fingerprint(_value_at(objects, path))
