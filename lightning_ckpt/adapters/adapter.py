"""What must be known of a tensor that wraps others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Parts = Mapping[str, Any]  # a wrapper's inner tensors, such as its codes and scales


def flatten_by_protocol(wrapper: Any) -> tuple[Parts, Any]:
    names, context = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, context


def unflatten_by_protocol(kind: Any, parts: Parts, context: Any, shape: Any, stride: Any) -> Any:
    return kind.__tensor_unflatten__(parts, context, torch.Size(shape), stride)


def copy_values(wrapper: Any, values: torch.Tensor) -> None:
    wrapper.copy_(values)


@dataclass(frozen=True)
class Adapter:
    dequantize: Callable[[Any], torch.Tensor] | None = None
    requantize: Callable[[Any, torch.Tensor], object] = copy_values  # in place
    flatten: Callable[[Any], tuple[Parts, Any]] | None = flatten_by_protocol
    unflatten: Callable[[Any, Parts, Any, Any, Any], Any] = unflatten_by_protocol
