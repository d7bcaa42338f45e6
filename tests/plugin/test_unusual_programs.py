"""Programs that work with stock Lightning, and must work alike with the plugin."""

import pickle
import time

import lightning as L
import pytest
import torch
import torch.distributed as dist

import lightning_ckpt
from lightning_ckpt import SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.faults import on_new_file
from tests.support.files import names
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer, training_state


def fit(root, strategy, module, plugin=True, resume=None, layout="auto", epochs=3, **hyperparameters):
    record = Record()
    options = {"strategy": make_strategy(strategy), "plugins": [SafeCheckpointIO(layout=layout)] if plugin else None}
    trainer = make_trainer(root, record, every_epoch(root / "resumed" if resume else root), epochs=epochs, **options)
    trainer.fit(module(seed=1 if resume else 0, **hyperparameters), ckpt_path=resume)
    return record


class Backwards(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = dict(checkpoint["state_dict"])  # which drops its _metadata

    def configure_optimizers(self):
        return torch.optim.Adam(list(self.parameters())[::-1], lr=0.01)


class TwoRates(Net):
    def configure_optimizers(self):
        groups = [{"params": self.layers[:2].parameters(), "lr": 0.1}, {"params": self.layers[2:].parameters()}]
        return torch.optim.Adam(groups[::-1] if self.hparams.seed else groups, lr=0.001)  # swapped on resume


class RowScaledSGD(torch.optim.Optimizer):
    """Its state has one value a row, not one a weight."""

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            closure and closure()
        for parameter in (p for p in self.param_groups[0]["params"] if p.ndim == 2 and p.grad is not None):
            state = self.state[parameter]
            state["rows"] = state.get("rows", 1) + parameter.grad.square().mean(1, keepdim=True)
            parameter.sub_(0.1 * parameter.grad / state["rows"].sqrt())


class RowScaled(Net):
    def configure_optimizers(self):
        return RowScaledSGD(self.parameters(), {"lr": 0.1})


@pytest.mark.sampled(at_least=3)
@pytest.mark.parametrize(
    ("module", "strategy", "saved_by_plugin"),
    [
        (Backwards, "gathered", False),
        (Backwards, "gathered", True),
        (Backwards, "fsdp2", True),
        (TwoRates, "fsdp2", True),
        (TwoRates, "gathered", False),
        (RowScaled, "fsdp2", True),
        (RowScaled, "gathered", True),
    ],
)
def test_optimizer_state_returns_to_its_own_parameter(tmp_path, module, strategy, saved_by_plugin):
    reference = reuse_ranks(2, fit, tmp_path, strategy, module, plugin=saved_by_plugin)[0]
    resumed = reuse_ranks(2, fit, tmp_path, strategy, module, resume=tmp_path / "0.ckpt")[0]
    assert resumed.losses == reference.losses[2:]
    assert_same(resumed.end["moments"], reference.end["moments"])


@pytest.mark.parametrize(("source", "target"), [("ddp", "fsdp2"), ("gathered", "ddp")])
def test_a_file_keeps_its_parameter_order_under_another_strategy(tmp_path, source, target):
    saved = reuse_ranks(2, fit, tmp_path, source, Backwards)[0].end
    resumed = reuse_ranks(2, fit, tmp_path, target, Backwards, resume=tmp_path / "2.ckpt", epochs=4)[0]
    assert_same(resumed.start, saved)


class DriftsApart(Net):
    """Has codebooks that each rank updates for itself, and swaps other weights in on rank 0."""

    def __init__(self, seed):
        super().__init__(seed=seed)
        self.codebooks = torch.nn.ParameterList([torch.zeros(500) for _ in range(4)]).requires_grad_(False)

    def on_train_batch_end(self, *_):
        for codebook in self.codebooks:
            codebook.add_(self.global_rank + 1)

    def on_save_checkpoint(self, checkpoint):
        if self.global_rank == 0:
            checkpoint["state_dict"].update({k: v * 2 for k, v in checkpoint["state_dict"].items() if "layers" in k})


def test_shards_under_ddp_take_from_rank_zero_what_may_differ(tmp_path):
    reuse_ranks(2, fit, tmp_path / "ours", "ddp", DriftsApart, layout="shards")
    reuse_ranks(2, fit, tmp_path / "stock", "ddp", DriftsApart, plugin=False)
    assert_same(*(lightning_ckpt.load(tmp_path / way / "2.ckpt")["state_dict"] for way in ("ours", "stock")))


def train_a_fold_each(root):
    rank, io = dist.get_rank(), SafeCheckpointIO(timeout=5)
    trainer = make_trainer(root, every_epoch(root / f"fold{rank}"), devices=1, plugins=[io])
    trainer.fit(Net(seed=rank))
    if rank == 0:
        trainer.test(ckpt_path="best", verbose=False)


def test_one_device_trainers_inside_a_process_group_are_on_their_own(tmp_path):
    run_ranks(2, train_a_fold_each, tmp_path)
    assert [names(tmp_path / fold) for fold in names(tmp_path)] == [["0.ckpt", "1.ckpt"]] * 2


class Peeks(Net):
    def on_train_start(self):
        if self.trainer.is_global_zero and self.trainer.ckpt_path:
            assert self.trainer.strategy.load_checkpoint(self.trainer.ckpt_path)["epoch"] == 0


def test_rank_zero_alone_may_look_into_the_checkpoint_that_was_resumed(tmp_path):
    reuse_ranks(2, fit, tmp_path, "ddp", Peeks)
    assert reuse_ranks(2, fit, tmp_path, "ddp", Peeks, resume=tmp_path / "0.ckpt")[0].losses


class RollsBack(Net):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.first = training_state(self.trainer)
        if self.current_epoch == 2:
            self.trainer.strategy.load_checkpoint(f"{self.trainer.default_root_dir}/0.ckpt")
            assert_same(training_state(self.trainer)["moments"], self.first["moments"])


@pytest.mark.parametrize("plugin", [True, False])
def test_model_parallel_loads_in_place_when_called_directly(tmp_path, plugin):
    assert reuse_ranks(2, fit, tmp_path, "fsdp2", RollsBack, plugin=plugin)[0].losses


class PicklesItsTrainer(Net):
    def on_train_epoch_start(self):
        assert pickle.loads(pickle.dumps(self.trainer)).global_step == self.global_step


def test_the_trainer_pickles_during_training_as_spawned_workers_need(tmp_path):
    assert len(fit(tmp_path, "auto", PicklesItsTrainer).losses) == 6


class UploadingTrainer(L.Trainer):
    def save_checkpoint(self, filepath, weights_only=False):
        super().save_checkpoint(filepath, weights_only)
        lightning_ckpt.verify(filepath)


class UploadingIO(SafeCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, path, storage_options)
        lightning_ckpt.verify(path)


@pytest.mark.parametrize(("trainer", "io"), [(UploadingTrainer, SafeCheckpointIO), (L.Trainer, UploadingIO)])
def test_a_subclass_that_overrides_the_save_finds_the_file_finished(tmp_path, trainer, io):
    options = {"accelerator": "cpu", "devices": 1, "logger": False, "max_epochs": 2}
    with on_new_file(lambda: time.sleep(0.1)):
        trainer(callbacks=[every_epoch(tmp_path)], plugins=[io()], **options).fit(Net())
    assert names(tmp_path) == ["0.ckpt", "1.ckpt"]
