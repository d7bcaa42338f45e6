"""Transformer Engine's quantized and grouped tensors, and their Storage classes, which are not torch tensors."""

from typing import Any

import torch

from lightning_ckpt.adapters.adapter import Adapter, Parts, flatten_by_protocol

LIBRARY = "transformer_engine"
_GROUPED_PARTS = (
    *("rowwise_data", "columnwise_data", "scale_inv", "columnwise_scale_inv", "amax", "columnwise_amax", "scale"),
    *("first_dims", "last_dims", "tensor_offsets"),
)
_GROUPED_SETTINGS = (
    *("num_tensors", "quantizer", "offsets", "scale_inv_offsets", "columnwise_scale_inv_offsets"),
    *("row_scaled_nvfp4", "nvfp4_use_4over6", "nvfp4_e4m3_max"),
)


def _is_a(kind: type, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith(f"{LIBRARY}.") for base in kind.__mro__)


def adapter_for(kind: type) -> Adapter | None:
    if _is_a(kind, "GroupedTensorStorage"):
        return Adapter(_dequantize_group, _requantize_group, _flatten_group, _unflatten_group)
    if _is_a(kind, "QuantizedTensorStorage"):
        return Adapter(_dequantize, _requantize, _flatten if hasattr(kind, "__tensor_flatten__") else None)
    return None


def is_quantizer(kind: type) -> bool:
    return _is_a(kind, "Quantizer")


def shape_and_dtype(storage: Any) -> tuple[Any, torch.dtype]:
    is_group = _is_a(type(storage), "GroupedTensorStorage")
    return (storage.logical_shape, storage.fake_dtype) if is_group else (storage.size(), storage._dtype)


def forget_derived(tensor: Any) -> None:
    if type(tensor).__name__ == "Float8Tensor" and _is_a(type(tensor), "Float8Tensor"):
        tensor._reset_caches()  # the transpose


def _dequantize(tensor: Any) -> torch.Tensor:
    """Its default, and `.to(torch.float32)`, round through bf16."""
    is_plain = type(tensor) is torch.Tensor  # a member of a group without a quantizer
    values: torch.Tensor = tensor if is_plain else tensor.dequantize(dtype=torch.float32)
    return values


def _requantize(tensor: Any, values: torch.Tensor) -> None:
    if type(tensor) is torch.Tensor:
        tensor.copy_(values)
        return
    quantizer = tensor._get_quantizer()
    if type(quantizer).__name__ == "Float8Quantizer":  # delayed scaling would use a scale that was not made for these
        limit = 57344 if "E5M2" in tensor._fp8_dtype.name else 448
        scale = limit / values.abs().max().clamp(min=1e-12)
        quantizer = type(quantizer)(scale.reshape(1), torch.zeros_like(quantizer.amax), tensor._fp8_dtype)
    quantizer.update_quantized(values, tensor)


def _flatten(tensor: Any) -> tuple[Parts, Any]:
    parts, context = flatten_by_protocol(tensor)
    if "_data" in parts:  # then the transpose is only a cache, which comes and goes
        parts = {name: part for name, part in parts.items() if name != "_transpose"}
        context["nontensor_kwargs"]["transpose_invalid"] = True
    return parts, context


def _members(group: Any) -> list[Any]:
    return list(group.quantized_tensors or group.split_into_quantized_tensors())


def _dequantize_group(group: Any) -> torch.Tensor:
    return torch.cat([_dequantize(member).flatten() for member in _members(group)])


def _requantize_group(group: Any, values: torch.Tensor) -> None:
    members = _members(group)
    for member, own in zip(members, values.flatten().split([m.size().numel() for m in members]), strict=True):
        _requantize(member, own.view(member.size()))


def _flatten_group(group: Any) -> tuple[Parts, Any]:
    parts = {name: getattr(group, name) for name in _GROUPED_PARTS if getattr(group, name) is not None}
    settings = {name: getattr(group, name) for name in _GROUPED_SETTINGS}
    settings.update(shapes=group.tensor_shapes, with_gemm_swizzled_scales=group._with_gemm_swizzled_scales)
    return parts, (tuple(group.logical_shape), group.fake_dtype, settings)


def _unflatten_group(kind: Any, parts: Parts, context: Any, shape: Any, stride: Any) -> Any:
    logical_shape, dtype, settings = context
    return kind(logical_shape, dtype, **settings, **{n.removeprefix("rowwise_"): part for n, part in parts.items()})
