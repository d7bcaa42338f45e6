"""Checkpoints move between a Checkpointer, a Trainer and Fabric."""

import lightning as L
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lightning_ckpt
from lightning_ckpt import Checkpointer, SafeCheckpointIO
from tests.checkpointer.support import Loop, network, rank
from tests.plugin.test_fabric import Program
from tests.support.compare import assert_same, whole
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer


def through_fabric_and_back(root, kind, strategy):
    saved, program = Loop(kind), Program(strategy, seed=1, build=network)
    saved.train(2)
    state = {"model": program.state["model"], "optimizer": program.state["optimizer"], "step": 0}
    with Checkpointer() as checkpointer:
        checkpointer.save(root / "loop.ckpt", saved.state).wait()
        assert list(program.fabric.load(root / "loop.ckpt", state)) == ["scheduler"]
        assert_same(whole(state["model"].state_dict()), saved.weights())
        program.fabric.save(root / "fabric.ckpt", state)
        loaded = Loop(kind, seed=2)
        checkpointer.load(root / "fabric.ckpt", loaded.state, strict=False)
    assert_same((loaded.weights(), loaded.moments(), loaded.state["step"]), (saved.weights(), saved.moments(), 2))


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "gathered"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_weights_and_moments_move_to_fabric_and_back(tmp_path, kind, strategy):
    reuse_ranks(2, through_fabric_and_back, tmp_path, kind, strategy)


def fit(root, strategy, module, epochs, resume=None):
    options = {"strategy": make_strategy(strategy), "plugins": [SafeCheckpointIO()]}
    make_trainer(root, record := Record(), every_epoch(root), epochs=epochs, **options).fit(module, ckpt_path=resume)
    return record


def parameters_of(weights):
    """The batch norm's statistics are left out, since they differ by rank."""
    return {name: weights[name] for name, _ in Net().named_parameters()}


def from_a_trainer_and_back(root, strategy):
    trained = parameters_of(fit(root, strategy, Net(), epochs=1).end["weights"])
    module = Net(seed=1)
    fully_shard(module.layers, mesh=init_device_mesh("cpu", (2,)))
    with Checkpointer() as checkpointer:
        assert checkpointer.load(root / "0.ckpt", {"state_dict": module})["global_step"] == 2
        assert_same(parameters_of(whole(module.state_dict())), trained)
        checkpointer.save(root / "loop.ckpt", {"model": module.layers})
    lightning_ckpt.load_weights((fresh := Net(seed=2)).layers, root / "loop.ckpt")
    assert_same(parameters_of(fit(root / "again", strategy, fresh, epochs=1).start["weights"]), trained)


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_weights_move_from_a_trainer_and_back(tmp_path, strategy):
    reuse_ranks(2, from_a_trainer_and_back, tmp_path, strategy)


def test_what_a_trainer_has_left_out_as_frozen_comes_from_the_live_base(tmp_path):
    def with_frozen_layer(seed):
        module = Net(seed=seed)
        module.layers[0].requires_grad_(False)
        return module

    callback = lightning_ckpt.SafeCheckpointCallback(skip_frozen=True)
    make_trainer(tmp_path, callback, every_epoch(tmp_path), epochs=1).fit(trained := with_frozen_layer(0))
    Checkpointer().load(tmp_path / "0.ckpt", {"state_dict": (loaded := with_frozen_layer(0))})
    assert_same(dict(loaded.state_dict()), dict(trained.state_dict()))
    with pytest.raises(lightning_ckpt.CheckpointError, match=r"layers\.0\.weight"):
        Checkpointer().load(tmp_path / "0.ckpt", {"state_dict": with_frozen_layer(1)})


def edit_and_resume(root):
    end = fit(root, "ddp", Net(), epochs=1).end
    with Checkpointer() as checkpointer:
        checkpoint = checkpointer.load(root / "0.ckpt", {})
        checkpointer.save(root / "edited.ckpt", {**checkpoint, "editor": rank()})
    resumed = fit(root / "resumed", "ddp", Net(seed=1), epochs=2, resume=root / "edited.ckpt")
    assert_same(resumed.start["moments"], end["moments"])


def test_a_trainer_resumes_its_checkpoint_after_a_checkpointer_has_saved_it_again(tmp_path):
    reuse_ranks(2, edit_and_resume, tmp_path)


class Tally:
    def __init__(self, count, is_left_to_rank_zero):
        self.count, self.is_left_to_rank_zero = count, is_left_to_rank_zero

    def state_dict(self):
        return {"count": None if self.is_left_to_rank_zero and rank() else self.count}

    def load_state_dict(self, saved):
        self.count = saved["count"]


def resume_tallies(path):
    def state(count):
        return {"own": Tally(count, False), "shared": Tally(count, True), "plain": count, "net": torch.nn.Linear(1, 1)}

    lightning_ckpt.attach(fabric := L.Fabric(accelerator="cpu", devices=2, strategy="ddp"))
    fabric.launch()
    fabric.save(path, state(5 + rank()))
    fabric.load(path, loaded := state(0))
    return loaded["own"].count, loaded["shared"].count, loaded["plain"]


def test_under_fabric_stateful_objects_return_to_their_rank_and_plain_values_come_from_rank_zero(tmp_path):
    assert reuse_ranks(2, resume_tallies, tmp_path / "a.ckpt") == [(5, 5, 5), (6, 5, 5)]
