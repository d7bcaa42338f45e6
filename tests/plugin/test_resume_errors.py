"""Resuming from a checkpoint that is damaged, or that does not fit the model."""

import os
from pathlib import Path

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import lightning_ckpt
from lightning_ckpt import CheckpointError, CorruptCheckpointError, SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.files import data_directory, flip_bit_in
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer


def fit(root, strategy, resume=None, plugin=True, module=Net, strict=True, **hyperparameters):
    record, model = Record(), module(seed=1 if resume else 0, **hyperparameters)
    model.strict_loading = strict
    options = {"strategy": make_strategy(strategy), "plugins": [SafeCheckpointIO()] if plugin else None}
    checkpoint = every_epoch(root / "resumed" if resume else root)
    make_trainer(root, record, checkpoint, epochs=3 if resume else 2, **options).fit(model, ckpt_path=resume)
    return record


def failure_of_resume(root, strategy, **options):
    with pytest.raises((RuntimeError, FileNotFoundError)) as raised:
        fit(root, strategy, resume=root / "1.ckpt", **options)
    return raised.type, str(raised.value)


def assert_corrupt_on_every_rank(root, strategy, *expected):
    for kind, message in reuse_ranks(2, failure_of_resume, root, strategy):
        assert kind is CorruptCheckpointError
        for part in (str(root / "1.ckpt"), *expected):
            assert part in message


@pytest.mark.parametrize("damage", ["flip", "cut", "missing", "unfinished"])
def test_damage_that_only_rank_one_reads_raises_on_every_rank(tmp_path, damage):
    weight = reuse_ranks(2, fit, tmp_path, "fsdp2")[0].end["weights"]["layers.2.weight"]
    file = data_directory(tmp_path / "1.ckpt") / "weights-00001.safetensors"
    expected = [file.name, "'layers.2.weight'"]
    if damage == "flip":
        flip_bit_in(file, weight[-1])
    elif damage == "cut":
        os.truncate(file, file.read_bytes().index(weight[-1].numpy().tobytes()))
    elif damage == "missing":
        file.unlink()
        expected[1] = "'layers.0.weight'"
    else:
        (tmp_path / "1.ckpt/manifest.json").unlink()
        expected = ["manifest.json", "never finished"]
    advice = f"The newest intact checkpoint beside it is {tmp_path / '0.ckpt'}."
    assert_corrupt_on_every_rank(tmp_path, "fsdp2", *expected, advice)


@pytest.mark.parametrize("strategy", ["ddp", "gathered"])
def test_a_flipped_bit_in_a_file_raises_on_every_rank(tmp_path, strategy):
    weight = reuse_ranks(2, fit, tmp_path, strategy)[0].end["weights"]["layers.2.weight"]
    flip_bit_in(tmp_path / "1.ckpt", weight)
    assert_corrupt_on_every_rank(tmp_path, strategy, "'layers.2.weight'")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_flipped_bit_that_stock_loads_in_silence_is_found_in_its_checkpoints_too(tmp_path, strategy):
    weight = reuse_ranks(2, fit, tmp_path, strategy, plugin=False)[0].end["weights"]["layers.2.weight"]
    checkpoint = tmp_path / "1.ckpt"
    flip_bit_in(checkpoint if strategy == "ddp" else checkpoint / "__1_0.distcp", weight[-1])
    loaded = reuse_ranks(2, fit, tmp_path, strategy, resume=checkpoint, plugin=False)[0].start["weights"]
    assert not torch.equal(loaded["layers.2.weight"], weight)
    assert_corrupt_on_every_rank(tmp_path, strategy, "data/" if strategy == "ddp" else "layers.2.weight")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_missing_checkpoint_is_a_file_not_found_error(tmp_path, strategy):
    for kind, message in reuse_ranks(2, failure_of_resume, tmp_path, strategy):
        assert issubclass(kind, FileNotFoundError)
        assert issubclass(kind, CheckpointError)
        assert str(tmp_path / "1.ckpt") in message


