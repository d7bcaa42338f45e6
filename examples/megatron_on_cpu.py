"""Lets megatron-core run on CPU ranks. Call `install()` before importing Megatron.

`install` replaces no function of Megatron's. It patches torch to tell Megatron and NeMo, and no other caller, that the
CPU is a GPU.
"""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable
from unittest.mock import Mock

import torch


def for_megatron(owner: object, name: str, substitute: Callable) -> None:
    """Patches `owner.name` so that calls from Megatron and NeMo go to `substitute(the real function, ...)`."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def dispatch(*args, **kwargs):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return substitute(real, *args, **kwargs) if caller.startswith(("megatron.", "nemo.")) else real(*args, **kwargs)

    setattr(owner, name, dispatch)


def on_cpu(real: Callable, *args, **kwargs):
    """Calls a tensor factory, with the CPU in place of any CUDA device."""
    if str(kwargs.get("device")).startswith("cuda"):
        kwargs["device"] = "cpu"
    return real(*args, **kwargs)


def cuda_type_name(real: Callable, *args, **kwargs):
    """Calls `Tensor.type`, and reports a type's name as that of the CUDA type."""
    result = real(*args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


@functools.cache
def install() -> None:
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # Megatron's fused functions would be compiled otherwise.
    for_megatron(torch.cuda, "current_device", lambda _: torch.device("cpu"))
    for_megatron(torch.cuda, "current_stream", lambda *_: torch.cpu.current_stream())
    for_megatron(torch.cuda, "synchronize", lambda *_: None)
    for_megatron(torch.cuda, "is_current_stream_capturing", lambda _: False)
    for_megatron(torch.Tensor, "cuda", lambda _, tensor, *args, **kwargs: tensor)
    for_megatron(torch.Tensor, "type", cuda_type_name)
    for name in ("tensor", "zeros", "empty"):
        for_megatron(torch, name, on_cpu)
    lend_the_cpus_generator()


class OnlyTheCpusGenerator(tuple):
    """Stands in for `torch.cuda.default_generators`, and gives the CPU's generator for every device."""

    def __getitem__(self, _device: object) -> torch.Generator:
        return torch.default_generator


def lend_the_cpus_generator() -> None:
    """Makes Megatron's RNG tracker swap the CPU generator's states, so that dropout really draws from its streams."""
    for module in (torch.cuda, torch.cuda.random):
        for_megatron(module, "get_rng_state", lambda *_, **__: torch.get_rng_state())
    for_megatron(torch.cuda, "manual_seed", lambda _, seed: torch.default_generator.manual_seed(seed))
    for_megatron(torch.cuda, "_lazy_call", lambda _, call, **__: call())
    torch.cuda.default_generators = OnlyTheCpusGenerator()
    tracker_log = logging.getLogger("megatron.core.tensor_parallel.random")
    tracker_log.addFilter(lambda record: "CPU RNG state changed" not in record.getMessage())


@functools.cache
def pretend_to_offload() -> None:
    """Makes the CPU-offloading optimizer believe that the weights are on a GPU.

    Unlike `install`, this replaces a function of Megatron's: the check of Transformer Engine's version.
    """
    from megatron.core.optimizer import optimizer_config

    def is_cuda(tensor: torch.Tensor) -> bool:
        caller = sys._getframe(1)
        if caller.f_code.co_name not in ("_get_sub_optimizer_param_groups", "<listcomp>"):
            return False
        return not (caller.f_locals.get("cpu_copy") and tensor is caller.f_locals["param"])

    optimizer_config.is_te_min_version = lambda _: False  # 0.16 raises instead, without Transformer Engine
    torch.Tensor.is_cuda = property(is_cuda)
    for_megatron(torch.Tensor, "pin_memory", lambda _, tensor: tensor)
    for_megatron(torch.cuda, "current_stream", lambda *_: Mock())
    for_megatron(torch.cuda, "stream", lambda *_: contextlib.nullcontext())
