"""The set-ups of the reports that this project began with, small. What stands in for a CUDA kernel says so."""

import copy
import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

from examples.megatron_gpt import GPT, LENGTH
from examples.megatron_on_cpu import for_megatron
from tests.support import transformer_engine

# isort: split
import megatron.core.optimizer as megatron_optimizer
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_config import TransformerConfig


class AttentionWithinARank(DotProductAttention):
    """Stands in for Transformer Engine's, which alone attends across context-parallel ranks. Neither has weights."""

    def __init__(self, config, *args, **kwargs):
        config = copy.copy(config)
        config.context_parallel_size = 1
        super().__init__(config, *args, **kwargs)


class ContextParallel(GPT):
    """Each rank of a context-parallel group gets its own part of every sequence."""

    def layer_spec(self):
        spec = super().layer_spec()
        spec.submodules.self_attention.submodules.core_attention = AttentionWithinARank
        return spec

    def forward_step(self, microbatches, chunk):
        rows, length = next(microbatches), LENGTH // self.hparams.context_parallel
        positions = torch.arange(length, device=self.device) + length * parallel_state.get_context_parallel_rank()
        tokens, labels = rows[:, positions], rows[:, positions + 1]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=self.device).triu(1)
        losses = chunk(tokens, positions.expand_as(tokens), mask, labels=labels)
        return losses, lambda losses: (losses.mean(), losses.mean().item())


class SharedExpert(GPT):
    def transformer_options(self):
        return {**super().transformer_options(), "moe_shared_expert_intermediate_size": 48, "moe_router_topk": 2}


class GroupedExperts(SharedExpert):
    """Each rank's experts share two parameters, which the checkpoint holds transposed. A loop is the grouped GEMM."""

    patches_its_process = True

    def transformer_options(self):
        return {**super().transformer_options(), "moe_grouped_gemm": True}

    def layer_spec(self):
        def grouped_product(rows, weights, counts, trans_b):
            return torch.cat([own @ weight for own, weight in zip(rows.split(counts.tolist()), weights, strict=True)])

        kernels = importlib.import_module("megatron.core.transformer.moe.grouped_gemm_util")
        kernels.grouped_gemm, kernels.ops = mock.sentinel.installed, SimpleNamespace(gmm=grouped_product)
        return get_gpt_layer_local_spec(num_experts=self.hparams.experts, moe_grouped_gemm=True)


class GatedDeltaNet(GPT):
    """Qwen3-Next's linear attention, with Megatron's own torch version of the rule. Torch's L2 norm stands in."""

    patches_its_process = True

    def transformer_options(self):
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_conv_kernel_dim": 4}
        in_torch = {"deterministic_mode": True}
        if hasattr(TransformerConfig, "gdn_kernel_backend"):  # Later releases ask for it by name.
            in_torch["gdn_kernel_backend"] = "torch"
        return {**super().transformer_options(), **heads, **sizes, **in_torch, "num_layers": 2}

    def layer_spec(self):
        layers = importlib.import_module("megatron.core.ssm.gated_delta_net")
        for module in [module for name, module in sys.modules.items() if name.startswith(layers.__name__)]:
            module.HAVE_FLA, module.l2norm = True, lambda values, *_, **__: F.normalize(values, dim=-1)
        parts = {"in_proj": ColumnParallelLinear, "out_norm": WrappedTorchNorm, "out_proj": RowParallelLinear}
        spec = super().layer_spec()
        submodules = layers.GatedDeltaNetSubmodules(**parts)
        spec.submodules.self_attention = ModuleSpec(layers.GatedDeltaNet, submodules=submodules)
        return spec


class TwoOptimizerInstances(GPT):
    """Each half of the data-parallel ranks holds the whole optimizer state."""

    patches_its_process = True

    def ddp_options(self):
        return {**super().ddp_options(), "num_distributed_optimizer_instances": 2}

    def setup(self, stage):
        for name in ("Stream", "stream", "default_stream", "current_stream"):
            for_megatron(torch.cuda, name, lambda *_, **__: mock.MagicMock())


def adam_in_torch(kernel, _flag, lists, lr, beta1, beta2, eps, step, _mode, _corrects_bias, weight_decay):
    """Stands in for FusedAdam's kernels. An int16 master is the lower half of a float32 whose upper is the weight."""
    for gradient, weight, average, square, *master in zip(*lists, strict=True):
        values = master[0] if master else weight
        if values.dtype == torch.int16:
            values = torch.stack([values, weight.view(torch.int16)], dim=-1).view(torch.float32).squeeze(-1)
        average.copy_(average.float().lerp(gradient.float(), 1 - beta1))
        square.copy_(square.float().lerp(gradient.float().square(), 1 - beta2))
        change = average.float() / (1 - beta1**step) / ((square.float() / (1 - beta2**step)).sqrt() + eps)
        values = values - lr * (change + weight_decay * values)
        if master and master[0].dtype == torch.int16:
            lower, upper = values.view(torch.int16).view(-1, 2).unbind(1)
            master[0].copy_(lower)
            weight.view(torch.int16).copy_(upper)
        else:
            for target in (weight, *master):
                target.copy_(values)


class FusedAdam(GPT):
    """Megatron builds Transformer Engine's real FusedAdam, which holds, saves and loads the state."""

    patches_its_process = True

    def configure_optimizers(self):
        transformer_engine.load()
        module = importlib.import_module("transformer_engine.pytorch.optimizers.fused_adam")
        module.multi_tensor_applier = adam_in_torch
        sys.modules["transformer_engine.pytorch.optimizers"].FusedAdam = module.FusedAdam
        # These are the names that Megatron would have set on import, had the library been there.
        found = {"Adam": module.FusedAdam, "is_te_min_version": lambda *_: True, "USING_PYTORCH_OPTIMIZER": False}
        found |= {"HAVE_APEX_OR_TE": True, "USING_TE_OPTIMIZER": True}
        for user in (megatron_optimizer, megatron_optimizer.distrib_optimizer, megatron_optimizer.optimizer_config):
            vars(user).update(found)
        real = torch.tensor
        with mock.patch("torch.tensor", lambda *args, device=None, **kwargs: real(*args, **kwargs)):
            optimizer = super().configure_optimizers()  # FusedAdam makes a flag on the GPU.
        assert {type(link.optimizer) for link in self.optimizer.chained_optimizers} == {module.FusedAdam}
        return optimizer


class WithRemainders(FusedAdam):
    def optimizer_options(self):
        return {**super().optimizer_options(), "use_precision_aware_optimizer": True, "store_param_remainders": True}


class WithBfloat16Moments(FusedAdam):
    def optimizer_options(self):
        moments = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
        precision = {"use_precision_aware_optimizer": True, "store_param_remainders": False, **moments}
        return {**super().optimizer_options(), **precision}
