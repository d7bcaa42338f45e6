"""Transformer Engine's real classes. Its quantizers, and dequantizing MXFP8 and NVFP4, are kernels: see tests/gpu."""

import importlib
import pickle
import sys
from functools import partial
from unittest import mock

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from tests.support import transformer_engine
from tests.support.compare import assert_same
from tests.support.files import save
from tests.support.pretend_gpu import PretendGpu, is_on_gpu, pretend_gpu, to_gpu
from tests.support.ranks import run_ranks
from tests.support.training import Net, every_epoch, make_trainer
from tests.support.transformer_engine import OLDER, make, needs_older, needs_transformer_engine
from tests.support.wrapped import as_rows, fit_and_look, fit_with_base, insides

WITHOUT_KERNELS = ["Float8Tensor", "Float8BlockwiseQTensor", "GroupedTensor"]
TENSORS = [*WITHOUT_KERNELS, "MXFP8Tensor", "NVFP4Tensor"]


def values_of(weight):
    if hasattr(weight, "num_tensors"):
        return torch.stack([values_of(member) for member in weight.split_into_quantized_tensors()])
    return weight.dequantize(dtype=torch.float32)


def round_trip_every_class(root, layout):
    state = {name: make(name, (256, 128), 0) for tensor in TENSORS for name in (tensor, f"{tensor}Storage")}
    weights = {name: make(name, (256, 128), 1) for tensor in WITHOUT_KERNELS for name in (tensor, f"{tensor}Storage")}
    state["state_dict"] = weights
    path = save(state, root / "a.ckpt", layout=layout)
    assert_same(insides(SafeCheckpointIO().load_checkpoint(path, weights_only=True)), insides(state))
    for name, values in lightning_ckpt.load(path)["state_dict"].items():
        assert_same(values.flatten(), values_of(weights[name]).flatten())
        assert not torch.equal(values, values.bfloat16().float())  # as its default would have rounded them


@pytest.mark.sampled(at_least=1)
@needs_transformer_engine
def test_every_class_comes_back_and_weights_lose_nothing_to_bf16(tmp_path, layout):
    run_ranks(1, round_trip_every_class, tmp_path, layout)


def round_trip_inside_dtensors(root):
    from tests.support.engine import load_like

    seed = torch.distributed.get_rank()
    state = {name: as_rows(make(name, (128, 128), seed), 256) for name in TENSORS if name != "GroupedTensor"}
    SafeCheckpointIO().save_checkpoint(state, root / "a.ckpt")
    loaded = load_like(state, root / "a.ckpt")
    assert_same(insides(loaded), insides(state))


@needs_transformer_engine
def test_each_rank_gets_its_own_codes_and_scales_back(tmp_path):
    run_ranks(2, round_trip_inside_dtensors, tmp_path)


@pytest.mark.sampled("name", "strategy")
@needs_transformer_engine
@pytest.mark.parametrize(
    ("name", "strategy", "ranks"),
    [*((name, "auto", 1) for name in WITHOUT_KERNELS), *((name, "fsdp2", 2) for name in WITHOUT_KERNELS[:2])],
)
def test_weights_resume_bit_for_bit_in_a_trainer(tmp_path, name, strategy, ranks):
    arguments = fit_with_base, tmp_path, partial(make, name), values_of, strategy
    saved, resumed = run_ranks(ranks, *arguments, epochs=1), run_ranks(ranks, *arguments, tmp_path / "0.ckpt")
    assert_same([rank["start"] for rank in resumed], [rank["end"] for rank in saved])
    values = torch.cat([rank["end"]["values"] for rank in saved])
    assert_same(lightning_ckpt.load(tmp_path / "0.ckpt")["state_dict"]["base"], values)  # here, without the library


def make_older(name, shape, seed):
    transformer_engine.load(OLDER)
    return make(name, shape, seed)


@needs_older
@pytest.mark.parametrize(
    ("name", "strategy", "ranks"),
    [
        ("Float8Tensor", "auto", 1),
        pytest.param("Float8Tensor", "fsdp2", 2, marks=pytest.mark.slow),
        pytest.param("Float8BlockwiseQTensor", "fsdp2", 2, marks=pytest.mark.slow),
    ],
)
def test_so_do_those_of_the_release_that_megatron_pins(tmp_path, name, strategy, ranks):
    arguments = fit_with_base, tmp_path, partial(make_older, name), values_of, strategy
    saved, resumed = run_ranks(ranks, *arguments, epochs=1), run_ranks(ranks, *arguments, tmp_path / "0.ckpt")
    assert_same([rank["start"] for rank in resumed], [rank["end"] for rank in saved])
    assert not any(rank["requantized"] for rank in resumed)


def round_trip_older_classes(root, layout):
    names = [*TENSORS[:2], "MXFP8Tensor", "NVFP4Tensor", "Float8TensorStorage", "MXFP8TensorStorage"]
    state = {name: make_older(name, (256, 128), 0) for name in names}
    state["Float8Tensor"]._quantizer.amax_reduction_group = torch.distributed.group.WORLD  # It cannot be pickled.
    loaded = SafeCheckpointIO().load_checkpoint(save(state, root / "a.ckpt", layout=layout), weights_only=True)
    assert_same(insides(loaded), insides(state))
    assert loaded["MXFP8Tensor"]._quantizer.dtype is state["MXFP8Tensor"]._quantizer.dtype

    weight = state["Float8Tensor"]
    with mock.patch.object(type(weight._quantizer), "update_quantized"), pytest.warns(match="requantized"):
        lightning_ckpt.adapters.wrappers.copy_exactly(weight, torch.ones(256, 128))
    save({"state_dict": {"weight": weight}}, root / "weights.ckpt", layout=layout)
    return values_of(weight)


