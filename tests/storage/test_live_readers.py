"""A reader of a live run gets the old checkpoint or the new one, and hears of damage only if there is some."""

import itertools
import json
import shutil
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import CheckpointError, CorruptCheckpointError, SafeCheckpointIO, storage
from lightning_ckpt.commands.main import main
from lightning_ckpt.engine import loader
from lightning_ckpt.formats import opening
from lightning_ckpt.formats.sharded import directory as shard_directory
from lightning_ckpt.storage import locate, storage_for
from tests.storage.test_publish import state, step_in
from tests.support.faults import DISK_EVENTS, listening
from tests.support.files import damage, names, save
from tests.support.mounts import mounted_bucket
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, every_epoch, make_strategy, make_trainer


@contextmanager
def at_call(calls, directory, action):
    """Runs `action` before the reader's call to the disk that has this number. Yields a list that says if it has."""
    count, ran, lock = itertools.count(), [], threading.Lock()

    def listener(event, arguments):
        if event in DISK_EVENTS and str(arguments[0]).startswith(str(directory)):
            with lock:
                is_due = next(count) == calls
            if is_due:
                ran.append(action())

    with listening(listener):
        yield ran


def steps_read_while_replaced(root, layout, replace):
    steps = []
    for calls in itertools.count():
        path = root / str(calls) / "last.ckpt"
        replace(state(1), path, layout)
        with at_call(calls, root, lambda path=path: replace(state(2), path, layout)) as ran:
            steps.append(step_in(path))
        if not ran:
            break
    return [step for step, _ in itertools.groupby(steps)]


def overwrite(checkpoint, path, layout):
    save(checkpoint, path, layout=layout)


def relink_and_prune(checkpoint, path, layout):
    step = checkpoint["step"]
    storage_for(path).link(save(checkpoint, path.with_name(f"{step}.ckpt"), layout=layout), path)
    SafeCheckpointIO().remove_checkpoint(path.with_name(f"{step - 1}.ckpt"))


@pytest.fixture
def many_ranks(monkeypatch):
    """The files of a large job are too many to open at the start, so they can be gone when they are needed."""
    monkeypatch.setattr(shard_directory, "_FEW_RANKS", 0)


@pytest.mark.parametrize("replace", [overwrite, relink_and_prune])
@pytest.mark.parametrize("opens_files", ["early", "late"])
def test_a_load_gets_the_old_or_the_new_whenever_it_is_replaced(tmp_path, request, layout, replace, opens_files):
    if opens_files == "late":
        request.getfixturevalue("many_ranks")
    assert steps_read_while_replaced(tmp_path, layout, replace) == [2, 1]


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("kind", ["mountpoint-s3", "gcsfuse", "volumes"])
def test_so_it_does_in_a_bucket_which_keeps_no_deleted_file_for_its_readers(tmp_path, layout, kind):
    with mounted_bucket(kind, tmp_path / "mount") as mount:
        assert steps_read_while_replaced(mount, layout, overwrite) == [2, 1]


def test_a_reader_that_did_not_look_again_would_report_damage(tmp_path, monkeypatch, many_ranks):
    monkeypatch.setattr(opening, "check_unchanged", lambda path, version: None)
    monkeypatch.setattr(shard_directory, "replaced", lambda path: CorruptCheckpointError(path))
    with pytest.raises(CorruptCheckpointError):
        steps_read_while_replaced(tmp_path, "shards", overwrite)


def resume_from_own_copy(root, is_compared):
    """The two ranks name one path, but rank 1 finds an earlier save there, as it would through a stale cache."""
    checkpoint, options = every_epoch(root / "run", save_last=True), {"strategy": make_strategy("fsdp2")}
    make_trainer(root, checkpoint, plugins=[SafeCheckpointIO()], **options).fit(Net())

    def open_own_copy(path, **_):
        return opening.open_checkpoint(path.with_name("0.ckpt") if torch.distributed.get_rank() else path)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(loader, "open_checkpoint", open_own_copy))
        if not is_compared:
            patches.enter_context(mock.patch.object(loader, "_check_all_have_the_same"))
        options = {"strategy": make_strategy("fsdp2"), "enable_checkpointing": False, "plugins": [SafeCheckpointIO()]}
        try:
            make_trainer(root, **options).test(Net(), ckpt_path=root / "run/last.ckpt", verbose=False)
        except CheckpointError as error:
            return str(error)
    return "loaded a mixture"


@pytest.mark.parametrize(("is_compared", "outcome"), [(True, "another save for rank 1"), (False, "loaded a mixture")])
def test_ranks_that_find_different_saves_under_one_name_load_neither(tmp_path, is_compared, outcome):
    assert all(outcome in message for message in reuse_ranks(2, resume_from_own_copy, tmp_path, is_compared))


def inspect(directory, capsys):
    capsys.readouterr()
    code = main(["inspect", str(directory), "--json"])
    return code, json.loads(capsys.readouterr().out)


@pytest.mark.sampled
@pytest.mark.parametrize("replace", [overwrite, relink_and_prune])
def test_inspect_never_takes_a_pruned_or_replaced_checkpoint_for_damage(tmp_path, capsys, many_ranks, layout, replace):
    for calls in itertools.count():
        path = tmp_path / str(calls) / "last.ckpt"
        replace(state(1), path, layout)
        with at_call(calls, tmp_path, lambda path=path: replace(state(2), path, layout)) as ran:
            code, report = inspect(path.parent, capsys)
        assert (code, {row["health"] for row in report["checkpoints"]}) == (0, {"intact"}), (calls, report)
        if not ran:
            break
    damage(path.resolve())
    code, report = inspect(path.parent, capsys)
    assert (code, {row["health"] for row in report["checkpoints"]}) == (1, {"damaged"})


@pytest.mark.skipif(shutil.which("rsync") is None, reason="it needs rsync")
@pytest.mark.parametrize(("options", "piled_up"), [([], 2), (["--delete-after"], 0)])
def test_inspect_shows_the_old_saves_that_rsync_piles_up(tmp_path, capsys, options, piled_up):
    for step in (1, 2, 3):
        save(state(step), tmp_path / "run/last.ckpt", layout="shards")
        command = ["rsync", "-a", "--ignore-times", "--exclude=.*", *options, f"{tmp_path}/run/", tmp_path / "copy"]
        subprocess.run(command, check=True)
    copy = tmp_path / "copy/last.ckpt"
    assert step_in(copy) == 3
    for place in (copy, copy.parent):
        code, report = inspect(place, capsys)
        assert (code, [left["kind"] for left in report["leftovers"]]) == (0, ["other save"] * piled_up)
    for leftover in report["leftovers"]:
        shutil.rmtree(locate(leftover["path"]))
    assert len(names(copy)) == 2
    lightning_ckpt.verify(copy)


def test_the_search_for_the_last_checkpoint_passes_over_one_that_is_pruned_meanwhile(tmp_path):
    pruned, kept = (save(state(step), tmp_path / f"{step}.ckpt") for step in (1, 2))
    published_at = storage.published_at

    def prune_first(path):
        pruned.unlink(missing_ok=True)
        return published_at(path)

    with mock.patch.object(storage, "published_at", prune_first):
        assert storage.newest_first([pruned, kept]) == [kept]
