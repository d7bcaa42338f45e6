"""A resume that cannot be exact says so, in one warning."""

import itertools
import random

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, Sampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.plugin.resume.programs import (
    SAMPLES,
    Augmented,
    CountsSteps,
    Curriculum,
    Normed,
    StartsAt,
    SumsItsEpochs,
    loading,
)
from tests.plugin.resume.support import (
    Model,
    Program,
    assert_exact,
    assert_warned,
    difference,
    on_ranks,
    rank,
    resume_each,
)


class OrderedBy(Sampler):
    """Its order, and any offset, come from a function, into which no one can look."""

    def __init__(self, order):
        self.order = order

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return iter(self.order())


def in_a_hidden_order(module):
    order = list(range(SAMPLES))[:: -1 if module.trainer.ckpt_path else 1]
    return DataLoader(range(SAMPLES), 2, sampler=OrderedBy(lambda: order))


def in_an_order_that_only_begins_alike(module):
    order = [0, 1, *list(range(2, SAMPLES))[:: -1 if module.trainer.ckpt_path else 1]]
    return DataLoader(range(SAMPLES), 2, sampler=OrderedBy(lambda: order))


class ShufflesInPlace(Sampler):
    def __init__(self):
        self.order = list(range(SAMPLES))

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class Endless(OrderedBy):
    def __init__(self):
        self.indices = itertools.cycle(range(SAMPLES - 1))

    def __iter__(self):
        return itertools.islice(self.indices, SAMPLES)


class SplitsInSetup(L.LightningDataModule):
    def setup(self, stage):
        self.rows = Subset(range(100), torch.randperm(100)[:SAMPLES].tolist())

    def train_dataloader(self):
        return DataLoader(self.rows, 2)


def shifted_by_the_epoch(module):
    rows = Curriculum()
    rows.shift = 3 * module.current_epoch
    return DataLoader(rows, 2)


class NeverResets(StartsAt):
    def __iter__(self):
        return iter(range(self.start, SAMPLES))


class KeepsItsOffset(CountsSteps):
    sampler = NeverResets


class DrawsATarget(Model):
    target = 0

    def on_train_epoch_start(self):
        self.target = torch.randn(2)

    def training_step(self, batch):
        return self.loss(batch) + (self.head.bias * self.target).sum()


class HooksItselfOnce(Model):
    is_hooked = False

    def on_train_epoch_start(self):
        if not self.is_hooked:
            self.head.register_forward_hook(lambda module, inputs, output: output * 2)
            self.is_hooked = True


class AveragesAfterEachBatch(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(2))

    def on_train_batch_end(self, *_):
        self.average.data.lerp_(self.head.bias.data, 0.5)


def with_a_sampler_without_state(module):
    return StatefulDataLoader(range(SAMPLES), 2, sampler=RandomSampler(range(SAMPLES)))


def with_persistent_workers(module):
    return DataLoader(Augmented(), 2, num_workers=1, persistent_workers=True, multiprocessing_context="fork")


# Each has the number of a save, and a part of its warning.
INEXACT = {
    "another order": (loading(in_a_hidden_order), (1, "does not draw the indices")),
    "another order after the first batch": (loading(in_an_order_that_only_begins_alike), (1, "does not draw the")),
    "shuffled in place": (loading(lambda _: DataLoader(range(SAMPLES), 2, sampler=ShufflesInPlace())), (4, ".order")),
    "an endless iterator": (loading(lambda _: DataLoader(range(SAMPLES), 2, sampler=Endless())), (4, "start over")),
    "another split": (Program(data=SplitsInSetup), (4, "loader0.dataset.indices")),
    "built from the epoch, and not reloaded": (loading(shifted_by_the_epoch), (6, "loader0.dataset.shift")),
    "an offset that stays": (Program(data=KeepsItsOffset), (1, "still applies it")),
    "an object from the epoch's start": (Program(DrawsATarget), (6, "module.target")),
    "a flag from the epoch's start": (Program(HooksItselfOnce), (6, "module.is_hooked")),
    "a hook after the saving one": (Program(AveragesAfterEachBatch), (6, "on_train_batch_end changes the run")),
    "a random sampler under torchdata": (loading(with_a_sampler_without_state), (6, "shuffles and has no state")),
    "persistent workers": (loading(with_persistent_workers), (4, "persistent workers")),
}


