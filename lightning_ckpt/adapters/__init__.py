"""Other libraries' tensors, in and out of shards. A library is looked at only if the program has imported it."""

import torch

from lightning_ckpt.adapters import dtensor, sharded_tensor, torchao
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import Scattered, Shape, Shard

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_distributed(value: object) -> bool:
    return isinstance(value, Scattered) or dtensor.is_dtensor(value) or sharded_tensor.is_sharded_tensor(value)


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


def plain_values(tensor: torch.Tensor, key: str) -> torch.Tensor:
    """A plain alias of one rank's part of a sharded tensor."""
    local = unwrap(tensor)
    if not is_plain(local):
        kind = "meta tensor" if local.is_meta else type(local).__name__
        raise CheckpointError(
            f"{key!r} is sharded as a {kind}, which lightning_ckpt cannot store exactly. "
            "Hold it as a plain tensor or a torchao FP8 training weight."
        )
    return local.detach() if local.requires_grad else local


def shards_of(tensor: torch.Tensor | Scattered, key: str) -> list[Shard]:
    """The non-empty boxes that this rank holds, as plain views that alias the tensor."""
    if isinstance(tensor, Scattered):
        return tensor.shards
    if sharded_tensor.is_sharded_tensor(tensor):
        parts = sharded_tensor.local_parts(tensor)
        return [Shard(offset, plain_values(values, key)) for offset, values in parts if values.numel()]
    if is_distributed(tensor):
        return dtensor.shards_of(tensor, plain_values(dtensor.local_tensor(tensor), key), key)
    local = plain_values(tensor, key)
    return [Shard((0,) * local.ndim, local)] if local.numel() else []


def empty_like(template: torch.Tensor, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    """Unset plain memory, spread over the ranks as a distributed template is, along the dimensions that they share."""
    if sharded_tensor.is_sharded_tensor(template):
        return sharded_tensor.empty_like(template, dtype)
    return dtensor.empty_like(template, dtype, shape)


def distribute_like(whole: torch.Tensor, template: torch.Tensor, key: str) -> torch.Tensor:
    """A copy of this rank's part of a whole tensor, with no communication. Only if the template is distributed."""
    if is_distributed(whole) or not is_distributed(template):
        return whole
    result = empty_like(template, whole.dtype, tuple(whole.shape))
    Shard((0,) * whole.ndim, unwrap(whole).detach()).copy_to(shards_of(result, key))
    return result


def after_load(parameter: torch.Tensor) -> None:
    """Drop whatever a wrapper has derived from the values that were just replaced."""
    torchao.forget_scale(dtensor.local_tensor(parameter) if is_distributed(parameter) else parameter)
