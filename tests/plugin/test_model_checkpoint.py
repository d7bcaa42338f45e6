"""ModelCheckpoint's routine saves: in the background, yet leaving what stock leaves."""

import os
import resource
import threading
import time
from contextlib import suppress

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger
from lightning.pytorch.plugins import AsyncCheckpointIO

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointCallback, SafeCheckpointIO
from tests.support.compare import assert_same, whole
from tests.support.faults import held_writer, listening, on_new_file
from tests.support.files import names
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.training import Net, every_epoch, make_strategy, make_trainer

SETUPS = [("auto", 1, "file"), ("auto", 1, "shards"), ("ddp", 2, "file"), ("ddp", 2, "shards"), ("fsdp2", 2, "auto")]


def train_past_a_held_save(root, strategy, layout):
    class Watch(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 1:
                io.wait()
                release.clear()
                self.saved = whole(module.state_dict())
            if trainer.current_epoch == 2:  # two steps after the held save returned
                assert [name for name in names(root) if name.endswith(".ckpt")] == ["0.ckpt"]
                trainer.strategy.barrier()
                release.set()
                io.wait()
                if trainer.is_global_zero:
                    assert_same(dict(lightning_ckpt.load(root / "1.ckpt")["state_dict"]), self.saved)

    io = SafeCheckpointIO(layout=layout)
    callbacks = Watch(), every_epoch(root, save_top_k=1)
    with held_writer() as release:
        release.set()
        make_trainer(root, *callbacks, epochs=3, strategy=make_strategy(strategy), plugins=[io]).fit(Net())
    return names(root)


@pytest.mark.parametrize(("strategy", "ranks", "layout"), SETUPS)
def test_training_goes_on_and_the_old_checkpoint_stays_until_the_new_is_durable(tmp_path, strategy, ranks, layout):
    assert reuse_ranks(ranks, train_past_a_held_save, tmp_path, strategy, layout) == [["2.ckpt"]] * ranks


def look_when_training_ends(root, strategy, layout):
    seen = []
    look = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda *_: seen.append(names(root)))
    options = {"strategy": make_strategy(strategy), "plugins": [SafeCheckpointIO(layout=layout)]}
    with on_new_file(lambda: time.sleep(0.1)):
        make_trainer(root, look, every_epoch(root, save_top_k=1), **options).fit(Net())
        return [*seen, names(root)]


@pytest.mark.sampled
@pytest.mark.parametrize(("strategy", "ranks", "layout"), SETUPS)
def test_every_rank_has_waited_for_a_slow_disk_when_training_ends(tmp_path, strategy, ranks, layout):
    assert reuse_ranks(ranks, look_when_training_ends, tmp_path, strategy, layout) == [[["1.ckpt"]] * 2] * ranks


def fill_the_disk_after_one_save(root, strategy, layout, failing_rank):
    class FillDisk(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            while trainer.current_epoch == 1 and not (root / "0.ckpt").exists():
                time.sleep(0.01)
            if trainer.current_epoch == 1 and trainer.global_rank == failing_rank:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))

    io = SafeCheckpointIO(layout=layout) if layout else AsyncCheckpointIO()
    callbacks = FillDisk(), every_epoch(root, save_top_k=1)
    trainer = make_trainer(root, *callbacks, strategy=make_strategy(strategy), plugins=[io])
    with pytest.raises((CheckpointError, OSError)) as raised:
        trainer.fit(Net())
    return str(raised.value)


@pytest.mark.parametrize(("strategy", "ranks", "layout"), SETUPS)
def test_a_failed_write_raises_everywhere_and_keeps_the_old_checkpoint(tmp_path, strategy, ranks, layout):
    failing_rank = 0 if layout == "file" else ranks - 1
    for message in run_ranks(ranks, fill_the_disk_after_one_save, tmp_path, strategy, layout, failing_rank):
        assert f"Could not save {tmp_path / '1.ckpt'}" in message
        assert "File too large" in message
        assert ranks == 1 or f"rank {failing_rank}" in message
    assert names(tmp_path) == ["0.ckpt"]
    lightning_ckpt.verify(tmp_path / "0.ckpt")


