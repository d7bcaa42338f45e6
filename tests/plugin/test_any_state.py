"""Whatever else a run holds comes back as it was."""

import argparse
import logging
import pickle

import lightning as L
import numpy
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from omegaconf import OmegaConf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import lightning_ckpt
from tests.support.compare import assert_same, whole
from tests.support.faults import logged
from tests.support.ranks import outcomes, reuse_ranks
from tests.support.sampling import one_of
from tests.support.training import Net, training_state
from tests.support.wrapped import fit_and_look, insides

SETUPS = [("auto", 1, "file"), ("ddp", 2, "shards"), ("fsdp2", 2, "auto")]


class Average(L.Callback):
    """Sharded tensors in a callback's state: like the weights, on a mesh of its own, and Partial."""

    state = None

    def on_train_batch_end(self, trainer, module, *_):
        if self.state is None:
            mesh = init_device_mesh("cpu", (trainer.world_size,))
            self.state = {
                "named": {name: torch.zeros_like(value) for name, value in module.named_parameters()},
                "own": distribute_tensor(torch.arange(14.0).view(2, 7), mesh, [Shard(1)]),
                "count": DTensor.from_local(torch.tensor([1.0 + trainer.global_rank]), mesh, [Partial()]),
            }
        for name, value in module.named_parameters():
            self.state["named"][name].lerp_(value.detach(), 0.3)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Hybrid(Net):
    def configure_model(self):
        fully_shard(self.layers, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


class Renames(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"net.{name}": value for name, value in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {name[4:]: value for name, value in checkpoint["state_dict"].items()}


def fit_with_average(root, strategy, resume=None, module=Net, **options):
    average = Average()

    def look(*_):
        return {"local": insides(average.state), "whole": whole(average.state)}

    return fit_and_look(root, module(seed=1 if resume else 0), look, strategy, resume, callbacks=[average], **options)


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(
    ("strategy", "ranks", "module"), [("fsdp2", 2, Net), ("fsdp2", 4, Hybrid), ("fsdp2", 2, Renames), ("ddp", 2, Net)]
)
def test_sharded_tensors_in_a_callback_return_to_their_own_rank(tmp_path, strategy, ranks, module):
    options = {"module": module, "layout": "shards"}
    reference = reuse_ranks(ranks, fit_with_average, tmp_path, strategy, **options)
    resumed = reuse_ranks(ranks, fit_with_average, tmp_path, strategy, tmp_path / "0.ckpt", **options)
    assert_same([rank["end"] for rank in resumed], [rank["end"] for rank in reference])


@pytest.mark.slow
def test_they_follow_their_weights_to_another_mesh(tmp_path):
    saved = reuse_ranks(2, fit_with_average, tmp_path, "fsdp2", epochs=1)[0]["end"]["whole"]
    for strategy, ranks in (("fsdp2", 3), ("ddp", 1)):
        resumed = reuse_ranks(ranks, fit_with_average, tmp_path, strategy, tmp_path / "0.ckpt")
        assert_same(resumed[-1]["start"]["whole"], saved)


def test_stock_gives_every_rank_rank_zeros_shard(tmp_path):
    saved = reuse_ranks(2, fit_with_average, tmp_path, "fsdp2", epochs=1, layout=None)
    weight = torch.load(tmp_path / "0.ckpt/meta.pt", weights_only=False)["callbacks"]["Average"]["named"][
        "layers.0.weight"
    ]
    assert_same(weight._local_tensor, saved[0]["end"]["local"]["named"]["layers.0.weight"])


class Configured(Net):
    def __init__(self, config, options, array, seed=0):
        super().__init__(seed=seed)


def fit_configured(root, strategy, resume=None, **options):
    module = Configured(OmegaConf.create({"a": 1, "b": "${a}"}), argparse.Namespace(rate=2), numpy.arange(3))
    with logged(logging.WARNING) as lines:
        return fit_and_look(root, module, lambda *_: None, strategy, resume, **options)["losses"], lines


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(("strategy", "ranks", "layout"), [*SETUPS, ("gathered", 2, "auto")])
def test_objects_in_hyperparameters_warn_at_the_first_save_and_obey_weights_only(tmp_path, strategy, ranks, layout):
    losses, (warning,) = reuse_ranks(ranks, fit_configured, tmp_path, strategy, layout=layout)[0]
    assert all(word in warning for word in ("0.ckpt", "argparse.Namespace", "DictConfig", "weights_only=False"))
    path = tmp_path / "0.ckpt"
    assert "UnpicklingError" in outcomes(ranks, fit_configured, tmp_path, strategy, path)[0][1]
    assert reuse_ranks(ranks, fit_configured, tmp_path, strategy, path, weights_only=False)[0][0] == losses[2:]
    with pytest.raises(pickle.UnpicklingError):
        lightning_ckpt.load_from_checkpoint(Configured, path, weights_only=True)
    loaded = lightning_ckpt.load_from_checkpoint(Configured, path, weights_only=False).hparams
    assert (loaded.config.b, loaded.options.rate, loaded.array.tolist()) == (1, 2, [0, 1, 2])


class PartlyCompiled(Net):
    def __init__(self, parts=(), seed=0):
        super().__init__(seed=seed)
        for index in parts:
            self.layers[index] = torch.compile(self.layers[index], backend="eager")


def fit_compiled(root, strategy, parts, resume=None, whole_model=False, **options):
    module = PartlyCompiled(parts, seed=1 if resume else 0)
    module = torch.compile(module) if whole_model else module
    with torch.compiler.set_stance("force_eager"):
        return fit_and_look(root, module, lambda *_: None, strategy, resume, **options)["losses"]


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(("strategy", "ranks", "layout"), SETUPS)
def test_a_checkpoint_loads_whatever_was_compiled(tmp_path, strategy, ranks, layout):
    losses, path = reuse_ranks(ranks, fit_compiled, tmp_path, strategy, [0, 1], layout=layout)[0], tmp_path / "0.ckpt"
    for parts, whole_model in (([], False), ([1, 2], False), ([], strategy != "fsdp2")):
        assert reuse_ranks(ranks, fit_compiled, tmp_path, strategy, parts, path, whole_model)[0] == losses[2:]
    saved = list(lightning_ckpt.load(path)["state_dict"].values())
    assert_same(list(lightning_ckpt.load_from_checkpoint(PartlyCompiled, path, parts=[3]).state_dict().values()), saved)


def average_with_and_without_compiling(root):
    losses = fit_compiled(root, "auto", [0], callbacks=[EMAWeightAveraging()])
    assert fit_compiled(root, "auto", [], root / "0.ckpt", callbacks=[EMAWeightAveraging()]) == losses[2:]


def test_so_does_lightnings_weight_averaging(tmp_path):
    reuse_ranks(1, average_with_and_without_compiling, tmp_path)


def test_stock_does_not(tmp_path):
    reuse_ranks(1, fit_compiled, tmp_path, "auto", [0], layout=None)
    assert "Missing key" in outcomes(1, fit_compiled, tmp_path, "auto", [], tmp_path / "0.ckpt", layout=None)[0][1]


class Odd(torch.optim.Optimizer):
    """Float32 masters of its own shard, state of other types, and a field that appears only later."""

    @torch.no_grad()
    def step(self, closure=None):
        closure and torch.enable_grad()(closure)()
        self.state["steps"] = self.state.get("steps", 0) + 1
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            own, gradient = (getattr(tensor, "_local_tensor", tensor) for tensor in (parameter, parameter.grad))
            state = self.state[parameter]
            state.setdefault("master", own.float()).sub_(gradient.float() / 77)
            state.update(count=state.get("count", torch.tensor(2**40)) + 1, phase="warm", past=[torch.ones(()) / 3])
            state["rows"] = state.get("rows", 0) + gradient.float().sum(-1, keepdim=True).view(-1, 1, 1)
            state.update(moments=[gradient.float()], counter=state.get("counter", torch.zeros(1)) + 1)
            if self.state["steps"] > 2:
                state["late"] = gradient.double()
            own.copy_(state["master"])


OPTIMIZERS = {
    "odd": lambda parameters: Odd(parameters, {}),
    **{name: getattr(torch.optim, name) for name in ("NAdam", "ASGD", "Adafactor", "Adagrad", "Rprop", "LBFGS")},
    "Muon": lambda parameters: torch.optim.Muon([p for p in parameters if p.ndim == 2]),
    "SGD": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
}


class TwoOptimizers(Net):
    """In bf16, with a frozen layer and an unused one."""

    def __init__(self, kind, seed=0):
        super().__init__(seed=seed)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in ((5, 7), (7, 7), (7, 7), (7, 3))))
        self.layers[1].requires_grad_(False)
        self.unused, self.automatic_optimization = torch.nn.Parameter(torch.ones(3)), False
        self.bfloat16()

    def training_step(self, batch):
        def closure():
            self.zero_grad()
            self.manual_backward(loss := self.layers(batch.bfloat16()).float().square().mean())
            return loss

        loss = closure()
        for optimizer in self.optimizers():
            optimizer.step(closure)
        return loss

    def configure_optimizers(self):
        adam = torch.optim.Adam([*self.layers[1:3].parameters(), self.unused])
        return adam, OPTIMIZERS[self.hparams.kind]([*self.layers[0].parameters(), *self.layers[3].parameters()])


