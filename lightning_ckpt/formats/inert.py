"""Reads a pickle without importing or running anything that it names, and writes it back as it was.

This lets the commands inspect and convert a checkpoint whose classes are not installed, or not trusted. Each class or
function that the pickle names becomes a new subclass of `Foreign`. Each object becomes an instance of such a subclass,
which only records how the real object was to be made.
"""

import copyreg
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch

from lightning_ckpt.formats.limits import MAX_DEPTH, MAX_VALUES, check_opcodes, past_limit
from lightning_ckpt.formats.skeleton import PROTOCOL

# What a pickle may really call, by full name, because it only builds plain data.
_PLAIN_DATA: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # Protocol 2 stores bytes as a call of this.
}


class _ForeignType(type):
    """The metaclass of `Foreign`. It records whether a pickle has called `cls(...)` or `cls.__new__(...)`."""

    def __call__(cls, *arguments: object) -> Any:
        instance = cls.__new__(cls, *arguments)  # type: ignore[call-overload]
        instance.is_call = True
        return instance


class Foreign(metaclass=_ForeignType):
    """Stands in for an object of a class that was not imported, or for the result of a function that was not called.

    It records each step with which the unpickler builds an object, and makes the pickler write the same steps again.

    Attributes:
        module: The module of the real class or function.
        name: The name of the real class or function.
        outer: For a nested class, the stand-in for the class that it is an attribute of.
        arguments: What the class or function was to be given.
        state: What `__setstate__` was to be given. It is usually a dict of attributes.
        items: What was to be appended, as to a subclass of list.
        pairs: The keys and values that were to be set, as in a subclass of dict.
        is_call: Whether the object was to be made by a call, and not by `__new__` alone.
    """

    module: ClassVar[str]
    name: ClassVar[str]
    outer: ClassVar[Any] = None

    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]
    pairs: list[tuple[Any, Any]]
    is_call: bool

    def __new__(cls, *arguments: Any) -> "Foreign":
        """Records the arguments. This takes the place of `__init__`, which the unpickler does not call."""
        instance = super().__new__(cls)
        instance.arguments = arguments
        instance.state = None
        instance.items = []
        instance.pairs = []
        instance.is_call = False
        return instance

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.pairs.append((key, value))

    def append(self, item: object) -> None:
        """Records an item that the unpickler appends."""
        self.items.append(item)

    def __repr__(self) -> str:
        return f"{self.module}.{self.name}"

    def __reduce_ex__(self, protocol: object) -> Any:
        make: Any
        if self.is_call:
            make, arguments = type(self), self.arguments
        else:
            make, arguments = copyreg.__newobj__, (type(self), *self.arguments)  # type: ignore[attr-defined]
        return make, arguments, self.state, iter(self.items), iter(self.pairs)


_CONTAINERS = (dict, list, tuple, Foreign)


def foreign(module: str, name: str, outer: object = None) -> Any:
    """Returns a new subclass of `Foreign` that stands in for the class or function of this name."""
    return _ForeignType("Foreign", (Foreign,), {"module": module, "name": name, "outer": outer})


def is_foreign_class(value: object) -> bool:
    """Returns whether a value stands in for a class or a function, as opposed to an object."""
    return isinstance(value, _ForeignType)


class Unpickler(pickle.Unpickler):
    """Unpickles with a `Foreign` stand-in for every name except torch's dtypes, plain data and `known` functions.

    Args:
        data: The pickle.
        known: What to call in place of some functions, by their full names.
        storage: Turns one of torch.save's persistent ids into whatever is to stand for that storage.
    """

    def __init__(
        self, data: bytes, known: Mapping[str, Callable[..., object]], storage: Callable[[Any], object]
    ) -> None:
        check_opcodes(data)
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._known = {**_PLAIN_DATA, **known}
        self._storage = storage

    def persistent_load(self, identity: Any) -> object:
        """Returns what stands for the storage with this persistent id."""
        return self._storage(identity)

    def find_class(self, module: str, name: str) -> Any:
        """Returns what stands for a name in the pickle. It never imports anything."""
        # `vars`, because `getattr` on torch would import some submodules lazily.
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        # Protocol 2 names a nested class by a call of `getattr`, and later protocols by a dotted name.
        if name == "getattr" and module in ("__builtin__", "builtins"):
            return lambda outer, inner: foreign(module, inner, outer)
        if "." in name:
            outer, _, inner = name.rpartition(".")
            return foreign(module, inner, self.find_class(module, outer))
        function = self._known.get(f"{module}.{name}")
        if function is None:
            return foreign(module, name)
        return _KnownFunction(function, module, name)


