"""Picks the state backend for a Trainer, and reads the settings of a Trainer's or a Fabric's strategy."""

from collections.abc import Set
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, fsdp
from torch import nn

from lightning_ckpt.adapters.megatron.model import find_models, is_ddp
from lightning_ckpt.adapters.megatron.slots import find_optimizers
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.state.backend import StateBackend
from lightning_ckpt.state.dtensor import DTensorBackend
from lightning_ckpt.state.fsdp1 import FSDP1Backend
from lightning_ckpt.state.megatron import MegatronBackend
from lightning_ckpt.state.model import DDPSettings, LiveModel, Topology
from lightning_ckpt.state.replicated import ReplicatedBackend


def for_trainer(trainer: Trainer, engine: Engine, frozen_keys: Set[str], last_ddp: DDPSettings | None) -> StateBackend:
    """Returns the backend for the Trainer's present model and optimizers. One rank may call it alone.

    `last_ddp` has the settings of the last fit's DDP wrapper, which Lightning removes when a fit ends.
    """
    strategy = trainer.strategy
    # A checkpoint may be loaded before the Trainer has a module.
    module = nn.Module() if trainer.lightning_module is None else trainer.lightning_module
    model = LiveModel(
        module=module,
        wrapped=module if strategy.model is None else strategy.model,
        optimizers=trainer.optimizers,
        topology=topology_of(strategy),
        ddp=DDPSettings.of(strategy.model) or last_ddp,
    )
    if is_a(strategy, ModelParallelStrategy):
        return DTensorBackend(model, engine, gathers=gathers(strategy))
    if is_a(strategy, FSDPStrategy):
        return FSDP1Backend(model, engine, gathers=gathers(strategy), state_dict_type=lightnings_state_dict_type)
    stages = getattr(strategy, "megatron_parallel", None) or [module]  # NeMo keeps virtual pipeline stages there.
    models = [found for stage in stages for found in find_models(stage)]
    if models or find_optimizers(model.optimizers) or is_ddp(model.wrapped):
        return MegatronBackend(model, engine, models=models, frozen_keys=frozen_keys)
    return ReplicatedBackend(model, engine)


def topology_of(strategy: Any) -> Topology:
    """Returns the rank, world size, device type and device mesh of a Trainer's or a Fabric's strategy."""
    return Topology(
        rank=strategy.global_rank,
        world_size=strategy.world_size,
        device_type=strategy.root_device.type,
        mesh=getattr(strategy, "_device_mesh", None),
    )


def gathers(strategy: object) -> bool:
    """Returns whether the user has asked the strategy to gather whole tensors on rank 0."""
    gathers_fsdp1 = getattr(strategy, "_state_dict_type", None) == "full"
    return gathers_fsdp1 or not getattr(strategy, "_save_distributed_checkpoint", True)


def lightnings_state_dict_type(model: LiveModel, *, gather: bool) -> AbstractContextManager[Any]:
    """Returns a context within which FSDP1's state dicts are as Lightning's strategies make them."""
    contexts: Any = fsdp
    context: AbstractContextManager[Any] = (
        contexts._get_full_state_dict_context(model.wrapped, world_size=model.topology.world_size)
        if gather
        else contexts._get_sharded_state_dict_context(model.wrapped)
    )
    return context
