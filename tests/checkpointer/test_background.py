"""Handles, deletions, failures, and programs that end while a save is in flight."""

import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lightning_ckpt
from lightning_ckpt import Checkpointer, CheckpointError, CorruptCheckpointError
from lightning_ckpt.engine.staging import LateCopy
from tests.checkpointer.support import Loop, network, rank
from tests.support.compare import assert_same
from tests.support.faults import held_writer, logged, on_new_file
from tests.support.files import damage, names, run_python
from tests.support.ranks import free_port, reuse_ranks


def full_disk(on_rank=0):
    def fail():
        if rank() == on_rank:
            raise OSError(28, "No space left on device")

    return on_new_file(fail)


def save_while_training(root, kind):
    loop, checkpointer = Loop(kind, width=256), Checkpointer()  # Its moments are large enough to be copied late.
    loop.train(1)
    checkpointer.save(root / "old.ckpt", loop.state).wait()
    expected = loop.weights(), loop.moments()
    complete = LateCopy.complete  # It is held up too, or it might end before the save has returned.
    with (
        held_writer() as release,
        mock.patch.object(LateCopy, "complete", lambda *args: release.wait(60) and complete(*args)),
    ):
        handle = checkpointer.save(root / "new.ckpt", loop.state)
        assert rank() or "state" in vars(torch.optim.Optimizer), "the optimizer is not being copied late"
        checkpointer.remove(root / "old.ckpt")
        loop.train(2)
        assert [name for name in names(root) if not name.startswith(".")] == ["old.ckpt"]
        dist.barrier()
    handle.wait()
    assert (handle.path, handle.stall_seconds > 0, handle.write_seconds > 0) == (root / "new.ckpt", True, True)
    checkpointer.load(root / "new.ckpt", loop.state)
    assert_same((loop.weights(), loop.moments()), expected)
    assert (names(root), loop.state["step"]) == (["new.ckpt"], 1)
    checkpointer.close()


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_training_goes_on_during_a_save_and_a_deletion_waits_for_it(tmp_path, kind):
    reuse_ranks(2, save_while_training, tmp_path, kind)


def test_one_line_says_why_optimizer_state_is_not_copied_late(tmp_path, caplog):
    loop = Loop(width=256)
    loop.train(1)
    view = loop.optimizer.state[loop.model[0].weight]["exp_avg"].view(-1)
    caplog.set_level(logging.INFO, "lightning_ckpt")
    with Checkpointer() as checkpointer, logged(logging.INFO) as lines:
        for _ in range(2):
            checkpointer.save(tmp_path / "a.ckpt", loop.state)
    assert len([line for line in lines if "something besides the optimizer refers to it" in line]) == 1
    assert_same(torch.load(tmp_path / "a.ckpt")["optimizer"]["state"][0]["exp_avg"].view(-1), view)


def test_remove_takes_either_layout_and_a_path_that_does_not_exist(tmp_path, layout):
    with Checkpointer(layout=layout) as checkpointer:
        checkpointer.save(tmp_path / "a.ckpt", {"model": network()}).wait()
        assert names(tmp_path) == ["a.ckpt"]
        for _ in range(2):
            checkpointer.remove(tmp_path / "a.ckpt")
            assert names(tmp_path) == []


def test_remove_spares_a_directory_that_is_no_checkpoint(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match=r"Could not delete .*'notes\.txt', which is no part of a checkpoint"):
        Checkpointer().remove(tmp_path)
    assert names(tmp_path) == ["notes.txt"]


def fail_to_write(root, kind, failing_rank):
    loop, checkpointer = Loop(kind), Checkpointer()
    checkpointer.save(root / "old.ckpt", loop.state).wait()
    for hear_of_it in (checkpointer.wait, lambda: checkpointer.save(root / "next.ckpt", loop.state)):
        with full_disk(failing_rank):
            handle = checkpointer.save(root / "new.ckpt", loop.state)
            checkpointer.remove(root / "old.ckpt")
            with pytest.raises(CheckpointError, match=f"No space left.*rank {failing_rank}"):
                hear_of_it()
        with pytest.raises(CheckpointError, match=r"new\.ckpt has failed"):
            handle.wait()
    checkpointer.save(root / "later.ckpt", loop.state).wait()


@pytest.mark.parametrize(("kind", "failing_rank"), [("ddp", 0), ("fsdp2", 1)])
def test_a_failed_write_is_an_error_on_every_rank_and_deletes_nothing(tmp_path, kind, failing_rank):
    reuse_ranks(2, fail_to_write, tmp_path, kind, failing_rank)
    assert names(tmp_path) == ["later.ckpt", "old.ckpt"]


@pytest.mark.parametrize("mode", ["thread", "sync"])
def test_a_loop_that_catches_failed_saves_keeps_its_last_good_checkpoint(tmp_path, mode):
    checkpointer, state = Checkpointer(mode=mode), {"model": network()}
    checkpointer.save(tmp_path / "old.ckpt", state).wait()
    with full_disk(), logged(logging.WARNING) as lines:
        with pytest.raises(CheckpointError, match="No space left"):
            checkpointer.save(tmp_path / "new.ckpt", state).wait()
        checkpointer.remove(tmp_path / "old.ckpt")
    assert names(tmp_path) == ["old.ckpt"]
    assert "old.ckpt is not deleted, because the last save failed" in lines[-1]
    checkpointer.save(tmp_path / "new.ckpt", state)
    checkpointer.remove(tmp_path / "old.ckpt")
    checkpointer.close()
    assert names(tmp_path) == ["new.ckpt"]


