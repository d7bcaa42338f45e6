"""Callbacks and calls that stock Lightning puts up with, and so must we."""

import os
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ckpt import SafeCheckpointIO
from tests.support.faults import held_writer
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, every_epoch, make_trainer

MOCKS = {
    "Mock": mock.Mock,
    "MagicMock": mock.MagicMock,
    "Callback": lambda: mock.MagicMock(spec=L.Callback),
    "ModelCheckpoint": lambda: mock.MagicMock(spec=ModelCheckpoint, dirpath=None, best_model_path=""),
}


class Fails(Net):
    def on_train_epoch_end(self):
        raise KeyError("the program's own")


def hooks_called(root, kind, plugins):
    callback = MOCKS[kind]()
    options = {"enable_checkpointing": kind == "ModelCheckpoint", "plugins": plugins}
    make_trainer(root, callback, epochs=1, **options).fit(Net(), ckpt_path="last")
    with pytest.raises(KeyError, match="the program's own"):
        make_trainer(root, callback, **options).fit(Fails())
    return [name for name, _, _ in callback.method_calls]


@pytest.mark.parametrize("kind", MOCKS)
def test_a_mock_is_called_as_without_the_plugin(tmp_path, kind):
    assert hooks_called(tmp_path, kind, [SafeCheckpointIO()]) == hooks_called(tmp_path, kind, [])


def test_a_checkpoint_is_read_before_the_trainer_has_a_module(tmp_path, layout):
    make_trainer(tmp_path, every_epoch(tmp_path), plugins=[SafeCheckpointIO(layout=layout)]).fit(Net())
    trainer = make_trainer(tmp_path, plugins=[SafeCheckpointIO()])
    assert trainer.strategy.load_checkpoint(tmp_path / "0.ckpt")["global_step"] == 2
    connector = trainer._checkpoint_connector
    connector.resume_start()
    connector.resume_start(tmp_path / "1.ckpt")
    assert connector._loaded_checkpoint["global_step"] == 4


class ReadsTheBest(L.Callback):
    """Reads the best checkpoint on rank 0 alone, while its write is still held up."""

    def __init__(self, release):
        self.release, self.seen = release, []

    def on_train_epoch_start(self, trainer, module):
        if path := trainer.checkpoint_callback.best_model_path:
            was_there = os.path.exists(path)
            trainer.strategy.barrier()
            self.release.set()
            if trainer.is_global_zero:
                trainer.strategy.checkpoint_io.wait()
                self.seen.append((was_there, torch.load(path)["global_step"]))


def fit_and_read(root, strategy):
    with held_writer() as release:
        reader = ReadsTheBest(release)
        trainer = make_trainer(
            root, reader, every_epoch(root), epochs=3, strategy=strategy, plugins=[SafeCheckpointIO()]
        )
        trainer.fit(Net())
    return reader.seen


@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 1), ("ddp", 2)])
def test_a_callback_can_wait_for_the_best_checkpoint_on_one_rank(tmp_path, strategy, ranks):
    first, second = reuse_ranks(ranks, fit_and_read, tmp_path, strategy)[0]
    assert (first, second[1]) == ((False, 2), 4)
