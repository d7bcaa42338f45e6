"""`load_weights` gives a live module what `from_pretrained` would, however that module was built."""

import logging
from unittest import mock

import pytest
import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

from examples.fp8_qwen3 import use_fp8
from lightning_ckpt import CheckpointError, CorruptCheckpointError, load_weights
from lightning_ckpt.shard import Shard
from tests.fine_tuning.support import from_config, from_pretrained, logits, save_pretrained, shard
from tests.plugin.test_partial_reads import counted_bytes
from tests.support.compare import assert_same, whole
from tests.support.faults import logged
from tests.support.files import flip_bit_in, save
from tests.support.ranks import reuse_ranks


def all_tensors(model):
    return whole(dict(model.state_dict()) | dict(model.named_buffers()))


@pytest.mark.parametrize("device", ["cpu", "meta", "to_empty"])
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "gpt2", "mixtral"])
def test_it_matches_from_pretrained(tmp_path, kind, device):
    expected = from_pretrained(save_pretrained(tmp_path, kind))
    model = from_config(tmp_path, "cpu" if device == "cpu" else "meta")
    if device == "to_empty":
        model.to_empty(device="cpu")
    before = list(model.parameters())
    assert load_weights(model, tmp_path) == ([], [], [])
    assert_same(all_tensors(model), all_tensors(expected))
    assert_same(logits(model), logits(expected))
    assert list(map(id, model.parameters())) == list(map(id, before)), "an optimizer would have lost its parameters"


def test_torchs_own_load_cannot_take_the_experts_of_an_moe(moe):
    on_disk = {
        name: value for file in moe.glob("*.safetensors") for name, value in safetensors.torch.load_file(file).items()
    }
    with pytest.raises(RuntimeError, match="gate_up_proj"):
        from_config(moe).load_state_dict(on_disk)


def build_and_load(directory, how):
    model = from_config(directory, "meta" if "meta" in how else "cpu")
    if "fp8" in how:
        use_fp8(model)
    if "tp" in how:
        plan = {"q_proj": ColwiseParallel(), "o_proj": RowwiseParallel()}
        parallelize_module(model.model.layers[0].self_attn, init_device_mesh("cpu", (2,)), plan)
    if "fsdp2" in how:
        shard(model)
    copied, copy_to = [], Shard.copy_to

    def count(self, shards):
        copied.append(copy_to(self, shards))
        return copied[-1]

    with mock.patch.object(Shard, "copy_to", count):
        load_weights(model, directory)
    loaded, is_tied = all_tensors(model), model.lm_head.weight is model.model.embed_tokens.weight
    return loaded, is_tied, sum(copied), logits(model) if "tp" not in how else None


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *(("qwen3", how) for how in ("fsdp2", "meta fsdp2", "meta tp", "fp8 fsdp2", "meta fp8 fsdp2")),
        ("moe", "meta fsdp2"),
    ],
)
def test_each_rank_fills_its_own_part(request, kind, how):
    expected = from_pretrained(directory := request.getfixturevalue(kind))
    for loaded, is_tied, copied, outputs in reuse_ranks(2, build_and_load, directory, how):
        assert_same(loaded, all_tensors(expected))
        assert is_tied == (kind == "qwen3")
        assert copied <= expected.num_parameters() * (0.55 if "fsdp2" in how else 0.99)
        if how in ("fsdp2", "meta fsdp2"):
            torch.testing.assert_close(outputs, logits(expected))


def load_sharded_linear(path):
    layer = shard(nn.Linear(600, 601))
    with counted_bytes() as sizes:
        try:
            load_weights(layer, path)
        except CorruptCheckpointError as error:
            return str(error)
    return whole(dict(layer.state_dict())), sum(sizes)


@pytest.mark.parametrize("kind", ["file", "shards", "safetensors at a URL"])
def test_a_rank_reads_only_its_rows(tmp_path, request, kind):
    weights = dict(nn.Linear(600, 601).state_dict())
    if kind in ("file", "shards"):
        path = save({"state_dict": weights}, tmp_path / "a.ckpt", layout=kind)
    else:
        (bucket := request.getfixturevalue("bucket")).write("a.safetensors", safetensors.torch.save(weights))
        path = bucket / "a.safetensors"
    for loaded, size in reuse_ranks(2, load_sharded_linear, path):
        assert_same(loaded, weights)
        # The blocks that a shard directory checksums are larger than this whole weight.
        assert size < weights["weight"].nbytes * (1.1 if kind == "shards" else 0.7)