@pytest.mark.sampled(at_least=4)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "gathered"])
@pytest.mark.parametrize(
    ("saved", "resumed", "key"),
    [
        ({}, {"width": 8}, "layers.0.weight"),
        ({}, {"width": 8, "strict": False}, "layers.0.weight"),
        ({}, {"extra": True}, "layers.extra.weight"),
        ({"extra": True}, {}, "layers.extra.weight"),
    ],
    ids=["shape", "shape, not strict", "missing key", "unexpected key"],
)
def test_a_mismatch_names_the_key(tmp_path, strategy, saved, resumed, key):
    reuse_ranks(2, fit, tmp_path, strategy, **saved)
    for _, message in reuse_ranks(2, failure_of_resume, tmp_path, strategy, **resumed):
        assert key in message


@pytest.mark.parametrize("extra_in_checkpoint", [False, True])
def test_without_strict_loading_what_both_sides_have_is_restored(tmp_path, extra_in_checkpoint):
    saved = reuse_ranks(2, fit, tmp_path, "fsdp2", extra=extra_in_checkpoint)[0].end
    options = {"resume": tmp_path / "1.ckpt", "strict": False, "extra": not extra_in_checkpoint}
    loaded = reuse_ranks(2, fit, tmp_path, "fsdp2", **options)[0].start
    for part in ("weights", "moments"):
        assert_same(*({k: v for k, v in state[part].items() if "extra" not in k} for state in (loaded, saved)))


class RenamesKeys(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"old.{key}": value for key, value in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key.removeprefix("old."): value for key, value in checkpoint["state_dict"].items()}


class Wrapped(Net):
    def __init__(self, seed):
        super().__init__(seed=seed)
        self.layers[0] = torch.compile(self.layers[0], backend="eager")
        self.layers[2] = checkpoint_wrapper(self.layers[2])


def test_on_load_checkpoint_may_rename_sharded_weights(tmp_path):
    saved = reuse_ranks(2, fit, tmp_path, "fsdp2", module=RenamesKeys)[0].end
    assert_same(reuse_ranks(3, fit, tmp_path, "fsdp2", module=RenamesKeys, resume=tmp_path / "1.ckpt")[0].start, saved)


def test_compiled_and_recomputed_layers_are_saved_under_their_plain_names(tmp_path):
    saved = reuse_ranks(2, fit, tmp_path, "fsdp2", module=Wrapped)[0].end
    assert lightning_ckpt.load(tmp_path / "1.ckpt")["state_dict"].keys() == Net().state_dict().keys()
    assert_same(reuse_ranks(2, fit, tmp_path, "fsdp2", module=Wrapped, resume=tmp_path / "1.ckpt")[0].start, saved)


class ListsMappings(Net):
    def on_train_start(self):
        assert "1.ckpt" not in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_nothing_stays_mapped_to_a_file_that_top_k_will_delete(tmp_path):
    run_ranks(2, fit, tmp_path, "gathered")
    assert run_ranks(2, fit, tmp_path, "gathered", module=ListsMappings, resume=tmp_path / "1.ckpt")[0].losses


class SavesBeforeTheFirstStep(Net):
    def on_train_start(self):
        self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/start.ckpt")


def test_a_save_before_the_first_step_does_not_change_the_run(tmp_path):
    reference = reuse_ranks(2, fit, tmp_path / "reference", "fsdp2")[0]
    for plugin in (True, False):  # stock steps the optimizer to give it a state
        run = reuse_ranks(2, fit, tmp_path / str(plugin), "fsdp2", module=SavesBeforeTheFirstStep, plugin=plugin)[0]
        assert (run.losses == reference.losses) == plugin
    resumed = reuse_ranks(2, fit, tmp_path, "fsdp2", resume=tmp_path / "True/start.ckpt")[0]
    assert resumed.losses[:4] == reference.losses
