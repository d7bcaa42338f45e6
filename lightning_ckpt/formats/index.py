"""index.jsonl: every tensor of a shard directory, and which rank stored which box of it."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from lightning_ckpt.shard import Box, TensorInfo

WEIGHTS_PREFIX = "state_dict."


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


def display_name(key: str) -> str:
    return key.removeprefix(WEIGHTS_PREFIX)


def encode_index(entries: Iterable[Entry]) -> bytes:
    """One line a tensor, so that a cached part and a fresh part can simply be joined."""
    lines = []
    for info, stored in entries:
        fields = {name: value for name, value in info._asdict().items() if value is not None and value is not False}
        fields["dtype"] = str(info.dtype).removeprefix("torch.")
        fields["boxes"] = [(rank, *box) for rank, box in stored]
        lines.append(json.dumps(fields, separators=(",", ":")) + "\n")
    return "".join(lines).encode()


def decode_index(data: bytes) -> dict[str, Entry]:
    entries = {}
    for fields in map(json.loads, data.splitlines()):
        stride = tuple(fields["stride"]) if "stride" in fields else None
        dtype = getattr(torch, fields["dtype"])
        address, shape = tuple(fields["address"]), tuple(fields["shape"])
        info = TensorInfo(
            fields["key"],
            address,
            dtype,
            shape,
            stride,
            fields.get("same_as"),
            "distributed" in fields,
            "scattered" in fields,
        )
        stored = [StoredBox(rank, Box(tuple(offset), tuple(size))) for rank, offset, size in fields["boxes"]]
        entries[info.key] = Entry(info, stored)
    return entries
