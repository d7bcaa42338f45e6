"""Pickling a state without its tensors' bytes. This is the only module that uses private names of torch's storages."""

import io
import pickle
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import IO, Any

import torch

from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError
from lightning_ckpt.formats.zip_writer import storage_key
from lightning_ckpt.shard import Lazy, Scattered

_PROTOCOL = 2  # the only one that weights_only loads
_loaded_tensors: ContextVar[Mapping[str, Any]] = ContextVar("loaded_tensors")


def pickle_for_file(
    state: object, name_of: Callable[[torch.Tensor], str | None], simplify: Callable[[torch.Tensor, str], torch.Tensor]
) -> tuple[bytes, dict[str, torch.Tensor]]:
    """torch.save's data.pkl, and the bytes of each storage by its key. `simplify` picks what a tensor is saved as."""
    stream = io.BytesIO()
    pickler = _FilePickler(stream, name_of, simplify)
    pickler.dump(state)
    return stream.getvalue(), pickler.storages


class _LazyStorage:
    def __init__(self, values: Lazy) -> None:
        self.values = values


class _FilePickler(pickle.Pickler):
    def __init__(
        self,
        stream: IO[bytes],
        name_of: Callable[[torch.Tensor], str | None],
        simplify: Callable[[torch.Tensor, str], torch.Tensor],
    ) -> None:
        super().__init__(stream, protocol=_PROTOCOL)
        self._name_of, self._simplify = name_of, simplify
        self._name = "unnamed"  # of the tensor whose storage comes next
        self._keys: dict[object, str] = {}
        self.storages: dict[str, torch.Tensor] = {}

    def reducer_override(self, obj: object) -> Any:
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        self._name = self._name_of(obj) or self._name
        if isinstance(obj, Lazy):
            return torch._utils._rebuild_tensor_v2, (
                _LazyStorage(obj),
                0,
                tuple(obj.shape),
                obj.stride(),
                False,
                OrderedDict(),
            )
        return self._simplify(obj, self._name).__reduce_ex__(_PROTOCOL)

    def persistent_id(self, obj: object) -> object:
        if isinstance(obj, torch.TypedStorage):
            storage, dtype, kind = obj._untyped_storage, obj.dtype, getattr(torch, obj._pickle_storage_type())
        elif isinstance(obj, torch.UntypedStorage):
            storage, dtype, kind = obj, torch.uint8, torch.UntypedStorage
        elif isinstance(obj, _LazyStorage):
            own = self._keys.setdefault((obj.values.source, obj.values.shape), storage_key(len(self._keys), self._name))
            self.storages[own] = obj.values
            return "storage", torch.FloatStorage, own, "cpu", obj.values.numel()
        else:
            return None
        key = self._keys.get((storage._cdata, dtype))
        if key is None:
            key = self._keys[storage._cdata, dtype] = storage_key(len(self._keys), self._name)
            self.storages[key] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._name = "unnamed"
        return "storage", kind, key, torch.serialization.location_tag(storage), storage.nbytes() // dtype.itemsize


def pickle_for_shards(state: object, take: Callable[[torch.Tensor | Scattered], str | None]) -> bytes:
    """A torch.save file in which each tensor that `take` gives a key is only that key."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, obj: object) -> Any:
            if isinstance(obj, torch.Tensor | Scattered) and (key := take(obj)) is not None:
                return stored_tensor, (key, getattr(obj, "requires_grad", False), isinstance(obj, torch.nn.Parameter))
            return NotImplemented

    module = types.ModuleType("pickle")
    vars(module)["Pickler"] = Pickler
    stream = io.BytesIO()
    torch.save(state, stream, pickle_module=module, pickle_protocol=_PROTOCOL)
    return stream.getvalue()


def stored_tensor(key: str, requires_grad: bool, is_parameter: bool) -> Any:
    """What a skeleton calls for each tensor. Its module, name and arguments are part of the format."""
    tensors = _loaded_tensors.get(None)
    if tensors is None:
        raise CheckpointError("A skeleton holds no tensors. Pass the checkpoint's directory to lightning_ckpt.load.")
    if key not in tensors:
        raise CorruptCheckpointError(f"The checkpoint is damaged: its index lacks {key!r}, which its skeleton holds.")
    if not isinstance(tensors[key], torch.Tensor):
        return tensors[key]
    if is_parameter:
        return torch.nn.Parameter(tensors[key], requires_grad)
    return tensors[key].detach().requires_grad_() if requires_grad else tensors[key]


torch.serialization.add_safe_globals([stored_tensor])  # it can only hand out tensors that were read already


def as_stream(state: object) -> AbstractContextManager[IO[bytes]]:
    """A stream that torch.load turns into this very state."""
    return filled(pickle_for_shards(Scattered(torch.uint8, (), []), lambda _: ""), {"": state})


def refused_by_default(archive: bytes) -> list[str]:
    """What `weights_only` would refuse in a torch.save file."""
    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(archive))
    except pickle.UnpicklingError as error:
        return [str(error)]


@contextmanager
def filled(skeleton: bytes, tensors: Mapping[str, Any]) -> Iterator[IO[bytes]]:
    """Yield a stream that torch.load turns into the whole state, under its own rules for `weights_only`."""
    token = _loaded_tensors.set(tensors)
    try:
        yield io.BytesIO(skeleton)
    finally:
        _loaded_tensors.reset(token)