def fit_two(root, kind, strategy, resume=None, **options):
    def look(trainer, module):
        names = {parameter: name for name, parameter in module.named_parameters()}
        states = [{names.get(key, key): own for key, own in o.state.items() if own} for o in trainer.optimizers]
        return insides([dict(module.state_dict()), *states])

    options["strategy"] = "ddp_find_unused_parameters_true" if strategy == "ddp" else strategy
    return fit_and_look(root, TwoOptimizers(kind, seed=1 if resume else 0), look, resume=resume, **options)


@pytest.mark.sampled(at_least=4)
@pytest.mark.parametrize(
    ("kind", "strategy", "ranks", "layout"),
    [
        *((kind, *SETUPS[0]) for kind in OPTIMIZERS),
        ("odd", *SETUPS[1]),
        ("odd", *SETUPS[2]),
        # Torch's other optimizers fail on DTensors.
        *one_of(*((kind, *SETUPS[2]) for kind in ("NAdam", "ASGD", "Adagrad", "Muon", "SGD"))),
    ],
)
def test_any_optimizers_state_comes_back_as_it_was(tmp_path, kind, strategy, ranks, layout):
    never_saved = reuse_ranks(ranks, fit_two, tmp_path / "stock", kind, strategy, layout=None, saves=False)
    saved = reuse_ranks(ranks, fit_two, tmp_path, kind, strategy, layout=layout)
    resumed = reuse_ranks(ranks, fit_two, tmp_path, kind, strategy, tmp_path / "0.ckpt", layout=layout)
    assert_same(*([rank["end"] for rank in run] for run in (saved, never_saved)))
    assert_same(*([rank["end"] for rank in run] for run in (resumed, never_saved)))


