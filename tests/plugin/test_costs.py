"""What makes saves cheap, and that none of it changes what is saved."""

import ctypes
import os
import sys
import threading
import time
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointCallback, SafeCheckpointIO
from lightning_ckpt.engine.staging import Stager
from lightning_ckpt.plugin.io import engine_of
from tests.support.compare import assert_same
from tests.support.faults import held_writer, listening
from tests.support.files import data_directory, names
from tests.support.processes import writers
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.training import Net, every_epoch, make_strategy, make_trainer

SETUPS = [("auto", 1, "file"), ("ddp", 2, "shards"), ("fsdp2", 2, "auto")]


def fit_with_last(root, strategy, layout, mode):
    def hold_the_first_two_saves(trainer, *_):
        """`held_writer` holds up only this process's threads, so a writer process is suspended as well."""
        if trainer.global_step == 1 and mode == "spawn":
            (process,) = writers()
            process.suspend()
        if trainer.global_step == 2:
            assert not [name for name in names(root) if name.endswith(".ckpt")] or mode == "sync"
            trainer.strategy.barrier()
            release.set()
            for process in writers():
                process.resume()

    callbacks = LambdaCallback(on_train_batch_start=hold_the_first_two_saves), every_epoch(root, save_last=True)
    options = {"strategy": make_strategy(strategy), "plugins": [SafeCheckpointIO(layout=layout, mode=mode)]}
    with (
        held_writer() as release,
        mock.patch.object(Stager, "stage", autospec=True, side_effect=Stager.stage) as take,
    ):
        make_trainer(root, *callbacks, **options).fit(Net())
    return take.call_count


@pytest.mark.sampled
@pytest.mark.parametrize("mode", ["thread", "spawn", "sync"])
@pytest.mark.parametrize(("strategy", "ranks", "layout"), [*SETUPS, ("auto", 1, "shards")])
def test_last_shares_the_top_k_snapshot_and_does_not_wait_for_its_write(tmp_path, strategy, ranks, layout, mode):
    assert reuse_ranks(ranks, fit_with_last, tmp_path, strategy, layout, mode) == [2] * ranks
    first, top, last = (lightning_ckpt.load(tmp_path / name) for name in names(tmp_path))
    assert_same(last, top)
    assert [next(iter(own["callbacks"].values()))["last_model_path"] for own in (first, last)] == [
        "",
        str(tmp_path / "last.ckpt"),
    ]
    if layout != "file":
        for file in data_directory(tmp_path / "1.ckpt").glob("*.safetensors"):
            assert file.samefile(data_directory(tmp_path / "last.ckpt") / file.name)


def test_last_is_copied_where_there_are_no_hard_links_and_streamed_where_there_is_no_room(tmp_path, layout):
    with mock.patch("os.link", side_effect=PermissionError):
        plugins = [SafeCheckpointIO(layout=layout, max_host_memory=0)]
        make_trainer(tmp_path, every_epoch(tmp_path, save_last=True), plugins=plugins).fit(Net())
    assert_same(lightning_ckpt.load(tmp_path / "last.ckpt"), lightning_ckpt.load(tmp_path / "1.ckpt"))


def fail_on_last(root):
    def refuse(event, arguments):
        if event == "os.rename" and "last.ckpt" in str(arguments[1]):
            raise OSError("the disk is gone")

    checkpoint = ModelCheckpoint(root, save_last=True)
    trainer = make_trainer(root, checkpoint, strategy="ddp", plugins=[SafeCheckpointIO(layout="shards")])
    with listening(refuse), pytest.raises(CheckpointError, match=r"last\.ckpt: OSError: the disk is gone"):
        trainer.fit(Net())
    return names(root), os.path.basename(checkpoint.best_model_path), checkpoint.last_model_path


def test_a_failure_of_last_alone_reaches_every_rank(tmp_path):
    assert run_ranks(2, fail_on_last, tmp_path) == [(["epoch=0-step=2.ckpt"], "epoch=0-step=2.ckpt", "")] * 2


def buffers_around_the_first_save(root, strategy, layout):
    def look(*_):
        snapshot = engine_of(io).resources.stager
        snapshot.wait_until_warm()
        if snapshot.buffer is not None:
            address, size = (
                torch.frombuffer(snapshot.buffer.view, dtype=torch.uint8).data_ptr(),
                len(snapshot.buffer.view),
            )
            pages = ctypes.create_string_buffer(size // 4096)
            ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages)
            seen.append((snapshot.buffer, all(pages.raw), size))

    io, seen = SafeCheckpointIO(layout=layout), []
    callbacks = LambdaCallback(on_train_batch_start=look), every_epoch(root)
    make_trainer(root, *callbacks, strategy=make_strategy(strategy), plugins=[io]).fit(Net(width=2048))
    assert seen[0][0] is seen[-1][0]
    return len(seen), seen[0][1], seen[0][2]


@pytest.mark.parametrize(("strategy", "ranks", "layout"), [SETUPS[0], SETUPS[2]])
def test_the_buffer_is_faulted_in_before_the_first_save(tmp_path, strategy, ranks, layout):
    for steps, is_resident, size in run_ranks(ranks, buffers_around_the_first_save, tmp_path, strategy, layout):
        assert (steps, is_resident) == (3, True)
        assert size < 1.03 * 12 * 2048**2 / ranks + (4 << 20)


