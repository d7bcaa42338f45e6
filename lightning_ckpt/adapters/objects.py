"""An object that only some ranks hold, as bytes, so that it is planned, checked and read as any tensor is."""

import io
from typing import Any

import torch

from lightning_ckpt.shard import ScatteredTensor, Shard, StoredTensor


def encode_object(value: object) -> ScatteredTensor:
    """Megatron encodes its own alike."""
    if value is None:
        return ScatteredTensor(torch.uint8, (0,), [])
    stream = io.BytesIO()
    torch.save([value], stream)
    data = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
    return ScatteredTensor(torch.uint8, tuple(data.shape), [Shard((0,), data)])


def decode_object(stored: StoredTensor, weights_only: bool | None) -> Any:
    if stored.shape == (0,):
        return None
    data = bytearray(stored.shape[0])
    stored.read([Shard((0,), torch.frombuffer(data, dtype=torch.uint8))])
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=weights_only)[0]
