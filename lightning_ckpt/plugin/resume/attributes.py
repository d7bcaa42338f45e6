"""Looks at the attributes of a user's objects, such as samplers and modules, whose state no checkpoint holds.

An object is identified by its path from a root, such as "loader0.dataset". An attribute is identified by that path and
its name. The *parts* of a loader are the samplers, datasets and transforms that can be reached from it.

Nothing here calls the user's code. That rules out `isinstance` and `getattr`, because a proxy object answers them by
running its own code. Everything is rank-local and runs in the training thread.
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

# Samplers and datasets need no base class, so they are also recognized by the names of the attributes that hold them.
_PART_NAME = re.compile("sampler|dataset|data_source|transform|augment|collat")
_PROCESS_SPECIFIC_NAME = re.compile(r"(^|_)(pid|port|t0|tic|time|timeout|timestamp)(_|$)")
_MOST_PARTS = 200
_MOST_ITEMS = 16
_SAMPLED_ELEMENTS = 64
SCALAR_TYPES = (bool, int, float, str, type(None))
UNSET = "<unset>"
# These attributes are not searched for generators: torch's tables of hooks and children, which every module has, and
# the arguments that Lightning keeps in order to rebuild a loader.
_NOT_SEARCHED = frozenset([*vars(torch.nn.Module()), "__pl_saved_args", "__pl_saved_kwargs"])


def has_type(value: object, *kinds: type) -> bool:
    """Does what `isinstance` does, without asking a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def _is_data_module(value: object) -> bool:
    return has_type(value, LightningDataModule, standalone_class(LightningDataModule) or LightningDataModule)


def parts_of(loader: object, name: str) -> dict[str, Any]:
    """Returns a loader and its parts by their paths. Each object appears once, and the nearest come first."""
    parts: dict[str, Any] = {}
    seen, queue = {id(loader)}, deque([(name, loader)])
    while queue and len(parts) < _MOST_PARTS:
        path, part = queue.popleft()
        parts[path] = part
        # A sampler may read its offset from the data module, but the module's other data is not part of the loader.
        if _is_data_module(part):
            continue
        for child_name, child in _children(part):
            is_part = has_type(child, Dataset, Sampler) or _is_data_module(child)
            if id(child) not in seen and (is_part or (_PART_NAME.search(child_name) and _is_instance(child))):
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
    return not (is_standard or has_type(value, type)) and bool(type(value).__dictoffset__ or _slots_of(type(value)))


def _slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    members = (item for base in kind.__mro__ if vars(base).get("__slots__") for item in vars(base).items())
    return {name: member for name, member in members if type(member) is MemberDescriptorType}


def _dict_of(owner: object) -> dict[str, Any]:
    with suppress(Exception):  # A proxy's `__dict__` may be a property.
        if type(attributes := object.__getattribute__(owner, "__dict__")) is dict:
            return attributes
    return {}


def attributes_of(owner: object) -> dict[str, Any]:
    """Returns the object's instance attributes and slots. Use `assign` to set an attribute.

    The result is empty for an object that has neither, such as a list or a range.
    """
    in_slots = {}
    for name, slot in _slots_of(type(owner)).items():
        with suppress(AttributeError):
            in_slots[name] = slot.__get__(owner)
    return in_slots | _dict_of(owner) if in_slots else _dict_of(owner)


def is_from_torch_or_lightning(value: object) -> bool:
    """Returns whether the value's exact class is defined by torch, torchdata, Lightning or this package.

    We know how those classes behave. A user's subclass does not count.
    """
    return str(type(value).__module__).startswith(("torch.", "torchdata.", "lightning_ckpt.", *PACKAGES))


def _walk(objects: Objects) -> Iterator[tuple[str, Any]]:
    for path, owner in objects.items():
        for name, value in attributes_of(owner).items():
            yield f"{path}.{name}", value


def as_python_scalar(value: Any) -> Any:
    """Converts a NumPy scalar to a Python scalar, and returns any other value as it is."""
    return value.item() if has_type(value, numpy.integer, numpy.floating, numpy.bool_) else value


def numbers(objects: Objects) -> dict[str, int | float]:
    """Returns every attribute that is an integer or a float."""
    values = ((path, as_python_scalar(value)) for path, value in _walk(objects))
    return {path: value for path, value in values if type(value) in (int, float) and value == value}


