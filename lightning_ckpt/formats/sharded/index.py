"""Encodes and decodes index.jsonl, which lists every tensor of a shard directory and which rank stored which box of it.

docs/format.md describes its fields.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from lightning_ckpt.formats.keys import WEIGHTS_PREFIX, display_name
from lightning_ckpt.formats.limits import MAX_COUNT, checked_shape
from lightning_ckpt.shard import Box, Shape, TensorInfo

# The dtypes that an index may name. A tensor of one of torch's quantized dtypes is more than its bytes, so it is never
# indexed.
_DTYPES = {
    name: dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and "qint" not in name and "quint" not in name
}
_STEP_TYPES = frozenset((str, int))


class StoredBox(NamedTuple):
    """A box of a tensor, and the rank whose files hold it."""

    rank: int
    box: Box


class Entry(NamedTuple):
    """One line of the index.

    Attributes:
        info: Describes the whole tensor.
        stored: The boxes that cover the tensor exactly once. The list is empty for an empty tensor, and for a tensor
            that is tied to another. Several entries may share one list.
    """

    info: TensorInfo
    stored: list[StoredBox]

    def locations(self) -> Iterator[tuple[str, str]]:
        """Yields the (file, name in that file) of each stored box, in the order of `stored`."""
        boxes_so_far: Counter[int] = Counter()
        for rank, _ in self.stored:
            yield location(self.info.key, rank, boxes_so_far[rank])
            boxes_so_far[rank] += 1


def location(key: str, rank: int, nth: int) -> tuple[str, str]:
    """Returns the (file, name in that file) of the nth box that a rank stores of a tensor, counting from 0."""
    part = "weights" if key.startswith(WEIGHTS_PREFIX) else "state"
    suffix = f"#box{nth}" if nth else ""
    return f"{part}-{rank:05d}.safetensors", display_name(key) + suffix


def encode_index(entries: Iterable[Entry]) -> bytes:
    """Returns one line of JSON for each tensor, so that a cached part of an index and a fresh part can be joined."""
    lines = []
    for info, stored in entries:
        # The names and the order of TensorInfo's fields are thus part of the format. Unset ones are left out.
        fields = {name: value for name, value in info._asdict().items() if value is not None and value is not False}
        fields["dtype"] = str(info.dtype).removeprefix("torch.")
        if info.sharding:
            fields["sharding"] = json.loads(info.sharding)
        fields["boxes"] = [(rank, box.offset, box.shape) for rank, box in stored]
        lines.append(json.dumps(fields, separators=(",", ":")) + "\n")
    return "".join(lines).encode()


def decode_index(data: bytes) -> dict[str, Entry]:
    """Returns the entries of an index, by key.

    A malformed index raises one of Python's own errors, such as ValueError or KeyError, which `parsing` reports as
    damage. Whether the boxes cover their tensors is for the caller to check.
    """
    entries: dict[str, Entry] = {}
    # Most lines differ from many others only in the key and the address. So each line is split at its "dtype" field,
    # and each distinct second half is decoded only once. The split is safe, because inside a JSON string the quotes
    # around `dtype` would be escaped.
    decoded: dict[bytes, tuple[tuple[Any, ...], list[StoredBox]]] = {}
    lines = [line.rpartition(b'"dtype":') for line in data.splitlines()]
    heads = json.loads(b"[%s]" % b",".join([head + b'"":0}' for head, _, _ in lines]))
    for fields, (_, _, rest) in zip(heads, lines, strict=True):
        key, address = fields["key"], tuple(fields["address"])
        if not isinstance(key, str) or not _STEP_TYPES.issuperset(map(type, address)):
            raise TypeError(f"{key!r} is no key, or {address} no address")
        if rest not in decoded:
            info, stored = _decode_nameless(json.loads(b'{"dtype":' + rest))
            decoded[rest] = info[2:], stored
        description, stored = decoded[rest]
        entries[key] = Entry(TensorInfo._make((key, address, *description)), stored)
    for info, _ in entries.values():
        if info.same_as is None:
            continue
        owner = entries[info.same_as].info
        if owner.same_as is not None or owner.dtype != info.dtype or owner.shape != info.shape:
            raise ValueError(f"{info.key!r} cannot be tied to {owner.key!r}")
    return entries


def _decode_nameless(fields: dict[str, Any]) -> Entry:
    """Decodes all fields of an index line except the key and the address, which are left empty."""
    shape = checked_shape(fields["shape"])
    stride = _checked_counts(fields["stride"]) if "stride" in fields else None
    if stride is not None and not _is_dense(shape, stride):
        raise ValueError(f"no tensor has the shape {shape} and the stride {stride}")
    sharding = json.dumps(dict(fields["sharding"]), separators=(",", ":")) if "sharding" in fields else None
    info = TensorInfo(
        key="",
        address=(),
        dtype=_DTYPES[fields["dtype"]],
        shape=shape,
        stride=stride,
        same_as=fields.get("same_as"),
        distributed="distributed" in fields,
        scattered="scattered" in fields,
        sharding=sharding,
        quantized=fields.get("quantized"),
    )
    stored = []
    for rank, offset, box_shape in fields["boxes"]:
        _checked_counts([rank])
        stored.append(StoredBox(rank, Box(_checked_counts(offset), _checked_counts(box_shape))))
    return Entry(info, stored)


def _checked_counts(values: list[int]) -> Shape:
    """Returns the values as a tuple, or raises unless each is an integer that is neither negative nor absurd."""
    for value in values:
        if type(value) is not int or not 0 <= value < MAX_COUNT:
            raise ValueError(f"{value!r} is no size")
    return tuple(values)


def _is_dense(shape: Shape, stride: Shape) -> bool:
    """Returns whether a tensor with this stride fills its memory with no gap and no overlap."""
    expected_step = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        # A stride means nothing along a dimension of size 1, nor in an empty tensor.
        if size > 1 and step != expected_step and 0 not in shape:
            return False
        expected_step *= size
    return True
