"""torchao's training wrappers, quantized weights and low-bit optimizers."""

from functools import partial

import pytest
import torch
import torchao.optim
from torchao.prototype.moe_training import config, tensor
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, PerTensor, to_nf4

import lightning_ckpt
from lightning_ckpt import SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.files import run_python, save, stored_tensors
from tests.support.ranks import outcomes, reuse_ranks, run_ranks
from tests.support.training import Net
from tests.support.wrapped import as_rows, fit_and_look, fit_with_base, insides

QUANTIZERS = {
    "Float8Tensor": partial(Float8Tensor.from_hp, granularity=PerTensor()),
    "MXTensor": partial(MXTensor.to_mx, elem_dtype=torch.float8_e4m3fn),
    "NVFP4Tensor": lambda values: NVFP4Tensor.to_nvfp4(values, 16, per_tensor_amax_to_scale(values.abs().max())),
    "NF4Tensor": partial(to_nf4, block_size=64, scaler_block_size=16),
}
TRAINING_WRAPPERS = {
    "FP8 training": lambda values: tensor.Float8TrainingWeightWrapperTensor(values, config.Float8TrainingOpConfig()),
    "MX training": lambda values: tensor.MXFP8TrainingWeightWrapperTensor(values, config.MXFP8TrainingOpConfig()),
}
OPTIMIZERS = {"AdamW8bit": "OptimState8bit", "AdamW4bit": "OptimState4bit", "AdamWFp8": "OptimStateFp8"}


def make(name, shape, seed):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
    return (QUANTIZERS | TRAINING_WRAPPERS)[name](values)


def values_of(weight):
    if hasattr(weight, "get_original_weight"):
        return weight.get_original_weight().float()
    return weight._data if hasattr(weight, "config") else weight.dequantize(torch.float32)


def fit(ranks, root, name, strategy, **options):
    return reuse_ranks(ranks, fit_with_base, root, partial(make, name), values_of, strategy, **options)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("strategy", "ranks", "layout"), [("auto", 1, "file"), ("auto", 1, "shards"), ("fsdp2", 2, "auto")]
)
@pytest.mark.parametrize("name", [*QUANTIZERS, *TRAINING_WRAPPERS])
def test_weights_are_stored_in_high_precision_and_resume_bit_for_bit(tmp_path, name, strategy, ranks, layout):
    saved = fit(ranks, tmp_path, name, strategy, layout=layout, epochs=1)
    resumed = fit(ranks, tmp_path, name, strategy, layout=layout, resume=tmp_path / "0.ckpt")
    for before, after in zip(saved, resumed, strict=True):
        assert_same(after["start"], before["end"])
        assert not after["requantized"]
    weights = lightning_ckpt.load(tmp_path / "0.ckpt")["state_dict"]
    assert_same(weights["base"], torch.cat([rank["end"]["values"] for rank in saved]))
    assert weights["tied"].data_ptr() == weights["base"].data_ptr()
    assert ranks == 1 or not [
        name
        for own in stored_tensors(tmp_path / "0.ckpt").values()
        for name in own
        if "tied" in name and "recipe" not in name
    ]


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize("name", QUANTIZERS)
def test_on_another_layout_they_are_requantized_and_it_is_said_once(tmp_path, name):
    saved = torch.cat([rank["end"]["values"] for rank in fit(2, tmp_path, name, "fsdp2", epochs=1)])
    for ranks, strategy in ((4, "fsdp2"), (1, "auto")):
        resumed = fit(ranks, tmp_path, name, strategy, resume=tmp_path / "0.ckpt")
        assert [rank["requantized"] for rank in resumed] == [1] + [0] * (ranks - 1)
        error = torch.cat([rank["start"]["values"] for rank in resumed]) - saved
        assert error.norm() <= {"MXTensor": 0, "Float8Tensor": 0.04}.get(name, 0.12) * saved.norm()


class QLoRA(Net):
    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.layers.base = torch.nn.Identity()
        self.layers.base.weight = torch.nn.Parameter(make("NF4Tensor", (256, 128), seed), requires_grad=False)


def fit_qlora(root, resume=None):
    def look(trainer, module):
        return values_of(
            module.layers.base.weight._local_tensor
        ), module.layers.base.weight._local_tensor.scaler_mean.item()

    return fit_and_look(root, QLoRA(seed=1 if resume else 0), look, "fsdp2", resume)["start"]


def test_nf4_that_fsdp2_itself_has_sharded_moves_to_another_size(tmp_path):
    saved, same, other = (
        reuse_ranks(n, fit_qlora, tmp_path, r) for n, r in ((2, None), *((n, tmp_path / "0.ckpt") for n in (2, 4)))
    )
    assert_same(same, saved)
    before, after = (torch.cat([values for values, _ in ranks]) for ranks in (saved, other))
    assert (after - before).norm() < 0.02 * before.norm()
    assert len({mean for _, mean in other}) == 1


def test_requantizing_alone_would_not_be_exact():
    weight = make("NF4Tensor", (256, 128), 0)
    assert not torch.equal(values_of(QUANTIZERS["NF4Tensor"](weight.get_original_weight())), values_of(weight))


def test_they_open_without_torchao_and_a_file_without_the_plugin(tmp_path):
    weights = {name: make(name, (64, 128), 0) for name in QUANTIZERS | TRAINING_WRAPPERS}
    moment = torchao.optim.subclass_4bit.OptimState4bit.zeros((8, 128)).copy_(torch.randn(8, 128))
    for layout in ("file", "shards"):
        save({"state_dict": weights, "moment": moment}, tmp_path / layout, layout=layout)
    program = """
import sys, torch
sys.modules["torchao"] = None
plain = torch.load("file")["state_dict"]
import lightning_ckpt
torch.save([plain, lightning_ckpt.load("file"), lightning_ckpt.load("shards")], "loaded")
"""
    run_python("-c", program, cwd=tmp_path)
    expected = {"state_dict": {name: values_of(w) for name, w in weights.items()}, "moment": moment.dequantize()}
    assert_same(torch.load(tmp_path / "loaded"), [expected["state_dict"], expected, expected])
    assert_same(stored_tensors(tmp_path / "shards")["weights-00000.safetensors"], expected["state_dict"])