def assign(objects: Objects, path: str, value: object) -> None:
    """Sets an attribute. It bypasses `__setattr__`, just as reading the value bypassed `__getattr__`."""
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
    """Returns the objects' random generators by their paths.

    A generator is found if it is an attribute, or if it is directly inside an attribute that is a small container, a
    `partial` or a helper object.
    """
    found = {}
    for path, value in _walk(objects):
        if random_state.is_generator(value):
            found[path] = value
        elif type(value) not in SCALAR_TYPES and (name := path.rpartition(".")[2]) not in _NOT_SEARCHED:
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
    """Returns whether the value is an object of the user's whose attributes should be searched for generators."""
    # A resume rewinds a sampler's generator to the start of the epoch, so that generator must be found only through its
    # loader, and not a second time from here.
    has_own_path = "sampler" in name or has_type(value, Dataset, Sampler, torch.nn.Module)
    return not (has_own_path or is_from_torch_or_lightning(value)) and _is_instance(value)


def iterators(objects: Objects) -> list[str]:
    """Returns the paths of the iterators that objects of the user's classes hold. Their position cannot be saved."""
    return [
        path
        for path, value in _walk({path: each for path, each in objects.items() if not is_from_torch_or_lightning(each)})
        if has_type(value, Iterator)
        and not has_type(value, io.IOBase)
        and not any(value is each for each in objects.values())
        if not path.endswith("._iterator")  # A DataLoader keeps its persistent workers there.
    ]


def generator_states(objects: Objects) -> dict[str, Any]:
    """Returns the state of every generator that `generators` finds, by its path."""
    return {path: random_state.state_of(value) for path, value in generators(objects).items()}


def set_generator_states(objects: Objects, states: Mapping[str, Any], *, skip: Container[object] = ()) -> list[str]:
    """Sets the generators to what `generator_states` returned, and returns the paths of those that it could not set.

    Args:
        skip: Generators to leave as they are.
    """
    present = generators(objects)
    return [
        path
        for path, state in states.items()
        if path not in present or not (present[path] in skip or random_state.set_state(present[path], state))
    ]


def sequence_fingerprints(objects: Objects) -> dict[str, tuple[int, int]]:
    """Returns (length, fingerprint) for each object or attribute that is a list, tuple, range, array or tensor."""
    fingerprints = {}
    for path, value in (*objects.items(), *_walk(objects)):
        if type(value) in (list, tuple, range, torch.Tensor, numpy.ndarray):
            with suppress(Exception):  # A scalar or a nested tensor has no length, and a range's may overflow.
                fingerprints[path] = (len(value), fingerprint(value))
    return fingerprints


def is_empty_cache(objects: Objects, path: str) -> bool:
    """Returns whether an attribute is a list that seems to hold nothing but None."""
    value: Any = value_at(objects, path)
    return type(value) is list and all(item is None for item in value[:: max(1, len(value) // _SAMPLED_ELEMENTS)])


def fingerprint(value: object) -> int:
    """Returns a checksum of a few of the value's elements. It takes about the same time for a value of any size."""
    try:
        return zlib.crc32(repr(_sample(value, _SAMPLED_ELEMENTS)).encode())
    except Exception:  # No save may fail over a value that cannot be read, such as a tensor of packed bits.
        return 0


def _sample(value: Any, count: int) -> object:
    """Returns about `count` evenly spaced elements. Each level of nesting is sampled with a quarter as many."""
    value = value._local_tensor if has_type(value, DTensor) else as_python_scalar(value)
    if has_type(value, str):
        return str.rpartition(value, "/")[2][-32:]  # The same files may lie in another directory.
    if type(value) in SCALAR_TYPES:
        return value
    if count and type(value) in (list, tuple, range):
        return [_sample(item, count // 4) for item in value[:: max(1, len(value) // count)]]
    if count and has_type(value, dict):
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


def is_process_specific(name: str) -> bool:
    """Returns whether an attribute's name suggests a value that differs in every process, such as a pid or a time."""
    return _PROCESS_SPECIFIC_NAME.search(name) is not None


def value_at(objects: Objects, path: str) -> Any:
    """Returns the attribute at this path, or `UNSET` if there is none."""
    owner_path, _, name = path.rpartition(".")
    return as_python_scalar(attributes_of(objects.get(owner_path)).get(name, UNSET))


def fingerprint_at(objects: Objects, path: str) -> int:
    """Returns the fingerprint of one attribute, which may be missing."""
    return fingerprint(value_at(objects, path))
