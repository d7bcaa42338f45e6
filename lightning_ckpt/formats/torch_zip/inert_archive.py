"""A torch.save file as a tree of inert objects with `StoredTensor` tensors, read and written one tensor at a time."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from lightning_ckpt.formats import inert
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.file_layout import encode_file, stream_file
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.torch_zip.layout import ZipLayout, storage_key
from lightning_ckpt.shard import Box, Shape, Shard, StoredTensor, overlap
from lightning_ckpt.storage import StoragePath

_STORAGE_NAMES = torch.storage._dtype_to_storage_type_map()
_STORAGE_DTYPES = {name: dtype for dtype, name in _STORAGE_NAMES.items()}
_PIECE = 16 << 20


@dataclass(eq=False, kw_only=True)
class _Storage(StoredTensor):
    """As its bytes. Few stay in a state by themselves, such as those of torch's own quantized tensors."""

    record: str
    kind: Any  # its class
    count: int  # of that class's elements


class _Reference(NamedTuple):
    """To the storage of a tensor that is being written."""

    tensor: StoredTensor


@dataclass(frozen=True)
class _View:
    """A tensor in one of an archive's storages. Equal for tied tensors."""

    archive: CheckedZip
    storage: str
    dtype: torch.dtype
    offset: int
    shape: Shape
    stride: Shape
    conjugated: bool
    negated: bool

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        whole = Box((0,) * len(self.shape), self.shape)
        for shard, box in [(shard, box) for shard in shards if (box := overlap(shard.box, whole))]:
            first = self.offset + sum(map(math.prod, zip(box.offset, self.stride, strict=True)))
            count = 1 + sum((size - 1) * step for size, step in zip(box.shape, self.stride, strict=True))
            into, width = shard.within(box), self.dtype.itemsize
            is_direct = into.stride() == self.stride and into.is_contiguous() and not (self.conjugated or self.negated)
            values = into if is_direct else torch.empty(count, dtype=self.dtype)
            self.archive.read_record(f"data/{self.storage}", first * width, bytes_of(values))
            if not is_direct:
                values = values.as_strided(box.shape, self.stride)
                values = values.conj() if self.conjugated else values
                into.copy_(-values if self.negated else values)

    def close(self) -> None:
        pass


def read_archive(archive: CheckedZip, known: Mapping[str, Callable[..., object]]) -> Any:
    def tensor(
        storage: _Storage, offset: int, shape: Shape, stride: Shape, requires_grad: bool, *rest: Any
    ) -> StoredTensor:
        dtype = next((each for each in rest if isinstance(each, torch.dtype)), None)
        dtype = dtype or _STORAGE_DTYPES[storage.kind.name]
        flags = rest[-1] if len(rest) > 1 and isinstance(rest[-1], dict) else {}
        shape, stride = tuple(shape), tuple(stride)
        view = _View(archive, storage.record, dtype, offset, shape, stride, "conj" in flags, "neg" in flags)
        last = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        if min(offset, *shape, *stride, 0) < 0 or (0 not in shape and (last + 1) * dtype.itemsize > storage.nbytes):
            raise ValueError("a tensor lies outside its storage")
        order = torch.empty_like(torch.empty_strided(shape, stride, device="meta"))
        return StoredTensor(view, "", dtype, shape, None if order.is_contiguous() else order.stride(), requires_grad)

    def parameter(data: Any, requires_grad: bool, *_: object) -> Any:
        return replace(data, requires_grad=requires_grad, is_parameter=True) if isinstance(data, StoredTensor) else data

    def storage(identity: Any) -> _Storage:
        _, kind, record, _, count = identity
        shape = (archive.record_size(f"data/{record}"),)
        view = _View(archive, record, torch.uint8, 0, shape, (1,), False, False)
        return _Storage(view, "", torch.uint8, shape, record=record, kind=kind, count=count)

    functions: dict[str, Callable[..., object]] = {
        "torch._utils._rebuild_tensor_v2": tensor,
        "torch._utils._rebuild_tensor_v3": tensor,
        "torch._utils._rebuild_parameter": parameter,
        "torch._utils._rebuild_parameter_with_state": parameter,
    }
    archive.read_record("data.pkl", 0, memoryview(pickled := bytearray(archive.record_size("data.pkl"))))
    return inert.Unpickler(bytes(pickled), {**functions, **known}, storage).load()


def _pickled(state: object) -> tuple[ZipLayout, list[StoredTensor]]:
    storages: dict[object, tuple[str, StoredTensor]] = {}

    def reduce(value: Any) -> Any:
        if not isinstance(value, StoredTensor):
            return NotImplemented
        hooks: OrderedDict[int, object] = OrderedDict()
        if value.is_parameter:
            plain = replace(value, is_parameter=False, requires_grad=False)
            return torch._utils._rebuild_parameter, (plain, value.requires_grad, hooks)
        stride = value.stride or torch.empty(value.shape, device="meta").stride()
        arguments = _Reference(value), 0, value.shape, stride, value.requires_grad, hooks
        if value.dtype in _STORAGE_NAMES:
            return torch._utils._rebuild_tensor_v2, arguments
        return torch._utils._rebuild_tensor_v3, (*arguments, value.dtype)

    def identify(value: Any) -> object:
        if isinstance(value, _Storage):
            tensor: StoredTensor = value
            kind, count = value.kind, value.count
        elif not isinstance(value, _Reference):
            return None
        elif (tensor := value.tensor).dtype in _STORAGE_NAMES:
            kind, count = getattr(torch, _STORAGE_NAMES[tensor.dtype]), math.prod(tensor.shape)
        else:
            kind, count = torch.UntypedStorage, tensor.nbytes
        key, _ = storages.setdefault(tensor.identity, (storage_key(len(storages), tensor.key or "unnamed"), tensor))
        return "storage", kind, key, "cpu", count

    pickled = inert.Pickler(reduce, identify).dumps(state)
    file_layout = ZipLayout([(key, tensor.nbytes) for key, tensor in storages.values()])
    return file_layout.with_records([("data.pkl", pickled)]), [tensor for _, tensor in storages.values()]


def pieces_of(tensor: StoredTensor) -> Iterator[memoryview]:
    """Its memory, in the order of its strides. Each piece lasts until the next."""
    if tensor.nbytes:
        whole = tensor.whole(tensor.stride)
        data = bytes_of(whole.untyped_storage())
        yield from (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))


def write_archive(path: StoragePath, state: object) -> None:
    file_layout, tensors = _pickled(state)
    stream_file(path, file_layout, lambda position: pieces_of(tensors[position]))


def encode_archive(state: object) -> bytearray:
    """For a state that is small."""
    file_layout, tensors = _pickled(state)
    return encode_file(file_layout, lambda position: pieces_of(tensors[position]))
