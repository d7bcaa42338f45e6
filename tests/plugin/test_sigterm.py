"""SIGTERM to any of the ranks, at any moment, stops all of them at one step, from which the run goes on exactly."""

import multiprocessing.util
import os
import signal
import subprocess
import threading
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, IterableDataset

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.engine import meeting
from tests.support.compare import assert_same
from tests.support.faults import on_new_file
from tests.support.processes import eventually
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
        self.hook = hook
        setattr(self, hook, self.strike)

    def strike(self, trainer, *_, **__):
        if self.sent_at is None and trainer.global_step >= self.step:
            self.sent_at = trainer.global_step
            for _ in range(self.times if trainer.global_rank in self.ranks else 0):
                if self.to_children:  # A worker tells its parent's signal from a scheduler's.
                    children = [str(child.pid) for child in psutil.Process().children()]
                    subprocess.run(["sh", "-c", 'kill "$@"', "kill", *children], check=True)
                signal.raise_signal(signal.SIGTERM)


def stop_and_resume(root, strategy, signals, saver="save_on_exception", mode="auto", loop=None, **options):
    def fit(directory, *callbacks, path=None):
        plugins, settings = [SafeCheckpointIO(timeout=20, mode=mode)], {"num_sanity_val_steps": 0, **(loop or {})}
        trainer = make_trainer(directory, *callbacks, strategy=make_strategy(strategy), plugins=plugins, **settings)
        with pytest.raises(SIGTERMException) if signals in callbacks else nullcontext() as raised:
            trainer.fit(Program(seed=1 if path and has_trained else 0, **options), ckpt_path=path)
        assert raised is None or (trainer.received_sigterm and not raised.value.code)
        return trainer.global_step

    has_trained = signals.hook not in ("on_fit_start", "on_sanity_check_start")  # Until then, the seed is all there is.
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
    "in the last batch of an epoch": Signals("on_train_batch_start", 5, [1]),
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
    assert first[1] <= 2  # The step that the signal has struck in, or comes just before, and one more.


class SignalsOnceRankZeroHasMovedOn(L.Callback):
    """The worst case: rank 1 notes the signal only as its step ends, and is then the first to end the next one."""

    def __init__(self, root):
        self.moved_on = root / ".rank 0 has moved on"

    def on_train_batch_end(self, trainer, *_):
        if (trainer.global_rank, trainer.global_step) == (1, 2):
            eventually(self.moved_on.exists)
            signal.raise_signal(signal.SIGTERM)
        if (trainer.global_rank, trainer.global_step) == (0, 3):
            time.sleep(0.5)


class TellsOfItsBatchEnds(Program):
    def on_train_batch_end(self, *_):  # It comes after those of the callbacks.
        if (self.global_rank, self.global_step) == (0, 2):
            Path(self.trainer.default_root_dir, ".rank 0 has moved on").touch()


def stop_late(root, waits):
    trainer = make_trainer(root, SignalsOnceRankZeroHasMovedOn(root), strategy="ddp", plugins=[SafeCheckpointIO()])
    with mock.patch.object(meeting, "_POINTS_WITH_PATIENCE", 3 * waits), pytest.raises(SIGTERMException):
        trainer.fit(TellsOfItsBatchEnds())
    return trainer.global_step


@pytest.mark.parametrize(("waits", "step"), [(True, 3), (False, 4)])
def test_a_signal_that_just_misses_the_second_steps_end_costs_a_fourth_only_if_no_rank_waits(tmp_path, waits, step):
    assert reuse_ranks(2, stop_late, tmp_path, waits) == [step, step]


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 1), ("ddp", 2), ("fsdp2", 2)])
@pytest.mark.parametrize("hook", ["on_sanity_check_start", "on_train_batch_start", "on_validation_batch_end"])
def test_a_stop_in_the_middle_of_an_accumulation_resumes_exactly(tmp_path, strategy, ranks, hook):
    signals = Signals(hook, int(hook == "on_train_batch_start"), [ranks - 1])
    sanity_steps = 2 * (hook == "on_sanity_check_start")
    loop = {"accumulate_grad_batches": 4, "val_check_interval": 3, "num_sanity_val_steps": sanity_steps}
    results = reuse_ranks(ranks, stop_and_resume, tmp_path, strategy, signals, "OnExceptionCheckpoint", "spawn", loop)
    assert len(set(results)) == 1


