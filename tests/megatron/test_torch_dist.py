"""Moving over in the middle of a run, from a checkpoint that Megatron's own code wrote."""

import argparse
from pathlib import Path

import lightning as L
import pytest
import torch

import lightning_ckpt
from examples.megatron_gpt import GPT
from lightning_ckpt import CorruptCheckpointError
from tests.megatron.support import failures, fit, fit_once, sync
from tests.megatron.test_resume import NotDistributed, without_padding
from tests.support.compare import assert_same
from tests.support.files import flip_bit

# isort: split
from megatron.core import dist_checkpointing


class SavesAsMegatronDoes(L.Callback):
    """Writes what Megatron-LM's trainer writes, after step 3."""

    patches_its_process = True  # Megatron's writer leaves a helper process behind.

    def __init__(self, sharding="dp_reshardable", prefix="", synced=True, name="iter_0000003"):
        self.sharding, self.prefix, self.synced, self.name = sharding, prefix, synced, name

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step != 3:
            return
        if self.synced:
            sync(module)
        metadata = {"distrib_optim_sharding_type": self.sharding, "singleton_local_shards": False}
        state = {"args": argparse.Namespace(lr=1), "iteration": 3}
        for index, chunk in enumerate(module.chunks):
            state[f"model{index}"] = chunk.module.sharded_state_dict(self.prefix, metadata=dict(metadata))
        if self.sharding:
            state["optimizer"] = module.optimizer.sharded_state_dict(state, metadata=dict(metadata))
        path = Path(trainer.default_root_dir) / self.name
        path.mkdir(exist_ok=True)
        dist_checkpointing.save(state, str(path), content_metadata=metadata)


def saved_by_megatron(root):
    """Puts a checkpoint of each kind into `root`, and returns the state that they were saved from.

    One run writes them all, because Megatron's writer takes seconds to start its helper process.
    """
    savers = [
        SavesAsMegatronDoes(synced=False, name="stale"),  # It comes first, because the others sync the weights.
        SavesAsMegatronDoes("dp_reshardable", name="dp_reshardable"),
        SavesAsMegatronDoes("fully_reshardable", name="fully_reshardable"),
        SavesAsMegatronDoes(sharding=None, name="weights"),
    ]
    return fit_once(2, root, 3, plugin=False, every=0, callbacks=savers).end


class WithoutDropout(GPT):
    """The random streams in Megatron's own checkpoints are not read."""

    def transformer_options(self):
        return {**super().transformer_options(), "hidden_dropout": 0.0, "attention_dropout": 0.0}


class NotDistributedWithoutDropout(WithoutDropout, NotDistributed):
    pass


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    ("ranks", "saver", "options"),
    [
        (2, SavesAsMegatronDoes(), {}),
        (4, SavesAsMegatronDoes(prefix="module."), {"pipeline_parallel": 2, "tied": True}),
        pytest.param(4, SavesAsMegatronDoes(), {"experts": 4, "expert_parallel": 2}, marks=pytest.mark.slow),
        (2, SavesAsMegatronDoes(), {"module": NotDistributedWithoutDropout}),
    ],
    ids=["data parallel", "pipeline, as NeMo names it", "experts", "not distributed"],
)
def test_the_run_goes_on_exactly(tmp_path, ranks, saver, options):
    options = {"module": WithoutDropout, **options}
    reference = fit(ranks, tmp_path, 6, plugin=False, every=0, callbacks=[saver], **options)
    resumed = fit(ranks, tmp_path, 6, resume=tmp_path / "iter_0000003", **options)
    assert resumed.losses == reference.losses[3:]
    assert_same(resumed.end, reference.end)


@pytest.mark.slow
def test_dp_reshardable_state_loads_on_more_ranks_but_not_into_other_buckets(tmp_path):
    saved = saved_by_megatron(tmp_path)
    assert_same(fit(4, tmp_path, 4, resume=tmp_path / "dp_reshardable").start, saved)
    for error in failures(2, tmp_path, 4, resume=tmp_path / "dp_reshardable", bucket_size=20_000):
        assert "dp_reshardable bucket" in str(error)


@pytest.mark.slow
def test_weights_alone_load_on_another_layout_and_become_the_masters(tmp_path):
    saved = saved_by_megatron(tmp_path)
    start = fit(2, tmp_path, 4, resume=tmp_path / "weights", tensor_parallel=2).start
    weights = {key: tensor for key, tensor in saved.items() if key.startswith("weight:")}
    expected = weights | {key.replace("weight:", "param:"): tensor for key, tensor in weights.items()}
    assert_same(without_padding(start), expected)


@pytest.mark.slow
def test_fully_reshardable_state_loads_on_another_layout(tmp_path):
    saved = saved_by_megatron(tmp_path)
    start = fit(2, tmp_path, 4, resume=tmp_path / "fully_reshardable", tensor_parallel=2).start
    assert_same(without_padding(start), saved)


def test_load_and_verify_take_all_of_it(tmp_path):
    saved_by_megatron(tmp_path)
    path = tmp_path / "fully_reshardable"
    loaded = lightning_ckpt.load(path, weights_only=False)
    # Later releases keep the unsharded state as one more sharded object, and write no common.pt.
    (common,) = [loaded] if (path / "common.pt").exists() else loaded["common_state/shard_0_1"]
    assert (common["iteration"], loaded["output_layer.weight"].shape) == (3, (60, 32))
    (file,) = (file for file in path.iterdir() if b"iteration" in file.read_bytes())
    flip_bit(file, file.read_bytes().index(b"iteration"))
    with pytest.raises(CorruptCheckpointError, match=file.name):
        lightning_ckpt.verify(path)


def test_stale_weights_are_refused(tmp_path):
    saved_by_megatron(tmp_path)
    for error in failures(2, tmp_path, 4, resume=tmp_path / "stale"):
        assert "do not match its weights" in str(error)


def test_damage_is_found(tmp_path):
    weight = saved_by_megatron(tmp_path)["weight:output_layer.weight"]
    wanted = weight.bfloat16().view(torch.uint8).numpy().tobytes()
    (file,) = [file for file in (tmp_path / "dp_reshardable").glob("*.distcp") if wanted in file.read_bytes()]
    flip_bit(file, file.read_bytes().index(wanted))
    for error in failures(2, tmp_path, 4, resume=tmp_path / "dp_reshardable"):
        assert type(error) is CorruptCheckpointError
        assert "'output_layer.weight'" in str(error)
