"""Signals and exceptions that strike while a save is in flight."""

import logging
import os
import signal
import time

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

import lightning_ckpt
from lightning_ckpt import SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.faults import listening, logged, on_new_file
from tests.support.files import names
from tests.support.ranks import outcomes, run_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer


def slow_disk():
    return on_new_file(lambda: time.sleep(0.1))


class SignalledMidStep(Net):
    """The signal comes after Adam's step and before Lightning has counted it. Rank 1's comes a step later."""

    def optimizer_step(self, epoch, batch, optimizer, closure):
        optimizer.optimizer.step(closure)
        if self.trainer.fit_loop.epoch_loop.total_batch_idx == 2 + self.global_rank and self.trainer.ckpt_path is None:
            signal.raise_signal(signal.SIGUSR1)
        optimizer._on_after_step()


def fit_under_slurm(root, strategy, plugin=True, resume=None):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(
        SLURM_JOB_ID="7",
        SLURM_NTASKS=size,
        SLURM_NTASKS_PER_NODE=size,
        SLURM_PROCID=rank,
        SLURM_LOCALID=rank,
        SLURM_NODEID="0",
    )
    os.environ["PATH"] = f"{root}/bin:{os.environ['PATH']}"
    record, plugins = Record(), [SLURMEnvironment(), *[SafeCheckpointIO()] * plugin]
    trainer = make_trainer(root, record, every_epoch(root), epochs=4, strategy=make_strategy(strategy), plugins=plugins)
    with slow_disk():
        trainer.fit(SignalledMidStep(), ckpt_path=resume)
    return record


