"""Put loaded state in place as it was saved, where torch's `load_state_dict`s would round, refuse or garble it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.adapters import torchao, wrappers
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.plugin.names import accepting_compiled_names
from lightning_ckpt.plugin.trainee import Trainee


@contextmanager
def loading_weights(module: nn.Module) -> Iterator[None]:
    with accepting_compiled_names(module), wrappers.ExactCopies():
        yield
    forget_derived(module)


def forget_derived(module: nn.Module) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        adapters.after_load(tensor)


@contextmanager
def loading_optimizers(trainee: Trainee, weights: Mapping[str, Any]) -> Iterator[None]:
    """Torch casts state to its parameter's dtype. That stands only where the parameter's own dtype has changed."""
    saved = {plain_name(name): getattr(value, "dtype", None) for name, value in weights.items()}
    named = trainee.module.named_parameters()
    recast = {id(value) for name, value in named if saved.get(plain_name(name), value.dtype) != value.dtype}
    given: dict[Optimizer, dict[str, Any]] = {}
    hooks = [
        optimizer.register_load_state_dict_pre_hook(given.__setitem__)
        for optimizer in trainee.optimizers
        if type(optimizer).load_state_dict is Optimizer.load_state_dict and hasattr(optimizer, _HOOKS)
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
    for optimizer, state in given.items():
        keys = (key for group in state["param_groups"] for key in group["params"])
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        for key, parameter in zip(keys, parameters, strict=True):
            own = optimizer.state.get(parameter)
            if isinstance(own, dict):
                if id(parameter) not in recast:
                    own.update(_as_saved(state["state"].get(key), own))
                _make_low_bit(optimizer, parameter, own)


_HOOKS = "_optimizer_load_state_dict_pre_hooks"  # which a facade that skips Optimizer.__init__ lacks


def _as_saved(saved: Any, cast: Any) -> Any:
    if isinstance(saved, torch.Tensor) and isinstance(cast, torch.Tensor):
        return cast if saved.dtype == cast.dtype else saved.to(cast.device, copy=True)
    if isinstance(saved, dict) and isinstance(cast, dict):
        return {key: value if key == "step" else _as_saved(saved.get(key), value) for key, value in cast.items()}
    if type(saved) in (list, tuple) and type(cast) is type(saved) and len(saved) == len(cast):
        return type(saved)(map(_as_saved, saved, cast))
    return saved if isinstance(saved, str) else cast  # torch takes a string for an iterable, and garbles it


def _make_low_bit(optimizer: Optimizer, parameter: torch.Tensor, state: dict[str, Any]) -> None:
    """torchao's optimizers never look at their state's class again, so plain values would stay plain."""
    for field, value in state.items():
        if (fresh := torchao.fresh_state(optimizer, parameter, field)) is not None:
            wrappers.copy_exactly(fresh, value)
            state[field] = fresh