def load_with_the_newer_release(path):
    transformer_engine.load()
    return SafeCheckpointIO().load_checkpoint(path)["state_dict"]["weight"]


@pytest.mark.slow
@needs_older
@needs_transformer_engine
def test_its_classes_come_back_requantize_with_a_warning_and_give_a_newer_release_their_values(tmp_path, layout):
    values = run_ranks(1, round_trip_older_classes, tmp_path, layout)
    assert_same(run_ranks(1, load_with_the_newer_release, tmp_path / "weights.ckpt"), values)


def load_into_a_plain_weight_on_a_gpu():
    source, target = make_older("Float8Tensor", (4, 8), 0), to_gpu(torch.zeros(4, 8))
    expected, kernels = values_of(source), sys.modules["transformer_engine_torch"]
    with pretend_gpu(), mock.patch.object(kernels, "dequantize", wraps=kernels.dequantize) as kernel:
        lightning_ckpt.adapters.wrappers.copy_exactly(target, source)
    assert_same(target, expected)
    return [is_on_gpu(call.args[0]._data) for call in kernel.call_args_list]


@needs_older
def test_codes_reach_the_gpu_before_a_kernel_dequantizes_them():
    assert run_ranks(1, load_into_a_plain_weight_on_a_gpu) == [[True]]


def fit_without_kernels(root):
    with pytest.raises(CheckpointError, match="'base' is a MXFP8Tensor that cannot be dequantized here"):
        fit_with_base(root, partial(make, "MXFP8Tensor"), values_of, "auto")
    return list(root.iterdir())


@needs_transformer_engine
def test_weights_that_cannot_be_dequantized_are_named_at_start_up(tmp_path):
    assert run_ranks(1, fit_without_kernels, tmp_path) == [[]]


class WithFusedAdam(Net):
    """The real FusedAdam holds, saves and loads the state. A stand-in for its kernel only changes that state."""

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.layers = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.Linear(6, 3)).bfloat16()
        self.history = []

    def get_extra_state(self):
        return (
            torch.frombuffer(bytearray(pickle.dumps(self.history)), dtype=torch.uint8)
            if self.history
            else torch.empty(0, dtype=torch.uint8)
        )

    def set_extra_state(self, state):
        self.history = pickle.loads(state.numpy().tobytes()) if state.numel() else []

    def training_step(self, batch):
        self.history.append(self.global_step)
        return super().training_step(batch.bfloat16())

    def configure_optimizers(self):
        transformer_engine.load()
        module = importlib.import_module("transformer_engine.pytorch.optimizers.fused_adam")

        def kernel(op, flag, lists, *_):
            for state in (state for tensors in lists[2:] for state in tensors):
                state.add_(torch.arange(state.numel()).view(state.shape).mul(1001 + self.global_rank).to(state.dtype))

        module.multi_tensor_applier = kernel
        with mock.patch("torch.tensor"):  # it makes a flag on the GPU
            return module.FusedAdam(self.parameters(), master_weights=True, store_param_remainders=True)


def fit_with_fused_adam(root, strategy, resume=None):
    def look(trainer, module):
        state = trainer.optimizers[0].state
        return {"history": list(module.history), **{n: insides(state.get(p)) for n, p in module.named_parameters()}}

    return fit_and_look(root, WithFusedAdam(seed=1 if resume else 0), look, strategy, resume)


@pytest.mark.sampled(at_least=1)
@needs_transformer_engine
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_fused_adams_int16_remainders_and_extra_state_are_never_cast(tmp_path, strategy):
    reference = run_ranks(2, fit_with_fused_adam, tmp_path, strategy)
    resumed = run_ranks(2, fit_with_fused_adam, tmp_path, strategy, tmp_path / "0.ckpt")
    for before, after in zip(reference, resumed, strict=True) if strategy == "fsdp2" else [(reference[0], resumed[0])]:
        assert_same(after["end"], before["end"])
    remainders = resumed[0]["start"]["layers.0.weight"]["master_param"]
    assert (remainders.dtype, remainders.abs().max() > 2048) == (torch.int16, True)


class Capturable(WithFusedAdam):
    """Its stand-in kernel checks where the tensors lie to which the real one gets raw pointers."""

    def configure_optimizers(self):
        transformer_engine.load()
        module = importlib.import_module("transformer_engine.pytorch.optimizers.fused_adam")

        def kernel(op, flag, lists, lr, beta1, beta2, eps, step, *_):
            self.history.append((is_on_gpu(lr), is_on_gpu(step) or not self.trainer.ckpt_path, step.tolist()))

        module.multi_tensor_applier = kernel
        with mock.patch("torch.tensor", partial(PretendGpu().allocate, torch.tensor)):
            optimizer = module.FusedAdam(map(to_gpu, self.parameters()), capturable=True)
        to_gpu(optimizer.param_groups[0]["lr"])
        return optimizer


def resume_capturable(root):
    for resume in (None, root / "0.ckpt"):
        with pretend_gpu():
            trainer = make_trainer(root, every_epoch(root), plugins=[SafeCheckpointIO()])
            trainer.fit(module := Capturable(), ckpt_path=resume)
    return module.history[-1]


@needs_transformer_engine
def test_a_capturable_fused_adam_gets_its_learning_rate_and_its_step_back_on_the_gpu(tmp_path):
    assert run_ranks(1, resume_capturable, tmp_path) == [(True, True, [4])]