def signal_as_lightning_takes_over(root, users_handler):
    trainer, heard = make_trainer(root, strategy="ddp", plugins=[SafeCheckpointIO()]), []
    connector, handler = trainer._signal_connector, (lambda *_: heard.append(1)) if users_handler else signal.SIG_DFL
    handlers = connector._get_current_signal_handlers

    def strike_and_read_handlers():
        os.kill(os.getpid(), signal.SIGTERM)  # Unlike with `raise_signal`, any thread may take it.
        time.sleep(0.1)
        return handlers()

    connector._get_current_signal_handlers = strike_and_read_handlers
    signal.signal(signal.SIGTERM, handler)
    with pytest.raises(SIGTERMException):
        trainer.fit(Program())
    return len(heard), signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("users_handler", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_start_up_has_no_moment_without_a_handler(tmp_path, users_handler):
    assert run_ranks(2, signal_as_lightning_takes_over, tmp_path, users_handler) == [(users_handler, True)] * 2


def test_on_exception_checkpoint_saves_that_step_too_and_start_up_is_covered(tmp_path):
    signals = Signals("on_fit_start", 0, [1])
    first, second = reuse_ranks(2, stop_and_resume, tmp_path, "fsdp2", signals, saver="OnExceptionCheckpoint")
    assert first == second
    assert first[0] <= 1


def stop_a_fit_that_has_nothing_to_train(root):
    signals = Signals("on_fit_start", 0, [1])
    with pytest.raises(SIGTERMException):
        make_trainer(root, signals, epochs=0, strategy="ddp", plugins=[SafeCheckpointIO()]).fit(Program())


def test_a_fit_that_has_nothing_left_to_train_does_not_swallow_the_signal(tmp_path):
    reuse_ranks(2, stop_a_fit_that_has_nothing_to_train, tmp_path)


def test_validation_of_uneven_length_is_left_at_a_batch_that_all_ranks_have_or_else_finished(tmp_path):
    signals = Signals("on_validation_batch_end", 0, [1])
    first, second = reuse_ranks(2, stop_and_resume, tmp_path, "ddp", signals, lengths=(1, 6))
    assert first == second


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class OverstatedStream(Stream):
    def __len__(self):
        return 100


class ValidatesOnAStream(Program):
    """Rank 0 gets the signal before its last batch, and ends its validation while rank 1 has not heard of that."""

    @property
    def root(self):
        return Path(self.trainer.default_root_dir)

    def val_dataloader(self):
        return DataLoader(self.stream)

    def validation_step(self, batch, index):
        if (self.global_rank, index) == (0, 1):
            eventually((self.root / ".ahead").exists)
            signal.raise_signal(signal.SIGTERM)
        if (self.global_rank, index) == (1, 3):
            (self.root / ".ahead").touch()
            eventually((self.root / ".ended").exists)

    def on_validation_epoch_end(self):
        (self.root / ".ended").touch()
        dist.barrier()


def stop_in_an_uneven_stream(root, kind):
    options = {"limit_val_batches": 100, "num_sanity_val_steps": 0, "plugins": [SafeCheckpointIO(timeout=5)]}
    trainer = make_trainer(root, OnExceptionCheckpoint(root, "last"), strategy="ddp", **options)
    module = ValidatesOnAStream()
    module.stream = kind(6 if dist.get_rank() else 3)
    with pytest.raises(SIGTERMException):
        trainer.fit(module)
    return trainer.global_step


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("kind", [Stream, OverstatedStream])
def test_no_rank_stops_at_a_batch_that_another_ranks_stream_has_ended_before(tmp_path, kind):
    assert reuse_ranks(2, stop_in_an_uneven_stream, tmp_path, kind) == [6, 6]
    assert lightning_ckpt.load(tmp_path / "last.ckpt")["global_step"] == 6


class ValidatesInStep(Program):
    def validation_step(self, batch, index):
        self.validated += 1
        dist.barrier()  # Sharded weights keep the ranks in step like this.
        if (self.global_rank, index) == (1, 1):
            time.sleep(0.1)
            signal.raise_signal(signal.SIGTERM)


def stop_in_a_long_stream(root):
    module, trainer = ValidatesInStep(), make_trainer(root, strategy="ddp", plugins=[SafeCheckpointIO(timeout=20)])
    with pytest.raises(SIGTERMException):
        trainer.validate(module, DataLoader(Stream(50)), verbose=False)
    return module.validated


def test_ranks_that_are_in_step_need_no_length_to_stop(tmp_path):
    first, second = reuse_ranks(2, stop_in_a_long_stream, tmp_path)
    assert first == second <= 4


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


def exit_after_the_last_save_has_failed(root):
    def fail():
        raise OSError("No space left on device")

    savers = Signals("on_train_batch_start", 1, [0]), OnExceptionCheckpoint(root)
    trainer = make_trainer(root, *savers, plugins=[SafeCheckpointIO()])
    with on_new_file(fail), pytest.raises(CheckpointError, match="No space left"):
        trainer.fit(Program(workers="fork"))
    (worker,) = multiprocessing.active_children()
    python_exits = threading.Thread(target=multiprocessing.util._exit_function)  # It ends and joins the workers.
    python_exits.start()
    python_exits.join(20)
    return worker.exitcode


def test_they_do_not_keep_the_program_from_ending_if_the_save_on_sigterm_fails(tmp_path):
    assert run_ranks(1, exit_after_the_last_save_has_failed, tmp_path) == [0]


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


def stop_a_launcher_of_processes(root, has_plugin):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    signals = Signals("on_train_batch_start", 1, [1] if has_plugin else [0, 1])
    options = {"strategy": "ddp_fork", "devices": 2, "plugins": [SafeCheckpointIO()] if has_plugin else []}
    saver = every_epoch(root, filename="last", every_n_train_steps=1, save_top_k=1, enable_version_counter=False)
    trainer = make_trainer(root, signals, saver, OnExceptionCheckpoint(root, "last"), **options)
    # Lightning's main process would wait there for ever, for results that a stopped rank 0 never sends.
    with mock.patch("multiprocessing.queues.SimpleQueue.get", side_effect=TimeoutError):
        try:
            trainer.fit(Program())
        except (torch.multiprocessing.ProcessExitedException, TimeoutError) as error:
            return getattr(error, "exit_code", "waits")


stop_a_launcher_of_processes.makes_its_own_group = True


@pytest.mark.parametrize(("has_plugin", "end", "steps"), [(True, 143, (2, 3)), (False, "waits", (0,))])
def test_the_main_process_of_ddp_spawn_ends_with_its_ranks_and_spares_their_save(tmp_path, has_plugin, end, steps):
    assert run_ranks(1, stop_a_launcher_of_processes, tmp_path, has_plugin) == [end]
    assert lightning_ckpt.load(tmp_path / "last.ckpt")["global_step"] in steps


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
