"""Unpickles a state that holds only dense tensors and built-in values, several times as fast as torch does.

Torch's `weights_only` unpickler is written in Python, and rebuilds each tensor through a dozen calls. This module uses
the standard C unpickler, and lets the pickle name only the few things below. `weights_only` allows all of them, so the
result is the same under any setting of that option.

A pickle can set attributes on anything that it can name. So it is given only immutable types, and functions and objects
that are created for this one load.
"""

import codecs
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lightning_ckpt.formats.limits import check_opcodes
from lightning_ckpt.formats.skeleton import PROTOCOL, stored_tensor

_CONSTANTS: dict[tuple[str, str], object] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("__builtin__", "set"): set,
    ("torch", "Size"): torch.Size,
    ("torch", "device"): torch.device,
    **{("torch", name): dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)},
}
_FUNCTIONS: dict[tuple[str, str], Callable[..., object]] = {
    ("_codecs", "encode"): codecs.encode,  # Protocol 2 stores bytes with it.
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
    (stored_tensor.__module__, stored_tensor.__name__): stored_tensor,
}
_STORAGE_DTYPES = {
    **{("torch", name): dtype for dtype, name in torch.storage._dtype_to_storage_type_map().items()},
    ("torch.storage", "UntypedStorage"): torch.uint8,
}


class NotPlainError(Exception):
    """The pickle cannot be loaded here. The caller passes it to torch, which loads or refuses it."""


class _StorageClass:
    """Stands for a class such as `torch.FloatStorage`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype


class _TensorBuilder:
    """Builds tensors over storages that have been read already, and notes whether the pickle wants anything else."""

    def __init__(self, storages: Mapping[str, torch.UntypedStorage]) -> None:
        self._storages = storages
        self._unused_storages = 0
        self._unused_classes: set[_StorageClass] = set()

    @property
    def has_built_only_tensors(self) -> bool:
        """Whether every storage and storage class was used to build a tensor, so that none is left in the state."""
        return not (self._unused_storages or self._unused_classes)

    def find(self, name: tuple[str, str]) -> object:
        """Returns what a pickle gets for a (module, name)."""
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _STORAGE_DTYPES:
            self._unused_classes.add(storage_class := _StorageClass(_STORAGE_DTYPES[name]))
            return storage_class
        own = {("torch._utils", "_rebuild_tensor_v2"): self._tensor, ("torch._utils", "_rebuild_tensor_v3"): self._v3}
        function: Any = {**_FUNCTIONS, **own}[name]
        return lambda *arguments: function(*arguments)

    def storage(self, persistent_id: Any) -> tuple[torch.UntypedStorage, torch.dtype]:
        """Returns the storage that a pickle refers to, and its dtype."""
        tag, storage_class, key, _device, count = persistent_id
        storage, dtype = self._storages["data/" + key], storage_class.dtype
        if tag != "storage" or storage.nbytes() != count * dtype.itemsize:
            raise NotPlainError
        self._unused_storages += 1
        self._unused_classes.discard(storage_class)
        return storage, dtype

    def _tensor(self, typed: Any, offset: int, shape: Any, stride: Any, requires_grad: bool, hooks: object) -> object:
        storage, dtype = typed
        self._unused_storages -= 1
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, stride)
        return tensor.requires_grad_() if requires_grad else tensor

    def _v3(self, typed: Any, offset: int, shape: Any, stride: Any, grad: bool, hooks: object, dtype: Any) -> object:
        return self._tensor((typed[0], dtype), offset, shape, stride, grad, hooks)


def load_plain(pickled: bytes, storages: Mapping[str, torch.UntypedStorage]) -> Any:
    """Returns the state with its tensors over these CPU storages, which are given by the names of their records.

    Raises:
        NotPlainError: The pickle needs anything else, or loading it has failed. Nothing has been imported, and none of
            the user's code has run.
    """
    if not pickled.startswith(pickle.PROTO + bytes([PROTOCOL])):
        raise NotPlainError
    builder = _TensorBuilder(storages)
    try:
        check_opcodes(pickled)
        state = _Unpickler(pickled, builder).load()
    except Exception as error:
        raise NotPlainError from error
    if not builder.has_built_only_tensors:
        raise NotPlainError
    return state


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, builder: _TensorBuilder) -> None:
        self._builder = builder
        # With a stream that it can peek into, the unpickler reads ahead, and does not call it for every opcode.
        super().__init__(io.BufferedReader(io.BytesIO(pickled), 1 << 20), encoding="utf-8")

    def find_class(self, module: str, name: str) -> Any:
        return self._builder.find((module, name))

    def persistent_load(self, persistent_id: Any) -> Any:
        return self._builder.storage(persistent_id)
