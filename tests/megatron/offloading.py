"""Megatron's precision-aware, CPU-offloading optimizer, with the CPU playing the GPU too."""

import contextlib
import functools
import sys
from unittest.mock import Mock

import torch

from examples.megatron_gpt import GPT
from examples.megatron_on_cpu import for_megatron

# isort: split
from megatron.core.optimizer import optimizer_config


@functools.cache
def pretend_to_offload():
    def is_cuda(tensor):
        caller = sys._getframe(1)
        if caller.f_code.co_name not in ("_get_sub_optimizer_param_groups", "<listcomp>"):
            return False
        return not (caller.f_locals.get("cpu_copy") and tensor is caller.f_locals["param"])

    optimizer_config.is_te_min_version = lambda _: False  # 0.16 raises instead, without Transformer Engine
    torch.Tensor.is_cuda = property(is_cuda)
    for_megatron(torch.Tensor, "pin_memory", lambda _, tensor: tensor)
    for_megatron(torch.cuda, "current_stream", lambda *_: Mock())
    for_megatron(torch.cuda, "stream", lambda *_: contextlib.nullcontext())


class Offloaded(GPT):
    patches_its_process = True

    def optimizer_options(self):
        pretend_to_offload()
        return {
            **super().optimizer_options(),
            "use_precision_aware_optimizer": True,
            "optimizer_cpu_offload": True,
            "optimizer_offload_fraction": 1.0,
            "overlap_cpu_optimizer_d2h_h2d": False,
            "pin_cpu_grads": False,
            "store_param_remainders": False,
        }
