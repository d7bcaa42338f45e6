"""What the next start makes of a pending save, in the cases that would each take several runs to bring about."""

import shutil

import pytest
import torch

import lightning_ckpt
from lightning_ckpt.bridge.run_directory import RunDirectory
from tests.bridge.support import tracked


def prepare(run, step):
    run.prepare(step, lambda directory: torch.save({"step": torch.tensor(step)}, directory / "train_state.pt"))


def commit(run, step):
    with lightning_ckpt.Checkpointer(layout="shards") as checkpointer:
        checkpointer.save(run.checkpoint_at(step), {"global_step": step})


def save(run, *steps):
    for step in steps:
        prepare(run, step)
        commit(run, step)
        run.publish(step)


@pytest.fixture
def run(tmp_path):
    return RunDirectory(tmp_path)


def test_an_old_checkpoint_does_not_pass_for_the_save_that_was_to_replace_it(run):
    save(run, 5, 2)
    prepare(run, 5)
    run.catch_up()
    assert tracked(run.path) == 2
    commit(run, 5)  # So the job was alive, and its save must still be there to publish.
    run.catch_up()
    assert tracked(run.path) == 5


def test_trackers_that_someone_else_has_moved_stay(run):
    save(run, 1, 2)
    prepare(run, 3)
    commit(run, 3)
    shutil.copy(run.checkpoint_at(1) / "train_state.pt", run.path / "latest_train_state.pt")
    run.catch_up()
    assert run.tracked_step() == 1
    assert (run.checkpoint_at(3) / "train_state.pt").is_file()


def test_an_unfinished_directory_of_bridges_does_not_count_as_kept(run):
    save(run, 1, 2)
    run.checkpoint_at(3).mkdir()
    assert [run.outdated_steps(4, keep) for keep in (0, 1, 2, 3, 9)] == [[1, 2, 3], [1, 2, 3], [1], [], []]


def test_what_a_killed_save_of_bridges_has_left_gives_way(run):
    run.checkpoint_at(3).mkdir()
    (run.checkpoint_at(3) / "common.pt").touch()
    save(run, 3)
    assert lightning_ckpt.load(run.checkpoint_at(3)) == {"global_step": 3}
    assert tracked(run.path) == 3


def test_a_damaged_tracker_is_an_error_with_a_remedy(run):
    save(run, 1)
    (run.path / "latest_train_state.pt").write_bytes(b"")
    with pytest.raises(lightning_ckpt.CheckpointError, match=r"Copy the train_state\.pt"):
        run.tracked_step()
