"""Tells whether the sharded state dicts of Megatron's models have changed, at a fraction of the cost of building them.

Megatron's `sharded_state_dict` methods depend only on the modules, their tensors, the config and the parallel layout.
Code from anywhere else may depend on anything, so a model with such code has its sharded state dict built at every
save.

This code runs over thousands of modules while training waits for a save, so it uses `map` in place of Python loops. It
is rank-local and runs in the caller's thread.
"""

import itertools
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lightning_ckpt import adapters
from lightning_ckpt.adapters.megatron import rng
from lightning_ckpt.adapters.megatron.model import Model

_DESCRIBING_METHODS = ("sharded_state_dict", "state_dict", "_save_to_state_dict")
_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")
_KNOWN_CODE = ("megatron.core.", "torch.", "transformer_engine.")
_SETTING_TYPES = frozenset((bool, int, str, type(None)))
_VALUES = operator.methodcaller("values")
_chained = itertools.chain.from_iterable


class Structure:
    """The modules and tensors that some models consist of at this moment. Each save makes a new instance.

    Attributes:
        tensors: The models' parameters and persistent buffers, without repeats.
        custom_code: The result of `custom_code_in` for the models' modules.
        signature: A value that stays equal as long as each tensor keeps its place in the global tensors. It is None if
            there is custom code. It refers to no tensor, and to modules only weakly.
    """

    def __init__(self, models: Sequence[Model]) -> None:
        self._modules = modules = _all_modules([model.module for model in models])
        attributes = list(map(vars, modules))
        children, parameters, buffers = (_column(attributes, name) for name in ("_modules", "_parameters", "_buffers"))
        self._tensor_names = [*_chained(parameters), *_chained(buffers)]
        tensors = list(_chained(map(_VALUES, parameters)))
        for module in itertools.compress(modules, buffers):
            unsaved = module._non_persistent_buffers_set
            tensors += [buffer for name, buffer in module._buffers.items() if name not in unsaved]
        self.tensors: list[torch.Tensor] = list({id(t): t for t in tensors if t is not None}.values())
        self.custom_code = custom_code_in(modules)
        self.signature: object = None
        if self.custom_code is None:
            configs = list(map(operator.methodcaller("get", "config"), attributes))
            self.signature = (
                [model.prefix for model in models],
                rng.parallel_layout(),
                list(map(_settings_of, dict(zip(map(id, configs), configs, strict=True)).values())),
                list(map(weakref.ref, modules)),
                list(map(type, modules)),
                list(map(operator.methodcaller("get", "layer_number"), attributes)),
                [(list(map(len, named)), list(_chained(named))) for named in (children, parameters, buffers)],
                list(map(id, tensors)),
                list(map(operator.attrgetter("shape"), self.tensors)),
            )

    def signature_with_extra_state(self) -> object:
        """Returns a signature that also covers each module's `_extra_state`, or None if that cannot be compared."""
        # Megatron pickles any tensor whose name ends like this, so its shard is a copy that would go stale.
        if self.signature is None or any(name.endswith("_extra_state") for name in self._tensor_names):
            return None
        classes: set[type[nn.Module]] = set(map(type, self._modules))
        with_extra_state = {cls for cls in classes if cls.get_extra_state is not nn.Module.get_extra_state}
        values = [module.get_extra_state() for module in self._modules if type(module) in with_extra_state]
        for position, value in enumerate(values):
            if value is None:
                continue
            # Transformer Engine's extra state is a tensor of bytes on the CPU, which is empty without FP8.
            if not (adapters.is_plain(value) and value.is_cpu and value.dtype == torch.uint8):
                return None
            values[position] = (value.shape, value.numpy().tobytes() if value.numel() else b"")
        return self.signature, values


def custom_code_in(modules: Sequence[nn.Module]) -> str | None:
    """Returns the name of a custom method or hook that affects these modules' state dicts, or None if there is none.

    Any state dict hook counts as custom, and so does a method that has been set on an instance. A class's method counts
    unless it comes from torch, Megatron-Core or Transformer Engine.
    """
    for cls in dict.fromkeys(map(type, modules)):
        for name in _DESCRIBING_METHODS:
            if hasattr(cls, name) and not _is_known(getattr(cls, name)):
                return f"{cls.__name__}.{name}"
    attributes = list(map(vars, modules))
    for name in (*_HOOKS, *_DESCRIBING_METHODS):
        for module in itertools.compress(modules, map(dict.get, attributes, itertools.repeat(name))):
            owner = type(module).__name__
            return f"a state dict hook of {owner}" if name in _HOOKS else f"{owner}.{name}"
    return None


def _all_modules(roots: list[Any]) -> list[Any]:
    """Returns the roots and all their submodules, level by level. `Module.modules` would double `Structure`'s cost."""
    modules, level = [], roots
    while level:
        modules += level
        children = _chained(map(_VALUES, map(operator.attrgetter("_modules"), level)))
        level = [child for child in children if child is not None]
    return modules


def _column(attributes: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    return list(map(operator.itemgetter(name), attributes))


def _is_known(function: Any) -> bool:
    """Returns whether a function comes from torch, Megatron-Core or Transformer Engine."""
    # `functools.wraps` copies `__module__` from the wrapped function, so the wrapper's globals are checked too.
    origins = getattr(function, "__module__", None), getattr(function, "__globals__", {}).get("__name__")
    return all(str(origin).startswith(_KNOWN_CODE) for origin in origins)


def _settings_of(config: object) -> dict[str, object]:
    """Returns a config's flags, sizes and strings. The rest may be the program's functions, which must not be kept."""
    return {name: value for name, value in getattr(config, "__dict__", {}).items() if type(value) in _SETTING_TYPES}