def test_lightnings_async_io_loses_the_old_checkpoint_there(tmp_path):
    run_ranks(1, fill_the_disk_after_one_save, tmp_path, "auto", None, 0)
    assert "0.ckpt" not in names(tmp_path)


def test_a_failure_stops_training_at_the_next_step(tmp_path):
    def fail():
        raise OSError("the disk is gone")

    def let_the_writer_finish(*_):
        for thread in threading.enumerate():
            if thread.name == "lightning_ckpt-write":
                thread.join()

    pause = L.pytorch.callbacks.LambdaCallback(on_train_epoch_start=let_the_writer_finish)
    trainer = make_trainer(tmp_path, pause, every_epoch(tmp_path), epochs=5, plugins=[SafeCheckpointIO()])
    with on_new_file(fail), pytest.raises(CheckpointError, match="the disk is gone"):
        trainer.fit(Net())
    assert trainer.global_step == 2


CASES = {
    "newest": lambda root: [ModelCheckpoint(root)],
    "top two": lambda root: [ModelCheckpoint(root, monitor="score", save_top_k=2, save_last=True)],
    "one name": lambda root: [ModelCheckpoint(root, "same", monitor="score", save_top_k=2, every_n_train_steps=1)],
    "overwritten": lambda root: [ModelCheckpoint(root, "same", every_n_train_steps=1)],
    "link": lambda root: [ModelCheckpoint(root, save_last="link", every_n_train_steps=3)],
    "top two and link": lambda root: [ModelCheckpoint(root, monitor="score", save_top_k=2, save_last="link")],
    "only last": lambda root: [ModelCheckpoint(root, save_top_k=0, save_last=True)],
    "two lasts": lambda root: [
        ModelCheckpoint(root, save_last=True, every_n_train_steps=3),
        ModelCheckpoint(root, monitor="score", save_last="link"),
    ],
    "two callbacks": lambda root: [
        ModelCheckpoint(root, "same", every_n_train_steps=2, save_weights_only=True),
        ModelCheckpoint(root, "same", monitor="score", save_top_k=3, every_n_train_steps=1),
    ],
}


@pytest.mark.sampled(at_least=4)
@pytest.mark.parametrize("case", CASES)
def test_the_same_checkpoints_are_left_as_by_stock(tmp_path, layout, case):
    def left_by(root, plugins):
        with on_new_file(lambda: time.sleep(0.01)):
            make_trainer(root, *CASES[case](root), epochs=4, plugins=plugins).fit(Net())
            as_stock = [SafeCheckpointCallback(exact_resume=False)] * bool(plugins)
            trainer = make_trainer(root, *as_stock, *CASES[case](root), epochs=6, plugins=plugins)
            trainer.fit(Net(), ckpt_path=None if case == "two lasts" else "last")  # of two, timing picks the newer
            if trainer.checkpoint_callback.best_model_path:
                trainer.test(ckpt_path="best", verbose=False)
        return os.path.basename(trainer.ckpt_path), {
            path.name: (path.is_symlink() and os.readlink(path), lightning_ckpt.load(path)["state_dict"])
            for path in root.iterdir()
        }

    assert_same(left_by(tmp_path / "ours", [SafeCheckpointIO(layout=layout)]), left_by(tmp_path / "stock", None))


def test_the_last_link_never_dangles(tmp_path, layout):
    link, dangling = tmp_path / "last.ckpt", []

    def check(event, arguments):
        if event in ("os.rename", "os.remove", "os.symlink") and link.is_symlink():
            dangling.append(not link.exists())

    with listening(check):
        checkpoint = ModelCheckpoint(tmp_path, save_last="link")
        make_trainer(tmp_path, checkpoint, epochs=4, plugins=[SafeCheckpointIO(layout=layout)]).fit(Net())
    assert set(dangling) == {False}
    resumed = make_trainer(tmp_path, ModelCheckpoint(tmp_path), epochs=4, plugins=[SafeCheckpointIO()])
    resumed.fit(Net(), ckpt_path="last")
    assert resumed.ckpt_path == str(link)


