"""The recorder looks into a user's objects. That must neither fail nor change the run."""

import random

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.plugin.resume.programs import SAMPLES, Curriculum, loading
from tests.plugin.resume.support import difference


class Proxy:
    __slots__ = ()

    def __getattr__(self, name):
        raise KeyError(name)

    @property
    def __class__(self):
        raise RuntimeError("It is not bound yet.")


class Lazy(dict):
    def __init__(self):
        super().__init__({1: 2})
        self.__dict__ = self

    def values(self):
        random.random()
        return super().values()


def with_awkward_attributes(module):
    rows = Curriculum()
    rows.transform, rows.transforms, rows.keys, rows.large = Proxy(), [Lazy(), Proxy()], range(2**64), [10**5000]
    rows.ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    return DataLoader(rows, 2)


class ShufflesToCount(Sampler):
    def __init__(self, source):
        self.source = source

    @property
    def generator(self):
        return torch.Generator().manual_seed(self.source.randrange(100))

    def __len__(self):
        return len(list(iter(self)))

    def __iter__(self):
        return iter(torch.randperm(SAMPLES, generator=self.generator).tolist())


PROGRAMS = {
    "awkward attributes": loading(with_awkward_attributes),
    "a length that draws": loading(lambda _: DataLoader(range(SAMPLES), 2, sampler=ShufflesToCount(random))),
    "a length that draws from a generator": loading(
        lambda _: DataLoader(range(SAMPLES), 2, sampler=ShufflesToCount(random.Random(0)))
    ),
    "NumPy's integers": loading(
        lambda _: StatefulDataLoader(range(SAMPLES), 2, num_workers=numpy.int64(0)),
        accumulate_grad_batches=numpy.int64(2),
    ),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_trains_as_under_stock_and_resumes_exactly(tmp_path, name):
    program = PROGRAMS[name]
    stock = program.fit(tmp_path, saves="stock", numbers=[6], plugin=False)
    straight = program.fit(tmp_path, saves="saves", numbers=[6])
    assert difference(straight, stock, 0) is None
    path, before = straight.saves[6]
    resumed = program.fit(tmp_path, resume=path, seed=1)
    assert (difference(resumed, straight, before), resumed.warnings) == (None, [])