class TwoOptimizers(Net):
    """Its `global_step` runs twice as fast as the step at which Lightning logs."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def on_train_epoch_end(self):
        self.log("at the end", 1.0)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.layers[:2], self.layers[2:])]


def logged_rows(root, saver, *callbacks, module=TwoOptimizers, **options):
    logger = CSVLogger(root)
    with mock.patch.object(logger, "log_metrics") as log_metrics:
        trainer = make_trainer(root, saver, *callbacks, epochs=3, logger=logger, log_every_n_steps=1, **options)
        trainer.fit(module())
    calls = log_metrics.call_args_list
    return [(call.kwargs["step"], sorted(call.args[0] if call.args else call.kwargs["metrics"])) for call in calls]


@pytest.mark.sampled
@pytest.mark.parametrize("mode", ["thread", "sync"])
@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 2}])
def test_our_rows_never_make_a_loggers_steps_run_backwards_or_ahead(tmp_path, mode, when):
    stock = logged_rows(tmp_path, ModelCheckpoint(tmp_path / "stock", **when))
    rows = logged_rows(tmp_path, ModelCheckpoint(tmp_path / "ours", **when), plugins=[SafeCheckpointIO(mode=mode)])
    assert [row for row in rows if "checkpoint/bytes" not in row[1]] == stock
    steps = [step for step, _ in rows]
    assert len(rows) > len(stock)
    assert steps == sorted(steps)
    assert steps[-1] == stock[-1][0]


class CountsItsOwnSteps(TwoOptimizers):
    def training_step(self, batch):
        self.log("step", 100.0 * (self.global_step + 1))
        super().training_step(batch)

    def on_train_epoch_end(self):
        pass


def test_they_follow_a_step_that_the_module_logs_itself(tmp_path):
    rows = logged_rows(tmp_path, ModelCheckpoint(tmp_path), module=CountsItsOwnSteps, plugins=[SafeCheckpointIO()])
    steps = [step for step, _ in rows]
    assert (len(steps), steps) == (9, sorted(steps))


def test_log_costs_keeps_our_rows_out(tmp_path):
    stock = logged_rows(tmp_path, ModelCheckpoint(tmp_path / "stock"))
    assert logged_rows(tmp_path, ModelCheckpoint(tmp_path / "ours"), SafeCheckpointCallback(log_costs=False)) == stock


def test_each_saves_cost_reaches_the_logger_and_the_log(tmp_path, layout, caplog):
    logger = CSVLogger(tmp_path)
    with mock.patch.object(logger, "log_metrics") as log_metrics:
        make_trainer(tmp_path, every_epoch(tmp_path), logger=logger, plugins=[SafeCheckpointIO(layout=layout)]).fit(
            Net(256)
        )
    _, last = (call.args[0] for call in log_metrics.call_args_list if call.args)
    assert all(seconds > 0 for seconds in (last["checkpoint/stall_seconds"], last["checkpoint/write_seconds"]))
    assert 1 < last["checkpoint/bytes"] / (12 * 256 * 256) < 1.1
    assert f"saved {tmp_path}/1.ckpt: 0.0008" in caplog.text


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("threads", [1, 3])
def test_write_threads_says_how_many_threads_write(tmp_path, layout, threads):
    state, writing, write = {"weights": [torch.rand(10_000_000) for _ in range(5)]}, set(), os.pwrite

    def slowly(descriptor, data, offset):
        if len(data) > 1 << 20:
            writing.add(threading.current_thread())
            time.sleep(0.1)
        return write(descriptor, data, offset)

    with mock.patch("os.pwrite", slowly):
        SafeCheckpointIO(layout=layout, write_threads=threads).save_checkpoint(state, tmp_path / "a.ckpt")
    assert len(writing) == threads
    assert_same(lightning_ckpt.load(tmp_path / "a.ckpt"), state)


@pytest.mark.parametrize("saves", [True, False])
def test_what_lightning_imports_in_its_first_save_is_imported_before_training(tmp_path, monkeypatch, saves):
    monkeypatch.delitem(sys.modules, pytest.importorskip("omegaconf").__name__)
    seen = []
    callbacks = [LambdaCallback(on_train_start=lambda *_: seen.append("omegaconf" in sys.modules))]
    callbacks.append(ModelCheckpoint(tmp_path, save_top_k=int(saves)))
    make_trainer(tmp_path, *callbacks, epochs=1, plugins=[SafeCheckpointIO()]).fit(Net())
    assert seen == [saves]


def test_no_tensor_is_formatted_as_text(tmp_path, layout, monkeypatch):
    """That takes milliseconds for each, and waits for the GPU."""
    formatted = []
    monkeypatch.setattr(torch._tensor_str, "_str", lambda tensor, **_: formatted.append(tensor.shape) or "")
    make_trainer(tmp_path, every_epoch(tmp_path), plugins=[SafeCheckpointIO(layout=layout)]).fit(Net())
    assert formatted == []
