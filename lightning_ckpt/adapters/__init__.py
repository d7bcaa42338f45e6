"""Converts other libraries' tensors to and from plain shards.

This module has the operations that work on any kind of tensor, and passes each call on to the module for the tensor's
library. Those modules recognize a library's classes only if the program has imported the library, so all such libraries
stay optional.

A *distributed* tensor is spread over the ranks. A *wrapper* is a tensor subclass that keeps its data in inner tensors,
as a quantized tensor does. Everything in this module is rank-local and runs in the caller's thread.
"""

import torch

from lightning_ckpt.adapters import dtensor, sharded_tensor, torchao, transformer_engine, wrappers
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import LazyTensor, ScatteredTensor, Shape, Shard, cut

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_PIECEWISE_ATTRIBUTE = "_lightning_ckpt_piecewise"


def is_distributed(value: object) -> bool:
    """Returns whether the value is a DTensor, one of torch's ShardedTensors, or a `ScatteredTensor`."""
    return isinstance(value, ScatteredTensor) or dtensor.is_dtensor(value) or sharded_tensor.is_sharded_tensor(value)


def is_plain(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is an ordinary dense tensor or parameter, with no state besides its values."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    )


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the high-precision tensor inside a torchao training wrapper. Any other tensor is returned as it is."""
    return tensor if type(tensor) in _PLAIN_TYPES else torchao.unwrap(tensor)


def plain_values(tensor: torch.Tensor, key: str) -> torch.Tensor:
    """Returns a plain, detached alias of a local tensor, such as this rank's part of a distributed one.

    Args:
        tensor: A plain tensor, or a training wrapper around one. Anything else raises a `CheckpointError`.
        key: The tensor's name, for that error.
    """
    local = unwrap(tensor)
    if not is_plain(local):
        description = "meta tensor" if local.is_meta else type(local).__name__
        raise CheckpointError(
            f"{key!r} is sharded as a {description}, which lightning_ckpt cannot store exactly. "
            "Give its class a __tensor_flatten__, or pass it to lightning_ckpt.register_adapter."
        )
    return local.detach() if local.requires_grad else local


def shards_of(tensor: torch.Tensor | ScatteredTensor, key: str) -> list[Shard]:
    """Returns the non-empty shards that this rank holds, as plain views of the tensor's memory.

    A tensor that is not distributed is one shard. `key` names the tensor in errors.
    """
    if isinstance(tensor, ScatteredTensor):
        return tensor.shards
    if sharded_tensor.is_sharded_tensor(tensor):
        parts = sharded_tensor.local_parts(tensor)
        return [Shard(offset, plain_values(values, key)) for offset, values in parts if values.numel()]
    if is_distributed(tensor):
        if dtensor.is_partial(tensor):
            raise CheckpointError(f"{key!r} is a Partial DTensor inside an object. Keep it in a dict or a list.")
        region = dtensor.region_of(tensor, key)
        return [] if region is None else cut(region, plain_values(dtensor.local_tensor(tensor), key))
    local = tensor if type(tensor) is LazyTensor else plain_values(tensor, key)
    return [Shard((0,) * local.ndim, local)] if local.numel() else []


def scattered(tensor: torch.Tensor, key: str) -> ScatteredTensor:
    """Wraps a tensor that only some ranks hold, so that it is saved even if rank 0 lacks it."""
    return ScatteredTensor(tensor.dtype, tuple(tensor.shape), shards_of(tensor, key))


def sharding_of(tensor: torch.Tensor) -> str:
    """Returns a DTensor's mesh and placements as JSON, and an empty JSON object for any other tensor."""
    return dtensor.sharding_of(tensor) if dtensor.is_dtensor(tensor) else "{}"


def piecewise(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an alias of a DTensor that is marked to be saved like a wrapper, as one separate piece for each rank.

    A low-bit optimizer may quantize one rank's shard and leave another rank's shard plain, but all ranks must save the
    tensor in the same way.
    """
    alias = dtensor.wrap_like(dtensor.local_tensor(tensor), tensor, tuple(tensor.shape))
    setattr(alias, _PIECEWISE_ATTRIBUTE, True)
    return alias


def is_piecewise(tensor: object) -> bool:
    """Returns whether the tensor was marked by `piecewise`."""
    return hasattr(tensor, _PIECEWISE_ATTRIBUTE)


def empty_like(
    template: torch.Tensor, dtype: torch.dtype, shape: Shape, on_host: dtensor.Allocate | None = None
) -> torch.Tensor:
    """Allocates an uninitialized distributed tensor with plain local memory, sharded as `template` is.

    Args:
        template: A DTensor or a ShardedTensor.
        dtype: The new tensor's dtype.
        shape: The new tensor's global shape. A DTensor is replicated along dimensions whose size differs from the
            template's. A ShardedTensor always gets the template's shape.
        on_host: Allocates a DTensor's local memory in place of `torch.empty`, if the template's local tensor is on the
            CPU.
    """
    if sharded_tensor.is_sharded_tensor(template):
        return sharded_tensor.empty_like(template, dtype)
    return dtensor.empty_like(template, dtype, shape, on_host)


def distribute_like(whole: torch.Tensor, template: torch.Tensor, key: str) -> torch.Tensor:
    """Copies this rank's part of `whole` into a new tensor that is sharded as `template` is, with no communication.

    `whole` is returned unchanged if it is already distributed, or if the template is not distributed. `key` names the
    tensor in errors.
    """
    if is_distributed(whole) or not is_distributed(template):
        return whole
    whole = plain_values(wrappers.values_of(whole), key)
    result = empty_like(template, whole.dtype, tuple(whole.shape))
    Shard((0,) * whole.ndim, whole).copy_to(shards_of(result, key))
    return result


def after_load(parameter: torch.Tensor) -> None:
    """Drops what a wrapper has cached from the values that a load has just replaced, such as an FP8 scale."""
    local = dtensor.local_tensor(parameter) if dtensor.is_dtensor(parameter) else parameter
    torchao.forget_derived(local)
    transformer_engine.forget_derived(local)
