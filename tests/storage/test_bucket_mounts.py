"""Everything works on FUSE mounts that lack renames, links, writes out of order or fsync, as stock Lightning does."""

import ctypes
import itertools
import logging
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointCallback, SafeCheckpointIO
from lightning_ckpt.commands.main import main
from lightning_ckpt.storage import Abilities, is_published
from lightning_ckpt.storage.local import abilities
from tests.storage.test_publish import state, step_in
from tests.support.compare import assert_same
from tests.support.faults import listening, logged
from tests.support.files import names, save
from tests.support.mounts import mounted_bucket
from tests.support.ranks import outcomes, run_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer

KINDS = ["mountpoint-s3", "mountpoint-s3 without overwrite", "gcsfuse", "volumes", "no fsync", "rclone"]
WAYS = {"thread": {"mode": "thread"}, "spawn": {"mode": "spawn"}, "stream": {"max_host_memory": 0}}
_CLONE_NEWNS = 0x20000


def plugin(**options):
    return SafeCheckpointCallback(io=SafeCheckpointIO(**options))


def fit(directory, *callbacks, epochs, ckpt_path=None, strategy="auto", **saving):
    record, checkpoint = Record(), every_epoch(directory, **{"save_top_k": 1} | saving)
    trainer = make_trainer(directory, checkpoint, record, *callbacks, epochs=epochs, strategy=make_strategy(strategy))
    trainer.fit(Net(), ckpt_path=ckpt_path)
    return record


