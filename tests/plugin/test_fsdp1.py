"""FSDPStrategy, sharded and full."""

import lightning as L
import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel

import lightning_ckpt
from lightning_ckpt import CheckpointError, CorruptCheckpointError, SafeCheckpointIO
from tests.plugin.test_trainer import is_ours
from tests.support.compare import assert_same, whole
from tests.support.files import data_directory, flip_bit_in
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.training import Net, every_epoch, gathering, make_strategy, make_trainer

KINDS = ["fsdp1 sharded", "fsdp1 full"]


class Watch(L.Callback):
    def __init__(self):
        self.seen = {"losses": []}

    def on_train_start(self, trainer, module):
        self.seen["start"] = gathered(trainer)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.seen["losses"].append(outputs["loss"].item())

    def on_train_end(self, trainer, module):
        self.seen["end"] = gathered(trainer)


def gathered(trainer):
    model, (optimizer,) = trainer.strategy.model, trainer.optimizers
    if isinstance(model, FullyShardedDataParallel):
        with gathering(model, rank0_only=False):
            return whole(dict(model.state_dict())), whole(model.optim_state_dict(model, optimizer)["state"])
    module = trainer.lightning_module
    return whole(dict(module.state_dict())), whole({k: optimizer.state[v] for k, v in module.named_parameters()})


def fit(root, strategy, resume=None, plugin=True, epochs=2, **options):
    watch, plugins = Watch(), [SafeCheckpointIO()] if plugin else None
    trainer = make_trainer(
        root, watch, every_epoch(root), epochs=epochs, strategy=make_strategy(strategy), plugins=plugins
    )
    trainer.fit(Net(seed=1 if resume else 0, **options), ckpt_path=resume)
    return watch.seen


@pytest.mark.parametrize("plugin", [True, False], ids=["ours", "stock"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_exactly(tmp_path, kind, plugin):
    reference = reuse_ranks(2, fit, tmp_path, kind, plugin=plugin)[0]
    assert (is_ours(tmp_path / "0.ckpt"), (tmp_path / "0.ckpt").is_dir()) == (plugin, "sharded" in kind)
    resumed = reuse_ranks(2, fit, tmp_path / "resumed", kind, tmp_path / "0.ckpt")[0]
    assert resumed["losses"] == reference["losses"][2:]
    assert_same(resumed["end"][1], reference["end"][1])  # the losses vouch for the weights


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(
    ("source", "target", "ranks"),
    [
        ("fsdp1 sharded", "fsdp1 full", 4),
        ("fsdp1 full", "fsdp1 sharded", 3),
        ("fsdp1 sharded", "fsdp2", 3),
        ("fsdp2", "fsdp1 sharded", 2),
        ("ddp", "fsdp1 sharded", 2),
    ],
)
def test_a_checkpoint_moves_between_sizes_and_strategies(tmp_path, source, target, ranks):
    saved = reuse_ranks(2, fit, tmp_path, source, epochs=1)[0]["end"]
    assert_same(dict(lightning_ckpt.load(tmp_path / "0.ckpt")["state_dict"]), saved[0])
    assert_same(reuse_ranks(ranks, fit, tmp_path / "resumed", target, tmp_path / "0.ckpt")[0]["start"], saved)


def failure(*arguments, **options):
    with pytest.raises(CheckpointError) as raised:
        fit(*arguments, **options)
    return raised.value


def test_damage_and_a_misfit_are_named_on_every_rank(tmp_path):
    weights, _ = reuse_ranks(2, fit, tmp_path, KINDS[0], epochs=1)[0]["end"]
    for error in run_ranks(2, failure, tmp_path, KINDS[0], tmp_path / "0.ckpt", extra=True):
        assert "layers.extra.weight" in str(error)
    flip_bit_in(data_directory(tmp_path / "0.ckpt") / "weights-00001.safetensors", weights["layers.0.weight"][3:])
    for error in run_ranks(2, failure, tmp_path, KINDS[0], tmp_path / "0.ckpt"):
        assert isinstance(error, CorruptCheckpointError)
        assert "'layers.0.weight'" in str(error)


def evaluate(root, kind):
    trainer = make_trainer(root, strategy=make_strategy(kind), plugins=[SafeCheckpointIO()])
    return trainer.test(Net(seed=torch.seed() % 100), ckpt_path=root / "0.ckpt", verbose=False)


@pytest.mark.parametrize("kind", KINDS)
def test_testing_loads_the_weights(tmp_path, kind):
    reuse_ranks(2, fit, tmp_path, kind, epochs=1)
    assert reuse_ranks(2, evaluate, tmp_path, kind) == reuse_ranks(2, evaluate, tmp_path, "ddp")
