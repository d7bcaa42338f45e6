"""Stores a Python object that only some ranks hold as a tensor of bytes.

The object is then planned, checksummed and read like any other tensor. Everything here is rank-local and runs in the
caller's thread.
"""

import io
from typing import Any

import torch

from lightning_ckpt.shard import ScatteredTensor, Shard, StoredTensor


def encode_object(value: object) -> ScatteredTensor:
    """Pickles a value into a uint8 tensor. None becomes an empty tensor.

    The bytes are those of `torch.save([value])`, which is also how Megatron stores a `ShardedObject`.
    """
    if value is None:
        return ScatteredTensor(dtype=torch.uint8, shape=(0,), shards=[])
    stream = io.BytesIO()
    torch.save([value], stream)
    data = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
    return ScatteredTensor(dtype=torch.uint8, shape=tuple(data.shape), shards=[Shard((0,), data)])


def decode_object(stored: StoredTensor, weights_only: bool | None) -> Any:
    """Reads what `encode_object` stored, and unpickles it onto the CPU with `torch.load` under `weights_only`."""
    if stored.shape == (0,):
        return None
    data = bytearray(stored.shape[0])
    stored.read([Shard((0,), torch.frombuffer(data, dtype=torch.uint8))])
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=weights_only)[0]
