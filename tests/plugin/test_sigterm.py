"""SIGTERM to any of the ranks, at any moment, stops all of them at one step, from which the run goes on exactly."""

import os
import signal
import subprocess
import time
from contextlib import nullcontext
from datetime import timedelta

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

import lightning_ckpt
from lightning_ckpt import SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.ranks import outcomes, reuse_ranks, run_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer


class Program(Net):
    """Takes six steps an epoch on noisy rows, and validates on four batches, or on as many as `lengths` says."""

    def __init__(self, seed=0, workers=None, lengths=(4, 4)):
        super().__init__(seed=seed)
        self.layers[1] = torch.nn.Dropout(0.2)
        self.workers, self.lengths, self.validated = workers, lengths, 0

    def train_dataloader(self):
        rows = torch.arange(120.0 * self.trainer.world_size).view(-1, 5).sin()
        return DataLoader(rows, 4, num_workers=int(bool(self.workers)), multiprocessing_context=self.workers)

    def val_dataloader(self):
        return range(self.lengths[self.global_rank])

    def validation_step(self, batch):
        self.validated += 1
        time.sleep(0.02)

    def test_dataloader(self):
        return range(50)

    test_step = predict_step = validation_step
    predict_dataloader = test_dataloader


class Signals(L.Callback):
    """Sends SIGTERM to some ranks from one hook, the first time that it runs at this step or later."""

    def __init__(self, hook, step, ranks, times=1, to_children=False):
        self.step, self.ranks, self.times, self.to_children, self.sent_at = step, ranks, times, to_children, None
        setattr(self, hook, self.strike)

    def strike(self, trainer, *_, **__):
        if self.sent_at is None and trainer.global_step >= self.step:
            self.sent_at = trainer.global_step
            for _ in range(self.times if trainer.global_rank in self.ranks else 0):
                if self.to_children:  # A worker tells its parent's signal from a scheduler's.
                    children = [str(child.pid) for child in psutil.Process().children()]
                    subprocess.run(["sh", "-c", 'kill "$@"', "kill", *children], check=True)
                signal.raise_signal(signal.SIGTERM)


def stop_and_resume(root, strategy, signals, saver="save_on_exception", **options):
    def fit(directory, *callbacks, path=None):
        plugins = [SafeCheckpointIO(timeout=20)]
        trainer = make_trainer(
            directory, *callbacks, strategy=make_strategy(strategy), plugins=plugins, num_sanity_val_steps=0
        )
        with pytest.raises(SIGTERMException) if signals in callbacks else nullcontext() as raised:
            trainer.fit(Program(seed=1 if path else 0, **options), ckpt_path=path)
        assert raised is None or (trainer.received_sigterm and not raised.value.code)
        return trainer.global_step

    handler, straight, resumed = signal.getsignal(signal.SIGTERM), Record(), Record()
    fit(root / "straight", straight)
    if saver == "save_on_exception":
        savers = [every_epoch(root, filename="{step}", every_n_train_steps=4, save_on_exception=True, save_last=True)]
    else:
        savers = [OnExceptionCheckpoint(root, "last")]
    step = fit(root, signals, *savers)
    assert signal.getsignal(signal.SIGTERM) is handler
    assert lightning_ckpt.load(root / "last.ckpt")["global_step"] == step
    fit(root / "resumed", resumed, path=root / "last.ckpt")
    assert_same(resumed.end, straight.end)
    return step, step - signals.sent_at


MOMENTS = {
    "in a step": Signals("on_before_backward", 2, [1]),
    "on rank 0": Signals("on_train_batch_start", 1, [0]),
    "on all ranks": Signals("on_after_backward", 8, [0, 1]),
    "twice in a row": Signals("on_train_batch_end", 2, [1], times=2),
    "in a save": Signals("on_save_checkpoint", 4, [1]),
    "before a validation": Signals("on_train_batch_start", 4, [1]),
    "in validation": Signals("on_validation_batch_start", 0, [1]),
    "as an epoch ends": Signals("on_train_epoch_end", 0, [0]),
    "in the last step": Signals("on_train_batch_end", 12, [1]),
}


