"""Describes where two nested states differ."""

from collections.abc import Mapping

import torch

from tests.support.compare import assert_same


def differences(actual, expected, where):
    """Compares nested state bit for bit. Of a list it reports only the first entry that differs, as the rest follow."""
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        found = [f"{where} lacks {key!r}" for key in expected if key not in actual]
        found += [f"{where} has an extra {key!r}" for key in actual if key not in expected]
        for key in (key for key in expected if key in actual):
            found += differences(actual[key], expected[key], f"{where}[{key!r}]")
        return found
    if type(actual) is type(expected) and isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=False)):
            if found := differences(*pair, f"{where}[{index}]"):
                return found
        return [] if len(actual) == len(expected) else [f"{where} has {len(actual)} entries, not {len(expected)}"]
    try:
        assert_same(actual, expected)
    except AssertionError:
        return [f"{where} is {_describe(actual)}, not {_describe(expected)}"]
    return []


def _describe(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} with sum {value.double().sum().item()!r}"
    return f"{value!r:.100}"
