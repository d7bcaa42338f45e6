"""Write a directory that `dcp.load` reads, one tensor at a time. Its own writer holds on to all that it has written."""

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
from lightning_ckpt.formats.dcp.directory import DCP_METADATA
from lightning_ckpt.shard import Address, StoredTensor
from lightning_ckpt.storage import StoragePath, streamed_file, write_file

_FILE = "__0_0.distcp"
_CHUNK = 32 << 20  # bytes. A rank that loads reads whole chunks


def write_dcp(directory: StoragePath, values: Mapping[Address, StoredTensor | bytes]) -> None:
    """Bytes are a torch.save file."""
    entries: dict[str, Any] = {}
    addresses, places, end = {}, {}, 0
    size = sum(4096 + (value.nbytes if isinstance(value, StoredTensor) else len(value)) for value in values.values())
    with streamed_file(directory / _FILE, size) as file:

        def append(index: MetadataIndex, data: bytes | memoryview) -> None:
            nonlocal end
            file.write_at(end, memoryview(data))
            places[index], end = filesystem._StorageInfo(_FILE, end, len(data)), end + len(data)

        for address, value in values.items():
            if (key := ".".join(map(str, address))) in entries:
                raise CheckpointError(f"Two values would both be stored as {key!r}. Export it with --to ckpt.")
            addresses[key] = address
            if not isinstance(value, StoredTensor):
                entries[key] = BytesStorageMetadata()
                append(MetadataIndex(key), value)
                continue
            chunks: list[ChunkStorageMetadata] = []
            entries[key] = TensorStorageMetadata(TensorProperties(value.dtype), torch.Size(value.shape), chunks)
            for offset, part in _chunks(value.whole()):
                torch.save(part.clone(), stream := io.BytesIO())
                append(MetadataIndex(key, offset, len(chunks)), stream.getbuffer())
                chunks.append(ChunkStorageMetadata(offset, part.shape))
                del part
    write_file(directory / DCP_METADATA, pickle.dumps(Metadata(entries, addresses, places)))


def _chunks(tensor: torch.Tensor) -> Iterator[tuple[torch.Size, torch.Tensor]]:
    if tensor.nbytes <= _CHUNK:
        yield torch.Size([0] * tensor.ndim), tensor
        return
    rows = max(1, _CHUNK // (tensor.nbytes // len(tensor)))
    for start in range(0, len(tensor), rows):
        yield torch.Size([start] + [0] * (tensor.ndim - 1)), tensor[start : start + rows]
