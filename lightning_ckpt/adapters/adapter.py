"""The operations that are needed to save and load one class of wrapper tensor, and their defaults.

Everything here is rank-local and runs in the caller's thread.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

# A wrapper's inner tensors by name, such as its codes and scales.
Parts = Mapping[str, Any]


def flatten_by_protocol(wrapper: Any) -> tuple[Parts, Any]:
    """Returns a wrapper's inner tensors and its context, by torch's `__tensor_flatten__` protocol."""
    names, context = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, context


def unflatten_by_protocol(cls: Any, parts: Parts, context: Any, shape: Any, stride: Any) -> Any:
    """Builds a wrapper of class `cls` from its inner tensors, by torch's `__tensor_unflatten__` protocol."""
    return cls.__tensor_unflatten__(parts, context, torch.Size(shape), stride)


def copy_values(wrapper: Any, values: torch.Tensor) -> None:
    """Sets a wrapper from plain values with the `copy_` of the wrapper's class."""
    wrapper.copy_(values)


@dataclass(frozen=True)
class Adapter:
    """Says how to get and set the values of one class of wrapper tensor, and how to take it apart.

    Attributes:
        dequantize: Returns a wrapper's values as a plain tensor. If it is None, the values are unknown, and the
            wrapper loads only with the sharding that it was saved with.
        requantize: Sets a wrapper in place from float32 values.
        flatten: Returns a wrapper's inner tensors, and a picklable context with whatever else is needed to rebuild it.
            It is None for a class that cannot be taken apart.
        unflatten: Builds a wrapper from its class, inner tensors, context, shape and stride.
    """

    dequantize: Callable[[Any], torch.Tensor] | None = None
    requantize: Callable[[Any, torch.Tensor], object] = copy_values
    flatten: Callable[[Any], tuple[Parts, Any]] | None = flatten_by_protocol
    unflatten: Callable[[Any, Parts, Any, Any, Any], Any] = unflatten_by_protocol
