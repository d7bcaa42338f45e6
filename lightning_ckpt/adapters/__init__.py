"""Other libraries' tensors, in and out of shards. A library is looked at only if the program has imported it."""

import torch

from lightning_ckpt.adapters import dtensor, torchao
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import Shard

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

is_distributed = dtensor.is_dtensor


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a dtype, a shape and dense values say all that there is to say about it."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    )


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """The high-precision tensor inside a wrapper that we know. Any other tensor is returned as it is."""
    return tensor if type(tensor) in _PLAIN_TYPES else torchao.unwrap(tensor)


def shards_of(tensor: torch.Tensor, key: str) -> list[Shard]:
    """The non-empty boxes that this rank holds, as plain views that alias the tensor."""
    distributed = is_distributed(tensor)
    local = unwrap(dtensor.local_tensor(tensor) if distributed else tensor)
    if not is_plain(local):
        kind = "meta tensor" if local.is_meta else type(local).__name__
        raise CheckpointError(
            f"{key!r} is sharded as a {kind}, which lightning_ckpt cannot store exactly. "
            "Hold it as a plain tensor or a torchao FP8 training weight."
        )
    if local.requires_grad:
        local = local.detach()
    if distributed:
        return dtensor.shards_of(tensor, local, key)
    return [Shard((0,) * local.ndim, local)] if local.numel() else []


def empty_like(template: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Unset plain memory that is spread over the ranks as a distributed template is."""
    return dtensor.empty_like(template, dtype)


def distribute_like(whole: torch.Tensor, template: torch.Tensor, key: str) -> torch.Tensor:
    """A copy of this rank's part of a whole tensor, with no communication."""
    result = empty_like(template, whole.dtype)
    for offset, values in shards_of(result, key):
        region = tuple(slice(start, start + size) for start, size in zip(offset, values.shape, strict=True))
        values.copy_(unwrap(whole).detach()[region])
    return result


def after_load(parameter: torch.Tensor) -> None:
    """Drop whatever a wrapper has derived from the values that were just replaced."""
    torchao.forget_scale(dtensor.local_tensor(parameter) if is_distributed(parameter) else parameter)