def test_loggers_hear_of_each_checkpoint_once_it_is_there(tmp_path):
    heard = []

    class Logger(CSVLogger):
        def after_save_checkpoint(self, callback):
            heard.append((torch.load(callback.best_model_path)["epoch"], threading.current_thread()))

    options = {"logger": Logger(tmp_path), "plugins": [SafeCheckpointIO()]}
    with on_new_file(lambda: time.sleep(0.1)):
        make_trainer(tmp_path, ModelCheckpoint(tmp_path / "run"), epochs=3, **options).fit(Net())
    assert heard == [(epoch, threading.main_thread()) for epoch in range(3)]


@pytest.mark.parametrize("log_model", [True, "all"])
def test_mlflow_gets_the_checkpoints_that_it_gets_from_stock(tmp_path, monkeypatch, log_model):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")

    def uploaded(root, plugins):
        logger = MLFlowLogger(save_dir=str(root / "store"), log_model=log_model)
        checkpoint = ModelCheckpoint(
            root / "run", "{epoch}", monitor="score", save_top_k=2, auto_insert_metric_name=False, save_last=True
        )
        with on_new_file(lambda: time.sleep(0.05)):
            make_trainer(root, checkpoint, epochs=5, logger=logger, plugins=plugins).fit(Net())
        return {path.name: torch.load(path)["state_dict"] for path in (root / "store").rglob("*.ckpt")}

    ours = uploaded(tmp_path / "ours", [SafeCheckpointIO()])
    assert_same(ours, uploaded(tmp_path / "stock", None))
    assert len(ours) >= 3
    with pytest.warns(UserWarning, match="MLFlowLogger's log_model skips directories"):
        assert uploaded(tmp_path / "shards", [SafeCheckpointIO(layout="shards")]) == {}


class Uploads(ModelCheckpoint):
    def on_train_epoch_end(self, trainer, module):
        super().on_train_epoch_end(trainer, module)
        lightning_ckpt.verify(self.best_model_path)


class SavesFromAnotherHook(ModelCheckpoint):
    def on_train_epoch_start(self, trainer, module):
        self._save_checkpoint(trainer, f"{self.dirpath}/start.ckpt")


class Renames(ModelCheckpoint):
    FILE_EXTENSION = ".pt"


class SavesByHand(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(f"{trainer.default_root_dir}/by-hand.ckpt")


class Crashes(L.Callback):
    def on_train_batch_end(self, *_):
        raise ZeroDivisionError


@pytest.mark.parametrize(
    ("mode", "make_callbacks", "background"),
    [
        ("auto", lambda root: [ModelCheckpoint(root)], True),
        ("thread", lambda root: [Renames(root)], True),
        ("sync", lambda root: [ModelCheckpoint(root)], False),
        ("auto", lambda root: [Uploads(root)], False),
        ("auto", lambda root: [SavesFromAnotherHook(root, save_top_k=0)], False),
        ("auto", lambda root: [SavesByHand(), ModelCheckpoint(root, save_top_k=0)], False),
        ("auto", lambda root: [Crashes(), ModelCheckpoint(root, save_on_exception=True)], False),
    ],
    ids=[
        "stock",
        "harmless subclass",
        "sync mode",
        "subclass that uses the file",
        "other hook",
        "by hand",
        "on an exception",
    ],
)
def test_only_routine_saves_run_in_the_background(tmp_path, mode, make_callbacks, background):
    writers = set()
    trainer = make_trainer(tmp_path, *make_callbacks(tmp_path), plugins=[SafeCheckpointIO(mode=mode)])
    with on_new_file(lambda: writers.add(threading.current_thread())), suppress(ZeroDivisionError):
        trainer.fit(Net())
    assert {writer is not threading.main_thread() for writer in writers} == {background}


def name_files_by_rank(root, layout):
    checkpoint = ModelCheckpoint(root, f"rank{os.environ['RANK']}")
    make_trainer(root, checkpoint, epochs=1, strategy="ddp", plugins=[SafeCheckpointIO(layout=layout)]).fit(Net())


def test_rank_zero_names_the_checkpoint(tmp_path, layout):
    reuse_ranks(2, name_files_by_rank, tmp_path, layout)
    assert names(tmp_path) == ["rank0.ckpt"]
    lightning_ckpt.verify(tmp_path / "rank0.ckpt")
