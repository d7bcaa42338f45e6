"""Saves run in the background, and whatever ends a run, the next one starts from the last commit."""

import errno
import os
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch.distributed as dist

import lightning_ckpt
from tests.bridge.support import Watch, apply, assert_goes_on, iterations, our_recipe, tracked, train, train_and_fail
from tests.support.faults import held_writer, listening, on_new_file
from tests.support.files import names
from tests.support.no_fork import forbid_fork, needs_seccomp

KEEP_ONE = {"checkpoint.most_recent_k": 1}


class HoldsTheWriter(Watch):
    """The save of step 3 can write nothing until step 5 is over."""

    @contextmanager
    def around_the_run(self):
        with held_writer() as self.release:
            yield

    def on_train_step_end(self, context):
        super().on_train_step_end(context)
        if max(self.seen.steps) == 5:
            assert (names(context.state.cfg.checkpoint.save)[-1][0], self.seen.saves) == (".", [])
            dist.barrier()
            self.release.set()

    def on_checkpoint_save(self, context):
        super().on_checkpoint_save(context)
        assert tracked(Path(context.state.cfg.checkpoint.save)) == 3 * len(self.seen.saves)
        dist.barrier()  # A callback may count on the other ranks.


def test_training_goes_on_while_a_save_is_written(reference, first_half, tmp_path):
    seen = train(our_recipe(tmp_path, mode="thread"), HoldsTheWriter())
    assert_goes_on(seen, reference, step=0)
    assert seen[0].saves == seen[1].saves
    assert len(seen[0].saves) == 2
    assert_goes_on(train(our_recipe(tmp_path, {"checkpoint.ckpt_step": 3})), reference, step=3)


class CannotFork(Watch):
    @contextmanager
    def around_the_run(self):
        forbid_fork()
        yield


@needs_seccomp
def test_a_recipe_with_async_save_forks_nothing(reference, tmp_path):
    assert_goes_on(
        train(our_recipe(tmp_path, {"checkpoint.async_save": True}, mode="spawn"), CannotFork()), reference, step=0
    )
    assert tracked(tmp_path) == 6
    lightning_ckpt.verify(tmp_path / "iter_0000006")


def test_async_save_that_is_turned_on_again_still_ends_and_keeps_the_progress_log(tmp_path):
    recipe = apply(our_recipe(tmp_path), {"checkpoint.async_save": True, "logger.log_progress": True})
    assert [len(rank.saves) for rank in train(recipe)] == [2, 2]
    assert (tmp_path / "progress.txt").read_text().count("Saved async checkpoint") == 2


@pytest.mark.parametrize("options", [{"mode": "sync"}, {"max_host_memory": 0}], ids=str)
def test_a_save_that_blocks_is_tracked_and_reported_at_its_own_step(tmp_path, options):
    assert [rank.saves for rank in train(our_recipe(tmp_path, KEEP_ONE, **options))] == [[3, 6]] * 2
    assert (iterations(tmp_path), tracked(tmp_path)) == ([6], 6)


def test_retention_also_after_going_back(tmp_path):
    settings = {"checkpoint.save_interval": 1, "checkpoint.most_recent_k": 3}
    train(our_recipe(tmp_path, settings))
    assert names(tmp_path)[:3] == ["iter_0000004", "iter_0000005", "iter_0000006"]
    train(our_recipe(tmp_path, {**settings, **KEEP_ONE, "checkpoint.ckpt_step": 4, "train.exit_interval": 5}))
    assert (iterations(tmp_path), tracked(tmp_path)) == ([5, 6], 5)
    assert train(our_recipe(tmp_path))[0].at_start["step"] == 5


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class BreaksTheWrite(Watch):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def around_the_run(self):
        return on_new_file(self.on_file)

    def on_file(self):
        if dist.get_rank() == 1:
            self.action()


def test_a_kill_in_the_middle_of_a_save(reference, stopped):
    errors = train_and_fail(our_recipe(stopped, KEEP_ONE), BreaksTheWrite(die))
    assert errors[1] == "died"
    assert (iterations(stopped), tracked(stopped)) == ([3], 3)
    assert_goes_on(train(our_recipe(stopped, KEEP_ONE)), reference, step=3)
    assert names(stopped) == ["iter_0000006", "latest_checkpointed_iteration.txt", "latest_train_state.pt"]


