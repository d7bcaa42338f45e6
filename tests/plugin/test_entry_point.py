"""Our callback factory, among those of other packages."""

import sys

import lightning as L
import pytest

from lightning_ckpt import SafeCheckpointCallback, SafeCheckpointIO
from lightning_ckpt.plugin import attach
from lightning_ckpt.plugin.callback import equip
from tests.support.files import names
from tests.support.training import Net, every_epoch, make_trainer


class Theirs(L.Callback):
    steps = 0

    def on_train_batch_end(self, *_):
        self.steps += 1


def make_callbacks():
    return [Theirs()]


@pytest.fixture(params=["before ours", "after ours"])
def another_package(request, tmp_path, monkeypatch):
    metadata = tmp_path / "site/other-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: other\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        f"[lightning.pytorch.callbacks_factory]\nother = {__name__}:make_callbacks\n"
    )
    paths = [str(metadata.parent), *sys.path] if request.param == "before ours" else [*sys.path, str(metadata.parent)]
    monkeypatch.setattr(sys, "path", paths)


def theirs_in(trainer):
    return [callback for callback in trainer.callbacks if isinstance(callback, Theirs)]


@pytest.mark.parametrize("way", ["plugin", "callback"])
def test_another_packages_callback_runs(tmp_path, another_package, way):
    ours = [SafeCheckpointCallback()] if way == "callback" else []
    plugins = [SafeCheckpointIO()] if way == "plugin" else []
    trainer = make_trainer(tmp_path, every_epoch(tmp_path / "run"), *ours, plugins=plugins)
    assert [type(callback).__name__ for callback in trainer.callbacks] == [
        "SafeCheckpointCallback",
        "Theirs",
        "ModelCheckpoint",
    ]
    trainer.fit(Net())
    assert [callback.steps for callback in theirs_in(trainer)] == [4]
    assert names(tmp_path / "run") == ["0.ckpt", "1.ckpt"]


def test_equipping_from_within_the_factory_would_drop_it(tmp_path, another_package, monkeypatch):
    monkeypatch.setattr(attach, "bind_trainer", equip)
    assert theirs_in(make_trainer(tmp_path, plugins=[SafeCheckpointIO()])) == []


def test_the_users_list_does_not_carry_the_plugin_to_the_next_trainer(tmp_path):
    callbacks = [every_epoch(tmp_path)]
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    L.Trainer(callbacks=callbacks, plugins=[SafeCheckpointIO()], **options)
    assert not isinstance(L.Trainer(callbacks=callbacks, **options).strategy.checkpoint_io, SafeCheckpointIO)
