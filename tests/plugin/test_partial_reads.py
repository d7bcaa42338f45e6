"""A sharded rank reads only its part of a single file, and the ranks of a host download a replicated model once."""

import os
from contextlib import contextmanager
from unittest import mock

import lightning as L
import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_ckpt import CorruptCheckpointError, SafeCheckpointIO
from lightning_ckpt.formats.torch_zip import rows
from lightning_ckpt.storage.local import files
from lightning_ckpt.storage.remote import reader as remote
from tests.plugin.test_fabric import Program
from tests.support.compare import assert_same, whole
from tests.support.files import flip_bit_in
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, Record, every_epoch, gathering, make_strategy, make_trainer

WIDTH = 601  # Two ranks split it unevenly.


@contextmanager
def counted_bytes():
    """Counts what this process reads from files, and what it downloads."""
    sizes, read_into, fetch = [], files.Reader.read_into, remote.Reader._fetch

    def count_read(self, offset, view):
        sizes.append(len(view))
        return read_into(self, offset, view)

    def count_download(self, start, end):
        sizes.append(end - start)
        return fetch(self, start, end)

    with (
        mock.patch.multiple(files.Reader, read_into=count_read, is_cold=lambda *_: False),
        mock.patch.object(remote.Reader, "_fetch", count_download),
    ):
        yield sizes


class TwoGroups(Net):
    """Its optimizer's order of parameters is not the module's."""

    def configure_optimizers(self):
        groups = [[value for name, value in self.named_parameters() if kind in name] for kind in ("bias", "weight")]
        return torch.optim.Adam([{"params": group} for group in groups], lr=0.01)


class SeesTheCheckpoint(TwoGroups):
    def on_load_checkpoint(self, checkpoint):
        assert {type(weight) for weight in checkpoint["state_dict"].values()} == {torch.Tensor}


class TensorParallel(TwoGroups):
    def configure_model(self):
        plan = {"2": RowwiseParallel(input_layouts=torch.distributed.tensor.Replicate()), "3": ColwiseParallel()}
        parallelize_module(self.layers, self.device_mesh["tensor_parallel"], plan)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.step = lambda closure: closure()  # Only the load matters, and Adam would refuse this mixed model.
        return optimizer


def train(root, strategy="auto", *, is_stock=False, layout="file"):
    plugins = [] if is_stock else [SafeCheckpointIO(layout=layout)]
    options = {"epochs": 1, "plugins": plugins, "strategy": make_strategy(strategy)}
    make_trainer(".", every_epoch(root), record := Record(), **options).fit(TwoGroups(WIDTH))
    return record.end


class RecordUnflattened(L.Callback):
    """Takes the place of `Record` under FSDP1, whose live parameters are flat."""

    def on_train_start(self, trainer, module):
        with gathering(trainer.model, rank0_only=False):
            weights = whole(trainer.model.state_dict())
            state = FullyShardedDataParallel.optim_state_dict(trainer.model, trainer.optimizers[0])
        self.start = {"weights": weights, "moments": whole(state["state"]), "lr": state["param_groups"][0]["lr"]}


class SeesItOnRankZero(TwoGroups):
    def setup(self, stage):
        if self.global_rank == 0:
            self.on_load_checkpoint = lambda checkpoint: None


