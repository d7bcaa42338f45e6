"""Pickles a state without its tensors' bytes, and loads such a pickle around tensors that have been read already.

The result of that pickling is called the skeleton. In the file layout it is what `torch.save` would pickle: each tensor
refers to a storage in the same archive. In the shards layout each tensor is a call of `stored_tensor` with its key.

This module relies on private names of `torch.save`.
"""

import io
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import IO, Any, NamedTuple

import torch

from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.torch_zip.layout import ZipLayout, storage_key
from lightning_ckpt.shard import LazyTensor, ScatteredTensor

PROTOCOL = 2  # The pickle protocol that `weights_only` loads.
TINY = 16  # A storage of at most this many bytes, such as a score's, may stay in the skeleton.

# How the pickle of a dict starts.
_DICT_OPENING = pickle.PROTO + bytes([PROTOCOL]) + pickle.EMPTY_DICT
# Two opcodes with a slot number each, which copy an object from one slot of the unpickler's memo to another.
_COPY_MEMO = struct.Struct("<cIcI")
# The tensors that `stored_tensor` hands out, by key, while a skeleton is being loaded.
_loaded_tensors: ContextVar[Mapping[str, Any]] = ContextVar("loaded_tensors")
_is_pickling: ContextVar[bool] = ContextVar("is_pickling", default=False)


class Skeleton(NamedTuple):
    """A pickled state without the bytes of its tensors.

    Attributes:
        pickled: The pickle.
        storages: The (key, bytes) of the few storages that are kept with the pickle, and not staged.
    """

    pickled: bytes = b""
    storages: Sequence[tuple[str, bytes]] = ()

    def records(self) -> list[tuple[str, bytes]]:
        """Returns the (name, bytes) of the records that the skeleton takes up in a torch.save archive."""
        storage_records = [(f"data/{key}", data) for key, data in self.storages]
        return [*storage_records, ("data.pkl", self.pickled)]

    def archive(self) -> bytes:
        """Returns the skeleton as a whole torch.save file."""
        # An archive with no staged storages has an empty body, so its tail is all of it.
        tail, _ = ZipLayout([]).with_records(self.records()).seal([])
        return tail

    def replacing(self, old: str, new: str) -> "Skeleton":
        """Returns a copy in which the string `new` takes the place of the unique string `old`.

        The two may differ in length, since protocol 2 has no frames whose lengths would have to change.
        """
        return self._replace(pickled=self.pickled.replace(_pickled_string(old), _pickled_string(new)))


class _LazyStorage(NamedTuple):
    """Stands for the storage of a `LazyTensor`, which has no memory until it is staged."""

    values: LazyTensor


class _PlainStorage(NamedTuple):
    """Stands for a `TypedStorage`, which takes many times as long to make."""

    storage: torch.UntypedStorage
    dtype: torch.dtype


# The class that `torch.save` names for the storage of each common dtype.
_STORAGE_CLASSES = {
    torch.float32: torch.FloatStorage,
    torch.bfloat16: torch.BFloat16Storage,
    torch.float16: torch.HalfStorage,
    torch.int64: torch.LongStorage,
    torch.uint8: torch.ByteStorage,
}
_STORAGE_TYPES = frozenset((torch.UntypedStorage, _LazyStorage, _PlainStorage))
_COMMON_TYPES = frozenset((str, int, tuple, dict, torch.Tensor))  # Most objects in a large state have one of these.


