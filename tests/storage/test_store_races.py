"""Two jobs in one directory of a store, paused at each of their requests. tests/stores runs these on real servers."""

import itertools
import json
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.commands.main import main
from lightning_ckpt.storage import Url
from lightning_ckpt.storage.remote import claims, transaction
from tests.storage.test_stores import state
from tests.support.compare import assert_same
from tests.support.files import save
from tests.support.s3 import three_quick_attempts
from tests.support.two_jobs import interleave


@pytest.fixture
def run(tmp_path):
    return f"memory://{tmp_path}"


def count_requests(work):
    return interleave(work, list)[0]


def assert_is_whole(loaded, size=1000):
    assert_same(loaded, state(loaded["global_step"], size))


def names_in(url):
    return [child.name for child in Url(url).iterdir()]


def overwrite_together(run, layout, pauses, size=1000):
    """Lets two jobs overwrite last.ckpt at each of these pauses, and returns the steps that have won."""
    jobs = [partial(save, state(step, size), f"{run}/last.ckpt", layout=layout) for step in (1, 2)]
    jobs[0]()
    winners = set()
    for pause in pauses(count_requests(jobs[0])):
        interleave(*jobs, *pause)
        assert_is_whole(loaded := lightning_ckpt.load(f"{run}/last.ckpt"), size)
        winners.add(loaded["global_step"])
        assert names_in(run) == ["last.ckpt"], pause
        assert len(names_in(f"{run}/last.ckpt")) == (0 if layout == "file" else 2), pause
    return winners


def read_during_an_overwrite(run, layout, pauses):
    """Pauses a load and an overwrite of the same checkpoint, and returns the steps that the load has found."""
    loads = []
    write_old, write_new = (partial(save, state(step), f"{run}/last.ckpt", layout=layout) for step in (1, 2))

    def read():
        loads.append(lightning_ckpt.load(f"{run}/last.ckpt"))

    write_old()
    for pause in pauses(count_requests(read), count_requests(write_old)):
        interleave(read, write_new, *pause)
        assert_is_whole(loads[-1])
        write_old()
    return {loaded["global_step"] for loaded in loads[1:]}


def delete_during_a_save(run, pauses):
    """Deletes last.ckpt at each of these pauses of an overwrite, and returns how often that has outlived it."""
    write = partial(save, state(2), path := f"{run}/last.ckpt", layout="shards")
    remove, survivals = partial(SafeCheckpointIO().remove_checkpoint, path), 0
    write()
    for pause in pauses(count_requests(write)):
        interleave(write, remove, pause)
        if "manifest.json" in names_in(path):  # Otherwise the deletion came after the commit.
            assert_same(lightning_ckpt.load(path), state(2))
            survivals += 1
        write()
    return survivals


def write_in_both_layouts(path, old_layout, pauses):
    """Lets a job that saves a file meet one that saves shards, at each of these pauses. One of them may fail."""

    def write(step, layout):
        with suppress(CheckpointError):
            save(state(step), path, layout=layout)

    def prepare():
        SafeCheckpointIO().remove_checkpoint(path)
        if old_layout:
            save(state(0), path, layout=old_layout)

    jobs = partial(write, 1, "file"), partial(write, 2, "shards")
    prepare()
    for pause in pauses(count_requests(jobs[0])):
        prepare()
        with three_quick_attempts():
            interleave(*jobs, *pause)
        assert_is_whole(loaded := lightning_ckpt.load(path))
        assert loaded["global_step"] in (1, 2), pause


def test_a_file_and_shards_that_take_a_new_name_at_once_leave_a_checkpoint(run):
    write_in_both_layouts(
        f"{run}/last.ckpt", None, lambda count: itertools.product(range(count - 7, count - 3), (9, 12))
    )


@pytest.mark.slow
@pytest.mark.parametrize("old_layout", [None, "file", "shards"])
def test_a_file_and_shards_leave_a_checkpoint_wherever_both_are_paused(run, old_layout):
    write_in_both_layouts(f"{run}/last.ckpt", old_layout, lambda count: itertools.product(range(count), range(36)))


@pytest.mark.slow
def test_a_file_and_shards_leave_a_checkpoint_where_both_can_have_one_name(bucket):
    write_in_both_layouts(bucket / "run/last.ckpt", "shards", lambda count: zip(range(count)))


def test_shards_spare_the_file_of_a_job_that_is_about_to_delete_their_manifest(bucket):
    path, remove_directory = save(state(0), bucket / "last.ckpt", layout="shards"), transaction._remove_directory

    def let_the_other_job_in(target):
        with pytest.raises(CheckpointError, match=r"another job is putting a file .* delete s3://.*-replacing"):
            save(state(2), path, layout="shards")
        remove_directory(target)

    with mock.patch.object(transaction, "_remove_directory", let_the_other_job_in):
        save(state(1), path, layout="file")
    assert_same(lightning_ckpt.load(path), state(1))
    assert bucket.objects() == ["last.ckpt"]


def test_the_claim_of_a_dead_job_does_not_keep_an_old_file_in_front_of_new_shards(bucket):
    path = save(state(0), bucket / "last.ckpt", layout="file")
    bucket.write(claims.claim_of(Url(path), "0" * 16).name, b"last.ckpt")
    save(state(1), path, layout="shards")
    assert_same(lightning_ckpt.load(path), state(1))


def test_of_two_jobs_that_overwrite_one_checkpoint_one_wins(run, layout):
    assert overwrite_together(run, layout, lambda count: zip(range(count + 1))) == {1, 2}


def test_one_wins_wherever_both_are_paused(run, layout, sweep):
    assert overwrite_together(run, layout, lambda count: sweep(itertools.product(range(count), repeat=2), 10))


def test_a_load_gets_the_old_checkpoint_or_the_new_one(run, layout):
    assert read_during_an_overwrite(run, layout, lambda reads, _: zip(range(reads + 1))) == {1, 2}


def test_a_load_is_whole_wherever_both_are_paused(run, layout, sweep):
    assert read_during_an_overwrite(run, layout, lambda *counts: sweep(itertools.product(*map(range, counts)), 10))


def test_a_deletion_spares_a_save_under_the_same_name(run):
    assert delete_during_a_save(run, range)


def test_inspect_takes_neither_pruning_nor_overwriting_for_damage(run, layout, sweep, capsys):
    def inspect():
        assert main(["inspect", run, "--json"]) == 0

    def prune_and_overwrite():
        SafeCheckpointIO().remove_checkpoint(f"{run}/0.ckpt")
        save(state(2), f"{run}/last.ckpt", layout=layout)

    def prepare():
        for name in ("0.ckpt", "last.ckpt"):
            save(state(1), f"{run}/{name}", layout=layout)
        capsys.readouterr()

    prepare()
    reads, writes = count_requests(inspect), count_requests(prune_and_overwrite)
    for pause in sweep(itertools.product(range(reads), [*range(0, writes, 5), None]), 10):
        prepare()
        interleave(inspect, prune_and_overwrite, *pause)
        health = {row["path"]: row["health"] for row in json.loads(capsys.readouterr().out)["checkpoints"]}
        assert health.pop(f"{run}/last.ckpt") == "intact", pause
        assert set(health.values()) <= {"intact", "unfinished"}, pause
