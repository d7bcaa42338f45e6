"""What a backend needs to know about a running model."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer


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
    def rank_key(self) -> str:
        """The key under which checkpoints keep what belongs to this rank alone, such as "0 of [2, 4]"."""
        return f"{self.rank} of {self.shape}"


@dataclass(frozen=True, kw_only=True)
class LiveModel:
    """A model and its optimizers, as they run on this rank.

    Attributes:
        module: The module whose names the parameters go by.
        wrapped: The same with any wrapper for data parallelism around it.
    """

    module: nn.Module
    wrapped: nn.Module
    optimizers: Sequence[Optimizer]
    topology: Topology


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where some loaded state has come from, and how strictly it is to be applied.

    Attributes:
        path: The checkpoint, which errors name.
        weights_only: As for `torch.load`. It governs whatever is unpickled late.
        strict: Whether missing and extra keys are errors.
    """

    path: object
    weights_only: bool | None
    strict: bool
