"""litdata's streaming loader, on files of its own making."""

import os
from importlib.util import find_spec

import pytest

from tests.plugin.resume.programs import loading
from tests.plugin.resume.support import assert_exact, resume_each, resume_twice
from tests.support.ranks import reuse_ranks

pytestmark = pytest.mark.skipif(find_spec("litdata") is None, reason="needs litdata, which `make test` installs")


def write_samples(directory, numbers):
    from litdata.streaming import Cache

    cache = Cache(str(directory), chunk_size=2)
    for index, number in enumerate(numbers):
        cache[index] = number
    cache.done()
    cache.merge()


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    monkeypatch.setenv("LITDATA_CACHE_DIR", str(tmp_path / "cache"))
    write_samples(tmp_path / "first", range(8))
    write_samples(tmp_path / "second", range(100, 108))
    return tmp_path


def streaming(root, workers=0, combined=False, drop_last=None, **options):
    def make_loader(module):
        from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset

        first, second = (
            StreamingDataset(str(root / name), shuffle=True, drop_last=drop_last) for name in ("first", "second")
        )
        samples = CombinedStreamingDataset([first, second], seed=1) if combined else first
        context = "fork" if workers else None
        return StreamingDataLoader(samples, batch_size=2, num_workers=workers, multiprocessing_context=context)

    return loading(make_loader, **options)


def assert_exact_but_for_the_workers(outcomes):
    """The warning cannot know that these workers draw nothing."""
    assert all(len(heard) <= 1 for _, heard in outcomes.values())
    others = {
        number: (found, [line for line in heard if "workers draw at random" not in line or ";" in line])
        for number, (found, heard) in outcomes.items()
    }
    assert_exact(others)


@pytest.mark.parametrize(("options", "number"), [({}, 1), ({"limit_train_batches": 3}, 3)], ids=str)
def test_it_goes_on_and_then_begins_the_next_epoch(root, options, number):
    assert_exact(resume_each(root, streaming(root, **options), [number]))


def test_stock_sees_other_batches(root):
    ((found, _),) = resume_each(root, streaming(root), [1], plugin=False).values()
    assert found.startswith("batches")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"limit_train_batches": 3},
        {"accumulate_grad_batches": 3},
        {"reload_dataloaders_every_n_epochs": 2},
        {"combined": True, "epochs": 2},
        {"workers": 2},
        {"workers": 2, "limit_train_batches": 3},
    ],
    ids=str,
)
def test_it_does_so_from_every_save(root, options):
    outcomes = resume_each(root, streaming(root, **options))
    assert_exact_but_for_the_workers(outcomes) if "workers" in options else assert_exact(outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_the_resumed_runs_own_checkpoint_resumes_too(root, workers):
    assert_exact_but_for_the_workers(resume_twice(root, streaming(root, workers), 5))


def on_a_rank(root, function, *args, drop_last=None):
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", LITDATA_CACHE_DIR=str(root / "cache"))
    return function(root, streaming(root, drop_last=drop_last, strategy="ddp", epochs=2), *args)


def fit(root, program, resume):
    return program.fit(root, saves=None if resume else "saves", resume=resume)


@pytest.mark.slow
def test_it_does_so_on_two_ranks(root):
    for outcomes in reuse_ranks(2, on_a_rank, root, resume_each):
        assert_exact(outcomes)


@pytest.mark.slow
def test_on_fewer_ranks_the_epoch_goes_on_with_the_samples_that_are_left(root):
    saved = reuse_ranks(2, on_a_rank, root, fit, None, drop_last=True)
    (resumed,) = reuse_ranks(1, on_a_rank, root, fit, saved[0].saves[0][0], drop_last=True)
    batches = [run.batches[0] for run in saved] + [batch for batch in resumed.batches if batch[0] == 0]
    assert sorted(sample for _, _, samples in batches for sample in samples) == list(range(8))
    assert ["the ranks have changed" in line for line in resumed.warnings] == [True]


@pytest.mark.slow
def test_it_starts_over_where_litdata_refuses_its_state(root):
    """Its default for `drop_last` depends on the number of ranks."""
    saved = reuse_ranks(2, on_a_rank, root, fit, None)
    (resumed,) = reuse_ranks(1, on_a_rank, root, fit, saved[0].saves[0][0])
    assert ["starts over" in line for line in resumed.warnings] == [True]
