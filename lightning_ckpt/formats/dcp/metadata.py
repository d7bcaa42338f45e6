"""Parses the `.metadata` of a DCP directory.

That file is a pickle without a checksum, so the parser never imports or runs anything that it names.
"""

from typing import Any, NamedTuple

import torch

from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, damaged
from lightning_ckpt.formats import inert, parsing
from lightning_ckpt.formats.huggingface.directory import refuse_outside
from lightning_ckpt.formats.limits import MAX_DEPTH, MAX_LISTING_SIZE, MAX_VALUES, checked_shape, past_limit
from lightning_ckpt.shard import Address, Box, Shape, tiles_exactly
from lightning_ckpt.storage import StoragePath, size_of

DCP_METADATA = ".metadata"


class Place(NamedTuple):
    """Where one `torch.save` archive lies in the directory."""

    file: str
    offset: int
    size: int


class Entry(NamedTuple):
    """One value of the saved state.

    Attributes:
        address: Where it lies in the nested state. DCP has turned all keys of dicts into strings.
        dtype: A tensor's dtype. It is None for any other value, which is pickled.
        shape: A tensor's shape.
        chunks: The box and the archive of each stored chunk of a tensor. Any other value has a single chunk, whose box
            is empty.
    """

    address: Address
    dtype: torch.dtype | None
    shape: Shape
    chunks: list[tuple[Box, Place]]

    @property
    def is_covered(self) -> bool:
        """Whether the chunks hold each value exactly once."""
        return self.dtype is None or tiles_exactly(self.shape, [box for box, _ in self.chunks])


def read_metadata(directory: StoragePath) -> dict[str, Entry]:
    """Returns the directory's entries by their keys."""
    path = directory / DCP_METADATA
    if not path.is_file():
        raise CorruptCheckpointError(f"{directory} has no {DCP_METADATA}: its save or its copy never finished.")
    if size_of(path) > MAX_LISTING_SIZE:
        raise past_limit(directory, f"{DCP_METADATA} has more than {MAX_LISTING_SIZE:,} bytes")
    with parsing(damaged(directory, f"{DCP_METADATA} cannot be read")):
        fields = inert.Unpickler(path.read_bytes(), {}, storage=lambda identity: None).load().state
        places = {_chunk_name(index.state): _place(info.state) for index, info in fields["storage_data"].items()}
        for file in {place.file for place in places.values()}:
            refuse_outside(directory, DCP_METADATA, file)
        if any(info.state.get("transform_descriptors") for info in fields["storage_data"].values()):
            raise CheckpointError(f"{directory} was saved compressed, which only torch.distributed.checkpoint reads.")
        addresses = fields.get("planner_data")
        addresses = addresses if isinstance(addresses, dict) else {}
        return {
            key: _entry(key, entry, _checked_address(key, addresses.get(key), len(addresses)), places)
            for key, entry in fields["state_dict_metadata"].items()
        }


def _chunk_name(index: dict[str, Any]) -> tuple[str, Shape | None]:
    return index["fqn"], None if index.get("offset") is None else tuple(index["offset"])


def _place(info: dict[str, Any]) -> Place:
    (offset,), (size,) = checked_shape([info["offset"]]), checked_shape([info["length"]])
    return Place(str(info["relative_path"]), offset, size)


def _checked_address(key: str, address: Any, entry_count: int) -> Address:
    # Torch's default planner keeps addresses in `planner_data`. Other planners, such as Megatron's, keep other things
    # there, and the key then serves as the address.
    steps = tuple(address) if isinstance(address, tuple | list) and address else (key,)
    # A list is padded up to the position in the address, so a huge position would exhaust the memory.
    most = min(MAX_VALUES, 1000 + 100 * entry_count)
    is_valid = all(type(step) is str or (type(step) is int and 0 <= step < most) for step in steps)
    if not (is_valid and type(key) is str and type(steps[0]) is str and len(steps) <= MAX_DEPTH):
        raise ValueError(f"{key!r} has no valid address")
    return steps


def _entry(key: str, entry: Any, address: Address, places: dict[tuple[str, Shape | None], Place]) -> Entry:
    if entry.name == "BytesStorageMetadata":
        return Entry(address, None, (), [(Box((), ()), places[key, None])])
    properties = entry.state["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{key!r} has no dtype")
    chunks = [chunk.state for chunk in entry.state["chunks"]]
    boxes = {Box(checked_shape(chunk["offsets"]), checked_shape(chunk["sizes"])): None for chunk in chunks}
    stored = [(box, places[key, box.offset]) for box in boxes if 0 not in box.shape]
    return Entry(address, dtype, checked_shape(entry.state["size"]), stored)