@pytest.mark.sampled(at_least=6)
@pytest.mark.parametrize("name", INEXACT)
def test_it_differs_and_says_why(tmp_path, name):
    program, (number, text) = INEXACT[name]
    assert_warned(resume_each(tmp_path, program, [number]), text)


def test_a_sampler_with_a_hidden_offset_is_not_skipped_twice(tmp_path):
    def make_loader(module):
        start = 2 * module.trainer.global_step
        return DataLoader(range(SAMPLES), 2, sampler=OrderedBy(lambda: range(start, SAMPLES)))

    ((found, heard),) = resume_each(tmp_path, loading(make_loader, epochs=1), [1]).values()
    assert (found, len(heard)) == (None, 1)  # It cannot be told from a sampler with another order.


def test_a_checkpoint_without_a_record_warns_in_the_middle_of_an_epoch(tmp_path):
    straight = Program().fit(tmp_path, saves="saves", numbers=[1], plugin=False)
    resumed = Program().fit(tmp_path, resume=straight.saves[1][0])
    assert_warned({1: (difference(resumed, straight, 2), resumed.warnings)}, "without the plugin's record")


class FailsInABatch(L.Callback):
    def on_before_backward(self, trainer, *_):
        if trainer.global_step == 2:
            raise ZeroDivisionError

    def on_exception(self, trainer, *_):
        trainer.save_checkpoint(f"{trainer.default_root_dir}/failed.ckpt")


def test_a_save_in_the_middle_of_a_batch_is_warned_of(tmp_path):
    with pytest.raises(ZeroDivisionError):
        Program(Normed, lambda: [FailsInABatch()]).fit(tmp_path)
    straight, resumed = (Program(Normed).fit(tmp_path, resume=path) for path in (None, tmp_path / "failed.ckpt"))
    assert_warned({2: (difference(resumed, straight, 2), resumed.warnings)}, "in the middle of a batch")


def test_a_metric_may_be_logged_with_other_options_after_a_resume(tmp_path):
    class ShowsIt(SumsItsEpochs):
        def log(self, *args, **kwargs):
            super().log(*args, **kwargs, prog_bar=True)

    straight = Program(SumsItsEpochs).fit(tmp_path, saves="saves", numbers=[1])
    resumed = Program(ShowsIt).fit(tmp_path, resume=straight.saves[1][0])
    assert resumed.batches == straight.batches[2:]
    assert_warned({1: (difference(resumed, straight, 2), resumed.warnings)}, "other options")


def in_another_order_on_rank_1(module):
    order = list(range(SAMPLES))[:: -1 if module.trainer.ckpt_path and rank() == 1 else 1]
    return DataLoader(range(SAMPLES), 2, sampler=OrderedBy(lambda: order))


ON_ONE_RANK = {"order": (loading(in_another_order_on_rank_1, use_distributed_sampler=False, epochs=1), None)}


def test_rank_0_warns_of_what_another_rank_has_found(tmp_path):
    first, second = on_ranks(2, tmp_path, "order", f"{__name__}:ON_ONE_RANK", [1], strategy="ddp")
    assert_warned(first, "does not draw the indices")
    assert second[1][1] == []


ON_THREE_RANKS = {"plain": (Program(), None)}


@pytest.mark.slow
def test_ddp_on_three_ranks_warns_unless_it_keeps_its_first_buckets(tmp_path):
    table = f"{__name__}:ON_THREE_RANKS"
    assert_warned(on_ranks(3, tmp_path, "plain", table, [6], strategy="ddp")[0], "DDP's first step")
    for outcomes in on_ranks(3, tmp_path / "kept", "plain", table, [6], strategy="ddp_find_unused_parameters_true"):
        assert_exact(outcomes)