def resume(path, strategy, kind=TwoGroups):
    """Returns the state that training starts from, and how many bytes this rank has read."""
    record = RecordUnflattened() if strategy == "fsdp1 sharded" else Record()
    strategy = L.pytorch.strategies.ModelParallelStrategy(1, 2) if kind is TensorParallel else make_strategy(strategy)
    options = {"plugins": [SafeCheckpointIO()], "strategy": strategy, "enable_checkpointing": False}
    with counted_bytes() as sizes:
        make_trainer(".", record, **options).fit(kind(WIDTH, seed=1), ckpt_path=path)
    return record.start, sum(sizes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A file of one rank's, and the state in it."""
    root = tmp_path_factory.mktemp("saved")
    return root / "0.ckpt", train(root)


def uploaded(bucket, path):
    bucket.write("a.ckpt", path.read_bytes())
    return bucket / "a.ckpt"


@pytest.mark.sampled
@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp1 sharded"])
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_each_rank_reads_only_its_half(request, saved, strategy, place):
    path, state = saved
    source = path if place == "disk" else uploaded(request.getfixturevalue("bucket"), path)
    fills_in_place = (strategy, place) == ("fsdp2", "disk")  # It then reads the weights, a third of all, twice.
    for start, count in reuse_ranks(2, resume, source, strategy):
        assert_same(start, state)
        assert count / path.stat().st_size == pytest.approx(0.67 if fills_in_place else 0.5, abs=0.04)


def test_a_hook_still_gets_whole_tensors_for_which_each_rank_downloads_all(saved, bucket):
    path, state = saved
    for start, count in reuse_ranks(2, resume, uploaded(bucket, path), "fsdp2", SeesTheCheckpoint):
        assert_same(start, state)
        assert count >= path.stat().st_size * 0.99


def test_a_hook_on_one_rank_leaves_no_other_waiting(saved):
    path, state = saved
    for start, _ in reuse_ranks(2, resume, path, "fsdp2", SeesItOnRankZero):
        assert_same(start, state)


@pytest.mark.sampled
@pytest.mark.parametrize(("writer", "is_stock"), [("gathered", True), ("gathered", False), ("ddp", True)])
def test_so_it_does_of_a_file_that_several_ranks_wrote(tmp_path, bucket, writer, is_stock):
    state, _ = reuse_ranks(2, train, tmp_path, writer, is_stock=is_stock)
    (start, count), _ = reuse_ranks(2, resume, uploaded(bucket, tmp_path / "0.ckpt"), "fsdp2")
    assert_same(start, state)
    assert count < 0.6 * (tmp_path / "0.ckpt").stat().st_size


def wide_model():
    return torch.nn.Sequential(*map(torch.nn.Linear, (5, WIDTH, WIDTH), (WIDTH, WIDTH, 3)))


def load_with_fabric(path):
    program = Program("fsdp2", seed=1, build=wide_model)
    with counted_bytes() as sizes:
        program.fabric.load(path, program.state)
    return whole(program.state["model"].state_dict()), sum(sizes)


def test_and_so_it_does_under_fabric(tmp_path):
    program = Program(build=wide_model)
    program.train(1)
    program.fabric.save(path := tmp_path / "a.ckpt", program.state)
    for weights, count in reuse_ranks(2, load_with_fabric, path):
        assert_same(weights, whole(program.state["model"].state_dict()))
        assert count < 0.55 * path.stat().st_size


def resume_in_small_pieces(path):
    with mock.patch.object(rows, "SLAB_SIZE", 100_000):  # The pieces then end within rows.
        return resume(path, None, TensorParallel)


def test_columns_are_cut_from_the_rows_as_they_pass(saved):
    path, state = saved
    for start, _ in reuse_ranks(2, resume_in_small_pieces, path):
        assert_same(start, state)


def resume_damaged(path):
    options = {"plugins": [SafeCheckpointIO()], "strategy": make_strategy("fsdp2"), "enable_checkpointing": False}
    with pytest.raises(CorruptCheckpointError) as raised:
        make_trainer(".", **options).fit(module := TwoGroups(WIDTH, seed=1), ckpt_path=path)
    assert_same(whole(module.state_dict()), whole(TwoGroups(WIDTH, seed=1).state_dict()))
    return str(raised.value)


@pytest.mark.parametrize(("part", "row"), [("weights", 0), ("moments", -1)])
def test_damage_in_one_ranks_rows_stops_all_before_any_model_changes(tmp_path, saved, part, row):
    path, state = saved
    (copy := tmp_path / "a.ckpt").write_bytes(path.read_bytes())
    tensor = state[part]["layers.2.weight"]
    flip_bit_in(copy, (tensor if part == "weights" else tensor["exp_avg"])[row])
    for message in reuse_ranks(2, resume_damaged, copy):
        assert f"checksum mismatch in '{'layers.2.weight' if part == 'weights' else 'optimizer_states'}" in message


def resume_with_temporary_directory(path, directory):
    with mock.patch("tempfile.tempdir", str(directory)):
        return resume(path, "ddp")


@pytest.mark.parametrize("can_share", [True, False])
def test_the_ranks_of_a_host_download_a_replicated_model_once(tmp_path, bucket, layout, can_share):
    state = train(bucket / "run", layout=layout)
    directory = tmp_path if can_share else tmp_path / "missing"
    results = reuse_ranks(2, resume_with_temporary_directory, bucket / "run/0.ckpt", directory)
    for start, _ in results:
        assert_same(start, state)
    size = sum(len(bucket.read(key)) for key in bucket.objects())
    assert sum(count for _, count in results) / size == pytest.approx(1 if can_share else 2, abs=0.05)
    assert not os.listdir(tmp_path)
