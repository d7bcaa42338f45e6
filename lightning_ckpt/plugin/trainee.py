"""A model and its optimizers under a strategy, which is all that a Trainer's and a Fabric's state have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.adapters import wrappers
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.late_copy import state_of


@dataclass
class Trainee:
    strategy: Any
    io: SafeCheckpointIO
    module: nn.Module  # which names the parameters
    wrapped: nn.Module  # with the strategy's wrapper around it
    optimizers: Sequence[Optimizer]
    path: object  # of the checkpoint, for errors
    fitting: bool = True

    @staticmethod
    def of(trainer: Trainer, io: SafeCheckpointIO) -> "Trainee":
        module, fitting = trainer.lightning_module, trainer.state.fn == TrainerFn.FITTING
        wrapped = module if trainer.strategy.model is None else trainer.strategy.model
        return Trainee(trainer.strategy, io, module, wrapped, trainer.optimizers, trainer.ckpt_path, fitting)

    def replicated(self) -> set[int]:
        """The addresses of what DDP's gradients keep equal on all ranks. Of anything else, Lightning saves rank 0's."""
        ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        trained = [p for name, p in self.module.named_parameters() if p.requires_grad and name not in ignored]
        states = [state_of(optimizer).get(parameter, {}) for optimizer in self.optimizers for parameter in trained]
        tensors = [*trained, *(value for own in states for value in own.values() if isinstance(value, torch.Tensor))]
        plain = [part for t in map(adapters.unwrap, tensors) for part in wrappers.parts_of(t).values() or [t]]
        return {values.data_ptr() for values in plain if adapters.is_plain(values)} - {0}


def rank_key(strategy: Any) -> str:
    mesh = getattr(strategy, "_device_mesh", None)
    return f"{strategy.global_rank} of {list(mesh.shape) if mesh else strategy.world_size}"