@pytest.fixture
def scontrol(tmp_path):
    """SLURM's command, which only notes what was there when it was called."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/scontrol").write_text(f'#!/bin/sh\necho "$@" $(ls -A {tmp_path}) >> {tmp_path}/bin/calls\n')
    (tmp_path / "bin/scontrol").chmod(0o755)
    return tmp_path / "bin/calls"


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 1), ("ddp", 2), ("fsdp2", 2)])
def test_a_requeue_saves_a_whole_step_and_finds_every_save_finished(tmp_path, scontrol, strategy, ranks):
    reference = run_ranks(ranks, fit_under_slurm, tmp_path, strategy)[0]
    (call,) = scontrol.read_text().splitlines()
    assert call.startswith("requeue 7 0.ckpt ")
    assert call.endswith(" bin hpc_ckpt_1.ckpt")
    assert ".tmp" not in call
    saved = lightning_ckpt.load(tmp_path / "hpc_ckpt_1.ckpt")
    assert {int(state["step"]) for state in saved["optimizer_states"][0]["state"].values()} == {saved["global_step"]}
    resumed = run_ranks(ranks, fit_under_slurm, tmp_path, strategy, resume="hpc")[0]
    assert len(resumed.losses) == len(reference.losses) - saved["global_step"]


def test_stock_saves_half_a_step_there(tmp_path, scontrol):
    run_ranks(1, fit_under_slurm, tmp_path, "auto", plugin=False)
    saved = torch.load(tmp_path / "hpc_ckpt_1.ckpt")
    assert saved["optimizer_states"][0]["state"][0]["step"] == saved["global_step"] + 1


def signal_within_a_save(root, mode):
    trainer = make_trainer(root, every_epoch(root), plugins=[SafeCheckpointIO(mode=mode)])
    seen = []

    def handler(*_):
        trainer.save_checkpoint(root / "signal.ckpt")
        seen.append(names(root))

    def strike(event, arguments):
        if event == "os.mkdir" and trainer.global_step == 2 and not seen:
            seen.append("struck")
            signal.raise_signal(signal.SIGUSR2)

    signal.signal(signal.SIGUSR2, handler)
    with slow_disk(), listening(strike):
        trainer.fit(Net())
    return seen


@pytest.mark.parametrize("mode", ["thread", "spawn", "sync"])
def test_a_handler_of_the_users_may_save_from_within_a_save(tmp_path, mode):
    assert run_ranks(1, signal_within_a_save, tmp_path, mode) == [["struck", ["0.ckpt", "signal.ckpt"]]]
    assert_same(*(lightning_ckpt.load(tmp_path / name)["state_dict"] for name in ("0.ckpt", "signal.ckpt")))


def terminate(root, plugins):
    def send(trainer, *_):
        if trainer.global_step == 2:
            os.killpg(0, signal.SIGTERM)  # this rank's own group, with its writer, as a scheduler does it

    callbacks = (
        LambdaCallback(on_train_batch_start=send),
        every_epoch(root, filename="{step}", save_on_exception=True, save_last=True),
    )
    with slow_disk(), pytest.raises(SIGTERMException):
        make_trainer(root, *callbacks, plugins=plugins).fit(Net())
    return {name: lightning_ckpt.load(root / name)["state_dict"] for name in names(root)}


@pytest.mark.parametrize("mode", ["thread", "spawn"])
def test_sigterm_leaves_what_it_leaves_with_stock(tmp_path, mode):
    (ours,) = run_ranks(1, terminate, tmp_path / "ours", [SafeCheckpointIO(mode=mode)])
    assert_same([ours], run_ranks(1, terminate, tmp_path / "stock", None))
    assert list(ours) == ["2.ckpt", "3.ckpt", "last.ckpt"]


def terminate_on_a_full_disk(root):
    def strike(trainer, *_):
        if trainer.global_step == 2:
            signal.raise_signal(signal.SIGTERM)

    def fail():
        time.sleep(0.5)
        raise OSError("No space left on device")

    trainer = make_trainer(
        root, LambdaCallback(on_train_batch_start=strike), every_epoch(root), plugins=[SafeCheckpointIO()]
    )
    with on_new_file(fail), pytest.raises(SIGTERMException) as raised:
        trainer.fit(Net())
    return raised.value.code


def test_a_save_that_fails_during_a_sigterm_makes_the_exit_code_nonzero(tmp_path):
    assert run_ranks(1, terminate_on_a_full_disk, tmp_path) == [1]


def raise_one_after_the_other(root):
    def strike(trainer, *_):
        if trainer.global_step == 3:
            time.sleep(1 - trainer.global_rank)
            raise ZeroDivisionError

    callbacks = LambdaCallback(on_train_batch_start=strike), every_epoch(root, save_on_exception=True)
    with slow_disk(), pytest.raises(ZeroDivisionError):
        make_trainer(root, *callbacks, strategy="ddp", plugins=[SafeCheckpointIO()]).fit(Net())
    return lightning_ckpt.load(root / "1.ckpt")["global_step"]


def test_no_rank_leaves_while_rank_zero_saves_by_itself(tmp_path):
    assert run_ranks(2, raise_one_after_the_other, tmp_path) == [3, 3]


class Raises(L.Callback):
    def __init__(self, ranks):
        self.ranks = ranks

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3 and trainer.global_rank in self.ranks:
            raise ZeroDivisionError("the user's own")


def crash(root, strategy, ranks, plugin=True):
    saving = every_epoch(root, filename="{step}", save_on_exception=True, save_last="link"), OnExceptionCheckpoint(root)
    plugins = [SafeCheckpointIO(timeout=2)] if plugin else None
    trainer = make_trainer(root, Raises(ranks), *saving, strategy=make_strategy(strategy), plugins=plugins)
    with slow_disk(), logged(logging.ERROR) as lines, pytest.raises(Exception) as raised:  # noqa: PT011
        trainer.fit(Net())
    assert "barrier" not in vars(trainer.strategy)
    assert saving[0].save_on_exception
    (root / f".rank{trainer.global_rank}").write_text(f"{raised.value!r}\n{''.join(lines)}")
    if len(ranks) == 1:
        os._exit(1)  # which is how the other rank learns of it


@pytest.mark.sampled("strategy", "saves", at_least=3)
@pytest.mark.parametrize(
    ("strategy", "ranks", "saves"),
    [("ddp", [0, 1], True), ("fsdp2", [0, 1], True), ("ddp", [0], True), ("ddp", [1], True), ("fsdp2", [1], False)],
)
def test_an_exception_shows_at_once_and_is_saved_on_where_that_is_possible(tmp_path, strategy, ranks, saves):
    outcomes(2, crash, tmp_path, strategy, ranks, patience=30)
    for rank in ranks:
        raised, log = (tmp_path / f".rank{rank}").read_text().split("\n", 1)
        assert raised.startswith("ZeroDivisionError")
        assert "ZeroDivisionError: the user's own" in log
    steps = {name: lightning_ckpt.load(tmp_path / name)["global_step"] for name in names(tmp_path)[2:]}
    assert steps == {"2.ckpt": 2, "last.ckpt": 2} | (
        {"3.ckpt": 3, "last.ckpt": 3, "on_exception.ckpt": 3} if saves else {}
    )
