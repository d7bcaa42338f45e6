"""Support for Transformer Engine's quantized and grouped tensors.

Each of those tensor classes derives from a Storage class, which holds the same data but is not a torch tensor. Both
kinds of class are supported. A *group* keeps several tensors, its *members*, in shared buffers. Classes are recognized
by module and name, so the library is never imported. Everything here is rank-local and runs in the caller's thread.
"""

import pickle
import sys
from typing import Any

import torch

from lightning_ckpt.adapters.adapter import Adapter, Parts, flatten_by_protocol, unflatten_by_protocol

LIBRARY = "transformer_engine"
_KERNELS = "transformer_engine_torch"  # The library's compiled extension, which defines the enums for code formats.
_BY_METADATA = "by metadata"  # The first item in the context of a tensor whose class has no `__tensor_flatten__`.
# `_flatten_group` takes a group apart into these inner tensors, and these arguments of the group's constructor.
_GROUPED_PARTS = (
    "rowwise_data",
    "columnwise_data",
    "scale_inv",
    "columnwise_scale_inv",
    "amax",
    "columnwise_amax",
    "scale",
    "first_dims",
    "last_dims",
    "tensor_offsets",
)
_GROUPED_SETTINGS = (
    "num_tensors",
    "quantizer",
    "offsets",
    "scale_inv_offsets",
    "columnwise_scale_inv_offsets",
    "row_scaled_nvfp4",
    "nvfp4_use_4over6",
    "nvfp4_e4m3_max",
)


def _is_a(cls: type, name: str) -> bool:
    """Returns whether a class is, or derives from, the class of this name in Transformer Engine."""
    return any(base.__name__ == name and base.__module__.startswith(f"{LIBRARY}.") for base in cls.__mro__)


def adapter_for(kind: type) -> Adapter | None:
    """Returns the adapter for one of Transformer Engine's quantized or grouped classes, and None for any other."""
    if _is_a(kind, "GroupedTensorStorage"):
        return Adapter(
            dequantize=_dequantize_group,
            requantize=_requantize_group,
            flatten=_flatten_group,
            unflatten=_unflatten_group,
        )
    if _is_a(kind, "QuantizedTensorStorage"):
        flatten = _flatten if hasattr(kind, "__tensor_flatten__") else _flatten_by_metadata
        return Adapter(dequantize=_dequantize, requantize=_requantize, flatten=flatten, unflatten=_unflatten)
    return None


def is_quantizer(kind: type) -> bool:
    """Returns whether the class is a quantizer, the object in which a quantized tensor keeps its settings."""
    return _is_a(kind, "Quantizer")


def shape_and_dtype(storage: Any) -> tuple[Any, torch.dtype]:
    """Returns the shape and the high-precision dtype of the values that a Storage object stands for."""
    if _is_a(type(storage), "GroupedTensorStorage"):
        return storage.logical_shape, storage.fake_dtype
    return storage.size(), getattr(storage, "_dtype", torch.float32)  # In release 2.11, a Storage has no `_dtype`.


def forget_derived(tensor: Any) -> None:
    """Drops a `Float8Tensor`'s cached transpose, which is stale after a load. Any other tensor is left alone."""
    if type(tensor).__name__ == "Float8Tensor" and _is_a(type(tensor), "Float8Tensor"):
        tensor._reset_caches()


def _dequantize(tensor: Any) -> torch.Tensor:
    if type(tensor) is torch.Tensor:  # The members of a group without a quantizer are plain.
        return tensor
    # The dtype must be named here, because the default, and `.to(torch.float32)` too, round through bf16.
    values: torch.Tensor = tensor.dequantize(dtype=torch.float32)
    return values


def _requantize(tensor: Any, values: torch.Tensor) -> None:
    if type(tensor) is torch.Tensor:
        tensor.copy_(values)
        return
    quantizer = tensor._get_quantizer()
    if type(quantizer).__name__ == "Float8Quantizer":
        # Delayed scaling would use a scale that was computed for other values. So a temporary quantizer is made, with a
        # scale that fits these values.
        fp8_max = 57344 if "E5M2" in tensor._fp8_dtype.name else 448
        scale = fp8_max / values.abs().max().clamp(min=1e-12)
        quantizer = type(quantizer)(scale.reshape(1), torch.zeros_like(quantizer.amax), tensor._fp8_dtype)
    quantizer.update_quantized(values, tensor)


