"""What differs between the programs that save a dict of live objects."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ckpt.adapters import dtensor
from lightning_ckpt.state.model import LiveModel, Topology
from lightning_ckpt.state.names import with_plain_names


class Conventions:
    """How a plain loop gets state out of its objects and back in. Fabric's glue has a subclass that asks the strategy.

    Attributes:
        topology: This rank's place in the job.
        gathers: Whether sharded tensors are gathered on rank 0 for a save.
        is_plain_loop: Whether no framework's code takes part. A load may then write straight into the weights, and
            each rank gets its own plain values back. Fabric gives every rank those of rank 0.
    """

    gathers = False
    is_plain_loop = True

    def __init__(self, topology: Topology) -> None:
        self.topology = topology

    @staticmethod
    def of_plain_loop(state: Mapping[Any, Any]) -> "Conventions":
        """Returns the conventions for this state, whose first sharded or else first weight shows where it runs."""
        modules = [value for value in state.values() if isinstance(value, nn.Module)]
        for module in modules:
            show_shards(module)
        weights: list[Any] = [weight for module in modules for weight in module.parameters()]
        sharded = next(filter(dtensor.is_dtensor, weights), None)
        mesh = None if sharded is None else dtensor.root_of(sharded.device_mesh)
        device_type = mesh.device_type if mesh else weights[0].device.type if weights else "cpu"
        rank, size = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
        )
        # Each pipeline stage may have a mesh of its own, and all ranks must come to the same layout.
        spans_all_ranks = mesh is not None and mesh.size() == size
        return Conventions(
            Topology(rank=rank, world_size=size, device_type=device_type, mesh=mesh if spans_all_ranks else None)
        )

    def module_state(self, module: nn.Module) -> dict[str, Any]:
        """Returns the state dict of a module that this rank holds whole, under names that show no wrapper."""
        return with_plain_names(without_ddp(module).state_dict())

    def load_module_state(self, module: nn.Module, saved: Mapping[str, Any], *, strict: bool) -> None:
        """Loads such a state dict."""
        without_ddp(module).load_state_dict(saved, strict=strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Returns the state dict of an optimizer whose parameters this rank holds whole. All ranks call it together."""
        if hasattr(optimizer, "consolidate_state_dict"):  # ZeroRedundancyOptimizer must first gather its state.
            optimizer.consolidate_state_dict()
            return optimizer.state_dict() if self.topology.rank == 0 else {}
        return optimizer.state_dict()

    def state_dict_type(self, model: LiveModel, *, gather: bool) -> AbstractContextManager[Any]:
        """Returns a context within which FSDP1's state dicts are sharded."""
        return fsdp.FullyShardedDataParallel.state_dict_type(
            model.wrapped,
            fsdp.StateDictType.SHARDED_STATE_DICT,
            fsdp.ShardedStateDictConfig(offload_to_cpu=False),
            fsdp.ShardedOptimStateDictConfig(offload_to_cpu=False),
        )


def show_shards(module: nn.Module) -> None:
    """Makes FSDP2 show its sharded parameters, as `state_dict` does, if a forward pass has left any gathered."""
    for part in module.modules():
        if isinstance(part, fsdp.FSDPModule):
            part.reshard()


def without_ddp(module: nn.Module) -> nn.Module:
    """Returns the module inside DDP, which torch.compile may have wrapped too. Any other module stays as it is."""
    inner: torch.nn.Module = getattr(module, "_orig_mod", module)
    return inner.module if isinstance(inner, DistributedDataParallel) else module