def test_damage_in_one_ranks_rows_fails_all(tmp_path):
    weights = dict(nn.Linear(600, 601).state_dict())
    flip_bit_in(path := save({"state_dict": weights}, tmp_path / "a.ckpt"), weights["weight"][-1])
    for message in reuse_ranks(2, load_sharded_linear, path):
        assert "is damaged" in message
        assert "partly overwritten" in message


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        self._modules.update(parts)


def test_pretrained_weights_find_their_model_inside_peft_and_a_holder(qwen3):
    with torch.device("meta"):
        holder = Holder(lm=get_peft_model(from_config(qwen3, "meta"), LoraConfig(target_modules=["q_proj"])))
    load_weights(holder, qwen3)
    assert_same(logits(holder.lm), logits(from_pretrained(qwen3)))
    factors = {name: value for name, value in holder.named_parameters() if value.requires_grad}
    assert [bool(value.any()) for value in factors.values()] == [True, False], "A starts at random, and B at zero"


def test_an_adapters_directory_fills_only_the_adapter(qwen3, tmp_path):
    def adapted():
        return get_peft_model(from_pretrained(qwen3), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))

    (trained := adapted()).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(CheckpointError, match=r"it lacks .*embed_tokens"):
        load_weights(model := adapted(), tmp_path)
    load_weights(model, tmp_path, strict=False)
    assert_same(logits(model), logits(trained))


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"trainable_token_indices": [1]}]
)
def test_the_weights_under_an_adapter_that_was_computed_from_them_are_not_replaced(qwen3, options):
    model = get_peft_model(from_config(qwen3), LoraConfig(target_modules=["v_proj"], **options))
    with pytest.raises(CheckpointError, match="Load it before peft wraps the model"):
        load_weights(model, qwen3)


def test_doras_own_base_may_be_loaded_again(qwen3):
    model = get_peft_model(from_pretrained(qwen3), LoraConfig(target_modules=["v_proj"], use_dora=True))
    assert load_weights(model, qwen3) == ([], [], [])


def test_a_quantized_weight_under_dora_takes_its_own_values_again_and_no_others(qwen3):
    def quantized_under_dora(model):
        model = get_peft_model(model, LoraConfig(target_modules=["v_proj"], use_dora=True))
        quantize_(model, Float8WeightOnlyConfig(), filter_fn=lambda _, name: name.endswith("v_proj.base_layer"))
        return model

    assert load_weights(quantized_under_dora(from_pretrained(qwen3)), qwen3) == ([], [], [])
    with pytest.raises(CheckpointError, match="Load it before peft wraps the model"):
        load_weights(quantized_under_dora(from_config(qwen3)), qwen3)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_a_quantized_weight_tells_its_rounding_from_what_pissa_has_taken_out(tmp_path, options):
    base = Holder(layer=nn.Linear(512, 512, bias=False))
    base.layer.weight.data[0] = 0
    safetensors.torch.save_file(dict(base.state_dict()), path := tmp_path / "a.safetensors")
    model = get_peft_model(base, LoraConfig(target_modules=["layer"], r=4, **options))
    quantize_(model, Float8WeightOnlyConfig(), filter_fn=lambda _, name: name.endswith("base_layer"))
    if "use_dora" in options:
        assert load_weights(model, path) == ([], [], [])
        return
    codes = base.layer.base_layer.weight.qdata.clone()
    with pytest.raises(CheckpointError, match="Load it before peft wraps the model"):
        load_weights(model, path)
    assert_same(base.layer.base_layer.weight.qdata, codes)


def test_two_parts_that_fit_are_not_guessed_between(qwen3):
    holder = Holder(student=from_config(qwen3), teacher=from_config(qwen3))
    with pytest.raises(CheckpointError, match=r"several parts of the module, \['student', 'teacher'\]"):
        load_weights(holder, qwen3)