class StatePickler(pickle.Pickler):
    """Pickles one state into a `Skeleton`. It runs on the training thread, while training waits.

    Pickling a tensor costs several Python calls, which adds up over thousands of tensors. A state can therefore be
    pickled in two parts. The head defines the tensors, and later saves can reuse it for as long as those stay where
    they are. The body only refers to them through the pickle's memo, which costs far less.

    Args:
        reduce: Takes this pickler and a tensor, and returns what to pickle in its place, as `__reduce__` would.
        keeps_storages: Whether the bytes of every storage that turns up are copied into the skeleton. Otherwise the
            storages are collected in `storages`, for the caller to stage.

    Attributes:
        storages: The storages that the caller must write, by their keys in the archive. Each is a uint8 tensor over
            the live memory, or a `LazyTensor`.
        name: The key of the tensor whose storage comes next. `reduce` may set it, so that the record is named after it.
        takes_tiny: Whether tiny tensors bypass `reduce` and stay in the skeleton. It is true while the body of a
            two-part pickle is being written.
    """

    def __init__(self, reduce: Callable[["StatePickler", Any], Any], keeps_storages: bool) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, protocol=PROTOCOL)
        self._reduce = reduce
        self._keeps_storages = keeps_storages
        self._storage_keys: dict[object, str] = {}  # By the storage's identity, so that a shared one is written once.
        self._kept_storages: list[tuple[str, bytes]] = []
        self.storages: dict[str, torch.Tensor] = {}
        self.name = "unnamed"
        self.takes_tiny = False

    def head(self, tensors: list[torch.Tensor]) -> bytes:
        """Returns pickle opcodes that define these tensors, and leave the nth of them in slot n of the memo."""
        definitions = self._dumps(tensors)[2:-1]  # Without the PROTO opcode and its version, and without STOP.
        memo = self.memo.copy()  # Maps an object's id to (its slot, the object).
        get, put = pickle.LONG_BINGET, pickle.LONG_BINPUT
        copies = [_COPY_MEMO.pack(get, memo[id(tensor)][0], put, slot) for slot, tensor in enumerate(tensors)]
        return definitions + b"".join(copies)

    def skeleton(self, state: Any, head: bytes = b"", tensors: Sequence[torch.Tensor] = ()) -> Skeleton:
        """Pickles the state.

        Args:
            state: What to pickle. With a head, it must be a plain dict whose first key is a string.
            head: What `head` returned for `tensors`, in this save or in an earlier one.
            tensors: The tensors that the head defines, in the same order.
        """
        # With this memo, the pickler treats the nth tensor as already pickled into slot n, and writes only a reference
        # to it.
        self.memo = dict(zip(map(id, tensors), enumerate(tensors), strict=True))
        self.takes_tiny = bool(head)
        pickled = self._dumps(state)
        if head:
            # The head must run first, and must leave no trace in the loaded state. So what it builds becomes the value
            # of the state's first key, which the body then overwrites.
            first_key = _pickled_string(next(iter(state)))
            head_item = (first_key, pickle.MARK, head, pickle.TUPLE, pickle.SETITEM)
            pickled = b"".join((_DICT_OPENING, *head_item, pickled.removeprefix(_DICT_OPENING)))
        return Skeleton(pickled, self._kept_storages)

    def _dumps(self, value: object) -> bytes:
        self._stream.seek(0)
        self._stream.truncate()
        token = _is_pickling.set(True)
        try:
            self.dump(value)
        finally:
            _is_pickling.reset(token)
        return self._stream.getvalue()

    def reducer_override(self, obj: object) -> Any:
        """Hands tensors to `reduce`. The base class calls this for each new object that is not of a built-in type."""
        if isinstance(obj, torch.Tensor | ScatteredTensor) and not (self.takes_tiny and is_tiny(obj)):
            return self._reduce(self, obj)
        return NotImplemented

    def persistent_id(self, obj: object) -> object:
        """Collects a storage, and returns the reference that `torch.save` would write for it.

        The base class calls this for every object. It returns None except for storages, and pickling goes on as usual.
        """
        if type(obj) in _COMMON_TYPES or not (type(obj) in _STORAGE_TYPES or isinstance(obj, torch.TypedStorage)):
            return None
        if isinstance(obj, _LazyStorage):
            values = obj.values
            new_key = storage_key(len(self._storage_keys), self.name)
            key = self._storage_keys.setdefault((values.source, values.shape), new_key)
            self.storages[key] = values
            return "storage", torch.FloatStorage, key, "cpu", values.numel()

        storage: Any
        storage_class: type
        if isinstance(obj, _PlainStorage):
            storage, dtype = obj
            storage_class = _STORAGE_CLASSES[dtype]
        elif isinstance(obj, torch.TypedStorage):
            storage, dtype = obj._untyped_storage, obj.dtype
            storage_class = getattr(torch, obj._pickle_storage_type())
        else:
            storage, dtype = obj, torch.uint8
            storage_class = torch.UntypedStorage
        stays_in_skeleton = self._keeps_storages or (self.takes_tiny and storage.nbytes() <= TINY)
        # The dtype is part of the identity, because torch.load gives all the tensors of one record the same dtype.
        identity = (storage._cdata, dtype, stays_in_skeleton)
        if identity not in self._storage_keys:
            data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            if stays_in_skeleton:
                key = f"small{len(self._kept_storages)}"
                on_cpu = data.cpu()
                self._kept_storages.append((key, bytes(bytes_of(on_cpu)) if len(on_cpu) else b""))
            else:
                key = storage_key(len(self._storage_keys), self.name)
                self.storages[key] = data
            self._storage_keys[identity] = key
        self.name = "unnamed"
        count = storage.nbytes() // dtype.itemsize
        return "storage", storage_class, self._storage_keys[identity], torch.serialization.location_tag(storage), count


def is_pickling_a_checkpoint() -> bool:
    """Returns whether this thread is within a `StatePickler`. An object's `__reduce__` may ask, to leave things out."""
    return _is_pickling.get()