@pytest.mark.sampled("save_last", at_least=3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_run_keeps_its_best_and_last_checkpoints_and_resumes_exactly(mount, layout, way, save_last):
    saving = {"save_last": save_last, "monitor": "score", "mode": "max", "save_top_k": 2}
    expected = fit(mount.parent / "disk", plugin(), epochs=5, **saving)
    fit(mount / "run", plugin(layout=layout, **WAYS[way]), epochs=3, **saving)
    resumed = fit(mount / "run", plugin(layout=layout, **WAYS[way]), epochs=5, ckpt_path="last", **saving)
    assert_same(resumed.end, expected.end)
    assert len(resumed.losses) < len(expected.losses)
    assert names(mount / "run") == names(mount.parent / "disk")
    for name in names(mount / "run"):  # These are read from the bucket, as another host would read them.
        saved, on_disk = (lightning_ckpt.load(mount.parent / place / name) for place in ("bucket/run", "disk"))
        assert_same(saved["state_dict"], on_disk["state_dict"])
        assert layout == "file" or len(names(mount / "run" / name)) == 2


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize("kind", ["mountpoint-s3", "gcsfuse", "volumes", "rclone"])
def test_stock_lightning_saves_there_and_a_save_made_for_a_disk_does_not(mount, monkeypatch):
    fit(mount / "stock", epochs=2, save_last=True)
    assert names(mount / "stock") == ["1.ckpt", "last.ckpt"]
    monkeypatch.setattr(abilities, "abilities_of", lambda directory: Abilities())
    with pytest.raises(CheckpointError):
        [save(state(1), mount / f"{layout}.ckpt", layout=layout, max_host_memory=0) for layout in ("file", "shards")]


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(
    ("kind", "weakness"),
    [
        ("mountpoint-s3", "cannot rename, so an overwrite is written twice"),
        ("gcsfuse", "A shard directory shows its name before it is whole"),
        ("no fsync", "has no fsync"),
        ("rclone", "A shard directory shows its name before it is whole"),
        ("posix", None),
    ],
)
def test_what_is_weaker_on_a_mount_is_said_once(mount, weakness):
    with logged(logging.WARNING) as lines:
        for name in ("first", "second"):
            fit(mount / name, plugin(), epochs=2, save_last=True)
    assert [weakness in line for line in lines] == [True] * bool(weakness)


def fit_on_own_mount(root, strategy, **options):
    """Both ranks use one path, but rank 1 has a mount namespace of its own, where the path leads to its own mount."""
    if torch.distributed.get_rank() == 1:
        assert ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "--bind", root / "mount-1", root / "mount-0"], check=True)
    return fit(root / "mount-0/run", plugin(layout="shards"), strategy=strategy, save_last=True, **options)


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root, for a mount namespace")
@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("kind", ["mountpoint-s3", "gcsfuse", "volumes", "rclone"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_hosts_with_a_mount_each_save_one_checkpoint(tmp_path, kind, strategy):
    runs = []
    for options in ({"epochs": 2}, {"epochs": 3, "ckpt_path": "last"}):
        with mounted_bucket(kind, tmp_path / "mount-0"), mounted_bucket(kind, tmp_path / "mount-1"):
            runs.append(run_ranks(2, fit_on_own_mount, tmp_path, strategy, **options)[0])
    assert_same(runs[1].start, runs[0].end)
    assert names(tmp_path / "bucket/run") == ["2.ckpt", "last.ckpt"]


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("kind", ["mountpoint-s3 without delete", "mountpoint-s3 without either"])
def test_a_mount_that_cannot_delete_keeps_every_checkpoint(mount, layout):
    with logged(logging.WARNING) as lines:
        fit(mount / "run", plugin(layout=layout), epochs=3)
    assert len(lines) == 1
    assert "It cannot delete" in lines[0]
    assert [lightning_ckpt.load(path)["epoch"] for path in sorted(mount.glob("run/*.ckpt"))] == [0, 1, 2]


@pytest.mark.parametrize("kind", ["mountpoint-s3 without either"])
def test_save_last_is_refused_before_the_first_step_where_nothing_can_be_overwritten(mount, layout):
    record = Record()
    with pytest.raises(CheckpointError, match=r"Cannot overwrite a checkpoint in .* as save_last needs to"):
        fit(mount / "run", plugin(layout=layout), record, epochs=3, save_last=True)
    assert record.losses == []


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("to", ["hf", "ckpt", "dcp", "megatron"])
def test_an_export_and_its_overwrite_are_what_a_disk_gets(mount, to):
    for step in (1, 2):
        source = save(state(step), mount / f"{step}.ckpt", layout="shards")
        for out in (mount / "exports/out", mount.parent / "disk/out"):
            assert main(["export", str(source), str(out), "--to", to, "--overwrite"]) == 0
    assert names(mount / "exports") == ["out"]
    assert contents(mount.parent / "bucket/exports") == contents(mount.parent / "disk")


def contents(directory):
    """Every file's bytes. Torch's metadata holds a random id, so it gives only its size."""
    files = {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    return {path: len(data) if path.name == ".metadata" else data for path, data in files.items()}


def overwrite_and_die(path, layout, calls):
    """Dies at a call that changes the mount. Half of a write gets through, as with a large file."""
    abilities.abilities_of(path.parent)
    count, pwrite, copy = itertools.count(), os.pwrite, shutil.copyfileobj

    def step(before_death=lambda: None):
        if next(count) == calls:
            before_death()
            os.kill(os.getpid(), signal.SIGKILL)

    def write(descriptor, data, offset):
        step(lambda: pwrite(descriptor, data[: len(data) // 2], offset))
        return pwrite(descriptor, data, offset)

    def copy_file(source, target, length):
        step(lambda: os.write(target.fileno(), source.read(20)))
        copy(source, target, length)

    os.pwrite, shutil.copyfileobj = write, copy_file
    with listening(lambda event, _: event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") and step()):
        save(state(2), path, layout=layout)


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("kind", ["mountpoint-s3", "gcsfuse"])
@pytest.mark.parametrize("old", [None, "file", "shards"])
def test_a_kill_at_any_step_leaves_the_old_or_the_new_and_a_sweep_gets_the_rest(mount, old, layout):
    seen = []
    for calls in itertools.count():
        path = mount / str(calls) / "last.ckpt"
        save(state(1), path, layout=old) if old else None
        ((finished, reason),) = outcomes(1, overwrite_and_die, path, layout, calls)
        assert finished or reason == "died"
        seen.append(step_in(path) if is_published(path) else None)

        for claim in (mount.parent / "bucket" / str(calls)).glob("*-claim"):
            os.utime(claim, (time.time() - 25 * 3600,) * 2)
        save(state(3), path.with_name("next.ckpt"))
        assert (step_in(path) if is_published(path) else None) == seen[-1]
        assert not [name for name in names(path.parent) if name.startswith(".tmp-")]
        assert seen[-1] or names(path.parent) == ["next.ckpt"]
        assert step_in(save(state(4), path, layout=layout)) == 4
        assert names(path.parent) == ["last.ckpt", "next.ckpt"]
        assert layout == "file" or len(names(path)) == 2
        if finished:
            break
    assert [step for step, _ in itertools.groupby(seen)] == [1 if old else None, 2]


def fit_and_die_in_the_second_overwrite(directory, layout):
    copy, copies = shutil.copyfileobj, itertools.count(1)

    def copy_file(source, target, length):
        if Path(target.name) in (directory / "last.ckpt", directory / "last.ckpt/manifest.json") and next(copies) == 2:
            os.write(target.fileno(), source.read(20))
            os.kill(os.getpid(), signal.SIGKILL)
        copy(source, target, length)

    shutil.copyfileobj = copy_file
    fit(directory, plugin(layout=layout), epochs=4, save_last=True)


@pytest.mark.parametrize("kind", ["mountpoint-s3"])
@pytest.mark.parametrize("layout", ["file", pytest.param("shards", marks=pytest.mark.slow)])
def test_last_resumes_from_the_spare_of_an_overwrite_that_was_killed(mount, layout):
    assert outcomes(1, fit_and_die_in_the_second_overwrite, mount / "run", layout) == [(False, "died")]
    cut = mount / "run/last.ckpt" / ("manifest.json" if layout == "shards" else "")
    assert cut.stat().st_size == 20
    newest = lightning_ckpt.load(mount / "run/2.ckpt")
    with logged(logging.WARNING) as lines:
        resumed = fit(mount / "run", plugin(layout=layout), epochs=4, save_last=True, ckpt_path="last")
    assert_same(resumed.start["weights"], dict(newest["state_dict"]))
    assert len(resumed.losses) == 2
    assert not [line for line in lines if "FALLS BACK" in line]