@pytest.mark.sampled(at_least=3)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize("moment", MOMENTS)
def test_all_ranks_stop_within_two_steps_and_resume_exactly(tmp_path, strategy, moment):
    first, second = reuse_ranks(2, stop_and_resume, tmp_path, strategy, MOMENTS[moment])
    assert first == second
    assert first[1] <= 3  # The step that the signal has struck in, or comes just before, and two more.


def test_on_exception_checkpoint_saves_that_step_too_and_start_up_is_covered(tmp_path):
    signals = Signals("on_fit_start", 0, [1])
    first, second = reuse_ranks(2, stop_and_resume, tmp_path, "fsdp2", signals, saver="OnExceptionCheckpoint")
    assert first == second
    assert first[0] <= 1


def test_validation_of_uneven_length_is_left_at_a_batch_that_all_ranks_have_or_else_finished(tmp_path):
    signals = Signals("on_validation_batch_end", 0, [1])
    first, second = reuse_ranks(2, stop_and_resume, tmp_path, "ddp", signals, lengths=(1, 6))
    assert first == second


@pytest.mark.parametrize(
    ("strategy", "ranks", "start_method"),
    [("ddp", 2, "fork"), pytest.param("auto", 1, "spawn", marks=pytest.mark.slow)],
)
def test_the_loaders_workers_outlive_it(tmp_path, strategy, ranks, start_method):
    signals = Signals("on_train_batch_start", 1, [0, 1], to_children=True)
    run_ranks(ranks, stop_and_resume, tmp_path, strategy, signals, workers=start_method)


def signal_the_workers(root):
    signals = Signals("on_train_batch_start", 1, [0], to_children=True)
    waits = L.pytorch.callbacks.LambdaCallback(on_before_backward=lambda *_: signals.sent_at and time.sleep(10))
    with pytest.raises(RuntimeError, match="killed by signal: Terminated"):
        make_trainer(root, signals, waits).fit(Program(workers="fork"))


def test_without_the_plugin_their_death_is_raised_in_the_middle_of_the_step(tmp_path):
    run_ranks(1, signal_the_workers, tmp_path)


def workers_after_the_run(root):
    loader = DataLoader(torch.ones(8, 5), 4, num_workers=1, multiprocessing_context="fork")
    kept = []
    keeps = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda *_: kept.append(iter(loader)))
    make_trainer(root, keeps, epochs=1, plugins=[SafeCheckpointIO()]).fit(Net(), loader)
    next(kept[0])
    (worker,) = kept[0]._workers
    worker.terminate()
    worker.join(20)
    return loader.worker_init_fn, worker.exitcode


def test_after_the_run_the_loader_is_as_it_was_and_its_workers_can_be_ended(tmp_path):
    assert run_ranks(1, workers_after_the_run, tmp_path) == [(None, 0)]


def stop_an_evaluation(root, stage):
    module, signals = Program(), Signals(f"on_{stage}_batch_end", 0, [1])
    trainer = make_trainer(root, signals, strategy="ddp", plugins=[SafeCheckpointIO(timeout=20)])
    with pytest.raises(SIGTERMException):
        getattr(trainer, stage)(module)
    return module.validated


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("stage", ["test", "predict"])
def test_other_runs_than_a_fit_stop_too(tmp_path, stage):
    first, second = reuse_ranks(2, stop_an_evaluation, tmp_path, stage)
    assert first == second


def signal_stock_lightning(root):
    trainer = make_trainer(root, MOMENTS["in a step"], strategy=DDPStrategy(timeout=timedelta(seconds=2)))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    try:
        trainer.fit(Program())
    except SIGTERMException:
        return
    os._exit(1)


@pytest.mark.slow
def test_stock_lightning_does_not_stop_cleanly_there(tmp_path):
    assert not all(ok for ok, _ in outcomes(2, signal_stock_lightning, tmp_path))