class _KnownFunction(partial[object]):
    """Wraps a function that a pickle may call, so that the pickle cannot set attributes on the real function.

    The `stand_in` attribute keeps the name under which the function was found. It is needed to pickle the state again
    if the state holds the function itself.
    """

    def __new__(cls, function: Callable[..., object], module: str, name: str) -> "_KnownFunction":
        known = super().__new__(cls, function)
        vars(known)["stand_in"] = foreign(module, name)
        return known

    def __setstate__(self, state: object) -> None:
        # The inherited method would let the pickle change what is called.
        raise pickle.UnpicklingError("a function has no state")


class Pickler(pickle._Pickler):
    """Pickles a state that holds `Foreign` stand-ins, under the names of the real classes and functions.

    It extends Python's pure-Python pickler, since the C pickler must import a class in order to write its name.

    Args:
        reduce: Serves as the pickler's `reducer_override`.
        identify: Serves as the pickler's `persistent_id`.
    """

    def __init__(self, reduce: Callable[[Any], Any], identify: Callable[[Any], object]) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, PROTOCOL)
        self.reducer_override, self.persistent_id = reduce, identify  # type: ignore[method-assign, assignment]

    def dumps(self, value: object) -> bytes:
        """Returns the pickle of a value. It may be called only once on each pickler."""
        self.dump(value)
        return self._stream.getvalue()

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        """Writes one object. The base class calls this for every object that it meets."""
        if isinstance(obj, _KnownFunction):
            obj = vars(obj)["stand_in"]
        if not is_foreign_class(obj):
            super().save(obj, save_persistent_id)  # type: ignore[misc]
        elif obj.outer is not None:
            self.save_reduce(getattr, (obj.outer, obj.name))  # type: ignore[attr-defined]
        else:
            self._stream.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())


def as_dict(value: Any) -> Any:
    """Returns the items of a foreign subclass of dict as a plain dict. Any other value is returned as it is."""
    if isinstance(value, Foreign) and value.pairs:
        return dict(value.pairs)
    return value


def children(value: object) -> Iterable[tuple[Any, Any]]:
    """Returns the (key or position, child) pairs inside a dict, a list, a tuple or a foreign object.

    An object's attributes go by their names. Any other value has no children.
    """
    if isinstance(value, Foreign):
        return _children_of_foreign(value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    return ()


def check_extent(state: object, path: object) -> None:
    """Raises if the state is so deep or so large that a walk over it would overflow the stack or never end.

    A short pickle can describe a vast tree, by putting each container twice into the next container.
    """
    extents: dict[int, tuple[int, int]] = {}  # The number of values in each container, and its depth, by its id.

    def extent_of(value: object, room: int) -> tuple[int, int]:
        if id(value) not in extents:
            extents[id(value)] = 1, 0  # A container may hold itself.
            count = depth = 0
            for _, child in children(value) if room else ():
                is_container = isinstance(child, _CONTAINERS)
                child_count, child_depth = extent_of(child, room - 1) if is_container else (1, 0)
                count, depth = count + child_count, max(depth, child_depth)
            extents[id(value)] = count + 1, depth + 1
        return extents[id(value)]

    count, depth = extent_of(state, MAX_DEPTH)
    if depth > MAX_DEPTH:
        raise past_limit(path, f"its values are nested more than {MAX_DEPTH} deep")
    if count > MAX_VALUES:
        raise past_limit(path, f"it has more than {MAX_VALUES:,} values")


def _children_of_foreign(value: Foreign) -> list[tuple[Any, Any]]:
    states = value.state if isinstance(value.state, tuple) else [value.state]  # A class with slots has two dicts.
    found = list(value.pairs)
    for position, part in enumerate([*value.arguments, *value.items, *states]):
        if isinstance(part, dict):
            found.extend(part.items())
        else:
            found.append((position, part))
    return found
