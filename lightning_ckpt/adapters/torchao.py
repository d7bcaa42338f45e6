"""torchao: training wrappers around high-precision values, quantized tensors, and low-bit optimizers."""

import inspect
import math
import sys
from typing import Any

import torch

from lightning_ckpt.adapters.adapter import Adapter, Parts, flatten_by_protocol
from lightning_ckpt.shard import Shape

LIBRARY = "torchao"
_TRAINING_WRAPPERS = {  # and the attribute that holds the values
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
    "Int8MixedPrecisionTrainingLinearWeight": "_data",
    "BitNetTrainingLinearWeight": "_data",
}
LOW_BIT_STATE = ("OptimState8bit", "OptimState4bit", "OptimStateFp8")
_LOW_BIT_FIELDS = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False}  # and whether each is signed


def _name(kind: type) -> str | None:
    return kind.__name__ if kind.__module__.startswith(f"{LIBRARY}.") else None


def values_attribute(module: str, name: str) -> str | None:
    """Where a training wrapper of this class keeps its values."""
    return _TRAINING_WRAPPERS.get(name) if module.startswith(f"{LIBRARY}.") else None


def unwrap(tensor: Any) -> Any:
    attribute = values_attribute(type(tensor).__module__, type(tensor).__name__)
    return tensor if attribute is None else getattr(tensor, attribute)


def forget_derived(tensor: Any) -> None:
    """`copy_` leaves the old weights' scale behind. Without one, torchao derives it at the next all-gather."""
    if _name(type(tensor)) == "WeightWithDynamicFloat8CastTensor":
        tensor._precomputed_scale = None


def adapter_for(kind: Any) -> Adapter | None:
    name = _name(kind)
    if name == "NF4Tensor":
        return Adapter(lambda tensor: tensor.get_original_weight(), _requantize_nf4)
    if name == "Int8QuantizedTrainingLinearWeight":  # its own rounds to its dtype
        return Adapter(lambda tensor: tensor.int_data * tensor.scale.float().view(-1, 1))
    if name is None or not inspect.isfunction(kind.dequantize):
        return None
    if "output_dtype" not in inspect.signature(kind.dequantize).parameters:
        return Adapter(lambda tensor: tensor.dequantize())
    return Adapter(lambda tensor: tensor.dequantize(output_dtype=torch.float32), _requantize)


def _requantize(tensor: Any, values: torch.Tensor) -> None:
    """These three refuse `copy_` from a plain tensor."""
    kind, module = type(tensor), sys.modules[type(tensor).__module__]
    if kind.__name__ == "Float8Tensor":
        module = sys.modules["torchao.quantization.quant_primitives"]
        scale = module._choose_scale_float8(values, float8_dtype=tensor.qdata.dtype, block_size=tensor.block_size)
        new = {"qdata": module._quantize_affine_float8(values, scale, tensor.qdata.dtype), "scale": scale}
    elif kind.__name__ == "MXTensor":
        # Rounding the scale up clips nothing, so values that were MX in the same blocks stay as they are.
        options = {"scaling_mode": module.ScaleCalculationMode.RCEIL, "is_swizzled_scales": tensor.is_swizzled_scales}
        new = dict(flatten_by_protocol(kind.to_mx(values, tensor.elem_dtype, tensor.block_size, **options))[0])
    elif kind.__name__ == "NVFP4Tensor":
        scale = None if tensor.per_tensor_scale is None else module.per_tensor_amax_to_scale(values.abs().max())
        options = {"per_tensor_scale": scale, "is_swizzled_scales": tensor.is_swizzled_scales}
        new = dict(flatten_by_protocol(kind.to_nvfp4(values.contiguous(), tensor.block_size, **options))[0])
    else:
        tensor.copy_(values)
        return
    for name, part in new.items():
        getattr(tensor, name).copy_(part.view_as(getattr(tensor, name)))


def _requantize_nf4(tensor: Any, values: torch.Tensor) -> None:
    if tensor.n_blocks * tensor.block_size == values.numel():
        tensor.copy_(values.to(tensor.dtype))
        return
    # It is one of FSDP2's shards, which refuse `copy_`. Each rank applies its own mean to them all, so zero it is.
    scalers = values.reshape(-1, tensor.block_size).abs().amax(1).view(-1, tensor.scaler_block_size)
    factors = (127 / scalers.amax(1, keepdim=True).clamp(min=1e-12)).to(tensor.dtype)
    tensor.scaler_mean.zero_()
    tensor.quantization_factor.copy_(factors.flatten())
    tensor.quantized_scalers.copy_((scalers * factors).round().clamp(max=127).flatten())
    blocks = values.to(tensor.dtype).flatten()
    tensor.quantized_data.copy_(
        tensor.convert_to_norm_float_weight(blocks, scalers.numel(), tensor.block_size, tensor.nf4)
    )


def decode(kind: str, parts: Parts, shape: Shape) -> torch.Tensor | None:
    """The values of low-bit optimizer state, for a process that lacks torchao."""
    if kind not in LOW_BIT_STATE:
        return None
    codes = parts["codes"]
    if codes.numel() != math.prod(shape):
        codes = torch.stack([codes >> 4, codes & 15], dim=-1)
    levels: torch.Tensor = parts["qmap"][codes.int()] if "qmap" in parts else codes.float()
    return levels.view(len(parts["scale"]), -1).mul(parts["scale"].view(-1, 1)).view(shape)


def is_low_bit_optimizer(optimizer: object) -> bool:
    return any(_name(kind) == "_AdamBase" for kind in type(optimizer).__mro__)


def fresh_state(optimizer: Any, parameter: torch.Tensor, field: str) -> torch.Tensor | None:
    """What a low-bit optimizer would make for this field. That is a plain tensor where the shard is small or odd."""
    is_low_bit = field in _LOW_BIT_FIELDS and is_low_bit_optimizer(optimizer)
    return optimizer._new_buffer(parameter, _LOW_BIT_FIELDS[field]) if is_low_bit else None
