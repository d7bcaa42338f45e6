"""Bit-for-bit comparison of nested states."""

import copy

import torch
from torch.distributed.tensor import DTensor


def assert_same(actual, expected, where="state"):
    assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert torch.equal(_bits(actual), _bits(expected)), f"{where} differs"
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert actual == expected, where


def _bits(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def whole(value):
    """A plain copy in which torch itself has gathered every DTensor, as a reference that owes nothing to us."""
    if isinstance(value, DTensor):
        local = whole(value._local_tensor)
        mesh, placements = value.device_mesh, value.placements
        return DTensor.from_local(local, mesh, placements, shape=value.shape, stride=value.stride()).full_tensor()
    if isinstance(value, torch.Tensor):
        return getattr(value, "_tensor", value).detach().clone()  # torchao's FP8 wrapper
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return copy.deepcopy(value)
