"""Writes a directory that `torch.distributed.checkpoint.load` reads, with only one tensor in memory at a time.

Torch's own writer holds on to all that it has written, which is too much for exporting a large checkpoint.
"""

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.dcp.metadata import DCP_METADATA
from lightning_ckpt.shard import Address, StoredTensor
from lightning_ckpt.storage import StoragePath, streamed_file, write_file

_FILE = "__0_0.distcp"  # What torch calls the first file of rank 0.
_CHUNK = 32 << 20  # Tensors are cut into chunks of about this many bytes, since a loading rank reads whole chunks.
_OVERHEAD = 4096  # A rough allowance, in bytes, for what torch.save adds to a value.


def write_dcp(directory: StoragePath, values: Mapping[Address, StoredTensor | bytes]) -> None:
    """Writes all values into one data file, and then the metadata that says where each lies.

    Args:
        directory: Where to write the two files.
        values: The leaves of the state, by their addresses. A leaf that is not a tensor is given as the bytes of a
            torch.save file.
    """
    # The three parts of torch's Metadata.
    entries: dict[str, Any] = {}  # What each value is, by key.
    addresses: dict[str, Address] = {}  # Where each value belongs in the nested state, by key.
    locations: dict[MetadataIndex, Any] = {}  # Where each chunk or object lies in the file.

    sizes = [value.nbytes if isinstance(value, StoredTensor) else len(value) for value in values.values()]
    estimated_size = sum(sizes) + _OVERHEAD * len(sizes)
    end = 0
    with streamed_file(directory / _FILE, estimated_size) as file:

        def append(index: MetadataIndex, data: bytes | memoryview) -> None:
            nonlocal end
            file.write_at(end, memoryview(data))
            locations[index] = filesystem._StorageInfo(_FILE, end, len(data))
            end += len(data)

        for address, value in values.items():
            key = ".".join(map(str, address))
            if key in entries:
                raise CheckpointError(f"Two values would both be stored as {key!r}. Export it with --to ckpt.")
            addresses[key] = address
            if not isinstance(value, StoredTensor):
                entries[key] = BytesStorageMetadata()
                append(MetadataIndex(key), value)
                continue
            chunks: list[ChunkStorageMetadata] = []
            entries[key] = TensorStorageMetadata(TensorProperties(value.dtype), torch.Size(value.shape), chunks)
            for offset, chunk in _chunks(value.whole()):
                stream = io.BytesIO()
                torch.save(chunk.clone(), stream)  # For a view, torch.save would write the whole storage.
                append(MetadataIndex(key, offset, len(chunks)), stream.getbuffer())
                chunks.append(ChunkStorageMetadata(offset, chunk.shape))
                del chunk  # It would keep this tensor in memory while the next one is read.
    write_file(directory / DCP_METADATA, pickle.dumps(Metadata(entries, addresses, locations)))


def _chunks(tensor: torch.Tensor) -> Iterator[tuple[torch.Size, torch.Tensor]]:
    """Cuts a tensor along its first dimension, and yields the offset and a view of each chunk."""
    if tensor.nbytes <= _CHUNK:
        yield torch.Size([0] * tensor.ndim), tensor
        return
    row_size = tensor.nbytes // len(tensor)
    rows = max(1, _CHUNK // row_size)
    for start in range(0, len(tensor), rows):
        yield torch.Size([start] + [0] * (tensor.ndim - 1)), tensor[start : start + rows]
