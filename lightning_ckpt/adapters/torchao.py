"""torchao's FP8 training weight: a wrapper without storage around the high-precision values."""

import sys
from typing import Any

import torch


def _is_fp8_weight(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torchao.float8.fsdp_utils")
    return module is not None and isinstance(tensor, module.WeightWithDynamicFloat8CastTensor)


def unwrap(tensor: Any) -> torch.Tensor:
    inner: torch.Tensor = tensor._tensor if _is_fp8_weight(tensor) else tensor
    return inner


def forget_scale(tensor: Any) -> None:
    """`copy_` leaves the old weights' scale behind. Without one, torchao derives it at the next all-gather."""
    if _is_fp8_weight(tensor):
        tensor._precomputed_scale = None
