"""SafeCheckpointIO, called directly."""

import os
import threading

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.plugin.io import engine_of
from tests.support.compare import assert_same
from tests.support.faults import held_writer
from tests.support.files import names, run_python, save

BACKGROUND = {"background": True}


def test_a_background_save_is_the_state_of_one_instant(tmp_path, layout, monkeypatch):
    io, state = SafeCheckpointIO(layout=layout), {"weight": torch.zeros(300_000), "history": [1]}
    monkeypatch.chdir(tmp_path)
    with held_writer():
        io.save_checkpoint(state, "a.ckpt", BACKGROUND)
        state["weight"].add_(1)
        state["history"].append(2)
        monkeypatch.chdir("/")
        assert "a.ckpt" not in names(tmp_path)
    assert_same(io.load_checkpoint(tmp_path / "a.ckpt"), {"weight": torch.zeros(300_000), "history": [1]})


def test_a_second_save_waits_for_the_buffer(tmp_path, layout):
    io = SafeCheckpointIO(layout=layout)
    with held_writer() as release:
        io.save_checkpoint({"weight": torch.zeros(9)}, tmp_path / "a.ckpt", BACKGROUND)
        threading.Timer(0.2, release.set).start()
        io.save_checkpoint({"weight": torch.ones(9)}, tmp_path / "b.ckpt", BACKGROUND)
    io.wait()
    assert [lightning_ckpt.load(tmp_path / name)["weight"].sum() for name in names(tmp_path)] == [0, 9]


def test_one_buffer_serves_save_after_save_until_teardown(tmp_path, layout):
    io, buffers = SafeCheckpointIO(layout=layout), []
    for size, dtype in ((100, torch.float32), (50, torch.int64), (3_000_000, torch.float32), (7, torch.bfloat16)):
        state = {"weight": torch.arange(size).to(dtype)}
        io.save_checkpoint(state, tmp_path / "a.ckpt")
        assert_same(lightning_ckpt.load(tmp_path / "a.ckpt"), state)
        buffers.append(engine_of(io).resources.stager.buffer)
    assert buffers[0] is buffers[1] is not buffers[2] is buffers[3]
    io.teardown()
    assert engine_of(io).resources.stager.buffer is None


def test_the_program_finishes_a_pending_save_before_it_exits(tmp_path):
    program = """
import sys, time, torch, lightning_ckpt
from tests.support.faults import on_new_file
slow_disk = on_new_file(lambda: time.sleep(1))
slow_disk.__enter__()
lightning_ckpt.SafeCheckpointIO().save_checkpoint({"a": torch.ones(2)}, sys.argv[1], {"background": True})
"""
    run_python("-c", program, tmp_path / "a.ckpt")
    assert lightning_ckpt.load(tmp_path / "a.ckpt")["a"].tolist() == [1, 1]


def test_state_that_cannot_be_pickled_costs_no_checkpoint(tmp_path, layout):
    path = save({"step": 1}, tmp_path / "a.ckpt", layout=layout)
    with pytest.raises(CheckpointError, match=r"Could not save .*a\.ckpt.*lock"):
        save({"step": 2, "lock": threading.Lock()}, path, layout=layout)
    assert names(tmp_path) == ["a.ckpt"]
    assert lightning_ckpt.load(path) == {"step": 1}


def test_paths_may_be_new_directories_or_file_urls(tmp_path, layout):
    io = SafeCheckpointIO(layout=layout)
    io.save_checkpoint({"step": 1}, f"file://{tmp_path}/new/deep/é 1.ckpt")
    assert io.load_checkpoint(tmp_path / "new/deep/é 1.ckpt") == {"step": 1}
    for _ in range(2):
        io.remove_checkpoint(f"{tmp_path}/new/deep/é 1.ckpt")
    assert names(tmp_path / "new/deep") == []


def test_files_get_the_users_umask(tmp_path, layout):
    before = os.umask(0o027)
    try:
        save({"weight": torch.ones(1)}, tmp_path / "a.ckpt", layout=layout)
    finally:
        os.umask(before)
    assert all(path.stat().st_mode & 0o777 == (0o750 if path.is_dir() else 0o640) for path in tmp_path.rglob("*"))


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"mode": "async"}, "'thread', 'spawn', 'sync'"),
        ({"layout": "dir"}, "'file', 'shards'"),
        ({"timeout": 0}, "seconds"),
    ],
)
def test_a_wrong_option_names_the_valid_ones(options, remedy):
    with pytest.raises(ValueError, match=remedy):
        SafeCheckpointIO(**options)


def test_a_wrong_storage_option_names_the_valid_one(tmp_path):
    with pytest.raises(TypeError, match="'background': True"):
        SafeCheckpointIO().save_checkpoint({}, tmp_path / "a.ckpt", {"async": True})


@pytest.mark.parametrize("size", ["lots", "8 Gbit", -1, True, ""])
def test_a_wrong_size_shows_a_right_one(size):
    with pytest.raises(ValueError, match="such as '8GB'"):
        SafeCheckpointIO(max_host_memory=size)
