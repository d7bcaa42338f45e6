"""Collect and restore state under ModelParallelStrategy, which never calls a CheckpointIO by itself."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ckpt import adapters
from lightning_ckpt.plugin import in_place, named_optimizers
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.trainee import Trainee
from lightning_ckpt.shard import Shape


def gathers(strategy: Strategy) -> bool:
    """Whether the user asked Lightning to gather whole tensors on rank 0."""
    return is_a(strategy, ModelParallelStrategy) and not strategy._save_distributed_checkpoint


def replacements(strategy: ModelParallelStrategy) -> dict[str, Callable[..., Any]]:
    # Lightning's own make a blocking copy of everything, and step an optimizer that has no state yet.
    weights = {} if gathers(strategy) else {"lightning_module_state_dict": _weights}
    return {**in_place.replacements(Live), "optimizer_state": _optimizer_state, **weights}


def _optimizer_state(trainer: Trainer, io: SafeCheckpointIO, optimizer: Optimizer) -> dict[str, Any]:
    return named_optimizers.collect(Trainee.of(trainer, io), optimizer, gathers(trainer.strategy))


def _weights(trainer: Trainer, io: SafeCheckpointIO) -> dict[str, Any]:
    return in_place.with_plain_names(trainer.lightning_module.state_dict())


class Live(in_place.Live):
    def __init__(self, trainee: Trainee) -> None:
        # First, since it makes FSDP2 show its sharded parameters.
        super().__init__(trainee, trainee.module.state_dict())
        named = [named_optimizers.parameters_of(trainee, optimizer) for optimizer in trainee.optimizers]
        self._parameters = [parameters | dict(enumerate(parameters.values())) for parameters in named]

    @override
    def parameter(self, optimizer: int, owner: str | int, shape: Shape) -> torch.Tensor | None:
        parameter = self._parameters[optimizer].get(owner)
        return parameter if adapters.is_distributed(parameter) else None

    @override
    def load_weights(self, weights: dict[str, Any], strict: bool) -> None:
        self.trainee.module.load_state_dict(weights, strict=strict)

    @override
    def load_optimizers(self, states: list[dict[str, Any]], strict: bool) -> None:
        named_optimizers.restore(self.trainee, states, strict)
