"""What differs on Windows and macOS. Neither has run: these tests fake only what tells the systems apart."""

import errno
import fcntl
import os
import sys

import pytest
import torch

import lightning_ckpt
from lightning_ckpt.commands.main import main
from lightning_ckpt.plugin.resume import random_state
from tests.support.files import save
from tests.support.training import Net, every_epoch, make_trainer


def test_windows_is_refused_by_name(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match="Windows"):
        lightning_ckpt.__getattr__("SafeCheckpointCallback")
    assert main(["verify", "a.ckpt"]) != 0
    assert "Windows" in capsys.readouterr().err


@pytest.mark.parametrize("is_supported", [True, False], ids=["a drive", "a network mount"])
def test_macos_syncs_through_the_drives_cache_where_it_can(tmp_path, monkeypatch, layout, is_supported):
    full_syncs, plain_syncs, control = [], [], fcntl.fcntl

    def fcntl_of_macos(descriptor, command, *arguments):
        if command != fcntl.F_FULLFSYNC:
            return control(descriptor, command, *arguments)
        if not is_supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")
        return full_syncs.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", fcntl_of_macos)
    monkeypatch.setattr(os, "fsync", lambda descriptor: plain_syncs.append(os.fstat(descriptor).st_ino))
    save({"weight": torch.ones(2000)}, tmp_path / "a.ckpt", layout=layout)
    used, unused = (full_syncs, plain_syncs) if is_supported else (plain_syncs, full_syncs)
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))} <= set(used)
    assert unused == []


def test_the_random_state_of_mps_is_resumed(tmp_path, monkeypatch):
    generator, draws = torch.Generator().manual_seed(0), []  # It stands for the one that Metal would hold.
    monkeypatch.setattr(random_state, "_has_mps", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)

    class Drawing(Net):
        def on_train_batch_start(self, *_):
            draws.append(torch.rand((), generator=generator).item())

    for ckpt_path in (None, tmp_path / "0.ckpt"):
        callbacks = every_epoch(tmp_path, enable_version_counter=False), lightning_ckpt.SafeCheckpointCallback()
        make_trainer(tmp_path, *callbacks).fit(Drawing(), ckpt_path=ckpt_path)
    assert (len(draws), draws[4:]) == (6, draws[2:4])
