"""A 64-bit hash of a tensor's bits that does not depend on how the tensor is sharded, nor on its device.

Each word of the tensor is multiplied by a pseudo-random odd number for its row and by another for its column, and the
products are summed modulo 2**64. The hashes of a tensor's shards therefore add up to the hash of the whole tensor.
Checkpoints store these hashes, so the arithmetic must never change.
"""

from collections.abc import Iterable

import torch

from lightning_ckpt.shard import Shape, Shard

# The dtype of a word, by the size in bytes of a value. Values of other sizes are split into words of four bytes.
_WORDS = {1: torch.uint8, 2: torch.int16}
_WORDS_AT_A_TIME = 1 << 19  # The 64-bit products of this many words still fit in the CPU's cache.
_ROW_SALT, _COLUMN_SALT = 0x243F6A8885A308D3, 0x13198A2E03707344
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F)


def hash_of_shard(shard: Shard, shape: Shape) -> int:
    """Returns what one shard adds to the hash of a tensor of this shape."""
    values, device = shard.values.detach().resolve_conj().resolve_neg(), shard.values.device
    offset = shard.offset or (0,)
    rows = torch.zeros((), dtype=torch.int64, device=device)  # The number that each row has in the whole tensor.
    for start, size, whole_size in zip(offset[:-1], values.shape, shape, strict=False):
        rows = rows.unsqueeze(-1) * whole_size + torch.arange(start, start + size, device=device)
    words = values.reshape(-1).contiguous().view(_WORDS.get(values.itemsize, torch.int32)).view(rows.numel(), -1)
    first_column = offset[-1] * max(1, values.itemsize // 4)
    row_keys, total = _keys(rows.view(-1), _ROW_SALT), torch.zeros((), dtype=torch.int64, device=device)
    for columns in words.split(_WORDS_AT_A_TIME, dim=1):
        column_keys = _keys(torch.arange(first_column, first_column + columns.shape[1], device=device), _COLUMN_SALT)
        row_count = (_WORDS_AT_A_TIME if values.is_cpu else 32 * _WORDS_AT_A_TIME) // columns.shape[1]
        for block, keys in zip(columns.split(row_count), row_keys.split(row_count), strict=True):
            total += (block.long().mul_(column_keys).sum(1) * keys).sum()
        first_column += columns.shape[1]
    return int(total) % 2**64


def joined_hash(hashes: Iterable[int]) -> str:
    """Returns a whole tensor's hash as hex digits, from the hashes of shards that cover it exactly once."""
    return f"{sum(hashes) % 2**64:016x}"


def hash_of(tensor: torch.Tensor) -> str:
    """Returns the hash of a whole tensor."""
    return joined_hash(
        [hash_of_shard(Shard((0,) * tensor.ndim, tensor), tuple(tensor.shape))] if tensor.numel() else []
    )


def _keys(indices: torch.Tensor, salt: int) -> torch.Tensor:
    """Returns a pseudo-random odd multiplier for each row or column index."""
    keys = indices + salt
    for multiplier in _MULTIPLIERS:
        keys = keys * multiplier
        keys ^= (keys >> 32) & 0xFFFFFFFF
    return keys | 1
