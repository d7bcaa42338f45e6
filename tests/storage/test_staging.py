"""What dead runs leave is swept. What live ones are writing, and what is not ours, is not."""

import os
import time

import torch

import lightning_ckpt
from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.storage.local.claims import lock_domain
from tests.storage.test_publish import save_and_die, state
from tests.support.faults import held_writer
from tests.support.files import names, save
from tests.support.ranks import outcomes, run_ranks


def test_the_next_save_sweeps_what_a_killed_one_left(tmp_path, layout):
    outcomes(1, save_and_die, tmp_path / "a.ckpt", layout, 4)
    assert len(names(tmp_path)) == 2
    save(state(1), tmp_path / "b.ckpt")
    assert names(tmp_path) == ["b.ckpt"]


def test_another_jobs_save_in_flight_is_spared(tmp_path, layout):
    io = SafeCheckpointIO(layout=layout)
    with held_writer():
        io.save_checkpoint({"weight": torch.ones(2)}, tmp_path / "a.ckpt", {"background": True})
        run_ranks(1, save, {}, tmp_path / "b.ckpt")
        save({}, tmp_path / "c.ckpt")
    io.wait()
    assert names(tmp_path) == ["a.ckpt", "b.ckpt", "c.ckpt"]
    lightning_ckpt.verify(tmp_path / "a.ckpt")


def test_what_only_looks_like_ours_is_spared(tmp_path):
    (tmp_path / ".tmp-0123456789abcdef").mkdir()
    (tmp_path / ".tmp-notes").write_text("mine")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows").write_text("mine")
    before = names(tmp_path)
    (tmp_path / ".tmp-aaaaaaaaaaaaaaaa").symlink_to("data")  # as a killed relinking of last.ckpt leaves it
    (tmp_path / f".tmp-aaaaaaaaaaaaaaaa.{lock_domain(tmp_path)}.lightning-ckpt-claim").touch()
    save({}, tmp_path / "z.ckpt")
    assert (names(tmp_path), names(tmp_path / "data")) == ([*before, "z.ckpt"], ["rows"])


def test_another_machines_work_is_swept_only_after_a_day_since_its_locks_may_not_show(tmp_path):
    (tmp_path / ".tmp-0123456789abcdef").mkdir()
    claim = tmp_path / ".tmp-0123456789abcdef.00000000.lightning-ckpt-claim"
    for hours, left in ((23, 3), (25, 1)):
        claim.touch()
        os.utime(claim, (time.time() - hours * 3600,) * 2)
        save({}, tmp_path / "a.ckpt")
        assert len(names(tmp_path)) == left
