"""State under FSDP1, whose strategies never call a CheckpointIO by themselves."""

import copy
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import fsdp
from lightning_utilities.core.apply_func import apply_to_collection
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ckpt import adapters
from lightning_ckpt.plugin import in_place, named_optimizers
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.trainee import Trainee
from lightning_ckpt.shard import Shape


def gathers(strategy: Any) -> bool:
    return bool(strategy._state_dict_type != "sharded")


def _collecting(trainee: Trainee, gather: bool = False) -> AbstractContextManager[Any]:
    contexts: Any = fsdp
    context: AbstractContextManager[Any] = (
        contexts._get_full_state_dict_context(trainee.wrapped, world_size=trainee.strategy.world_size)
        if gather
        else contexts._get_sharded_state_dict_context(trainee.wrapped)
    )
    return context


def collect_weights(trainee: Trainee, gather: bool) -> dict[str, Any]:
    with _collecting(trainee, gather):
        return trainee.wrapped.state_dict()


def collect_optimizer(trainee: Trainee, optimizer: Optimizer, gather: bool) -> dict[str, Any]:
    """By name. Lightning goes on to number a gathered state in the module's order, which other strategies misread."""
    with _collecting(trainee, gather):
        return FullyShardedDataParallel.optim_state_dict(trainee.wrapped, named_optimizers.unwrapped(optimizer))


class Live(in_place.Live):
    """Loads go by shards even where saves gather, so that no rank holds the whole model."""

    def __init__(self, trainee: Trainee) -> None:
        super().__init__(trainee, collect_weights(trainee, gather=False))

    @override
    def parameter(self, optimizer: int, owner: str | int, shape: Shape) -> torch.Tensor | None:
        return self.template(owner, shape) if isinstance(owner, str) else None

    @override
    def load_weights(self, weights: dict[str, Any], strict: bool) -> None:
        with _collecting(self.trainee):
            self.trainee.wrapped.load_state_dict(weights, strict=strict)

    @override
    def load_optimizers(self, states: list[dict[str, Any]], strict: bool) -> None:
        for optimizer, state in zip(self.trainee.optimizers, states, strict=False):
            named_optimizers.name_parameters(state, list(named_optimizers.parameters_of(self.trainee, optimizer)))
            with _collecting(self.trainee):
                flat = FullyShardedDataParallel.optim_state_dict_to_load(self.trainee.wrapped, optimizer, state)
            optimizer.load_state_dict(apply_to_collection(flat, torch.Tensor, _off_the_file))


def _off_the_file(tensor: torch.Tensor) -> torch.Tensor:
    """Only a mapped storage cannot be resized."""
    return tensor if adapters.is_distributed(tensor) or tensor.untyped_storage().resizable() else copy.deepcopy(tensor)


def _optimizer_state(trainer: Trainer, io: SafeCheckpointIO, optimizer: Optimizer) -> dict[str, Any]:
    return collect_optimizer(Trainee.of(trainer, io), optimizer, gathers(trainer.strategy))


REPLACEMENTS = {**in_place.replacements(Live), "optimizer_state": _optimizer_state}
