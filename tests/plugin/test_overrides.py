"""Subclasses that add to a strategy's, or the IO's, save and load are served, and their methods are called."""

import os
import pickle
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy

import lightning_ckpt
from lightning_ckpt import CheckpointError, CorruptCheckpointError, SafeCheckpointIO
from tests.plugin.test_fabric import Program, shard
from tests.support.compare import assert_same
from tests.support.faults import on_new_file
from tests.support.files import damage, names
from tests.support.ranks import reuse_ranks
from tests.support.training import FSDPOnCPU, Net, Record, every_epoch, make_trainer, world_size


class Notes:
    """Hands every call on, and looks at the file as soon as the save has returned."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.calls = set()

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        super().save_checkpoint({**checkpoint, "added": 1}, filepath, storage_options)
        if self.is_global_zero:
            lightning_ckpt.verify(filepath)
        self.calls.add("save")

    def load_checkpoint(self, *arguments, **options):
        self.calls.add("load")
        return dict(super().load_checkpoint(*arguments, **options))

    def lightning_module_state_dict(self):
        self.calls.add("weights")
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer):
        self.calls.add("optimizer")
        return super().optimizer_state(optimizer)

    def load_model_state_dict(self, checkpoint, strict=True):
        self.calls.add("load weights")
        super().load_model_state_dict(checkpoint, strict)


def noting(name):
    base, arguments, options = {
        "single": (SingleDeviceStrategy, (), {}),
        "ddp": (DDPStrategy, (), {}),
        "fsdp2": (ModelParallelStrategy, (world_size(), 1), {}),
        "gathered": (ModelParallelStrategy, (world_size(), 1), {"save_distributed_checkpoint": False}),
        "fsdp1": (FSDPOnCPU, (), {"state_dict_type": "sharded", "auto_wrap_policy": {torch.nn.Linear}}),
    }[name]
    return type("Noting", (Notes, base), {})(*arguments, **options)


class Noisy(Net):
    """Only an exact resume gives each rank the same noise again."""

    def on_fit_start(self):
        torch.manual_seed(self.global_rank)

    def training_step(self, batch):
        return super().training_step(batch + torch.randn_like(batch))


def fit_and_resume(root, make_strategy, make_io=SafeCheckpointIO):
    records = Record(), Record()
    for seed, resume in enumerate((None, root / "0.ckpt")):
        trainer = make_trainer(root, records[seed], every_epoch(root), strategy=make_strategy(), plugins=[make_io()])
        trainer.fit(Noisy(seed=seed), ckpt_path=resume)
    assert records[1].losses == records[0].losses[2:]
    return trainer


def fit_with_a_noting_strategy(root, name):
    stock_methods = {kind: dict(vars(kind)) for kind in type(noting(name)).__mro__[2:]}
    calls = fit_and_resume(root, lambda: noting(name)).strategy.calls
    for kind, methods in stock_methods.items():
        assert all(vars(kind)[name] is method for name, method in methods.items())  # Lightning's classes are as before.
    return calls


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(
    ("name", "ranks", "is_directory"),
    [("single", 1, False), ("ddp", 2, False), ("fsdp2", 2, True), ("gathered", 2, False), ("fsdp1", 2, True)],
)
def test_a_strategy_that_calls_super_resumes_exactly_from_our_checkpoint(tmp_path, name, ranks, is_directory):
    calls = {"save", "load", "weights", "optimizer", "load weights"}
    assert reuse_ranks(ranks, fit_with_a_noting_strategy, tmp_path, name) == [calls] * ranks
    checkpoint = lightning_ckpt.load(tmp_path / "0.ckpt")
    assert (checkpoint["added"], len(checkpoint["lightning_ckpt_ranks"])) == (1, ranks)
    assert (tmp_path / "0.ckpt/manifest.json").exists() == is_directory


class OnRankZeroOnly(DDPStrategy):
    """It hands the save on from one rank, under another name, and the load from the other."""

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        if self.is_global_zero:
            DDPStrategy.save_checkpoint(self, checkpoint, f"{filepath}.part")
            os.rename(f"{filepath}.part", filepath)

    def load_checkpoint(self, path, **options):
        return self.broadcast(self._read(path) if self.global_rank == 1 else None, src=1)

    def _read(self, path):
        return super().load_checkpoint(path)


class NotingIO(SafeCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint({**checkpoint, "added": 1}, path, storage_options)
        lightning_ckpt.verify(path)

    def load_checkpoint(self, path, **options):
        checkpoint = super().load_checkpoint(path, **options)
        self.found = checkpoint["added"]
        return checkpoint


def fit_through_one_rank(root, layout):
    fit_and_resume(root, OnRankZeroOnly, lambda: SafeCheckpointIO(layout=layout, timeout=30))
    trainer = fit_and_resume(root / "io", DDPStrategy, lambda: NotingIO(layout=layout, timeout=30))
    return trainer.strategy.checkpoint_io.found


def test_an_override_may_hand_on_from_one_rank_and_the_io_may_have_one_too(tmp_path, layout):
    assert reuse_ranks(2, fit_through_one_rank, tmp_path, layout) == [1, 1]


def fit_on_a_full_disk(root):
    def fail():
        raise OSError("the disk is full")

    saver = every_epoch(root)
    trainer = make_trainer(root, saver, strategy=noting("ddp"), plugins=[SafeCheckpointIO(timeout=30)])
    with on_new_file(fail), pytest.raises(CheckpointError, match="the disk is full"):
        trainer.fit(Net())
    return saver.best_model_path


def test_a_failure_beneath_an_override_is_raised_on_all_ranks(tmp_path):
    assert reuse_ranks(2, fit_on_a_full_disk, tmp_path) == ["", ""]
    assert names(tmp_path) == []


def test_damage_is_found_beneath_an_override(tmp_path):
    fit_and_resume(tmp_path, lambda: noting("single"))
    damage(tmp_path / "0.ckpt")
    with pytest.raises(CorruptCheckpointError):
        make_trainer(tmp_path, strategy=noting("single"), plugins=[SafeCheckpointIO()]).fit(
            Net(), ckpt_path=tmp_path / "0.ckpt"
        )


class LoadsItself(SingleDeviceStrategy):
    def load_checkpoint(self, path, weights_only=None):
        return torch.load(path)


class SometimesSavesItself(SingleDeviceStrategy):
    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        if filepath.endswith(".pt"):
            super().save_checkpoint(checkpoint, filepath, storage_options)
        else:
            torch.save(checkpoint, filepath)


def test_an_override_that_passes_the_plugin_by_works_as_in_stock_and_is_named_once(tmp_path):
    with pytest.warns(UserWarning, match="LoadsItself loads checkpoints by itself"):
        fit_and_resume(tmp_path / "loads", LoadsItself)
    with pytest.warns(UserWarning, match="SometimesSavesItself has not reached the plugin") as warned:
        make_trainer(
            tmp_path, every_epoch(tmp_path), strategy=SometimesSavesItself(), plugins=[SafeCheckpointIO()]
        ).fit(Net())
    assert sum("has not reached" in str(warning.message) for warning in warned) == 1
    assert torch.load(tmp_path / "1.ckpt")["global_step"] == 4


class ShardsAndLoadsItself(ModelParallelStrategy):
    def load_checkpoint(self, path, weights_only=None):
        return pickle.loads(Path(path).read_bytes())


def test_a_sharding_strategy_that_could_not_open_our_checkpoints_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="cannot serve ShardsAndLoadsItself, which has a load_checkpoint"):
        make_trainer(tmp_path, strategy=ShardsAndLoadsItself(), plugins=[SafeCheckpointIO()])


def test_a_wrapper_on_the_strategy_itself_is_called_and_finds_the_file(tmp_path):
    trainer, seen = make_trainer(tmp_path, every_epoch(tmp_path), plugins=[SafeCheckpointIO()]), []
    save = trainer.strategy.save_checkpoint

    def wrapper(checkpoint, path, **options):
        save(checkpoint, path, **options)
        seen.append(lightning_ckpt.load(path)["global_step"])

    trainer.strategy.save_checkpoint = wrapper
    trainer.fit(Net())
    assert seen == [2, 4]


class FabricNotes:
    calls = ()

    def save_checkpoint(self, path, state, **options):
        self.calls += ("save",)
        super().save_checkpoint(path, {**state, "added": 1}, **options)

    def load_checkpoint(self, *arguments, **options):
        self.calls += ("load",)
        return super().load_checkpoint(*arguments, **options)


class FabricProgram(Program):
    def __init__(self, name, seed):
        kinds = L.fabric.strategies
        base, arguments = (kinds.DDPStrategy, ()) if name == "ddp" else (kinds.ModelParallelStrategy, (shard, 2, 1))
        self.strategy = type("Noting", (FabricNotes, base), {})(*arguments)
        super().__init__(self.strategy, seed, timeout=30)


def save_and_load_with_fabric(path, name):
    first, second = FabricProgram(name, seed=0), FabricProgram(name, seed=1)
    first.train(2)
    first.fabric.save(path, first.state)
    assert second.fabric.load(path, second.state) == {"added": 1}
    assert_same(second.train(2), first.train(2))
    return first.strategy.calls + second.strategy.calls


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_a_fabric_strategy_that_calls_super_is_served_too(tmp_path, name):
    assert reuse_ranks(2, save_and_load_with_fabric, tmp_path / "a.ckpt", name) == [("save", "load")] * 2
    assert (tmp_path / "a.ckpt/manifest.json").exists() == (name == "fsdp2")
    lightning_ckpt.verify(tmp_path / "a.ckpt")
