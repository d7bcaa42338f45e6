"""Let Megatron-Bridge's own loop run on CPU ranks. Importing this module does it, and must come before Bridge.

No function of Bridge's or Megatron's is replaced. Torch merely tells them, and no other caller, that the CPU is a GPU.
"""

import builtins
import contextlib
import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from examples.megatron_on_cpu import for_megatron, install, on_cpu

# These two import Transformer Engine without a guard, for classes that no test uses.
_NEED_TRANSFORMER_ENGINE = (
    "megatron.bridge.peft.lora_layers",
    "megatron.bridge.models.gpt_full_te_layer_autocast_spec",
)


def _import_with_base_classes(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    if name == "transformer_engine.pytorch" and (globals or {}).get("__name__") in _NEED_TRANSFORMER_ENGINE:
        names = SimpleNamespace(ops=SimpleNamespace(Sequential=torch.nn.Sequential), TransformerLayer=torch.nn.Module)
        names.pytorch = names
        return names
    return real(name, globals, locals, fromlist, level)


def _is_asked_by(function):
    return lambda _: sys._getframe(2).f_code.co_name == function


def pretend_to_offload():
    """Makes the CPU-offloading optimizer take the parameters for a GPU's, and so copy them. It cannot be undone."""

    def is_cuda(tensor):
        caller = sys._getframe(1)
        is_copy = caller.f_locals.get("cpu_copy") and tensor is caller.f_locals["param"]
        return caller.f_code.co_name == "_get_sub_optimizer_param_groups" and not is_copy

    torch.Tensor.is_cuda = property(is_cuda)
    for_megatron(torch.Tensor, "pin_memory", lambda _, tensor: tensor)
    for_megatron(torch.cuda, "current_stream", lambda *_: mock.Mock())


os.environ["MAKEFLAGS"] = "--eval=built:"  # Bridge runs make in megatron-core, whose wheel has the library already.
install()
for factory in ("rand", "ones"):
    for_megatron(torch, factory, on_cpu)
for_megatron(torch.cuda, "is_available", _is_asked_by("initialize_megatron"))
for_megatron(torch.cuda, "device_count", _is_asked_by("_set_random_seed"))
for_megatron(torch.cuda, "set_rng_state", lambda _, state, *__: torch.set_rng_state(state))
for_megatron(torch.cuda, "stream", lambda *_: contextlib.nullcontext())
for_megatron(torch.cuda, "memory_stats", lambda *_: {})
for_megatron(torch.nn.Module, "cuda", lambda _, module, *__: module)
with mock.patch("builtins.__import__", _import_with_base_classes):
    importlib.import_module("megatron.bridge.training.pretrain")
for_megatron(torch.cuda, "Stream", lambda *_, **__: torch.cpu.Stream())  # Until here, annotations needed a class.
