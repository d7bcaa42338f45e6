"""Wrapper tensors that the package has never seen."""

import logging
import pickle

import lightning as L
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.faults import logged
from tests.support.files import save
from tests.support.ranks import outcomes, reuse_ranks, run_ranks
from tests.support.wrapped import fit_with_base, insides


class Steps(torch.Tensor):
    """Integers, times a step that only its context knows."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, counts, step):
        return torch.Tensor._make_wrapper_subclass(cls, counts.shape, dtype=torch.float32)

    def __init__(self, counts, step):
        self.counts, self.step = counts, step

    def __tensor_flatten__(self):
        return ["counts"], self.step

    @classmethod
    def __tensor_unflatten__(cls, parts, step, shape, stride):
        return cls(parts["counts"], step)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].counts, args[0].step)
        raise NotImplementedError(func)


def make(shape, seed):
    return Steps(
        torch.randint(-99, 99, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.int8), 2.0**-seed
    )


def values_of(tensor):
    return tensor.counts * tensor.step


def test_it_round_trips_even_nested(tmp_path, layout):
    state = {
        "state_dict": {"a": make((4, 4), 3)},
        "b": (TwoTensor(*(TwoTensor(torch.rand(3), torch.rand(3)) for _ in range(2))),),
    }
    loaded = lightning_ckpt.load(save(state, tmp_path / "a.ckpt", layout=layout))
    assert_same(insides([loaded["state_dict"], *loaded["b"]]), insides([state["state_dict"], *state["b"]]))
    assert loaded["state_dict"]["a"].step == 1 / 8


def test_weights_only_true_wants_its_class_allowed(tmp_path, layout):
    path = save({"a": make((4, 4), 3)}, tmp_path / "a.ckpt", layout=layout)
    with pytest.raises(CheckpointError, match=r"'a' in .* is a Steps .* add_safe_globals|torch.serialization"):
        lightning_ckpt.load(path, weights_only=True)
    with torch.serialization.safe_globals([Steps]):
        assert lightning_ckpt.load(path, weights_only=True)["a"].step == 1 / 8


def test_a_context_that_a_load_would_refuse_earns_a_warning_and_one_that_cannot_be_pickled_an_error(tmp_path):
    with logged(logging.WARNING) as lines:
        save({"a": Steps(torch.ones(2), pickle.PickleError())}, tmp_path / "a.ckpt")
    assert "PickleError" in lines[0]
    with pytest.raises(CheckpointError, match="'a' is a Steps that cannot be taken apart"):
        save({"a": Steps(torch.ones(2), lambda: 1)}, tmp_path / "a.ckpt")


@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 1), ("fsdp2", 2)])
def test_as_a_weight_it_resumes_bit_for_bit(tmp_path, strategy, ranks):
    saved = reuse_ranks(ranks, fit_with_base, tmp_path, make, values_of, strategy, epochs=1)
    resumed = reuse_ranks(ranks, fit_with_base, tmp_path, make, values_of, strategy, tmp_path / "0.ckpt")
    assert_same([rank["start"] for rank in resumed], [rank["end"] for rank in saved])


def test_it_cannot_be_resharded_and_says_what_would_help(tmp_path):
    reuse_ranks(2, fit_with_base, tmp_path, make, values_of, "fsdp2", epochs=1)
    for ok, error in outcomes(4, fit_with_base, tmp_path, make, values_of, "fsdp2", tmp_path / "0.ckpt"):
        assert (ok, "'base' in " in error, "register_adapter" in error) == (False, True, True)
    with pytest.warns(UserWarning, match="a dict of its pieces"):
        pieces = lightning_ckpt.load(tmp_path / "0.ckpt")["state_dict"]["base"]
    assert_same(pieces["[128:256,0:128]=Steps"]["counts"], make((128, 128), 10).counts)


def requantize(tensor, values):
    tensor.step = values.abs().max().item() / 127
    tensor.counts.copy_((values / tensor.step).round())


def fit_with_an_adapter(*arguments, **options):
    lightning_ckpt.register_adapter(Steps, dequantize=values_of, requantize=requantize)
    return fit_with_base(*arguments, **options)


def test_with_an_adapter_it_is_readable_and_reshards(tmp_path):
    arguments = fit_with_an_adapter, tmp_path, make, values_of, "fsdp2"
    saved = [rank["end"] for rank in run_ranks(2, *arguments, epochs=1)]
    values = torch.cat([rank["values"] for rank in saved])
    assert_same(lightning_ckpt.load(tmp_path / "0.ckpt")["state_dict"]["base"], values)
    assert_same([rank["start"] for rank in run_ranks(2, *arguments, tmp_path / "0.ckpt")], saved)
    resumed = torch.cat([rank["start"]["values"] for rank in run_ranks(4, *arguments, tmp_path / "0.ckpt")])
    assert (resumed - values).abs().max() < 0.5


class Holder(L.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.layer = torch.nn.Module()
        self.layer.weight = torch.nn.Parameter(make((4, 4), seed), requires_grad=False)


def test_load_from_checkpoint_fills_it(tmp_path, layout):
    state = {"state_dict": Holder(5).state_dict(), "pytorch-lightning_version": L.__version__}
    SafeCheckpointIO(layout=layout).save_checkpoint(state, tmp_path / "a.ckpt")
    module = lightning_ckpt.load_from_checkpoint(Holder, tmp_path / "a.ckpt")
    assert_same(values_of(module.layer.weight), values_of(make((4, 4), 5)))


def test_only_tensor_subclasses_take_an_adapter():
    with pytest.raises(TypeError, match=r"subclass of torch\.Tensor"):
        lightning_ckpt.register_adapter(torch.Tensor, dequantize=values_of)
