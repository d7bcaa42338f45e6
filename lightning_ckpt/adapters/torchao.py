"""Support for torchao's training wrappers, quantized tensors and low-bit optimizers.

A *training wrapper* holds a weight in high precision and quantizes it only to compute with it, so it is saved as the
tensor inside it. Classes are recognized by module and name, so torchao is never imported. Everything here is rank-local
and runs in the caller's thread.
"""

import inspect
import math
import sys
from typing import Any

import torch

from lightning_ckpt.adapters.adapter import Adapter, Parts, flatten_by_protocol
from lightning_ckpt.formats.torch_zip.subclasses import values_attribute
from lightning_ckpt.shard import Shape

LIBRARY = "torchao"
# The low-bit optimizers keep their moments in these classes.
LOW_BIT_STATE = ("OptimState8bit", "OptimState4bit", "OptimStateFp8")
_IS_SIGNED_BY_LOW_BIT_FIELD = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False}


def _torchao_name(cls: type) -> str | None:
    """Returns the name of a class that torchao defines, and None for any other."""
    return cls.__name__ if cls.__module__.startswith(f"{LIBRARY}.") else None


def unwrap(tensor: Any) -> Any:
    """Returns the high-precision tensor inside a training wrapper. Anything else is returned as it is."""
    attribute = values_attribute(type(tensor).__module__, type(tensor).__name__)
    return tensor if attribute is None else getattr(tensor, attribute)


def forget_derived(tensor: Any) -> None:
    """Drops an FP8 training weight's precomputed scale, which `copy_` leaves as it was for the old values.

    torchao then computes a new one at the next all-gather. Any other tensor is left alone.
    """
    if _torchao_name(type(tensor)) == "WeightWithDynamicFloat8CastTensor":
        tensor._precomputed_scale = None


def adapter_for(kind: Any) -> Adapter | None:
    """Returns the adapter for one of torchao's quantized tensor classes, and None for any other tensor class."""
    name = _torchao_name(kind)
    if name == "NF4Tensor":
        return Adapter(dequantize=lambda tensor: tensor.get_original_weight(), requantize=_requantize_nf4)
    if name == "Int8QuantizedTrainingLinearWeight":
        # Its own `dequantize` rounds the values to the tensor's dtype.
        return Adapter(dequantize=lambda tensor: tensor.int_data * tensor.scale.float().view(-1, 1))
    # Every tensor inherits a built-in `dequantize`, so only one that is written in Python marks a quantized class.
    if name is None or not inspect.isfunction(kind.dequantize):
        return None
    if "output_dtype" not in inspect.signature(kind.dequantize).parameters:
        return Adapter(dequantize=lambda tensor: tensor.dequantize())
    return Adapter(dequantize=lambda tensor: tensor.dequantize(output_dtype=torch.float32), requantize=_requantize)


def _requantize(tensor: Any, values: torch.Tensor) -> None:
    """Sets a quantized tensor in place from plain values.

    `Float8Tensor`, `MXTensor` and `NVFP4Tensor` refuse `copy_` from a plain tensor. For them, the values are quantized
    with the settings of `tensor`, and the resulting parts are copied into it.
    """
    cls, module = type(tensor), sys.modules[type(tensor).__module__]
    new_parts: Parts
    if cls.__name__ == "Float8Tensor":
        primitives = sys.modules["torchao.quantization.quant_primitives"]
        scale = primitives._choose_scale_float8(values, float8_dtype=tensor.qdata.dtype, block_size=tensor.block_size)
        new_parts = {"qdata": primitives._quantize_affine_float8(values, scale, tensor.qdata.dtype), "scale": scale}
    elif cls.__name__ == "MXTensor":
        # Rounding the scale up clips nothing, so values that came from an MX tensor with the same blocks stay exact.
        options = {"scaling_mode": module.ScaleCalculationMode.RCEIL, "is_swizzled_scales": tensor.is_swizzled_scales}
        new_parts, _ = flatten_by_protocol(cls.to_mx(values, tensor.elem_dtype, tensor.block_size, **options))
    elif cls.__name__ == "NVFP4Tensor":
        scale = None if tensor.per_tensor_scale is None else module.per_tensor_amax_to_scale(values.abs().max())
        options = {"per_tensor_scale": scale, "is_swizzled_scales": tensor.is_swizzled_scales}
        new_parts, _ = flatten_by_protocol(cls.to_nvfp4(values.contiguous(), tensor.block_size, **options))
    else:
        tensor.copy_(values)
        return
    for name, part in new_parts.items():
        getattr(tensor, name).copy_(part.view_as(getattr(tensor, name)))


def _requantize_nf4(tensor: Any, values: torch.Tensor) -> None:
    """Sets an `NF4Tensor`, or one of FSDP2's shards of one, in place from plain values."""
    if tensor.n_blocks * tensor.block_size == values.numel():
        tensor.copy_(values.to(tensor.dtype))
        return
    # A shard refuses `copy_`, so its parts are computed here. After an all-gather, each rank applies its local
    # `scaler_mean` to the scalers of all ranks, so the means must agree. Setting them to zero needs no communication.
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
    """Dequantizes a low-bit optimizer's state from its parts, without needing torchao.

    Args:
        kind: The name of the class that was saved.
        parts: Its inner tensors.
        shape: The shape of its values.

    Returns:
        The values, or None if the class is not one of `LOW_BIT_STATE`.
    """
    if kind not in LOW_BIT_STATE:
        return None
    codes = parts["codes"]
    if codes.numel() != math.prod(shape):  # Each byte holds two 4-bit codes.
        codes = torch.stack([codes >> 4, codes & 15], dim=-1)
    levels: torch.Tensor = parts["qmap"][codes.int()] if "qmap" in parts else codes.float()
    return levels.view(len(parts["scale"]), -1).mul(parts["scale"].view(-1, 1)).view(shape)


def is_low_bit_optimizer(optimizer: object) -> bool:
    """Returns whether the optimizer is one of torchao's Adam optimizers, such as `AdamW8bit`."""
    return any(_torchao_name(cls) == "_AdamBase" for cls in type(optimizer).__mro__)


def fresh_state(optimizer: Any, parameter: torch.Tensor, field: str) -> torch.Tensor | None:
    """Returns the new tensor in which a low-bit optimizer would keep a field of a parameter's state, such as `exp_avg`.

    That is a plain tensor if the parameter's shard is small, or does not divide into blocks. The result is None for
    other optimizers, and for fields that are never quantized.
    """
    if field not in _IS_SIGNED_BY_LOW_BIT_FIELD or not is_low_bit_optimizer(optimizer):
        return None
    state: torch.Tensor = optimizer._new_buffer(parameter, _IS_SIGNED_BY_LOW_BIT_FIELD[field])
    return state
