"""Trainers that are subclassed, wrapped, shared, or given our callback late, all of which stock Lightning serves."""

import functools
import os
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy

from lightning_ckpt import SafeCheckpointCallback, SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.files import names
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer


class Noisy(Net):
    """Only a resume that restores the random state ends with its weights."""

    def training_step(self, batch):
        return super().training_step(batch + torch.randn_like(batch))


def assert_resumes_exactly(root, build, module=Noisy):
    """`build` takes a directory and the callbacks, and returns the Trainer."""
    records = Record(), Record()
    resumed = build(root / "resumed", records[1], every_epoch(root / "resumed"))
    build(root, records[0], every_epoch(root)).fit(module())
    resumed.fit(module(seed=1), ckpt_path=root / "0.ckpt")
    assert_same(records[1].end, records[0].end)


def test_stock_lightning_does_not_resume_that_module_exactly(tmp_path):
    with pytest.raises(AssertionError, match="differs"):
        assert_resumes_exactly(tmp_path, make_trainer)


class SavesTwice(L.Trainer):
    def save_checkpoint(self, filepath, weights_only=None, storage_options=None):
        super().save_checkpoint(f"{filepath}.side", weights_only=True)
        super().save_checkpoint(filepath, weights_only, storage_options)


class SavesASideFileOnRankZero(L.Trainer):
    def save_checkpoint(self, filepath, *args, **kwargs):
        if self.is_global_zero:
            self.strategy.save_checkpoint(self._checkpoint_connector.dump_checkpoint(True), f"{filepath}.side")
        super().save_checkpoint(filepath, *args, **kwargs)


class SavesByItself(SavesASideFileOnRankZero):
    def save_checkpoint(self, filepath, weights_only=None, storage_options=None):
        if self.is_global_zero:
            self.strategy.save_checkpoint({}, f"{filepath}.side")
        self.strategy.save_checkpoint(self._checkpoint_connector.dump_checkpoint(weights_only), filepath)
        self.strategy.barrier()


def resume_under(root, kind, strategy, io=SafeCheckpointIO):
    def build(directory, *callbacks):
        with mock.patch.object(L, "Trainer", kind):
            return make_trainer(directory, *callbacks, strategy=make_strategy(strategy), plugins=[io(timeout=20)])

    assert_resumes_exactly(root, build)


@pytest.mark.sampled("kind")
@pytest.mark.parametrize(
    ("kind", "strategy"),
    [(SavesTwice, "ddp"), (SavesTwice, "fsdp2"), (SavesASideFileOnRankZero, "ddp"), (SavesByItself, "ddp")],
)
def test_a_trainer_may_save_more_than_it_is_asked_to(tmp_path, kind, strategy):
    reuse_ranks(2, resume_under, tmp_path, kind, strategy)
    assert "0.ckpt.side" in names(tmp_path)


class MovesCheckpoints(SafeCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, f"{path}.moved", storage_options)

    def load_checkpoint(self, path, **options):
        return super().load_checkpoint(f"{path}.moved", **options)


def test_an_ios_override_sees_the_load_of_a_sharded_model_as_it_sees_the_save(tmp_path):
    reuse_ranks(2, resume_under, tmp_path, L.Trainer, "fsdp2", MovesCheckpoints)
    assert "0.ckpt" not in names(tmp_path)


class SlimsOnRankZero(Net):
    def on_save_checkpoint(self, checkpoint):
        if self.trainer.is_global_zero:
            del checkpoint["optimizer_states"], checkpoint["lr_schedulers"]


def fit_slim(root):
    make_trainer(root, every_epoch(root), strategy="ddp", plugins=[SafeCheckpointIO(timeout=20)]).fit(SlimsOnRankZero())


def test_a_hook_may_drop_the_training_state_on_rank_zero_alone(tmp_path):
    reuse_ranks(2, fit_slim, tmp_path)
    assert not {"optimizer_states", "lightning_ckpt_overlays"} & set(torch.load(tmp_path / "1.ckpt"))


@pytest.mark.parametrize(
    ("owner", "name", "path_position"),
    [(Strategy, "save_checkpoint", 2), (L.Trainer, "save_checkpoint", 1), (ModelCheckpoint, "_save_checkpoint", 2)],
)
def test_a_wrapper_on_lightnings_own_class_is_called_and_finds_the_file(tmp_path, owner, name, path_position):
    stock, sizes = getattr(owner, name), []

    @functools.wraps(stock)
    def wrapper(*args, **kwargs):
        stock(*args, **kwargs)
        sizes.append(os.path.getsize(args[path_position]))

    with mock.patch.object(owner, name, wrapper):
        resume_under(tmp_path, L.Trainer, "auto")
    assert len(sizes) == 3


class BringsTheCallback(Noisy):
    def configure_callbacks(self):
        return SafeCheckpointCallback()


def test_the_callback_may_come_from_the_module(tmp_path):
    assert_resumes_exactly(tmp_path, make_trainer, BringsTheCallback)


def test_or_be_appended_later(tmp_path):
    def build(*arguments):
        trainer = make_trainer(*arguments)
        trainer.callbacks.append(SafeCheckpointCallback())
        return trainer

    assert_resumes_exactly(tmp_path, build)


def test_two_trainers_may_share_a_strategy(tmp_path):
    build = functools.partial(make_trainer, strategy=SingleDeviceStrategy(), accelerator="auto")
    assert_resumes_exactly(tmp_path, lambda *arguments: build(*arguments, SafeCheckpointCallback()))
