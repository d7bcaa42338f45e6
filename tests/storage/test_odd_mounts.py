"""Saves work on mounts that refuse one call more, or that accept a call and then do not keep to it."""

import errno
import logging
import os
import time

import pytest
from lightning.pytorch.loggers import CSVLogger

import lightning_ckpt
from lightning_ckpt import CheckpointError
from tests.storage.test_bucket_mounts import fit_on_own_mount, plugin
from tests.storage.test_publish import state, step_in
from tests.support.faults import listening, logged
from tests.support.files import names, save
from tests.support.mounts import mounted_bucket
from tests.support.ranks import run_ranks
from tests.support.training import Net, make_trainer


def wait_for_upload(path, key, step):
    """Returns the step that the bucket holds, as soon as that is the right one, or after some seconds."""
    found, deadline = None, time.monotonic() + 20
    while found != step and time.monotonic() < deadline:
        time.sleep(0.1)
        try:
            found = lightning_ckpt.load(path)[key]
        except CheckpointError as error:
            found = error
    return found


@pytest.mark.parametrize("kind", ["rclone with a write cache"])
def test_what_a_write_cache_holds_back_can_be_read_at_once_and_reaches_the_bucket(mount, layout):
    for step in (1, 2):
        assert step_in(save(state(step), mount / "run/last.ckpt", layout=layout)) == step
    assert wait_for_upload(mount.parent / "bucket/run/last.ckpt", "step", 2) == 2


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root, for a mount namespace")
def test_rank_zero_waits_for_what_the_write_cache_of_another_host_holds_back(tmp_path):
    kind = "rclone with a write cache"
    with mounted_bucket(kind, tmp_path / "mount-0"), mounted_bucket(kind, tmp_path / "mount-1"):
        run_ranks(2, fit_on_own_mount, tmp_path, "fsdp2", epochs=2)
        assert wait_for_upload(tmp_path / "bucket/run/last.ckpt", "global_step", 4) == 4


@pytest.mark.parametrize("kind", ["no fsync of directories", "no rename across directories"])
def test_a_mount_that_refuses_one_call_takes_a_save_and_its_overwrite(mount, layout):
    for step in (1, 2):
        assert step_in(save(state(step), mount / "run/last.ckpt", layout=layout)) == step
    assert names(mount / "run") == ["last.ckpt"]


def test_a_mount_need_not_create_files_exclusively(tmp_path, layout):
    def refuse(event, arguments):
        if event == "open" and str(arguments[0]).startswith(str(tmp_path)) and arguments[2] & os.O_EXCL:
            raise OSError(errno.EINVAL, "Invalid argument")

    with listening(refuse):
        assert step_in(save(state(1), tmp_path / "last.ckpt", layout=layout)) == 1


@pytest.mark.parametrize("call", ["os.remove", "os.rename", "os.link"])
def test_one_hiccup_during_the_trials_does_not_count_against_a_mount(tmp_path, call):
    hiccups = [OSError(errno.EIO, "Input/output error")]

    def fail_once(event, arguments):
        if event == call and hiccups:
            raise hiccups.pop()

    with listening(fail_once), logged(logging.WARNING) as lines:
        save(state(1), tmp_path / "last.ckpt")
    assert (hiccups, lines, names(tmp_path)) == ([], [], ["last.ckpt"])


@pytest.mark.parametrize("kind", ["mountpoint-s3"])
def test_the_check_at_start_up_does_not_take_an_empty_directory_from_a_logger(mount):
    make_trainer(mount, plugin(), epochs=1, logger=CSVLogger(mount)).fit(Net())
    assert names(mount / "lightning_logs/version_0") == ["checkpoints", "hparams.yaml", "metrics.csv"]


@pytest.mark.parametrize("kind", ["mountpoint-s3 without delete"])
def test_hidden_files_do_not_multiply_where_nothing_can_be_deleted(mount):
    for step in range(4):
        save(state(step), mount / f"run/{step}.ckpt")
    assert len([name for name in names(mount / "run") if name.startswith(".")]) == 2


def test_a_run_makes_its_directory_in_one_that_it_may_not_read(tmp_path, layout):
    def refuse(event, arguments):  # Root could read it whatever its mode.
        if event == "open" and str(arguments[0]) == str(tmp_path):
            raise PermissionError(errno.EACCES, "Permission denied")

    with listening(refuse):
        assert step_in(save(state(1), tmp_path / "mine/last.ckpt", layout=layout)) == 1
