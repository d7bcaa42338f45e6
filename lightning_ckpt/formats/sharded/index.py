"""index.jsonl: every tensor of a shard directory, and which rank stored which box of it."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from lightning_ckpt.formats.keys import WEIGHTS_PREFIX, display_name
from lightning_ckpt.shard import Box, Shape, TensorInfo

_DTYPES = {
    name: dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and "qint" not in name and "quint" not in name
}
_MAX_COUNT = 1 << 58  # so that any size in bytes fits torch's 64 bits


class StoredBox(NamedTuple):
    rank: int
    box: Box


class Entry(NamedTuple):
    info: TensorInfo
    stored: list[StoredBox]

    def locations(self) -> Iterator[tuple[str, str]]:
        """The file and the name of each stored box."""
        seen: Counter[int] = Counter()
        for rank, _ in self.stored:
            yield location(self.info.key, rank, seen[rank])
            seen[rank] += 1


def location(key: str, rank: int, nth: int) -> tuple[str, str]:
    """The file, and the name in it, of the nth box that a rank stores of a tensor."""
    part = "weights" if key.startswith(WEIGHTS_PREFIX) else "state"
    return f"{part}-{rank:05d}.safetensors", display_name(key) + (f"#box{nth}" if nth else "")


def encode_index(entries: Iterable[Entry]) -> bytes:
    """One line a tensor, so that a cached part and a fresh part can simply be joined."""
    lines = []
    for info, stored in entries:
        fields = {name: value for name, value in info._asdict().items() if value is not None and value is not False}
        fields["dtype"] = str(info.dtype).removeprefix("torch.")
        if info.sharding:
            fields["sharding"] = json.loads(info.sharding)
        fields["boxes"] = [(rank, *box) for rank, box in stored]
        lines.append(json.dumps(fields, separators=(",", ":")) + "\n")
    return "".join(lines).encode()


def decode_index(data: bytes) -> dict[str, Entry]:
    """Raises one of Python's own errors for anything that `encode_index` could not have written."""
    entries = {entry.info.key: entry for entry in map(_decode_entry, map(json.loads, data.splitlines()))}
    for info, _ in entries.values():
        owner = info if info.same_as is None else entries[info.same_as].info
        if (owner.same_as, owner.dtype, owner.shape) != (None, info.dtype, info.shape):
            raise ValueError(f"{info.key!r} cannot be tied to {owner.key!r}")
    return entries


def _decode_entry(fields: dict[str, Any]) -> Entry:
    key, address, shape = fields["key"], tuple(fields["address"]), _counts(fields["shape"])
    stride = _counts(fields["stride"]) if "stride" in fields else None
    if not isinstance(key, str) or not all(isinstance(step, str | int) for step in address):
        raise TypeError(f"{key!r} is no key, or {address} no address")
    if math.prod(filter(None, shape)) >= _MAX_COUNT or (stride is not None and not _is_dense(shape, stride)):
        raise ValueError(f"no tensor has the shape {shape} and the stride {stride}")
    sharding = json.dumps(dict(fields["sharding"]), separators=(",", ":")) if "sharding" in fields else None
    flags = ("distributed" in fields, "scattered" in fields)
    info = TensorInfo(
        key,
        address,
        _DTYPES[fields["dtype"]],
        shape,
        stride,
        fields.get("same_as"),
        *flags,
        sharding,
        fields.get("quantized"),
    )
    boxes = [
        StoredBox(_counts([rank])[0], Box(_counts(offset), _counts(size))) for rank, offset, size in fields["boxes"]
    ]
    return Entry(info, boxes)


def _counts(values: list[int]) -> Shape:
    for value in values:
        if type(value) is not int or not 0 <= value < _MAX_COUNT:
            raise ValueError(f"{value!r} is no size")
    return tuple(values)


def _is_dense(shape: Shape, stride: Shape) -> bool:
    expected = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size > 1 and step != expected and 0 not in shape:
            return False
        expected *= size
    return True
