"""Transformer Engine's FP8 weights inside Megatron's shards."""

from pathlib import Path

import lightning as L
import pytest
import torch

import lightning_ckpt
from examples.megatron_gpt import GPT
from tests.megatron.support import failures, fit
from tests.megatron.test_resume import NotDistributed
from tests.support.compare import assert_same
from tests.support.transformer_engine import OLDER, load, make, needs_older, needs_transformer_engine
from tests.support.wrapped import insides

KEY = "chunks.decoder.layers.mlp.linear_fc1.weight"  # SwiGLU's, which a factory cuts in two


class QuantizedBase(GPT):
    kind = "Float8Tensor"
    patches_its_process = True

    def build_chunk(self, config, stage):
        chunk = super().build_chunk(config, stage)
        for layer in chunk.decoder.layers:
            linear, seed = layer.mlp.linear_fc1, 100 * self.hparams.seed + 10 * layer.layer_number + self.global_rank
            linear.weight = torch.nn.Parameter(make(self.kind, tuple(linear.weight.shape), seed), requires_grad=False)
        return chunk


class Blockwise(QuantizedBase):
    kind = "Float8BlockwiseQTensor"


class AsMegatronPinsIt(QuantizedBase):
    def configure_model(self):
        load(OLDER)
        super().configure_model()


class Keeps(L.Callback):
    def on_train_start(self, trainer, module):
        weights = [layer.mlp.linear_fc1.weight for layer in module.chunks[0].module.decoder.layers]
        seen = insides(weights), torch.stack([weight.dequantize(dtype=torch.float32) for weight in weights])
        torch.save(seen, Path(trainer.default_root_dir) / f"{trainer.global_step}-{trainer.global_rank}.pt")


@pytest.mark.sampled(at_least=1)
@needs_transformer_engine
@pytest.mark.parametrize("module", [QuantizedBase, Blockwise, pytest.param(AsMegatronPinsIt, marks=needs_older)])
def test_they_are_stored_unrounded_resume_bit_for_bit_and_load_into_plain_weights(tmp_path, module):
    options = {"module": module, "tensor_parallel": 2, "callbacks": [Keeps()], "compare": False}
    reference = fit(2, tmp_path, 5, **options)
    assert fit(2, tmp_path, 5, resume=tmp_path / "3.ckpt", **options).losses == reference.losses[3:]
    saved, resumed = ([torch.load(tmp_path / f"{step}-{rank}.pt") for rank in range(2)] for step in (0, 3))
    assert_same(resumed, saved)
    values = torch.cat([rank[1].chunk(2, dim=1)[half] for half in range(2) for rank in saved], dim=1)
    assert_same(lightning_ckpt.load(tmp_path / "3.ckpt")["state_dict"][KEY], values)
    plain = fit(1, tmp_path, 4, resume=tmp_path / "3.ckpt", strict=False, module=Unquantized, compare=False)
    assert plain.first_global_step == 3


class Unquantized(GPT):
    def on_train_start(self):
        values = lightning_ckpt.load(self.trainer.ckpt_path)["state_dict"][KEY]
        assert_same(self.chunks[0].module.decoder.layers[2].mlp.linear_fc1.weight.data, values[2].bfloat16())


class SingleGroupedWeight(NotDistributed):
    """Its output layer describes its weight as TEGroupedLinear does, which needs CUDA: by one view for each expert."""

    def build_chunk(self, config, stage):
        chunk = super().build_chunk(config, stage)
        layer, describe = chunk.output_layer, chunk.output_layer.sharded_state_dict

        def sharded_state_dict(prefix, *args, **kwargs):
            state = describe(prefix, *args, **kwargs)
            state[f"{prefix}weight"].data = layer.weight[:]
            return state

        layer.sharded_state_dict, layer.single_grouped_weight = sharded_state_dict, True
        return chunk


@pytest.mark.slow
def test_a_single_grouped_weight_is_refused_by_name_with_the_option_to_change(tmp_path):
    (error,) = failures(1, tmp_path, 1, module=SingleGroupedWeight, compare=False)
    assert "'chunks.output_layer.weight', which holds several experts" in str(error)
    assert "Set moe_single_grouped_weight=False" in str(error)