class Cursor:
    def __init__(self, is_broken):
        self.is_broken = is_broken

    def state_dict(self):
        self.load_state_dict({})
        return {"at": 1}

    def load_state_dict(self, saved):
        if self.is_broken:
            raise ValueError("the cursor is closed")


def fail_in_an_object(path, failing_rank):
    is_failing, model, checkpointer = rank() == failing_rank, Loop("fsdp2").model, Checkpointer()
    kind = ValueError if is_failing else CheckpointError
    with pytest.raises(kind, match="the cursor is closed"):
        checkpointer.save(path, {"model": model, "cursor": Cursor(is_failing)})
    checkpointer.save(path, {"model": model, "cursor": Cursor(False)})
    with pytest.raises(kind, match="the cursor is closed"):
        checkpointer.load(path, {"model": model, "cursor": Cursor(is_failing)})
    with pytest.raises(KeyError if is_failing else CheckpointError, match=r"lacks \['epoch'\]"):
        checkpointer.load(path, {"model": model, "epoch": 0} if is_failing else {"model": model})
    with pytest.raises(CheckpointError, match="pickle"):
        checkpointer.save(path, {"model": model, "schedule": (lambda step: 1) if is_failing else None})
    assert checkpointer.load(path, {"model": model}) == {"cursor": {"at": 1}}


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_an_object_that_fails_on_one_rank_is_an_error_on_every_rank(tmp_path, failing_rank):
    reuse_ranks(2, fail_in_an_object, tmp_path / "a.ckpt", failing_rank)


def load_what_is_damaged(path):
    loop, checkpointer = Loop("fsdp2", seed=1), Checkpointer()
    before = loop.weights()
    checkpointer.save(path, Loop("fsdp2").state).wait()
    if rank() == 0:
        damage(path)
    dist.barrier()
    with pytest.raises(CorruptCheckpointError, match=r"a\.ckpt is damaged"):
        checkpointer.load(path, loop.state)
    assert_same(loop.weights(), before)


def test_damage_is_an_error_on_every_rank_and_changes_no_weight(tmp_path):
    reuse_ranks(2, load_what_is_damaged, tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    ("ending", "raised"), [(None, CheckpointError), (SystemExit(0), CheckpointError), (KeyError("mine"), KeyError)]
)
def test_the_end_of_the_block_raises_a_failed_save_unless_the_block_has_failed_itself(tmp_path, ending, raised):
    def run():
        with full_disk(), Checkpointer() as checkpointer:
            checkpointer.save(tmp_path / "a.ckpt", {"model": network()})
            if ending is not None:
                raise ending

    with pytest.raises(raised), logged(logging.ERROR) as lines:
        run()
    assert "No space left" in lines[0]


# Its writer is held up until the program has run to its end. It checks that Lightning has never been imported.
EXITS_AT_ONCE = """
import os, re, resource, sys, threading, time
import torch, torch.distributed as dist, torch.distributed.fsdp
import lightning_ckpt

path, outcome = sys.argv[1:]
model, ended = torch.nn.Linear(64, 64), threading.Event()
torch.nn.init.ones_(model.weight)
if is_a_rank := "RANK" in os.environ:
    dist.init_process_group("gloo")
    torch.distributed.fsdp.fully_shard(model)
state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 7}
checkpointer = lightning_ckpt.Checkpointer()
checkpointer.save(path + ".first", state)
checkpointer.load(path + ".first", state)

def hold_up(event, arguments):
    if event == "open" and re.search("/.tmp-[0-9a-f]+/[0-9a-f]+/", str(arguments[0])):
        assert ended.wait(30)
        time.sleep(0.05)

sys.addaudithook(hold_up)
checkpointer.save(path, state)
checkpointer.remove(path + ".first")
if outcome == "fails" and os.environ.get("RANK") != "0":
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
del checkpointer
if is_a_rank:
    dist.destroy_process_group()
ended.set()
assert not {"lightning", "pytorch_lightning", "lightning_fabric"} & sys.modules.keys()
"""


@pytest.mark.parametrize(
    ("ranks", "outcome"),
    [
        (1, "succeeds"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, "fails"), (2, "succeeds"), (2, "fails")]),
    ],
)
def test_a_loop_without_lightning_that_never_waits_finishes_its_save_or_exits_with_an_error(tmp_path, ranks, outcome):
    (script := tmp_path / "loop.py").write_text(EXITS_AT_ONCE)
    launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launch = [*launch, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    result = run_python(*launch, script, tmp_path / "run/a.ckpt", outcome, check=outcome == "succeeds")
    if outcome == "succeeds":
        assert names(tmp_path / "run") == ["a.ckpt"]
        assert_same(lightning_ckpt.load(tmp_path / "run/a.ckpt")["model"]["weight"], torch.ones(64, 64))
    else:
        assert (result.returncode, names(tmp_path / "run")) == (1, ["a.ckpt.first"])
        assert "a background save failed, and nothing waited for it" in result.stderr