def test_state_that_differs_by_rank_survives_a_gather_and_is_refused_on_another_mesh(tmp_path):
    saved = reuse_ranks(2, fit_two, tmp_path, "odd", "gathered")
    resumed = reuse_ranks(2, fit_two, tmp_path, "odd", "gathered", tmp_path / "0.ckpt")
    assert_same(*([rank["end"] for rank in run] for run in (resumed, saved)))
    for _, error in outcomes(3, fit_two, tmp_path, "odd", "fsdp2", tmp_path / "0.ckpt"):
        assert "' that differs by rank" in error


def test_stock_rounds_float32_state_to_its_bf16_parameter(tmp_path):
    reuse_ranks(1, fit_two, tmp_path, "odd", "auto", layout=None)
    state = reuse_ranks(1, fit_two, tmp_path, "odd", "auto", tmp_path / "0.ckpt", layout=None)[0]["start"][2][
        "layers.0.bias"
    ]
    assert (state["master"].dtype, state["phase"] == "warm") == (torch.bfloat16, False)


class Doubled(Net):
    def training_step(self, batch):
        return super().training_step(batch.double())


def test_state_still_follows_a_parameter_whose_dtype_has_changed(tmp_path):
    fit_and_look(tmp_path, Net(), lambda *_: None, "auto")
    seen = fit_and_look(
        tmp_path, Doubled().double(), lambda trainer, _: training_state(trainer), "auto", tmp_path / "0.ckpt"
    )
    assert seen["start"]["moments"]["layers.0.bias"]["exp_avg"].dtype == torch.float64
