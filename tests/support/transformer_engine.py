"""Transformer Engine's real tensor classes without its compiled half. Use it in a rank, since it cannot be undone."""

import enum
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

HOME = Path(sys.prefix) / "transformer-engine/transformer_engine"
needs_transformer_engine = pytest.mark.skipif(not HOME.is_dir(), reason="run `make .venv/transformer-engine` first")
# This one is of the releases that megatron-core 0.16 pins.
OLDER = Path(os.environ.get("OLDER_TRANSFORMER_ENGINE", f"{sys.prefix}/transformer-engine-2.11"), "transformer_engine")
needs_older = pytest.mark.skipif(not OLDER.is_dir(), reason="run `make .venv/transformer-engine-2.11` first")

_DTYPES = {"kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6}
_DTYPES |= {"kFloat8E4M3": 7, "kFloat8E5M2": 8, "kFloat4E2M1": 10}


class _Kernels(ModuleType):
    """Lets the library's modules import, and raises when one calls a kernel."""

    DType = enum.IntEnum("DType", _DTYPES)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, MagicMock(side_effect=NotImplementedError(f"{name} is a CUDA kernel")))
        return getattr(self, name)


def _dequantize(tensor, dtype):
    """Stands in for the kernel with which older releases dequantize a Float8Tensor."""
    values = tensor._data.view(torch.float8_e4m3fn).float() * tensor._scale_inv
    return values.bfloat16() if dtype.name == "kBFloat16" else values


def load(home=HOME):
    """The first call in a process picks the release."""
    if "transformer_engine_torch" not in sys.modules:
        os.environ["NVTE_PROJECT_BUILDING"] = "1"  # or it would open CUDA's libraries
        torch.cuda.current_device = lambda: "cpu"  # where it puts the members of a group
        sys.modules["transformer_engine_torch"] = _Kernels("transformer_engine_torch")
        if home == OLDER:
            kernels = sys.modules["transformer_engine_torch"]
            kernels.dequantize = _dequantize
            kernels.Float8BlockScaleTensorFormat = enum.Enum("Float8BlockScaleTensorFormat", "GEMM_READY COMPACT")
        for package in ("", ".pytorch", ".pytorch.optimizers"):  # their __init__ files import every layer
            module = sys.modules[f"transformer_engine{package}"] = ModuleType(f"transformer_engine{package}")
            module.__path__ = [str(home) + package.replace(".", "/")]
    kinds = ["float8", "float8_blockwise", "mxfp8", "nvfp4", *([] if is_older() else ["grouped"])]
    modules = [f"tensor.{kind}_tensor" for kind in kinds]
    found = [vars(importlib.import_module(f"transformer_engine.pytorch.{name}")) for name in ("constants", *modules)]
    classes = {name: value for names in found for name, value in names.items() if name[0].isupper()}
    if is_older():  # Lightning's teardown would have it dequantized, and then quantized again by a kernel.
        classes["QuantizedTensor"].cpu = lambda tensor, *_: tensor
    return SimpleNamespace(**{"DType": _Kernels.DType} | classes)


def is_older():
    return sys.modules["transformer_engine"].__path__ == [str(OLDER)]


def codes(shape, seed):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(torch.float8_e4m3fn).view(torch.uint8)


def scales(shape, seed):
    """Their products with the codes do not fit bf16."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) / 8 + 0.01


def make(name, shape, seed, dtype=torch.bfloat16):
    """A tensor of this class with random codes and scales."""
    te, (rows, columns) = load(), shape
    fp8 = {"fp8_dtype": te.DType.kFloat8E4M3}
    outer = {"fake_dtype": dtype} if name.endswith("Storage") else {"shape": shape, "dtype": dtype, "device": "cpu"}
    both = {"rowwise_data": codes(shape, seed), "columnwise_data": codes(shape, seed).t().contiguous()}
    if name.startswith("Float8Tensor"):
        quantizer = te.Float8Quantizer(torch.ones(1), torch.zeros(1), **fp8)
        inner = {"data": codes(shape, seed), "fp8_scale_inv": scales(1, seed), "quantizer": quantizer, **fp8}
    elif name.startswith("Float8Blockwise"):
        scale = scales((-(-rows // 128), -(-columns // 128)), seed)
        inner = {"rowwise_scale_inv": scale, "columnwise_scale_inv": scale.t().contiguous(), **both, **fp8}
        inner |= {"quantizer": te.Float8BlockQuantizer(**fp8, rowwise=True, columnwise=True), "is_2D_scaled": True}
    elif name.startswith("MXFP8"):
        inner = {"rowwise_scale_inv": codes((rows, columns // 32), seed), **both, **fp8}
        inner |= {"columnwise_data": codes(shape, seed + 1), "columnwise_scale_inv": codes((rows // 32, columns), seed)}
        inner |= {"quantizer": te.MXFP8Quantizer(**fp8), "with_gemm_swizzled_scales": False}
    elif name.startswith("NVFP4"):
        inner = {
            "rowwise_data": codes((rows, columns // 2), seed),
            "rowwise_scale_inv": codes((rows, columns // 16), seed),
        }
        inner |= {
            "amax_rowwise": scales(1, seed),
            "fp4_dtype": te.DType.kFloat4E2M1,
            "with_gemm_swizzled_scales": False,
        }
        inner |= dict.fromkeys(("columnwise_data", "columnwise_scale_inv", "amax_columnwise", "quantizer"))
    else:
        outer = {"shape": shape, "dtype": dtype, "num_tensors": 2, "shapes": [(rows // 2, columns)] * 2}
        inner = {"data": codes(shape, seed).flatten(), "scale_inv": scales(2, seed)}
        inner |= {"quantizer": te.Float8Quantizer(torch.ones(1), torch.zeros(1), **fp8)}
    if is_older():
        inner.pop("with_gemm_swizzled_scales", None)
        outer.pop("fake_dtype", None)
    return getattr(te, name)(**outer, **inner)
