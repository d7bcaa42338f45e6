"""What has been reported durable survives a power cut.

Saves go to an ext4 image on a loop device. The image holds only what the filesystem has sent to its disk, so a copy of
it is the disk after a power cut. Mounting that copy replays the journal, as a reboot would.
"""

import os
import random
import shutil
import signal
import subprocess
import time
from unittest import mock

import psutil
import pytest
import torch

import lightning_ckpt
from lightning_ckpt.storage.local import files
from lightning_ckpt.storage.local.spares import is_unfinished
from tests.support import ranks
from tests.support.engine import new_engine, save
from tests.support.files import names
from tests.support.mounts import mounted

CUTS = int(os.environ.get("CUTS", 25))


def keep_saving(directory, layout, has_links, syncs_copies, durable_step):
    """Saves as ModelCheckpoint does with `save_last="link"`, and notes each step once all of that is durable."""
    engine = new_engine(layout=layout)
    if not has_links:
        mock.patch("os.symlink", side_effect=PermissionError).start()
        mock.patch("os.link", side_effect=PermissionError).start()
    if not syncs_copies:
        mock.patch.object(files, "copy_durably", shutil.copyfile).start()
    for step in range(1, 1 << 30):
        path = directory / f"{step}.ckpt"
        save(engine, {"step": step, "weight": torch.full((100_000,), step)}, path, background=True)
        engine.link(path, directory / "last.ckpt")
        engine.remove(directory / f"{step - 1}.ckpt")
        engine.wait()
        durable_step.value = step


def copy_at_one_instant(image, copy, writer):
    """Stops the writer, and copies until the kernel's own writing has not disturbed a copy."""
    writer.send_signal(signal.SIGSTOP)
    try:
        while True:
            before = image.stat().st_mtime_ns
            shutil.copyfile(image, copy)
            if image.stat().st_mtime_ns == before and image.read_bytes() == copy.read_bytes():
                return
    finally:
        writer.send_signal(signal.SIGCONT)


def assert_survives_cuts(root, layout, *, has_links, syncs_copies=True):
    if shutil.which("mkfs.ext4") is None:
        pytest.skip("it needs mkfs.ext4")
    image, rng, durable_step = root / "disk.img", random.Random(0), ranks.CONTEXT.RawValue("q", 0)
    subprocess.run(["mkfs.ext4", "-q", image, "24M"], check=True, capture_output=True)
    # By default, ext4 covers for a program that renames a file over another without syncing it.
    with mounted(root / "disk", "-o", "loop,noauto_da_alloc", image) as disk:
        arguments = disk / "run", layout, has_links, syncs_copies, durable_step
        writer = ranks.CONTEXT.Process(target=keep_saving, args=arguments)
        writer.start()
        try:
            while not durable_step.value:
                assert writer.is_alive()
                time.sleep(0.01)
            for _ in range(CUTS):
                time.sleep(rng.uniform(0, 0.1))
                promised = durable_step.value
                copy_at_one_instant(image, root / "cut.img", psutil.Process(writer.pid))
                with mounted(root / "rebooted", "-o", "loop", root / "cut.img") as rebooted:
                    # Without hard links, a shard directory is written under its name, and is marked as unfinished.
                    assert_is_whole(rebooted / "run", promised, shows_unfinished=layout == "shards" and not has_links)
            assert writer.is_alive()
        finally:
            writer.kill()
            writer.join()


def assert_is_whole(directory, promised_step, *, shows_unfinished):
    paths = [directory / name for name in names(directory) if not name.startswith(".")]
    states = {path.name: lightning_ckpt.load(path) for path in paths if not (shows_unfinished and is_unfinished(path))}
    assert all(state["weight"].eq(state["step"]).all() for state in states.values())
    assert states.pop("last.ckpt")["step"] >= promised_step
    assert max(state["step"] for state in states.values()) >= promised_step


@pytest.mark.slow
@pytest.mark.parametrize("has_links", [True, False])
def test_every_checkpoint_that_has_a_name_is_whole_and_none_that_was_promised_is_lost(tmp_path, layout, has_links):
    assert_survives_cuts(tmp_path, layout, has_links=has_links)


@pytest.mark.slow
def test_a_copy_in_place_of_a_link_would_be_damaged_if_it_were_not_synced(tmp_path):
    with pytest.raises(lightning_ckpt.CheckpointError, match=r"last\.ckpt"):
        assert_survives_cuts(tmp_path, "file", has_links=False, syncs_copies=False)
