"""Fingerprints tell tensors apart. The way that serves a GPU is plain torch, so it runs on the CPU too."""

import collections

import pytest
import torch

from lightning_ckpt.engine.rank_local.fingerprints import fingerprints, plain_parts, summary_on_device

SIZE = 10_007
CHANGES = {
    "one bit": lambda values: values.index_put_([torch.tensor(SIZE // 2)], values[SIZE // 2].nextafter(values[0] + 9)),
    "the last value": lambda values: values[-1:].neg_(),
    "all signs": lambda values: values.neg_(),
    "two neighbours swapped": lambda values: values[5000:5002].copy_(values[5000:5002].flip(0)),
}
WAYS = {
    "cpu": lambda values: fingerprints([values], [False]),
    "device": lambda values: summary_on_device(values, samples=False).tolist(),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES)
def test_any_change_shows_and_a_copy_does_not(way, dtype, change):
    values = torch.randn(SIZE + 1, generator=torch.Generator().manual_seed(0)).to(dtype)[1:]
    before = WAYS[way](values)
    assert WAYS[way](values.clone()) == before
    CHANGES[change](values)
    assert WAYS[way](values) != before


def test_the_shape_and_the_dtype_count_but_not_the_memory_order():
    values = torch.arange(12.0).view(3, 4)
    tensors = [values, values.t().contiguous().t(), values.view(4, 3), values.view(torch.int32), values[:0]]
    same, *others = fingerprints(tensors, [False] * 5)
    assert [number == same for number in others] == [True, False, False, False]


def test_tensors_are_found_inside_any_object():
    values = torch.arange(3.0)
    assert plain_parts(collections.deque([{"a": values}]))[0] is values
    assert [part.tolist() for part in plain_parts(values.to_sparse())] == [[[1, 2]], [1.0, 2.0]]
    assert plain_parts(lambda: values) == []
