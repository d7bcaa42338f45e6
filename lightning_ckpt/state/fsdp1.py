"""The backend for `FullyShardedDataParallel`."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ckpt import adapters
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.shard import Shape
from lightning_ckpt.state import named_optimizers
from lightning_ckpt.state.backend import StateDict
from lightning_ckpt.state.model import LiveModel, Source
from lightning_ckpt.state.sharded import ShardedBackend


class StateDictType(Protocol):
    """Chooses FSDP's state dict type, with the settings that the caller's framework would use."""

    def __call__(self, model: LiveModel, *, gather: bool) -> AbstractContextManager[Any]:
        """Returns a context within which the model's state dicts are whole on rank 0, or else sharded."""


class FSDP1Backend(ShardedBackend):
    """Uses FSDP's state dicts, because its live parameters are flat shards that do not know their original shapes."""

    _holds_plain_shards = True

    def __init__(self, model: LiveModel, engine: Engine, *, gathers: bool, state_dict_type: StateDictType) -> None:
        super().__init__(model, engine, gathers=gathers)
        self._state_dict_type = state_dict_type

    @override
    def collect_weights(self, default: Callable[[], StateDict]) -> StateDict:
        with self._state_dict_type(self.model, gather=self.gathers):
            return self.model.wrapped.state_dict()

    @override
    def collect_optimizer(
        self, optimizer: Optimizer, default: Callable[[], StateDict], coordinator: Coordinator
    ) -> StateDict:
        # The state stays keyed by name. Lightning would number it in the module's order, which other strategies
        # misread.
        with self._state_dict_type(self.model, gather=self.gathers):
            return FullyShardedDataParallel.optim_state_dict(self.model.wrapped, optimizer)

    @override
    def ungathered_weights(self) -> StateDict | None:
        if not self.gathers:
            return None
        # FSDP's sharded state dict would gather every parameter once more, so this takes only what FSDP leaves whole.
        whole: StateDict = {}
        ignored = {
            id(value)
            for unit in FullyShardedDataParallel.fsdp_modules(self.model.wrapped)
            for value in unit._ignored_params
        }
        for path, module in self.model.module.named_modules(remove_duplicate=False):
            for name, value in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                is_buffer = not isinstance(value, torch.nn.Parameter) and name in module._buffers
                if id(value) in ignored or (is_buffer and name not in module._non_persistent_buffers_set):
                    whole[plain_name(f"{path}.{name}".removeprefix("."))] = value.detach()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                whole[plain_name(f"{path}._extra_state".removeprefix("."))] = module.get_extra_state()
        return whole

    @override
    def sample_weights(self) -> StateDict:
        return {} if self.gathers else self.live_weights()

    @override
    def replicated_addresses(self) -> set[int]:
        return set()

    @override
    def optimizer_template(self, optimizer: int, parameter: str | int, shape: Shape) -> torch.Tensor | None:
        name = self._parameter_names[optimizer].get(parameter, parameter)
        return self.weight_template(name, shape) if isinstance(name, str) else None

    @cached_property
    def _parameter_names(self) -> list[dict[str | int, str | int]]:
        """The names of each optimizer's parameters, by their positions."""
        module = self.model.module
        return [dict(enumerate(named_optimizers.parameters_of(module, each))) for each in self.model.optimizers]

    @override
    def live_weights(self) -> StateDict:
        with self._state_dict_type(self.model, gather=False):
            return self.model.wrapped.state_dict()

    @override
    def _load_sharded_weights(self, weights: StateDict, strict: bool) -> None:
        with self._state_dict_type(self.model, gather=False):
            self.model.wrapped.load_state_dict(weights, strict=strict)

    @override
    def _load_sharded_optimizers(self, saved: Sequence[StateDict], source: Source) -> None:
        for optimizer, state in zip(self.model.optimizers, saved, strict=False):
            named_optimizers.name_parameters(state, list(named_optimizers.parameters_of(self.model.module, optimizer)))
            with self._state_dict_type(self.model, gather=False):
                flat = FullyShardedDataParallel.optim_state_dict_to_load(self.model.wrapped, optimizer, state)
            optimizer.load_state_dict(apply_to_collection(flat, torch.Tensor, _copy_if_mapped))


def _copy_if_mapped(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor that is memory-mapped from the checkpoint. Only a mapped storage cannot be resized."""
    return tensor if adapters.is_distributed(tensor) or tensor.untyped_storage().resizable() else copy.deepcopy(tensor)
