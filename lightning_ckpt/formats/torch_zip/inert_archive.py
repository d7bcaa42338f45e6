"""Reads and writes a torch.save file with only one tensor in memory at a time, and without the classes that it names.

In the state, each tensor is a `StoredTensor`, whose values stay on disk until someone asks for them. Each object of
another class is a stand-in from `formats.inert`.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lightning_ckpt.formats import inert
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.file_layout import encode_file, stream_file
from lightning_ckpt.formats.limits import checked_shape
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.torch_zip.layout import ZipLayout, storage_key
from lightning_ckpt.shard import Box, Shape, Shard, StoredTensor, overlap
from lightning_ckpt.storage import StoragePath

# The names of the typed storage classes, such as "FloatStorage", by dtype. Newer dtypes, such as FP8, have none.
_STORAGE_NAMES = torch.storage._dtype_to_storage_type_map()
_STORAGE_DTYPES = {name: dtype for dtype, name in _STORAGE_NAMES.items()}
_PIECE_SIZE = 16 << 20


@dataclass(eq=False, kw_only=True)
class _Storage(StoredTensor):
    """One of an archive's storages, as a tensor of its bytes.

    Most storages only serve to rebuild a tensor. A few stay in the state, such as the storages of torch's built-in
    quantized tensors.

    Attributes:
        record: Its key in the archive.
        storage_class: The stand-in for its class, such as `torch.FloatStorage`.
        count: How many elements of that class it has.
    """

    record: str
    storage_class: Any
    count: int


class _StorageOf(NamedTuple):
    """Stands for the storage of a tensor that is being pickled."""

    tensor: StoredTensor


@dataclass(frozen=True)
class _View:
    """The `Source` of a tensor that lies in one of an archive's storages. Tied tensors have equal views.

    Attributes:
        archive: The open archive.
        storage: The storage's key in the archive.
        dtype: The tensor's dtype.
        offset: Where in the storage the tensor starts, counted in values.
        shape: The tensor's shape.
        stride: The tensor's stride in the storage.
        conjugated: Whether the tensor is a lazy complex conjugate of the stored values.
        negated: Whether the tensor is a lazy negation of the stored values.
    """

    archive: CheckedZip
    storage: str
    dtype: torch.dtype
    offset: int
    shape: Shape
    stride: Shape
    conjugated: bool = False
    negated: bool = False

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills these shards, as far as they lie inside the tensor. A view is one tensor, so the key is unused."""
        whole = Box((0,) * len(self.shape), self.shape)
        for shard in shards:
            box = overlap(shard.box, whole)
            if box is not None:
                self._read_box(box, shard.within(box))

    def _read_box(self, box: Box, into: torch.Tensor) -> None:
        record = f"data/{self.storage}"
        first_value = self.offset + sum(index * step for index, step in zip(box.offset, self.stride, strict=True))
        start = first_value * self.dtype.itemsize
        is_alike = into.is_cpu and into.dtype == self.dtype and into.stride() == self.stride
        if is_alike and into.is_contiguous() and not (self.conjugated or self.negated):
            self.archive.read_record(record, start, bytes_of(into))
            return
        # The bytes from the box's first value to its last are read into scratch memory, and the box is copied out of
        # that.
        count = 1 + sum((size - 1) * step for size, step in zip(box.shape, self.stride, strict=True))
        scratch = torch.empty(count, dtype=self.dtype, device="cpu")
        self.archive.read_record(record, start, bytes_of(scratch))
        values = scratch.as_strided(box.shape, self.stride)
        if self.conjugated:
            values = values.conj()
        if self.negated:
            values = -values
        into.copy_(values)

    def close(self) -> None:
        """Does nothing, since whoever opened the archive closes it."""


def read_archive(archive: CheckedZip, known: Mapping[str, Callable[..., object]]) -> Any:
    """Unpickles an archive's state without reading its tensors, and without importing or running what it names.

    Args:
        archive: The archive, which must stay open for as long as the tensors may be read.
        known: What to call in place of further functions that the pickle names, by their full names.
    """

    def rebuild_tensor(
        storage: _Storage, offset: int, shape: Shape, stride: Shape, requires_grad: bool, *rest: Any
    ) -> StoredTensor:
        # The rest is the backward hooks, then the dtype in version 3 only, and then a dict of flags if any is set.
        dtype = next((argument for argument in rest if isinstance(argument, torch.dtype)), None)
        if dtype is None:
            dtype = _STORAGE_DTYPES[storage.storage_class.name]
        flags = rest[-1] if len(rest) > 1 and isinstance(rest[-1], dict) else {}
        shape, stride = checked_shape(shape), tuple(stride)
        view = _View(
            archive, storage.record, dtype, offset, shape, stride, conjugated="conj" in flags, negated="neg" in flags
        )
        last_value = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        has_negative = min(offset, *shape, *stride, 0) < 0
        if has_negative or (0 not in shape and (last_value + 1) * dtype.itemsize > storage.nbytes):
            raise ValueError("a tensor lies outside its storage")
        return StoredTensor(view, "", dtype, shape, stride=_dense_stride(shape, stride), requires_grad=requires_grad)

    def rebuild_parameter(data: Any, requires_grad: bool, *_: object) -> Any:
        if not isinstance(data, StoredTensor):
            return data
        return replace(data, requires_grad=requires_grad, is_parameter=True)

    def load_storage(persistent_id: Any) -> _Storage:
        _tag, storage_class, record, _device, count = persistent_id
        shape = (archive.records[f"data/{record}"].size,)
        view = _View(archive, record, torch.uint8, offset=0, shape=shape, stride=(1,))
        return _Storage(view, "", torch.uint8, shape, record=record, storage_class=storage_class, count=count)

    functions: dict[str, Callable[..., object]] = {
        "torch._utils._rebuild_tensor_v2": rebuild_tensor,
        "torch._utils._rebuild_tensor_v3": rebuild_tensor,
        "torch._utils._rebuild_parameter": rebuild_parameter,
        "torch._utils._rebuild_parameter_with_state": rebuild_parameter,
    }
    return inert.Unpickler(archive.content_of("data.pkl"), {**functions, **known}, load_storage).load()


