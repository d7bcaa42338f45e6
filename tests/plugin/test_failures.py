"""Disks and ranks that fail, die or stall in a Trainer's saves."""

import ctypes
import os
import resource
import signal
import struct
import threading
import time
from datetime import timedelta

import lightning as L
import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.faults import on_new_file
from tests.support.files import names, run_python
from tests.support.ranks import outcomes, run_ranks
from tests.support.training import Net, every_epoch, make_trainer


def drop_roots_privileges():
    """For this thread and those that it starts. Others than root have none to drop."""
    assert ctypes.CDLL(None).capset(struct.pack("Ii", 0x20080522, 0), bytes(24)) == 0


def full_disk(root):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))


def denied(root):
    drop_roots_privileges()
    root.chmod(0o500)


class Breaks(L.Callback):
    """Makes the third save fail on one rank, and keeps ModelCheckpoint's record from before."""

    def __init__(self, fault, rank):
        self.fault, self.rank = fault, rank

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 2:
            trainer.strategy.checkpoint_io.wait()
            self.record = record_of(trainer)
            if trainer.global_rank == self.rank:
                self.fault(trainer.default_root_dir)
        if trainer.current_epoch > 2:
            time.sleep(0.02)


def record_of(trainer):
    state = trainer.checkpoint_callback.state_dict()
    return state | {"best_k_models": dict(state["best_k_models"])}


class OnlyThrice(ModelCheckpoint):
    def _should_skip_saving_checkpoint(self, trainer):
        return trainer.current_epoch > 2 or super()._should_skip_saving_checkpoint(trainer)


class Blocking(OnlyThrice):
    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)


def fit_until_broken(root, fault, rank, kind=OnlyThrice, **options):
    breaks = Breaks(lambda _: fault(root), rank)
    checkpoint = kind(root, "{epoch}", monitor="step", mode="max", save_top_k=2, save_last="link")
    plugins = [SafeCheckpointIO(layout="shards", **options)]
    trainer = make_trainer(root, breaks, checkpoint, epochs=1000, strategy="ddp", plugins=plugins)
    with pytest.raises(RuntimeError) as raised:
        trainer.fit(Net())
    assert_same(record_of(trainer), breaks.record)
    return trainer.global_step, " ".join([str(raised.value), *getattr(raised.value, "__notes__", ())])


def assert_older_checkpoints_are_intact(root):
    assert [name for name in names(root) if not name.startswith(".tmp-")] == [
        "epoch=0.ckpt",
        "epoch=1.ckpt",
        "last.ckpt",
    ]
    assert [lightning_ckpt.load(root / name)["epoch"] for name in ("epoch=0.ckpt", "last.ckpt")] == [0, 1]


def stall(root):
    stall.disk = on_new_file(threading.Event().wait)
    stall.disk.__enter__()


@pytest.mark.sampled("fault", "rank")
@pytest.mark.parametrize(
    ("fault", "rank", "options", "cause"),
    [
        (full_disk, 1, {}, "File too large"),
        (full_disk, 0, {"mode": "sync"}, "File too large"),
        (full_disk, 1, {"kind": Blocking}, "File too large"),
        (denied, 0, {"mode": "spawn"}, "Permission denied"),
        (stall, 1, {"timeout": 2}, "has not finished after 2 seconds"),
        (stall, 0, {"timeout": 2}, "has not finished after 2 seconds"),
    ],
)
def test_all_ranks_raise_at_one_step_with_the_rank_the_path_and_the_cause(tmp_path, fault, rank, options, cause):
    first, second = run_ranks(2, fit_until_broken, tmp_path, fault, rank, **options)
    tmp_path.chmod(0o700)
    assert first == second
    assert first[0] < 1000
    assert all(part in first[1] for part in (cause, f"rank {rank}", str(tmp_path / "epoch=2.ckpt")))
    assert_older_checkpoints_are_intact(tmp_path)


def die(root):
    die.disk = on_new_file(lambda: os.kill(os.getpid(), signal.SIGKILL))
    die.disk.__enter__()


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(("rank", "cause"), [(1, "Ranks [1] did not reach"), (0, "lost touch with rank 0")])
def test_the_survivor_of_a_dead_rank_does_not_wait_out_the_timeout(tmp_path, rank, cause):
    survived, result = outcomes(2, fit_until_broken, tmp_path, die, rank, patience=60)[1 - rank]
    assert survived, result
    message = result[1]
    assert cause in message
    assert str(tmp_path / "epoch=2.ckpt") in message
    assert_older_checkpoints_are_intact(tmp_path)


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    "ending",
    [
        "make_trainer(root, every_epoch(root), epochs=1, plugins=[io]).fit(Net())",
        "io.save_checkpoint({}, root + '/a.ckpt', {'background': True})",
    ],
)
def test_a_failed_last_save_makes_the_exit_code_nonzero(tmp_path, ending):
    program = f"""
import resource, sys, lightning_ckpt
from tests.support.training import Net, every_epoch, make_trainer
root, io = sys.argv[1], lightning_ckpt.SafeCheckpointIO()
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
{ending}
"""
    result = run_python("-c", program, tmp_path, check=False)
    assert (result.returncode, "File too large" in result.stderr) == (1, True)


def failure_at_start(root, directory, fault):
    fault(root)
    plugins = [SafeCheckpointIO(layout="shards")]
    trainer = make_trainer(root, every_epoch(root), strategy="ddp", plugins=plugins)
    trainer.checkpoint_callback.dirpath = directory
    with pytest.raises(CheckpointError) as raised:
        trainer.fit(Net())
    assert trainer.global_step == 0
    return str(raised.value)


def private_disks(root):
    (root / os.environ["RANK"]).mkdir()
    os.chdir(root / os.environ["RANK"])


def test_an_unwritable_directory_is_found_before_the_first_step(tmp_path):
    for message in run_ranks(2, failure_at_start, tmp_path, f"{tmp_path}/new/run", denied):
        assert f"Cannot save into {tmp_path}/new/run: PermissionError" in message
    tmp_path.chmod(0o700)
    assert names(tmp_path) == []


def test_ranks_that_share_no_filesystem_hear_of_it_before_the_first_step(tmp_path):
    for message in run_ranks(2, failure_at_start, tmp_path, "/proc/self/cwd/run", private_disks):
        assert "share no filesystem" in message
    assert names(tmp_path / "0") == []


def fit_on_a_slow_disk(root, layout):
    def shorten(*_):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))

    callbacks = LambdaCallback(on_train_epoch_end=shorten), every_epoch(root, save_top_k=1)
    naps = {"file": [3, 3], "shards": [3, 0, 0, 3]}[layout] if dist.get_rank() == (layout == "shards") else []
    with on_new_file(lambda: naps and time.sleep(naps.pop())):
        make_trainer(root, *callbacks, strategy="ddp", plugins=[SafeCheckpointIO(layout=layout)]).fit(Net())
    return names(root), naps


@pytest.mark.sampled(at_least=1)
def test_a_writer_slower_than_the_process_groups_timeout_disturbs_nothing(tmp_path, layout):
    assert run_ranks(2, fit_on_a_slow_disk, tmp_path, layout) == [(["1.ckpt"], [])] * 2
