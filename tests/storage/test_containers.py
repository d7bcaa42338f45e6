"""Saves and exports work at the paths that a container gives: volumes, mounted files and the layers of its image."""

import logging
import subprocess

import pytest
import safetensors.torch

from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.commands.main import main
from tests.storage.test_publish import state, step_in
from tests.support.compare import assert_same
from tests.support.faults import logged
from tests.support.files import names, save
from tests.support.mounts import mounted


def make_read_only(mount):
    subprocess.run(["mount", "-o", "remount,ro", mount], check=True)


@pytest.fixture
def root(tmp_path):
    with mounted(tmp_path / "root", "-t", "tmpfs", "tmpfs") as directory:
        yield directory


@pytest.fixture
def volume(root):
    with mounted(root / "out", "-t", "tmpfs", "tmpfs") as directory:
        yield directory


@pytest.mark.parametrize("is_root_read_only", [False, True])
def test_a_volume_itself_can_be_the_shard_directory(volume, is_root_read_only):
    (volume / "lost+found").mkdir()
    if is_root_read_only:
        make_read_only(volume.parent)
    with logged(logging.WARNING) as lines:
        for step in (1, 2):
            assert step_in(save(state(step), volume, layout="shards")) == step
    assert ["is written in place" in line for line in lines] == [True]
    assert (names(volume.parent), len(names(volume))) == (["out"], 3)


def test_a_file_cannot_take_the_place_of_a_volume_and_its_checkpoint_stays(volume):
    save(state(1), volume, layout="shards")
    with pytest.raises(CheckpointError, match="a directory that cannot be replaced"):
        save(state(2), volume, layout="file")
    assert (step_in(volume), names(volume.parent)) == (1, ["out"])


def test_an_export_goes_into_a_volume_and_is_overwritten_there(volume, tmp_path):
    for step in (1, 2):
        source = save(state(step), tmp_path / f"{step}.ckpt")
        assert main(["export", str(source), str(volume), "--to", "hf", "--overwrite"]) == 0
        (weights,) = volume.glob("*.safetensors")
        assert_same(safetensors.torch.load_file(weights), state(step)["state_dict"])
    assert names(volume.parent) == ["out"]


def test_a_single_mounted_file_is_overwritten(root, tmp_path):
    outside, inside = save(state(1), tmp_path / "outside.ckpt"), root / "last.ckpt"
    inside.touch()
    subprocess.run(["mount", "--bind", outside, inside], check=True)
    try:
        save(state(2), inside)
    finally:
        subprocess.run(["umount", inside], check=True)
    assert (step_in(outside), names(root)) == (2, ["last.ckpt"])


def test_shards_that_came_with_the_image_are_overwritten_and_deleted(root):
    for name in ("best", "last"):
        save(state(1), root / f"image/{name}.ckpt", layout="shards")
    for name in ("changes", "work"):
        (root / name).mkdir()
    layers = f"lowerdir={root}/image,upperdir={root}/changes,workdir={root}/work,redirect_dir=off"
    with mounted(root / "run", "-t", "overlay", "overlay", "-o", layers) as run:
        assert step_in(save(state(2), run / "last.ckpt", layout="shards")) == 2
        SafeCheckpointIO().remove_checkpoint(run / "best.ckpt")
        assert (names(run), len(names(run / "last.ckpt"))) == (["last.ckpt"], 2)