def is_tiny(tensor: Any) -> bool:
    """Returns whether this is a plain dense tensor whose whole storage has at most `TINY` bytes."""
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.untyped_storage().nbytes() <= TINY


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """Returns the `__reduce__` value that `torch.save` would use for a tensor.

    For an ordinary dense tensor, this takes a third of the time that torch's code takes.
    """
    is_ordinary = (
        type(tensor) is torch.Tensor
        and tensor.dtype in _STORAGE_CLASSES
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_neg() or vars(tensor))
        and not any(getattr(tensor, "names", ()))  # Torch refuses to save named dimensions.
    )
    if not is_ordinary:
        return tensor.__reduce_ex__(PROTOCOL)
    storage, requires_grad = _PlainStorage(tensor.untyped_storage(), tensor.dtype), False
    hooks: OrderedDict[int, object] = OrderedDict()
    arguments = storage, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), requires_grad, hooks
    return torch._utils._rebuild_tensor_v2, arguments


def reduce_lazy(values: LazyTensor) -> Any:
    """Returns a `__reduce__` value that pickles a `LazyTensor` as a float32 tensor, without computing its values."""
    storage_offset, requires_grad = 0, False
    hooks: OrderedDict[int, object] = OrderedDict()
    arguments = _LazyStorage(values), storage_offset, tuple(values.shape), values.stride(), requires_grad, hooks
    return torch._utils._rebuild_tensor_v2, arguments


def reduce_to_key(tensor: object, key: str) -> Any:
    """Returns a `__reduce__` value that pickles a tensor as a call of `stored_tensor` with this key."""
    return stored_tensor, (key, getattr(tensor, "requires_grad", False), isinstance(tensor, torch.nn.Parameter))


def _pickled_string(text: str) -> bytes:
    """Returns the opcode, the length and the bytes with which protocol 2 stores a string."""
    encoded = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded


def stored_tensor(key: str, requires_grad: bool, is_parameter: bool) -> Any:
    """Returns the tensor with this key from among those given to `filled`. A skeleton calls this as it is unpickled.

    Saved checkpoints name this function, so its module, its name and its arguments must never change.
    """
    tensors = _loaded_tensors.get(None)
    if tensors is None:
        raise CheckpointError("A skeleton holds no tensors. Pass the checkpoint's directory to lightning_ckpt.load.")
    if key not in tensors:
        raise CorruptCheckpointError(f"The checkpoint is damaged: its index lacks {key!r}, which its skeleton holds.")
    tensor = tensors[key]
    if not isinstance(tensor, torch.Tensor):  # Such as a StoredTensor, which is read later.
        return tensor
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.detach().requires_grad_() if requires_grad else tensor


# This is safe under `weights_only`, since the function can only hand out tensors that have been read already.
torch.serialization.add_safe_globals([stored_tensor])


@contextmanager
def as_stream(state: object) -> Iterator[IO[bytes]]:
    """Yields a stream for which `torch.load` returns this same state object, without copying anything.

    It is for code that insists on calling `torch.load` itself. The stream holds the skeleton of a single tensor, and
    `stored_tensor` returns the whole state in place of that tensor.
    """
    pickler = StatePickler(lambda _, tensor: reduce_to_key(tensor, ""), keeps_storages=True)
    skeleton = pickler.skeleton(torch.empty(0))
    with filled({"": state}):
        yield io.BytesIO(skeleton.archive())


def as_if_saved_on_cpu(map_location: Any) -> Any:
    """Returns a `map_location` that treats every tensor as if it had been saved on the CPU.

    The indexed tensors of a shard directory record no device. But the few tensors in its skeleton or in an overlay,
    such as ModelCheckpoint's scores, name the GPU that they came from, and the loading host may not have that GPU.
    """
    if callable(map_location):

        def relocate(storage: torch.UntypedStorage, _location: str) -> Any:
            moved = map_location(storage, "cpu")
            return storage if moved is None else moved

        return relocate
    device = map_location.get("cpu") if isinstance(map_location, dict) else map_location
    return "cpu" if device is None else device


def refused_by_default(skeleton: Skeleton) -> list[str]:
    """Returns the names in a skeleton that `weights_only` would refuse, or torch's complaint if it cannot list them."""
    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(skeleton.archive()))
    except pickle.UnpicklingError as error:
        return [str(error)]


@contextmanager
def filled(tensors: Mapping[str, Any]) -> Iterator[None]:
    """Supplies these tensors, by key, to any skeleton of the shards layout that this thread loads in the block."""
    token = _loaded_tensors.set(tensors)
    try:
        yield
    finally:
        _loaded_tensors.reset(token)