def test_a_checkpoints_part_is_taken_by_its_prefix(tmp_path, layout):
    source = Holder(encoder=nn.Linear(3, 4), head=nn.Linear(4, 2))
    path = save({"state_dict": source.state_dict(), "epoch": 1}, tmp_path / "a.ckpt", layout=layout)
    with pytest.raises(CheckpointError, match=r"Give strip_prefix='encoder\.'"):
        load_weights(encoder := nn.Linear(3, 4), path)
    for prefix in ("encoder", "encoder.", "state_dict.encoder"):
        load_weights(encoder := nn.Linear(3, 4), path, strip_prefix=prefix)
        assert_same(encoder.state_dict(), source.encoder.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias": None}, "it lacks 'bias'"),
        ({"scale": torch.ones(1)}, "the module has no place for 'scale'"),
        ({"bias": torch.ones(5)}, r"'bias' has the shape \[5\] there, and \[4\] in the module"),
        ({"weight": torch.ones(4, 3, dtype=torch.int8)}, "codes mean nothing without their scales"),
        ({"weight": torch.ones(4, 3).to(torch.float8_e4m3fn)}, "codes mean nothing without their scales"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(tmp_path, change, message):
    weights = {
        name: value for name, value in (dict(nn.Linear(3, 4).state_dict()) | change).items() if value is not None
    }
    safetensors.torch.save_file(weights, path := tmp_path / "a.safetensors")
    before = whole(dict((layer := nn.Linear(3, 4)).state_dict()))
    with pytest.raises(CheckpointError, match=message):
        load_weights(layer, path)
    assert_same(dict(layer.state_dict()), before)


def test_a_load_that_is_not_strict_says_what_it_has_left(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(4, 3), "x": torch.ones(1)}, path := tmp_path / "a.safetensors")
    layer = nn.Linear(3, 4, device="meta")
    layer.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with logged(logging.WARNING) as messages:
        assert load_weights(layer, path, strict=False) == (["bias"], ["x"], ["table"])
    assert len(messages) == 1
    assert all(name in messages[0] for name in ("'bias'", "'x'", "'table'"))
    assert layer.weight.eq(1).all()
    assert layer.bias.abs().max() < 1


def test_what_stays_on_the_meta_device_is_an_error(tmp_path):
    safetensors.torch.save_file(dict(nn.Linear(3, 4).state_dict()), path := tmp_path / "a.safetensors")
    layer = nn.Linear(3, 4, device="meta")
    layer.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(CheckpointError, match="nothing sets 'table', on the meta device"):
        load_weights(layer, path)


def test_a_cast_that_overflows_is_an_error(tmp_path):
    safetensors.torch.save_file({"weight": torch.full((4, 3), 1e6)}, path := tmp_path / "a.safetensors")
    with pytest.raises(CheckpointError, match="too large for float16"):
        load_weights(nn.Linear(3, 4, bias=False, dtype=torch.float16), path)


def test_a_quantized_tie_is_filled_only_from_equal_weights(tmp_path):
    model = Holder(a=nn.Linear(32, 32, bias=False), b=nn.Linear(32, 32, bias=False)).bfloat16()
    quantize_(model, Float8WeightOnlyConfig())
    model.b.weight, values, path = model.a.weight, torch.randn(32, 32), tmp_path / "a.safetensors"
    safetensors.torch.save_file({"a.weight": values, "b.weight": values.bfloat16()}, path)
    assert load_weights(model, path) == ([], [], [])
    safetensors.torch.save_file({"a.weight": values, "b.weight": values + 0.01}, path)
    with pytest.raises(CheckpointError, match=r"ties 'a\.weight'"):
        load_weights(model, path)


def test_a_class_that_takes_no_plain_values_is_refused_by_name(tmp_path):
    safetensors.torch.save_file(dict((layer := nn.Linear(32, 32)).state_dict()), path := tmp_path / "a.safetensors")
    quantize_(layer, Int8WeightOnlyConfig())
    with pytest.raises(CheckpointError, match=r"Int8Tensor cannot be set from plain values.*Load before you quantize"):
        load_weights(layer, path)


def test_weights_that_differ_cannot_fill_a_tie(tmp_path):
    model = Holder(a=nn.Linear(3, 3, bias=False), b=nn.Linear(3, 3, bias=False))
    safetensors.torch.save_file(dict(model.state_dict()), path := tmp_path / "a.safetensors")
    model.b.weight = model.a.weight = nn.Parameter(torch.zeros(3, 3))
    with pytest.raises(CheckpointError, match=r"ties 'a\.weight'"):
        load_weights(model, path)
