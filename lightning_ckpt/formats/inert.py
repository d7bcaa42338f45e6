"""Read a pickle without importing or running anything that it names, and write it back as it was.

A class or function becomes a subclass of `Foreign`, and an object an instance that remembers how it was to be made.
"""

import copyreg
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch

from lightning_ckpt.formats.skeleton import PROTOCOL

_DATA: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how this protocol spells bytes
}


class _Called(type):
    def __call__(cls, *arguments: object) -> Any:
        made = cls.__new__(cls, *arguments)  # type: ignore[call-overload]
        made.is_call = True
        return made


class Foreign(metaclass=_Called):
    module: ClassVar[str]
    name: ClassVar[str]
    outer: ClassVar[Any] = None  # the class that it is an attribute of

    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]
    pairs: list[tuple[Any, Any]]
    is_call: bool

    def __new__(cls, *arguments: Any) -> "Foreign":
        made = super().__new__(cls)
        made.arguments, made.state, made.items, made.pairs, made.is_call = arguments, None, [], [], False
        return made

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.pairs.append((key, value))

    def append(self, item: object) -> None:
        self.items.append(item)

    def __repr__(self) -> str:
        return f"{self.module}.{self.name}"

    def __reduce_ex__(self, protocol: object) -> Any:
        new = copyreg.__newobj__  # type: ignore[attr-defined]
        making = (type(self), self.arguments) if self.is_call else (new, (type(self), *self.arguments))
        return *making, self.state, iter(self.items), iter(self.pairs)


def foreign(module: str, name: str, outer: object = None) -> Any:
    return _Called("Foreign", (Foreign,), {"module": module, "name": name, "outer": outer})


def is_foreign_class(value: object) -> bool:
    return isinstance(value, _Called)


class Unpickler(pickle.Unpickler):
    """`known` has what to call in place of some functions, by their full names."""

    def __init__(
        self, data: bytes, known: Mapping[str, Callable[..., object]], storage: Callable[[Any], object]
    ) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._known, self._storage = {**_DATA, **known}, storage

    def persistent_load(self, identity: Any) -> object:
        return self._storage(identity)

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name == "getattr" and module in ("__builtin__", "builtins"):  # how this protocol names a nested class
            return lambda outer, inner: foreign(module, inner, outer)
        if "." in name:  # and how later ones do
            outer, _, inner = name.rpartition(".")
            return foreign(module, inner, self.find_class(module, outer))
        known = self._known.get(f"{module}.{name}")
        # A copy, since a pickle may set attributes on whatever it is given.
        return foreign(module, name) if known is None else _Known(known, module, name)


class _Known(partial[object]):
    def __new__(cls, function: Callable[..., object], module: str, name: str) -> "_Known":
        known = super().__new__(cls, function)
        vars(known)["stand_in"] = foreign(module, name)
        return known

    def __setstate__(self, state: object) -> None:
        raise pickle.UnpicklingError("a function has no state")


class Pickler(pickle._Pickler):
    """Python's own, since the C one must import a class to write its name."""

    def __init__(self, reduce: Callable[[Any], Any], identify: Callable[[Any], object]) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, PROTOCOL)
        self.reducer_override, self.persistent_id = reduce, identify  # type: ignore[method-assign, assignment]

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._stream.getvalue()

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        obj = vars(obj)["stand_in"] if isinstance(obj, _Known) else obj
        if not is_foreign_class(obj):
            super().save(obj, save_persistent_id)  # type: ignore[misc]
        elif obj.outer is not None:
            self.save_reduce(getattr, (obj.outer, obj.name))  # type: ignore[attr-defined]
        else:
            self._stream.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())


def as_dict(value: Any) -> Any:
    """A foreign kind of dict as a plain one. Anything else stays as it is."""
    return dict(value.pairs) if isinstance(value, Foreign) and value.pairs else value


def children(value: object) -> Iterable[tuple[Any, Any]]:
    """What lies inside a container or a foreign object. An object's attributes go by their names."""
    if isinstance(value, Foreign):
        parts = [*value.arguments, *value.items, *(value.state if isinstance(value.state, tuple) else [value.state])]
        named = [part.items() if isinstance(part, dict) else [(at, part)] for at, part in enumerate(parts)]
        return [*value.pairs, *(pair for pairs in named for pair in pairs)]
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