@pytest.mark.parametrize("max_host_memory", [None, 0])
def test_the_io_gives_back_the_wrappers_that_it_was_given(tmp_path, layout, max_host_memory):
    weights = {name: make(name, (64, 128), 0) for name in QUANTIZERS}
    weights["transposed"] = weights["NVFP4Tensor"].t()
    state, io = (
        {"state_dict": weights, "copies": [dict(weights)]},
        SafeCheckpointIO(layout=layout, max_host_memory=max_host_memory),
    )
    io.save_checkpoint(state, tmp_path / "a.ckpt")
    loaded = io.load_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert_same(insides(loaded), insides(state))
    assert_same(values_of(loaded["state_dict"]["transposed"]), values_of(weights["transposed"]))


def count_conversions(root):
    converted, dequantize = [], Float8Tensor.dequantize

    def counting(self, output_dtype=None):
        assert all(torch._C._storage_Use_Count(s._cdata) <= 1 for s in converted)  # the earlier ones have been freed
        values = dequantize(self, output_dtype)
        converted.append(values.untyped_storage())
        return values

    Float8Tensor.dequantize = counting
    replicas = {str(index): as_rows(make("Float8Tensor", (64, 128), index), 64, replicated=True) for index in range(4)}
    SafeCheckpointIO().save_checkpoint({"state_dict": replicas}, root / "a.ckpt")
    return len(converted)


def test_only_the_rank_that_writes_a_weight_converts_it_one_at_a_time(tmp_path):
    assert run_ranks(2, count_conversions, tmp_path) == [2, 2]


class LowBit(Net):
    """On two ranks, its largest weight has a shard that is low-bit and one that is too odd for that."""

    def __init__(self, kind, seed=0):
        super().__init__(seed=seed)
        linear = torch.nn.Linear
        self.layers = torch.nn.Sequential(linear(5, 128), linear(128, 96), linear(96, 127), linear(127, 3))

    def configure_optimizers(self):
        return getattr(torchao.optim, self.hparams.kind)(self.parameters(), lr=0.01)


def fit_low_bit(root, kind, strategy, resume=None, **options):
    def look(trainer, module):
        state = {name: trainer.optimizers[0].state.get(p, {}) for name, p in module.named_parameters()}
        moment = state["layers.1.weight"].get("exp_avg")
        local = getattr(moment, "_local_tensor", moment)
        return {"insides": insides(state), "values": None if local is None else local.dequantize(torch.float32)}

    with torch.compiler.set_stance("force_eager"):
        return fit_and_look(root, LowBit(kind, seed=1 if resume else 0), look, strategy, resume, **options)


@pytest.mark.sampled
@pytest.mark.parametrize(("strategy", "layout"), [("ddp", "file"), ("ddp", "shards"), ("fsdp2", "auto")])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_low_bit_state_stays_low_bit_and_resumes_bit_for_bit(tmp_path, kind, strategy, layout):
    reference = reuse_ranks(2, fit_low_bit, tmp_path, kind, strategy, layout=layout)
    resumed = reuse_ranks(2, fit_low_bit, tmp_path, kind, strategy, tmp_path / "0.ckpt", layout=layout)
    for before, after in zip(reference, resumed, strict=True):
        assert (after["losses"], after["requantized"]) == (before["losses"][2:], 0)
        assert_same(after["end"], before["end"])
    low_bit = [type(rank["end"]["insides"]["layers.2.weight"]["exp_avg"]) is dict for rank in resumed]
    assert strategy == "ddp" or low_bit == [True, False]
    size = sum(path.stat().st_size for path in tmp_path.glob("0.ckpt/*/state*"))
    assert size < 2 * 4 * (128 * 96 / 2 + 96 * 127 + 2000)


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_on_another_layout_it_is_still_low_bit(tmp_path, kind):
    saved = torch.cat(
        [rank["end"]["values"] for rank in reuse_ranks(2, fit_low_bit, tmp_path, kind, "fsdp2", epochs=1)]
    )
    assert_same(
        lightning_ckpt.load(tmp_path / "0.ckpt")["optimizer_states"][0]["state"]["layers.1.weight"]["exp_avg"], saved
    )
    resumed = reuse_ranks(3, fit_low_bit, tmp_path, kind, "fsdp2", tmp_path / "0.ckpt")
    assert all(OPTIMIZERS[kind] in rank["start"]["insides"]["layers.1.weight"]["exp_avg"] for rank in resumed)
    assert (torch.cat([rank["start"]["values"] for rank in resumed]) - saved).norm() < 0.1 * saved.norm()
    assert resumed[0]["requantized"] == 1


def test_stock_lightning_cannot_resume_them_and_we_can_from_its_file(tmp_path):
    (reference,) = reuse_ranks(1, fit_low_bit, tmp_path, "AdamW8bit", "auto", layout=None)
    ((ok, error),) = outcomes(1, fit_low_bit, tmp_path, "AdamW8bit", "auto", tmp_path / "0.ckpt", layout=None)
    assert (ok, "map_location" in error) == (False, True)
    assert_same(
        reuse_ranks(1, fit_low_bit, tmp_path, "AdamW8bit", "auto", tmp_path / "0.ckpt")[0]["end"], reference["end"]
    )
