"""Puts loaded state in place as it was saved, where torch's `load_state_dict`s would round, refuse or garble it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.adapters import torchao, wrappers
from lightning_ckpt.adapters.capturable import keeping_settings_on_device
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.state.model import LiveModel
from lightning_ckpt.state.names import accepting_compiled_names


@contextmanager
def loading_weights(module: nn.Module) -> Iterator[None]:
    """Makes the module's `load_state_dict` copy quantized weights bit for bit, and accept compiled names."""
    with accepting_compiled_names(module), wrappers.ExactCopies():
        yield
    forget_derived(module)


def forget_derived(module: nn.Module) -> None:
    """Drops whatever the module's tensors have cached from their old values, such as FP8 scales."""
    for tensor in (*module.parameters(), *module.buffers()):
        adapters.after_load(tensor)


@contextmanager
def loading_optimizers(model: LiveModel, weights: Mapping[str, Any]) -> Iterator[None]:
    """Undoes the casts that the optimizers' `load_state_dict` makes within this context.

    Torch casts optimizer state to its parameter's dtype. That cast is kept only if the parameter's dtype differs from
    its dtype in the saved `weights`.
    """
    saved_dtypes = {plain_name(name): getattr(value, "dtype", None) for name, value in weights.items()}
    recast = {
        id(parameter)
        for name, parameter in model.module.named_parameters()
        if saved_dtypes.get(plain_name(name), parameter.dtype) != parameter.dtype
    }
    given: dict[Optimizer, dict[str, Any]] = {}
    with keeping_settings_on_device(model.optimizers), ExitStack() as hooks:
        for optimizer in model.optimizers:
            # A facade that skips `Optimizer.__init__` takes no hooks.
            takes_hooks = hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")
            if type(optimizer).load_state_dict is Optimizer.load_state_dict and takes_hooks:
                hooks.enter_context(optimizer.register_load_state_dict_pre_hook(given.__setitem__))
        yield
    for optimizer, state in given.items():
        keys = (key for group in state["param_groups"] for key in group["params"])
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        for key, parameter in zip(keys, parameters, strict=True):
            fields = optimizer.state.get(parameter)
            if isinstance(fields, dict):
                if id(parameter) not in recast:
                    fields.update(_as_saved(state["state"].get(key), fields))
                _make_low_bit(optimizer, parameter, fields)


def _as_saved(saved: Any, cast: Any) -> Any:
    """Returns the value that torch has cast, with the dtypes that were saved."""
    if isinstance(saved, torch.Tensor) and isinstance(cast, torch.Tensor):
        return cast if saved.dtype == cast.dtype else saved.to(cast.device, copy=True)
    if isinstance(saved, dict) and isinstance(cast, dict):
        return {key: value if key == "step" else _as_saved(saved.get(key), value) for key, value in cast.items()}
    if type(saved) in (list, tuple) and type(cast) is type(saved) and len(saved) == len(cast):
        return type(saved)(map(_as_saved, saved, cast))
    return saved if isinstance(saved, str) else cast  # Torch treats a string as an iterable, and garbles it.


def _make_low_bit(optimizer: Optimizer, parameter: torch.Tensor, state: dict[str, Any]) -> None:
    """Quantizes plain state for torchao's optimizers, which never look at their state's class again."""
    for field, value in state.items():
        if (fresh := torchao.fresh_state(optimizer, parameter, field)) is not None:
            wrappers.copy_exactly(fresh, value)
            state[field] = fresh