def test_a_failed_save_stops_all_ranks_and_deletes_nothing(stopped):
    errors = train_and_fail(
        our_recipe(stopped, {**KEEP_ONE, "checkpoint.save_interval": 4}), BreaksTheWrite(fill_the_disk)
    )
    assert all("No space left" in error for error in errors)
    assert (iterations(stopped), tracked(stopped)) == ([3], 3)


class BreaksTheRename(Watch):
    """Acts just before a file of this name would appear."""

    def __init__(self, name, action=die):
        super().__init__()
        self.name, self.action = name, action

    def around_the_run(self):
        return listening(self.on_event)

    def on_event(self, event, arguments):
        if event == "os.rename" and Path(arguments[1]).name == self.name:
            self.action()


@pytest.mark.parametrize("load", ["", "iter_0000003"])
def test_a_kill_between_the_first_commit_and_the_first_tracker(reference, tmp_path, load):
    killed = tmp_path / "killed"
    assert train_and_fail(our_recipe(killed), BreaksTheRename("run_config.yaml"))[0] == "died"
    assert not list(killed.glob("latest*"))
    assert not (killed / "iter_0000003/run_config.yaml").exists()
    assert_goes_on(train(our_recipe(tmp_path / "next", {"checkpoint.load": str(killed / load)})), reference, step=3)
    assert tracked(killed) == 3
    assert {"run_config.yaml", "train_state.pt"} <= set(names(killed / "iter_0000003"))


@pytest.mark.parametrize("tracker", ["latest_train_state.pt", "latest_checkpointed_iteration.txt"])
def test_a_kill_between_a_later_commit_and_a_tracker(reference, stopped, tracker):
    settings = {**KEEP_ONE, "checkpoint.save_interval": 4}
    assert train_and_fail(our_recipe(stopped, settings), BreaksTheRename(tracker))[0] == "died"
    assert (iterations(stopped), (stopped / "latest_checkpointed_iteration.txt").read_text()) == ([3, 4], "3")
    assert_goes_on(train(our_recipe(stopped, settings)), reference, step=4)
    assert (iterations(stopped), tracked(stopped)) == ([6], 6)


@pytest.mark.parametrize("mode", ["thread", "sync"])
def test_a_tracker_that_cannot_be_written_stops_all_ranks(stopped, mode):
    watch = BreaksTheRename("latest_train_state.pt", fill_the_disk)
    assert all("No space left" in error for error in train_and_fail(our_recipe(stopped, KEEP_ONE, mode=mode), watch))
    assert (iterations(stopped), tracked(stopped)) == ([3, 6], 3)


class FailsWithASaveInFlight(Watch):
    @contextmanager
    def around_the_run(self):
        try:
            with held_writer():
                yield
        finally:  # Python does this as a program ends.
            for thread in threading.enumerate():
                if not thread.daemon and thread is not threading.current_thread():
                    thread.join()

    def on_train_step_end(self, context):
        if context.state.train_state.step == 3:
            raise ZeroDivisionError


def test_an_exception_lets_the_save_in_flight_finish(tmp_path):
    errors = train_and_fail(our_recipe(tmp_path, mode="thread"), FailsWithASaveInFlight())
    assert all("ZeroDivisionError" in error for error in errors)
    assert tracked(tmp_path) == 3
    lightning_ckpt.verify(tmp_path / "iter_0000003")


class MustNotStep(Watch):
    def on_train_step_end(self, context):
        raise AssertionError("a step has run")


def test_a_directory_that_cannot_be_made_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    errors = train_and_fail(our_recipe(tmp_path / "file/run"), MustNotStep())
    assert all("Cannot save into" in error for error in errors)


def test_a_checkpoint_that_bridge_would_ignore_is_refused(stopped):
    for name in ("run_config.yaml", "train_state.pt"):
        (stopped / "iter_0000003" / name).unlink()
    errors = train_and_fail(our_recipe(stopped, {"checkpoint.load": str(stopped / "iter_0000003")}), MustNotStep())
    assert all("start from scratch" in error for error in errors)