def record_of(tensor: StoredTensor) -> tuple[str, bool]:
    """Returns the record of a tensor from `read_archive`, and whether the tensor lies row-major at its start.

    More bytes may follow the tensor, such as the padding of a tensor that was gathered from uneven shards.
    """
    view = tensor.source
    assert isinstance(view, _View)
    is_plain = not (view.offset or view.conjugated or view.negated)
    return f"data/{view.storage}", is_plain and _is_row_major(view.shape, view.stride)


@lru_cache(maxsize=1024)
def _is_row_major(shape: Shape, stride: Shape) -> bool:
    return torch.empty_strided(shape, stride, device="meta").is_contiguous()


@lru_cache(maxsize=1024)
def _dense_stride(shape: Shape, stride: Shape) -> Shape | None:
    """Returns a stride with the same memory order, such as channels-last, but no gaps. Row-major gives None."""
    dense = torch.empty_like(torch.empty_strided(shape, stride, device="meta"))
    return None if dense.is_contiguous() else dense.stride()


def _reduce_tensor(value: Any) -> Any:
    """Returns the `__reduce__` value that `torch.save` would use for a `StoredTensor`, with a storage to itself."""
    if not isinstance(value, StoredTensor):
        return NotImplemented
    hooks: OrderedDict[int, object] = OrderedDict()
    if value.is_parameter:
        plain = replace(value, is_parameter=False, requires_grad=False)
        return torch._utils._rebuild_parameter, (plain, value.requires_grad, hooks)
    stride = value.stride or torch.empty(value.shape, device="meta").stride()
    storage_offset = 0
    arguments = _StorageOf(value), storage_offset, value.shape, stride, value.requires_grad, hooks
    if value.dtype in _STORAGE_NAMES:
        return torch._utils._rebuild_tensor_v2, arguments
    return torch._utils._rebuild_tensor_v3, (*arguments, value.dtype)


def _lay_out(state: object) -> tuple[ZipLayout, list[StoredTensor]]:
    """Pickles a state, and returns the layout of its archive and the tensor that fills each storage."""
    # The (storage key, tensor) pairs, by the tensor's identity, so that tied tensors share a storage.
    storages: dict[object, tuple[str, StoredTensor]] = {}

    def persistent_id(value: Any) -> object:
        tensor: StoredTensor
        if isinstance(value, _Storage):
            tensor = value
            storage_class, count = value.storage_class, value.count
        elif isinstance(value, _StorageOf):
            tensor = value.tensor
            if tensor.dtype in _STORAGE_NAMES:
                storage_class, count = getattr(torch, _STORAGE_NAMES[tensor.dtype]), math.prod(tensor.shape)
            else:
                storage_class, count = torch.UntypedStorage, tensor.nbytes
        else:
            return None
        new_key = storage_key(len(storages), tensor.key or "unnamed")
        key, _ = storages.setdefault(tensor.identity, (new_key, tensor))
        return "storage", storage_class, key, "cpu", count

    pickled = inert.Pickler(_reduce_tensor, persistent_id).dumps(state)
    file_layout = ZipLayout([(key, tensor.nbytes) for key, tensor in storages.values()])
    tensors = [tensor for _, tensor in storages.values()]
    return file_layout.with_records([("data.pkl", pickled)]), tensors


def pieces_of(tensor: StoredTensor) -> Iterator[memoryview]:
    """Reads a whole tensor, and yields its bytes in the memory order that its stride gives.

    A piece is valid only until the next one is asked for.
    """
    if not tensor.nbytes:
        return
    whole = tensor.whole(tensor.stride)  # The variable keeps the memory alive, which `bytes_of` does not.
    data = bytes_of(whole.untyped_storage())
    for start in range(0, len(data), _PIECE_SIZE):
        yield data[start : start + _PIECE_SIZE]


def write_archive(path: StoragePath, state: object) -> None:
    """Writes a state of the kind that `read_archive` returns as a torch.save file, one tensor at a time."""
    file_layout, tensors = _lay_out(state)
    stream_file(path, file_layout, lambda position: pieces_of(tensors[position]))


def encode_archive(state: object) -> bytearray:
    """Returns the bytes that `write_archive` would write. It is meant for small states."""
    file_layout, tensors = _lay_out(state)
    return encode_file(file_layout, lambda position: pieces_of(tensors[position]))
