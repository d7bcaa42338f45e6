"""A checkpoint is wholly old or wholly new, whatever was at its path."""

import errno
import fcntl
import itertools
import os
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp

import lightning_ckpt
from lightning_ckpt import CheckpointError, CorruptCheckpointError
from lightning_ckpt.storage.local import renaming
from lightning_ckpt.storage.local.abilities import abilities_of
from tests.support.faults import listening
from tests.support.files import names, save
from tests.support.ranks import outcomes

LAYOUTS = ["file", "shards"]


def state(step):
    return {"step": step, "state_dict": {"weight": torch.full((2000,), step)}}


def step_in(path):
    loaded = lightning_ckpt.load(path)
    assert loaded["state_dict"]["weight"].eq(loaded["step"]).all()
    return loaded["step"]


def save_and_die(path, layout, calls):
    abilities_of(path.parent)
    count = itertools.count()

    def kill(event, arguments):
        changes_disk = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
        if changes_disk and str(arguments[0]).startswith(str(path.parent)) and next(count) == calls:
            os.kill(os.getpid(), signal.SIGKILL)

    with listening(kill):
        save(state(2), path, layout=layout)


@pytest.mark.sampled
@pytest.mark.parametrize("old", [None, *LAYOUTS])
def test_a_kill_at_any_step_leaves_the_old_or_the_new(tmp_path, old, layout):
    seen = []
    for calls in itertools.count():
        path = tmp_path / str(calls) / "a.ckpt"
        save(state(1), path, layout=old) if old else path.parent.mkdir()
        ((finished, reason),) = outcomes(1, save_and_die, path, layout, calls)
        assert finished or reason == "died"
        assert [name for name in names(path.parent) if not name.startswith(".tmp-")] in ([], ["a.ckpt"])
        seen.append(step_in(path) if path.exists() else None)
        if finished:
            break
    assert [step for step, _ in itertools.groupby(seen)] == [1 if old else None, 2]
    assert names(path.parent) == ["a.ckpt"]
    assert layout == "file" or len(names(path)) == 2


def test_the_leftover_of_a_killed_save_does_not_load(tmp_path):
    outcomes(1, save_and_die, tmp_path / "a.ckpt", "shards", 7)
    (leftover,) = filter(os.path.isdir, tmp_path.iterdir())
    with pytest.raises(CorruptCheckpointError, match="never finished"):
        lightning_ckpt.load(leftover)


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(LAYOUTS)))
def test_the_layout_may_change_where_names_cannot_be_swapped(tmp_path, monkeypatch, old, new):
    monkeypatch.setattr(renaming, "_exchange", lambda *_: False)  # as on NFS
    save(state(2), save(state(1), tmp_path / "a.ckpt", layout=old), layout=new)
    assert (step_in(tmp_path / "a.ckpt"), names(tmp_path)) == (2, ["a.ckpt"])


def test_saving_over_a_link_spares_what_it_points_to(tmp_path, layout):
    (tmp_path / "last.ckpt").symlink_to(save(state(1), tmp_path / "1.ckpt", layout=layout))
    save(state(2), tmp_path / "last.ckpt", layout=layout)
    assert [step_in(tmp_path / name) for name in names(tmp_path)] == [1, 2]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_stock_directory_is_replaced(tmp_path, layout):
    path = tmp_path / "last.ckpt"
    dcp.save(state(1), checkpoint_id=path)
    torch.save({}, path / "meta.pt")
    assert step_in(save(state(2), path, layout=layout)) == 2
    assert layout == "file" or len(names(path)) == 2


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "meta.pt"])
def test_a_directory_of_other_files_is_never_replaced(tmp_path, layout, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(CheckpointError, match=f"holds '{name}'"):
        save(state(1), tmp_path, layout=layout)
    assert names(tmp_path) == [name]


def test_files_that_a_user_put_in_a_checkpoint_survive_its_overwrite(tmp_path):
    path = save(state(1), tmp_path / "a.ckpt", layout="shards")
    (path / "notes.txt").write_text("mine")
    assert step_in(save(state(2), path, layout="shards")) == 2
    with pytest.raises(CheckpointError, match=r"holds 'notes\.txt'"):
        save(state(3), path, layout="file")
    assert (path / "notes.txt").read_text() == "mine"


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="this system has no direct I/O")
def test_a_filesystem_that_declines_direct_io_gets_ordinary_writes(tmp_path, monkeypatch, layout):
    write, declined = os.pwrite, []

    def decline_direct(descriptor, data, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            declined.append(descriptor)
            raise OSError(errno.EINVAL, "Invalid argument")
        return write(descriptor, data[:1000], offset)  # and short ones at that

    monkeypatch.setattr(os, "pwrite", decline_direct)
    assert step_in(save(state(1), tmp_path / "a.ckpt", layout=layout)) == 1
    if not declined:
        pytest.skip("this filesystem declined direct I/O even before the write")


def test_everything_is_synced_before_it_is_published(tmp_path, monkeypatch, layout):
    abilities_of(tmp_path)  # The first save into a directory also tries a few renames.
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino) or fsync(descriptor))

    def check(event, arguments):
        if event == "os.rename":
            staged = tmp_path / arguments[0]
            assert {path.stat().st_ino for path in (staged, *staged.rglob("*"))} <= synced
            synced.clear()

    with listening(check):
        save(state(1), tmp_path / "a.ckpt", layout=layout)
    assert synced == {tmp_path.stat().st_ino}
