"""Pickling a state without its tensors' bytes. This is the only module that uses private names of torch.save."""

import io
import os
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import IO, Any, NamedTuple

import torch

from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.torch_zip.layout import ZipLayout, storage_key
from lightning_ckpt.shard import LazyTensor, ScatteredTensor

PROTOCOL = 2  # the only one that weights_only loads
TINY = 16  # bytes. A storage of at most this size, such as a score's, may stay in the skeleton
_OPENING = pickle.PROTO + bytes([PROTOCOL]) + pickle.EMPTY_DICT
_MOVE_MEMO = struct.Struct("<cIcI")
_loaded_tensors: ContextVar[Mapping[str, Any]] = ContextVar("loaded_tensors")


class Skeleton(NamedTuple):
    pickled: bytes = b""
    storages: Sequence[tuple[str, bytes]] = ()

    def records(self) -> list[tuple[str, bytes]]:
        return [*((f"data/{key}", data) for key, data in self.storages), ("data.pkl", self.pickled)]

    def archive(self) -> bytes:
        """As a torch.save file."""
        return ZipLayout([]).with_records(self.records()).seal([])[0]

    def replacing(self, old: str, new: str) -> "Skeleton":
        """With another text in place of a unique one. This protocol has no frames whose lengths would change."""
        return self._replace(pickled=self.pickled.replace(_text(old), _text(new)))


class _LazyStorage(NamedTuple):
    values: LazyTensor


class StatePickler(pickle.Pickler):
    """`reduce` says what a tensor is pickled as. The storages that turn up go in `storages`, or else in the skeleton.

    A state is pickled in two parts. The head defines its tensors, and holds for as long as they stay where they are.
    The body only refers to them, and so costs no Python call for each.
    """

    def __init__(self, reduce: Callable[["StatePickler", Any], Any], keeps_storages: bool) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, protocol=PROTOCOL)
        self._reduce, self._keeps_storages = reduce, keeps_storages
        self._keys: dict[object, str] = {}
        self._in_skeleton: list[tuple[str, bytes]] = []
        self.storages: dict[str, torch.Tensor] = {}  # as bytes, by key
        self.name = "unnamed"  # of the tensor whose storage comes next
        self.takes_tiny = False

    def head(self, tensors: list[torch.Tensor]) -> bytes:
        listing, slots = self._dumped(tensors)[2:-1], self.memo.copy()
        get, put = pickle.LONG_BINGET, pickle.LONG_BINPUT
        return listing + b"".join(_MOVE_MEMO.pack(get, slots[id(t)][0], put, slot) for slot, t in enumerate(tensors))

    def skeleton(self, state: Any, head: bytes = b"", tensors: Sequence[torch.Tensor] = ()) -> Skeleton:
        self.memo = dict(zip(map(id, tensors), enumerate(tensors), strict=True))
        self.takes_tiny = bool(head)
        body = self._dumped(state)
        if head:  # it is the first value of the state's first key, which the body then overwrites
            entry = _text(next(iter(state))), pickle.MARK, head, pickle.TUPLE, pickle.SETITEM
            body = b"".join((_OPENING, *entry, body.removeprefix(_OPENING)))
        return Skeleton(body, self._in_skeleton)

    def _dumped(self, value: object) -> bytes:
        self._stream.seek(0)
        self._stream.truncate()
        self.dump(value)
        return self._stream.getvalue()

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, torch.Tensor | ScatteredTensor) and not (self.takes_tiny and is_tiny(obj)):
            return self._reduce(self, obj)
        return NotImplemented

    def persistent_id(self, obj: object) -> object:
        if type(obj) not in _STORAGES and not isinstance(obj, torch.TypedStorage):
            return None
        if isinstance(obj, _LazyStorage):
            key = self._keys.setdefault((obj.values.source, obj.values.shape), storage_key(len(self._keys), self.name))
            self.storages[key] = obj.values
            return "storage", torch.FloatStorage, key, "cpu", obj.values.numel()
        storage: Any = obj
        dtype, kind = torch.uint8, torch.UntypedStorage
        if isinstance(obj, torch.TypedStorage):
            storage, dtype, kind = obj._untyped_storage, obj.dtype, getattr(torch, obj._pickle_storage_type())
        stays = self._keeps_storages or (self.takes_tiny and storage.nbytes() <= TINY)
        if (identity := (storage._cdata, dtype, stays)) not in self._keys:
            data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            if stays:
                key, copy = f"small{len(self._in_skeleton)}", data.cpu()
                self._in_skeleton.append((key, bytes(bytes_of(copy)) if len(copy) else b""))
            else:
                self.storages[key := storage_key(len(self._keys), self.name)] = data
            self._keys[identity] = key
        self.name, size = "unnamed", storage.nbytes() // dtype.itemsize
        return "storage", kind, self._keys[identity], torch.serialization.location_tag(storage), size


_STORAGES = frozenset((torch.UntypedStorage, _LazyStorage))


def is_tiny(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.untyped_storage().nbytes() <= TINY


def reduce_lazy(values: LazyTensor) -> Any:
    hooks: OrderedDict[int, object] = OrderedDict()
    arguments = _LazyStorage(values), 0, tuple(values.shape), values.stride(), False, hooks
    return torch._utils._rebuild_tensor_v2, arguments


def reduce_to_key(tensor: object, key: str) -> Any:
    return stored_tensor, (key, getattr(tensor, "requires_grad", False), isinstance(tensor, torch.nn.Parameter))


def _text(text: str) -> bytes:
    encoded = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded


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
    pickler = StatePickler(lambda _, tensor: reduce_to_key(tensor, ""), keeps_storages=True)
    return filled(pickler.skeleton(torch.empty(0)).archive(), {"": state})


class _ReadAlready:
    """Stands for the mapped file of which torch.load(mmap=True) would take slices."""

    def __init__(self, storages: Mapping[tuple[int, int], torch.UntypedStorage]) -> None:
        self._storages = storages

    def __getitem__(self, span: slice) -> torch.UntypedStorage:
        return self._storages[span.start, span.stop - span.start]


def load_around(
    stream: IO[bytes], storages: Mapping[tuple[int, int], torch.UntypedStorage], weights_only: bool | None
) -> Any:
    """torch.load onto the CPU, of a file whose storages have been read."""
    overridden = any(name.startswith("TORCH_FORCE_") for name in os.environ)
    if not overridden:
        unpickler: Any = pickle if weights_only is False else torch._weights_only_unpickler
        with suppress(pickle.UnpicklingError, KeyError):  # torch.load has the better words for it
            stream.seek(0)
            archive: Any = torch.PyTorchFileReader(stream)
            return torch.serialization._load(
                archive, "cpu", unpickler, overall_storage=_ReadAlready(storages), encoding="utf-8"
            )
    stream.seek(0)
    return torch.load(stream, map_location="cpu", weights_only=weights_only, mmap=False)


def refused_by_default(skeleton: Skeleton) -> list[str]:
    """What `weights_only` would refuse in it."""
    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(skeleton.archive()))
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
