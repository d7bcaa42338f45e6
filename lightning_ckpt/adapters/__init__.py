"""Other libraries' tensors, in and out of shards. A library is looked at only if the program has imported it."""

import torch

from lightning_ckpt.adapters import dtensor, sharded_tensor, torchao, transformer_engine, wrappers
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import LazyTensor, ScatteredTensor, Shape, Shard, cut

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_PIECEWISE = "_lightning_ckpt_piecewise"


def is_distributed(value: object) -> bool:
    return isinstance(value, ScatteredTensor) or dtensor.is_dtensor(value) or sharded_tensor.is_sharded_tensor(value)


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
            "Give its class a __tensor_flatten__, or pass it to lightning_ckpt.register_adapter."
        )
    return local.detach() if local.requires_grad else local


def shards_of(tensor: torch.Tensor | ScatteredTensor, key: str) -> list[Shard]:
    """The non-empty boxes that this rank holds, as plain views that alias the tensor."""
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
    """A whole tensor that only some ranks hold."""
    return ScatteredTensor(tensor.dtype, tuple(tensor.shape), shards_of(tensor, key))


def sharding_of(tensor: torch.Tensor) -> str:
    return dtensor.sharding_of(tensor) if dtensor.is_dtensor(tensor) else "{}"


def piecewise(tensor: torch.Tensor) -> torch.Tensor:
    """Marks an alias of a DTensor whose part is plain on this rank, but may be a wrapper on others."""
    alias = dtensor.wrap_like(dtensor.local_tensor(tensor), tensor, tuple(tensor.shape))
    setattr(alias, _PIECEWISE, True)
    return alias


def is_piecewise(tensor: object) -> bool:
    return hasattr(tensor, _PIECEWISE)


def empty_like(
    template: torch.Tensor, dtype: torch.dtype, shape: Shape, on_host: dtensor.Allocate | None = None
) -> torch.Tensor:
    """Unset plain memory, spread over the ranks as a distributed template is, along the dimensions that they share."""
    if sharded_tensor.is_sharded_tensor(template):
        return sharded_tensor.empty_like(template, dtype)
    return dtensor.empty_like(template, dtype, shape, on_host)


def distribute_like(whole: torch.Tensor, template: torch.Tensor, key: str) -> torch.Tensor:
    """A copy of this rank's part of a whole tensor, with no communication. Only if the template is distributed."""
    if is_distributed(whole) or not is_distributed(template):
        return whole
    whole = plain_values(wrappers.values_of(whole), key)
    result = empty_like(template, whole.dtype, tuple(whole.shape))
    Shard((0,) * whole.ndim, whole).copy_to(shards_of(result, key))
    return result


def after_load(parameter: torch.Tensor) -> None:
    """Drop whatever a wrapper has derived from the values that were just replaced."""
    local = dtensor.local_tensor(parameter) if dtensor.is_dtensor(parameter) else parameter
    torchao.forget_derived(local)
    transformer_engine.forget_derived(local)