def _flatten(tensor: Any) -> tuple[Parts, Any]:
    parts, context = flatten_by_protocol(tensor)
    if "_data" in parts:
        # When the data is present, the transpose is only a cache, which may or may not exist. So it is not saved.
        parts = {name: part for name, part in parts.items() if name != "_transpose"}
        context["nontensor_kwargs"]["transpose_invalid"] = True
    return parts, context


def _flatten_by_metadata(tensor: Any) -> tuple[Parts, Any]:
    """Takes a tensor apart into the arguments of its constructor.

    This is for releases without `__tensor_flatten__`, such as those that Megatron 0.16 pins.
    """
    arguments = dict(tensor.get_metadata())
    if arguments.get("data") is not None:
        arguments["data_transpose"] = None  # When the data is present, the transpose is only a cache.
    parts = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    settings = {name: _encode_setting(value) for name, value in arguments.items() if name not in parts}
    return parts, (_BY_METADATA, tensor.dtype if isinstance(tensor, torch.Tensor) else None, settings)


def _unflatten(cls: Any, parts: Parts, context: Any, shape: Any, stride: Any) -> Any:
    is_by_metadata = isinstance(context, tuple) and context[0] == _BY_METADATA
    if is_by_metadata == hasattr(cls, "__tensor_unflatten__"):
        # This is the error for a refused recipe, so the caller falls back on the weight's stored values.
        raise pickle.UnpicklingError(f"this {cls.__name__} was saved with another release of Transformer Engine")
    if not is_by_metadata:
        return unflatten_by_protocol(cls, parts, context, shape, stride)
    _, dtype, settings = context
    arguments = {name: _decode_setting(*setting) for name, setting in settings.items()}
    if dtype is not None:
        arguments.update(shape=shape, dtype=dtype, device=next(iter(parts.values())).device)
    return cls(**arguments, **parts)


def _encode_setting(value: Any) -> tuple[str, Any]:
    """Returns a setting as (its kind, what to pickle), in a form that `weights_only` loads."""
    if hasattr(type(value), "__members__"):
        return "enum", (type(value).__name__, value.name)
    if is_quantizer(type(value)):
        return "quantizer", (type(value), {name: _encode_setting(item) for name, item in vars(value).items()})
    if isinstance(value, torch.distributed.ProcessGroup):
        return "value", None
    # A quantizer's scale is a view. Without the clone, the pickle would hold the scales of the whole layer.
    return "value", value.detach().clone() if isinstance(value, torch.Tensor) else value


def _decode_setting(kind: str, encoded: Any) -> Any:
    if kind == "enum":
        return getattr(sys.modules[_KERNELS], encoded[0]).__members__[encoded[1]]
    if kind == "quantizer" and is_quantizer(encoded[0]):
        quantizer = object.__new__(encoded[0])
        vars(quantizer).update({name: _decode_setting(*setting) for name, setting in encoded[1].items()})
        return quantizer
    return encoded


def _members(group: Any) -> list[Any]:
    return list(group.quantized_tensors or group.split_into_quantized_tensors())


def _dequantize_group(group: Any) -> torch.Tensor:
    return torch.cat([_dequantize(member).flatten() for member in _members(group)])


def _requantize_group(group: Any, values: torch.Tensor) -> None:
    members = _members(group)
    sizes = [member.size().numel() for member in members]
    for member, member_values in zip(members, values.flatten().split(sizes), strict=True):
        _requantize(member, member_values.view(member.size()))


def _flatten_group(group: Any) -> tuple[Parts, Any]:
    """Returns a group's buffers and its context, which is pickled into checkpoints and so must stay a plain tuple."""
    parts = {name: getattr(group, name) for name in _GROUPED_PARTS if getattr(group, name) is not None}
    settings = {name: getattr(group, name) for name in _GROUPED_SETTINGS}
    settings.update(shapes=group.tensor_shapes, with_gemm_swizzled_scales=group._with_gemm_swizzled_scales)
    return parts, (tuple(group.logical_shape), group.fake_dtype, settings)


def _unflatten_group(cls: Any, parts: Parts, context: Any, shape: Any, stride: Any) -> Any:
    logical_shape, dtype, settings = context
    # The constructor takes the `rowwise_data` attribute as `data`.
    tensors = {name.removeprefix("rowwise_"): part for name, part in parts.items()}
    return cls(logical_shape, dtype, **settings, **tensors)
