"""What a user changes on purpose for the resumed run holds, as it does without the plugin."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.classification import BinaryAUROC

from tests.plugin.resume.programs import SAMPLES, loading
from tests.plugin.resume.support import Model, Program, Validated, difference
from tests.support.ranks import reuse_ranks


def resume_as(root, saved, changed, number):
    path, _ = saved.fit(root, saves="saves", numbers=[number]).saves[number]
    return changed.fit(root, resume=path), path


def with_a_sampler(seed):
    return loading(lambda _: DataLoader(range(SAMPLES), 2, sampler=DistributedSampler(range(SAMPLES), 1, 0, seed=seed)))


def with_a_generator(seed):
    return loading(lambda _: DataLoader(range(SAMPLES), 2, shuffle=True, generator=torch.Generator().manual_seed(seed)))


@pytest.mark.parametrize(("program", "like"), [(with_a_sampler, slice(4, 8)), (with_a_generator, slice(4))])
def test_a_new_seed_decides_the_order(tmp_path, program, like):
    resumed, _ = resume_as(tmp_path, program(1), program(2), 4)
    fresh = program(2).fit(tmp_path)
    assert [batch[2] for batch in resumed.batches[:4]] == [batch[2] for batch in fresh.batches[like]]
    assert ["not set up as in the saved run" in line for line in resumed.warnings] == [True]


def test_a_seed_that_was_drawn_is_restored(tmp_path):
    straight = with_a_sampler(3_141_592_653).fit(tmp_path, saves="saves", numbers=[6])
    path, before = straight.saves[6]
    resumed = with_a_sampler(2_718_281_828).fit(tmp_path, resume=path)
    assert (difference(resumed, straight, before), resumed.warnings) == (None, [])


class Frozen(Model):
    def on_fit_start(self):
        self.body.requires_grad_(False)


def test_a_layer_that_is_now_frozen_gets_no_pending_gradients(tmp_path):
    options = {"accumulate_grad_batches": 2, "epochs": 1}
    resumed, path = resume_as(tmp_path, Program(options=options), Program(Frozen, options=options), 0)
    assert torch.equal(resumed.end["weights"]["body.0.bias"], torch.load(path)["state_dict"]["body.0.bias"])


def test_a_run_that_stopped_at_a_threshold_goes_on_with_another(tmp_path):
    def program(threshold):
        return Program(Validated, lambda: [EarlyStopping("worse", divergence_threshold=threshold)])

    assert len(resume_as(tmp_path, program(3), program(99), 5)[0].batches) == 8


def test_a_metric_may_get_other_thresholds(tmp_path):
    def program(thresholds):
        class Measured(Model):
            def setup(self, stage):
                self.area = BinaryAUROC(thresholds=thresholds)

            def training_step(self, batch):
                self.area.update(torch.rand(2), batch % 2)
                return self.loss(batch)

        return Program(Measured, options={"epochs": 1})

    resumed, _ = resume_as(tmp_path, program(5), program(7), 1)
    assert ["lack the earlier batches: area" in line for line in resumed.warnings] == [True]


class Freezes(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        module.body.requires_grad_(False).eval()
        module.body[1].p = 0.5


class ShowsItsBody(Model):
    def results(self):
        return self.body[0].bias.requires_grad, self.body.training, self.body[1].p


def test_what_a_callback_had_set_goes_with_it(tmp_path):
    resumed, _ = resume_as(tmp_path, Program(ShowsItsBody, lambda: [Freezes()]), Program(ShowsItsBody), 4)
    assert resumed.end["results"] == (True, True, 0.2)
    assert ["Freezes is no longer a callback" in line for line in resumed.warnings] == [True]


IN_ORDER = loading(lambda _: DataLoader(range(16), 2), epochs=1)


def resume_under_ddp(root, path):
    program = Program(IN_ORDER.model, options={"epochs": 1, "strategy": "ddp"})
    return program.fit(root, resume=path).batches


@pytest.mark.slow
def test_a_loader_that_more_ranks_shorten_has_not_moved_itself_on(tmp_path):
    path, _ = IN_ORDER.fit(tmp_path, saves="saves", numbers=[3]).saves[3]
    by_rank = reuse_ranks(2, resume_under_ddp, tmp_path, path)
    samples = {sample for batches in by_rank for batch in batches for sample in batch[2]}
    assert samples == set(torch.randperm(16, generator=torch.Generator().manual_seed(0))[8:].tolist())
