"""No checkpoint is published unless rank 0 sees every rank's files, with their sizes."""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.engine import completeness
from lightning_ckpt.engine.commit import Commit
from lightning_ckpt.storage import locate, write_file
from lightning_ckpt.storage.local import transaction
from tests.engine.test_ranks import spread
from tests.support.files import names
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.training import Net, every_epoch, make_trainer


def save_step(io, step, path, background=False):
    """Returns the error's message, if there is one."""
    try:
        state = {"state_dict": {"weight": spread(torch.full((2000,), step))}}
        io.save_checkpoint(state, path, {"background": background})
        io.wait()
    except CheckpointError as error:
        return str(error)
    return None


def save_and_lose_a_file(path, loss, background, is_checked=True):
    """Something deletes rank 1's tensors, or cuts them short, after that rank has written them."""
    io, write = SafeCheckpointIO(timeout=20), Commit.write

    def write_and_lose(commit, *arguments):
        write(commit, *arguments)
        if dist.get_rank() == 1:
            (file,) = commit._transaction.data.glob("*1.safetensors")
            file.unlink()
            if loss == "cut":
                write_file(file, b"cut")

    assert save_step(io, 1, path) is None
    with mock.patch.object(Commit, "write", write_and_lose), ExitStack() as without_the_check:
        if not is_checked:
            without_the_check.enter_context(mock.patch.object(completeness, "digest_of", return_value=0))
        return save_step(io, 2, path, background)


@pytest.mark.sampled
@pytest.mark.parametrize("place", ["disk", "s3"])
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("loss", "problem"), [("deleted", "is missing"), ("cut", "has 3 bytes")])
def test_a_lost_file_fails_the_save_on_all_ranks_and_the_old_one_stays(request, place, background, loss, problem):
    root = request.getfixturevalue("tmp_path") if place == "disk" else request.getfixturevalue("bucket") / "run"
    for message in reuse_ranks(2, save_and_lose_a_file, f"{root}/last.ckpt", loss, background):
        assert f"1.safetensors {problem}" in message
    assert lightning_ckpt.load(f"{root}/last.ckpt")["state_dict"]["weight"].eq(1).all()
    assert len(list(locate(f"{root}/last.ckpt").iterdir())) == 2


def test_without_the_check_it_would_report_success_and_replace_the_good_checkpoint(tmp_path):
    assert reuse_ranks(2, save_and_lose_a_file, tmp_path / "last.ckpt", "deleted", False, False) == [None, None]
    with pytest.raises(lightning_ckpt.CorruptCheckpointError):
        lightning_ckpt.verify(tmp_path / "last.ckpt")


def save_with_a_late_listing(path, hidden_for):
    """Rank 0's listings lack rank 1's files for a while, as a network filesystem's cached ones do."""
    sizes_in, listings = completeness.sizes_in, []

    def cached(data):
        listings.append(data)
        is_stale = dist.get_rank() == 0 and len(listings) <= hidden_for
        return {name: size for name, size in sizes_in(data).items() if not (is_stale and "00001" in name)}

    with mock.patch.object(completeness, "sizes_in", cached), mock.patch.object(completeness, "CACHE_SECONDS", 0.5):
        return save_step(SafeCheckpointIO(), 1, path)


def test_rank_0_waits_for_files_that_its_host_sees_late(tmp_path):
    assert reuse_ranks(2, save_with_a_late_listing, tmp_path / "a.ckpt", 3) == [None, None]
    lightning_ckpt.verify(tmp_path / "a.ckpt")


def test_files_that_rank_0_never_sees_are_blamed_on_the_filesystem(tmp_path):
    for message in reuse_ranks(2, save_with_a_late_listing, tmp_path / "a.ckpt", 1000):
        assert "rank 1 has written" in message
        assert "share" in message
    assert names(tmp_path) == []


@contextmanager
def as_a_second_nfs_client(root):
    """A name that was not found stays missing, until this process makes it or lists its directory."""
    missing, real_lstat = set(), os.lstat

    def look_up(path):
        for name in (*reversed(path.parents), path):
            if root in name.parents:
                try:
                    real_lstat(name if name not in missing else "")
                except FileNotFoundError:
                    missing.add(name)
                    raise

    def cached(call, creates=False, lists=False):
        def call_through_the_cache(text=".", *arguments, **options):
            if not isinstance(text, int) and "dir_fd" not in options:
                path = root.parent / os.fsdecode(text)
                look_up(path.parent if creates else path)
                missing.difference_update([path], [name for name in missing if lists and name.parent == path])
            return call(text, *arguments, **options)

        return call_through_the_cache

    calls = {name: cached(getattr(os, name)) for name in ("stat", "lstat")}
    calls |= {name: cached(getattr(os, name), creates=True) for name in ("mkdir", "open")}
    calls |= {name: cached(getattr(os, name), lists=True) for name in ("listdir", "scandir")}
    with mock.patch.multiple(os, **calls):
        yield


class MakesItsDirectoryLate(Net):
    """ModelCheckpoint looks for its directory before rank 0's logger has made that one's parent."""

    def setup(self, stage):
        if self.global_rank == 0:
            os.makedirs(f"{self.trainer.default_root_dir}/run")
        self.trainer.strategy.barrier()


def fit_on_nfs(root, looks_afresh):
    with ExitStack() as patches:
        if dist.get_rank():
            patches.enter_context(as_a_second_nfs_client(root))
        if not looks_afresh:
            patches.enter_context(mock.patch.object(transaction, "look_afresh", os.path.lexists))
        options = {"plugins": [SafeCheckpointIO(layout="shards")], "strategy": "ddp"}
        try:
            make_trainer(root, every_epoch(root / "run/out"), epochs=1, **options).fit(MakesItsDirectoryLate())
        except CheckpointError as error:
            return str(error)
    return None


def test_a_fresh_run_starts_although_a_client_remembers_its_directory_as_missing(tmp_path):
    assert reuse_ranks(2, fit_on_nfs, tmp_path, True) == [None, None]
    lightning_ckpt.verify(tmp_path / "run/out/0.ckpt")


def test_it_would_be_refused_if_that_client_did_not_look_afresh(tmp_path):
    assert all("rank 1 cannot see" in message for message in run_ranks(2, fit_on_nfs, tmp_path, False))
