"""What a backend needs to know about a running model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ckpt.adapters.megatron import rng


@dataclass(frozen=True, kw_only=True)
class Topology:
    """This rank's place in the job.

    Attributes:
        mesh: The device mesh over which the model is sharded, if there is one.
    """

    rank: int
    world_size: int
    device_type: str
    mesh: DeviceMesh | None

    @property
    def shape(self) -> str:
        """The mesh's shape, or else the number of ranks, as checkpoints spell it."""
        return str(list(self.mesh.shape) if self.mesh else self.world_size)

    @property
    def parallel_layout(self) -> str:
        """A text that is equal for two runs whose ranks have the same roles."""
        return f"{self.shape}{rng.parallel_layout()}"

    @property
    def rank_key(self) -> str:
        """The key under which checkpoints keep what belongs to this rank alone, such as "0 of [2, 4]"."""
        return f"{self.rank} of {self.shape}"


@dataclass(frozen=True, kw_only=True)
class DDPSettings:
    """Describes what DistributedDataParallel keeps equal on all ranks.

    Attributes:
        ignored: The names of the parameters and buffers that it leaves alone.
        broadcasts_buffers: Whether it will overwrite the other buffers with rank 0's before the next forward pass. It
            does so only after a pass whose gradients it has averaged, and so never under manual optimization.
    """

    ignored: frozenset[str]
    broadcasts_buffers: bool

    @staticmethod
    def of(wrapped: object) -> "DDPSettings | None":
        """Returns the settings of a DDP that spans all ranks, and None for any other module."""
        wrapped = getattr(wrapped, "_orig_mod", wrapped)  # torch.compile may have wrapped it in turn.
        if not isinstance(wrapped, DistributedDataParallel):
            return None
        if wrapped.process_group.size() != torch.distributed.get_world_size():
            return None
        ignored = frozenset(wrapped.parameters_to_ignore)
        return DDPSettings(ignored=ignored, broadcasts_buffers=bool(wrapped.will_sync_module_buffers()))


@dataclass(frozen=True, kw_only=True)
class LiveModel:
    """A model and its optimizers, as they run on this rank.

    Attributes:
        module: The module that the parameters' names are relative to.
        wrapped: That module, including any data-parallel wrapper around it.
        ddp: The settings of the DDP wrapper that trains the module, or that trained it until the fit ended.
    """

    module: nn.Module
    wrapped: nn.Module
    optimizers: Sequence[Optimizer]
    topology: Topology
    ddp: DDPSettings | None = None


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where some loaded state has come from, and how strictly it is to be applied.

    Attributes:
        path: The checkpoint, which errors name.
        weights_only: As for `torch.load`. It applies to objects that are unpickled after the checkpoint is read.
        strict: Whether missing and extra keys are errors.
        caller_reloads_masters: Whether the caller itself updates the master weights of a Megatron optimizer that is
            not loaded with its model, and so needs no warning about them.
    """

    path: object
    weights_only: bool | None
    strict: bool
    caller_reloads_masters: bool = False
