"""No wait lasts for ever: not for a frozen or dead rank, for a disk, or for a collective after an exception."""

import ctypes
import os
import signal
import threading
import time
from contextlib import ExitStack
from unittest import mock

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.engine import coordinator, liveness, messages
from lightning_ckpt.engine.coordinator import LOCAL, connect
from tests.support.faults import listening
from tests.support.files import names, save
from tests.support.ranks import outcomes, run_ranks
from tests.support.training import Net, every_epoch, make_trainer

HOUR = 3600  # A test that waited for this timeout would be given up as hung.


def step_with_one_rank(victim, fate, timeout, are_on_other_hosts=False):
    """Returns what the other rank raises in a step, for which the victim does as `fate` says."""
    with ExitStack() as patches:
        if are_on_other_hosts:
            patches.enter_context(mock.patch.object(liveness.Process, "is_running_here", False))
            patches.enter_context(mock.patch.multiple(liveness, BEAT_SECONDS=0.5, SILENT_BEATS=3))
        channel = connect(timeout, LOCAL).open("test", "a test")
        pids = channel.agree("first", os.getpid, list)
        try:
            return channel.all_ok("second", FATES[fate] if dist.get_rank() == victim else lambda: None)
        except CheckpointError as error:
            if fate == "freezes":
                psutil.Process(pids[victim]).kill()
            return str(error)


FATES = {
    "dies": lambda: os._exit(1),
    "freezes": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "is slow": lambda: time.sleep(6),
    "holds the GIL": lambda: ctypes.PyDLL(None).sleep(3) and None,
}


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(
    ("victim", "fate", "timeout", "are_on_other_hosts", "words"),
    [
        (1, "dies", HOUR, False, "Ranks [1] did not reach the 'second' step for a test: they have died"),
        (1, "dies", HOUR, True, "Ranks [1] did not reach the 'second' step for a test: they have died"),
        (0, "freezes", 0.5, False, "lost touch with rank 0"),
        (0, "freezes", HOUR, True, "rank 0 has given no sign of life"),
    ],
)
def test_a_rank_that_is_gone_is_named(victim, fate, timeout, are_on_other_hosts, words):
    survived, message = outcomes(2, step_with_one_rank, victim, fate, timeout, are_on_other_hosts)[1 - victim]
    assert survived, message
    assert words in message


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    ("victim", "fate", "are_on_other_hosts"), [(1, "is slow", True), (0, "is slow", True), (1, "holds the GIL", False)]
)
def test_a_rank_that_is_only_slow_is_waited_for(victim, fate, are_on_other_hosts):
    assert not any(run_ranks(2, step_with_one_rank, victim, fate, HOUR, are_on_other_hosts))


def outlive_a_rank(wait):
    """Returns once the wait has ended. The store outlives either rank, as torchrun's does."""
    store = dist.FileStore("store", 2)
    dist.all_gather_object(processes := [None, None], liveness.Process.of(os.getpid()))
    with mock.patch.object(coordinator, "_GRACE_SECONDS", HOUR):
        ranks = coordinator.StoreCoordinator(store, rank=dist.get_rank(), size=2, timeout=HOUR, processes=processes)
    dist.barrier()  # A rank that has died before this would be taken for one on another host.
    if wait == "to be dismissed":
        assert ranks.roll_call(HOUR)
        return ranks.dismiss() if ranks.rank else os._exit(1)
    if wait == "for a roll call":
        return ranks.roll_call(HOUR) if ranks.rank else os._exit(1)
    if ranks.rank:
        mock.patch.object(messages, "unpack", side_effect=lambda *_, **__: os._exit(1)).start()
    return ranks.open("test", "a test").broadcast("step", lambda: None)


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    ("wait", "survivor"), [("to be dismissed", 1), ("for a roll call", 1), ("for its answer to be read", 0)]
)
def test_no_other_wait_outlasts_the_rank_that_it_is_for(tmp_path, monkeypatch, wait, survivor):
    monkeypatch.chdir(tmp_path)
    survived, result = outcomes(2, outlive_a_rank, wait, patience=20)[survivor]
    assert survived, result
    assert not result


@pytest.mark.parametrize(
    ("event", "name", "words"),
    [
        ("os.mkdir", ".tmp-", "making its directory"),
        ("os.rename", "new.ckpt", "publishing it"),
        ("os.remove", "old.ckpt", "Deleting"),
        ("os.symlink", ".tmp-", "Linking"),
    ],
)
def test_the_timeout_covers_all_that_a_background_save_does_on_the_disk(tmp_path, event, name, words):
    def hang(this_event, arguments):
        if this_event == event and name in str(arguments[:2]):
            is_back.wait()

    state, is_back, io = {"weight": torch.ones(3)}, threading.Event(), SafeCheckpointIO(timeout=0.5)
    save(state, tmp_path / "old.ckpt")
    with listening(hang), pytest.raises(CheckpointError, match=f"{words}.* has not finished after 0.5 seconds"):  # noqa: PT012
        io.save_checkpoint(state, tmp_path / "new.ckpt", {"background": True})
        io._engine.link(tmp_path / "new.ckpt", tmp_path / "last.ckpt")
        io.remove_checkpoint(tmp_path / "old.ckpt")
        io.wait()
    assert (tmp_path / "old.ckpt").exists()
    is_back.set()
    for thread in threading.enumerate():
        if thread.name == "lightning_ckpt-write":
            thread.join()
    for checkpoint in tmp_path.glob("*.ckpt"):  # Whatever the disk has finished late is whole.
        lightning_ckpt.verify(checkpoint)


class WithZeRO(Net):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)


class GathersInAHook(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["ranks"] = self.all_gather(torch.tensor(self.global_rank))


class DiffersByRank(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = torch.tensor(self.global_rank)


def raise_on_rank_zero(root, module, step):
    def strike(trainer, *_):
        if trainer.global_step == step and trainer.is_global_zero:
            raise ZeroDivisionError

    callbacks = (
        L.pytorch.callbacks.LambdaCallback(on_train_batch_start=strike),
        every_epoch(root, save_on_exception=True),
    )
    with mock.patch.object(coordinator, "_GRACE_SECONDS", 1.0), pytest.raises(ZeroDivisionError):
        make_trainer(root, *callbacks, strategy="ddp", plugins=[SafeCheckpointIO()]).fit(module())
    (root / ".raised its own").touch()
    os._exit(1)  # That is how the other rank learns of it.


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    ("module", "step"), [(WithZeRO, 1), (GathersInAHook, 1), (GathersInAHook, 3), (DiffersByRank, 3)]
)
def test_a_rank_that_cannot_save_by_itself_raises_its_own_exception_and_saves_nothing(tmp_path, module, step):
    outcomes(2, raise_on_rank_zero, tmp_path, module, step)
    assert names(tmp_path) == [".raised its own", *["0.ckpt"] * (step > 2)]
