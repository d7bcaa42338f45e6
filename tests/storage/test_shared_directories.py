"""Several jobs write into one directory: two overwrite one name, or one sweeps while another saves."""

import fcntl
import multiprocessing
import random
from contextlib import ExitStack
from unittest import mock

import pytest

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.storage.local import sweeping
from lightning_ckpt.storage.local.abilities import abilities_of
from lightning_ckpt.storage.local.claims import lock_domain
from lightning_ckpt.storage.local.transaction import MountedTransaction
from tests.storage.test_publish import state, step_in
from tests.support.faults import DISK_EVENTS, held_writer, listening
from tests.support.files import names, save
from tests.support.mounts import mounted_bucket
from tests.support.ranks import reuse_ranks, run_ranks

FORK = multiprocessing.get_context("fork")


def would_block(descriptor, operation):
    """Takes the lock if that needs no wait, so that the call which is about to ask for it returns at once."""
    if not operation & fcntl.LOCK_NB:
        try:
            fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def overwrite_in_turns(paths, layouts, seed):
    """Two processes save steps 2 and 3. One runs at a time, and they switch at random calls to the disk."""
    turns, is_alone, errors = [FORK.Semaphore(1), FORK.Semaphore(0)], FORK.RawValue("b", False), FORK.SimpleQueue()
    chance = random.Random(seed).choice([0.03, 0.1, 0.4])

    def job(number):
        rng = random.Random(f"{seed} {number}")

        def switch():
            turns[1 - number].release()
            turns[number].acquire()

        def maybe_switch(event, arguments):
            if event in DISK_EVENTS and not is_alone.value and rng.random() < chance:
                switch()
            while event == "fcntl.flock" and would_block(*arguments):  # Only the other job can release that lock.
                switch()

        turns[number].acquire()
        try:
            with listening(maybe_switch):
                save(state(2 + number), paths[number], layout=layouts[number])
        except CheckpointError as error:
            errors.put(str(error))
        finally:
            is_alone.value = True
            turns[1 - number].release()

    jobs = [FORK.Process(target=job, args=[number]) for number in (0, 1)]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join()
    assert [process.exitcode for process in jobs] == [0, 0]
    return [errors.get() for _ in (0, 1) if not errors.empty()]


def assert_one_job_wins(roots, old, layouts, seeds):
    for seed in seeds:
        paths = [root / str(seed) / "last.ckpt" for root in roots]
        for path in paths:
            abilities_of(path.parent)
        save(state(1), paths[0], layout=old) if old else None
        errors = overwrite_in_turns(paths, layouts, seed)
        assert len(errors) < (2 if len(set(layouts)) > 1 else 1), (seed, errors)
        assert step_in(paths[0]) in (2, 3), seed
        save(state(4), paths[0], layout=layouts[0])
        assert names(paths[0].parent) == ["last.ckpt"], seed
        assert layouts[0] == "file" or len(names(paths[0])) == 2, seed


@pytest.mark.parametrize(
    ("old", "layouts"),
    [
        ("shards", ["shards", "shards"]),
        *(
            pytest.param(old, layouts, marks=pytest.mark.slow)
            for old in (None, "file")
            for layouts in (["shards", "shards"], ["file", "file"])
        ),
        pytest.param("shards", ["file", "shards"], marks=pytest.mark.slow),
    ],
)
def test_one_of_two_jobs_that_overwrite_a_name_wins(tmp_path, sweep, old, layouts):
    run_ranks(1, assert_one_job_wins, [tmp_path] * 2, old, layouts, sweep(range(30), 3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["posix", "gcsfuse", "volumes"])
@pytest.mark.parametrize("old", [None, "shards"])
def test_one_wins_also_if_each_has_a_mount_of_its_own(tmp_path, kind, old):
    with mounted_bucket(kind, tmp_path / "a") as first, mounted_bucket(kind, tmp_path / "b") as second:
        run_ranks(1, assert_one_job_wins, [first, second], old, ["shards"] * 2, range(20))


def overwrite_and_delete_all_other_data(root):
    def all_others(self, outdated):
        return [path for path in self._target.iterdir() if path.is_dir() and path.name != self.id]

    with mock.patch.object(MountedTransaction, "_deletable", all_others):
        assert_one_job_wins([root] * 2, "shards", ["shards"] * 2, range(200))


@pytest.mark.slow
def test_both_would_lose_if_each_deleted_all_data_but_its_own(tmp_path):
    with pytest.raises(AssertionError, match=r"CorruptCheckpointError|Could not save"):
        run_ranks(1, overwrite_and_delete_all_other_data, tmp_path)


def save_and_trust_the_locks_of(mount, path):
    with mock.patch.object(sweeping, "lock_domain", return_value=lock_domain(mount)):
        save({}, path)


@pytest.mark.parametrize("trusts_locks", [False, True], ids=["as it is", "without the fix"])
def test_a_save_on_another_mount_of_the_directory_is_not_swept(tmp_path, trusts_locks):
    with ExitStack() as mounts:
        first, second = (mounts.enter_context(mounted_bucket("posix", tmp_path / name)) for name in "ab")
        io = SafeCheckpointIO(layout="shards")
        with held_writer():
            io.save_checkpoint(state(1), first / "a.ckpt", {"background": True})
            reuse_ranks(1, save_and_trust_the_locks_of, first if trusts_locks else second, second / "b.ckpt")
        if trusts_locks:  # The save is lost, but at least it is not reported as a success.
            with pytest.raises(CheckpointError, match=r"Could not save .*a\.ckpt"):
                io.wait()
            assert names(first) == ["b.ckpt"]
        else:
            io.wait()
            lightning_ckpt.verify(second / "a.ckpt")
