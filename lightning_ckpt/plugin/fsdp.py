"""Restore state under FSDPStrategy, which never calls a CheckpointIO by itself. It does its own collecting."""

import copy
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from lightning.fabric.strategies.fsdp import _get_sharded_state_dict_context
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy, fsdp
from lightning_utilities.core.apply_func import apply_to_collection
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ckpt import adapters
from lightning_ckpt.plugin import in_place, named_optimizers
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.shard import Shape


def saved_parameters(strategy: FSDPStrategy) -> dict[str, Any]:
    return strategy.lightning_module_state_dict() if strategy._state_dict_type == "sharded" else {}


class _Live(in_place.Live):
    """Loads go by shards even where saves gather, so that no rank holds the whole model."""

    def __init__(self, trainer: Trainer) -> None:
        assert trainer.strategy.model is not None
        self._model = trainer.strategy.model
        with self._by_shards():
            super().__init__(trainer, self._model.state_dict())

    def _by_shards(self) -> AbstractContextManager[None]:
        return cast(AbstractContextManager[None], _get_sharded_state_dict_context(self._model))

    @override
    def parameter(self, optimizer: int, owner: str | int, shape: Shape) -> torch.Tensor | None:
        return self.template(owner, shape) if isinstance(owner, str) else None

    @override
    def load_weights(self, weights: dict[str, Any], strict: bool) -> None:
        with self._by_shards():
            self._model.load_state_dict(weights, strict=strict)

    @override
    def load_optimizers(self, states: list[dict[str, Any]], strict: bool) -> None:
        for optimizer, state in zip(self.trainer.optimizers, states, strict=False):
            named_optimizers.name_parameters(state, list(named_optimizers.parameters_of(self.trainer, optimizer)))
            with self._by_shards():
                flat = FullyShardedDataParallel.optim_state_dict_to_load(self._model, optimizer, state)
            optimizer.load_state_dict(apply_to_collection(flat, torch.Tensor, _off_the_file))


def _off_the_file(tensor: torch.Tensor) -> torch.Tensor:
    """Only a mapped storage cannot be resized."""
    return tensor if adapters.is_distributed(tensor) or tensor.untyped_storage().resizable() else copy.deepcopy(tensor)


def _optimizer_state(trainer: Trainer, io: SafeCheckpointIO, optimizer: Optimizer) -> dict[str, Any]:
    """By name. Lightning goes on to number a gathered state in the module's order, which other strategies misread."""
    strategy: Any = trainer.strategy
    if strategy._state_dict_type == "sharded":
        return FSDPStrategy.optimizer_state(strategy, optimizer)
    gathering: Any = fsdp._get_full_state_dict_context(strategy.model, world_size=strategy.world_size)
    with gathering:
        return FullyShardedDataParallel.optim_state_dict(strategy.model, optimizer)


REPLACEMENTS = {**in_place.replacements(_Live), "optimizer_state": _optimizer_state}
