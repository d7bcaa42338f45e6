"""The user's own dict of live objects that Fabric saves and loads."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.fabric.strategies import FSDPStrategy
from torch import nn
from torch.optim import Optimizer

from lightning_ckpt.adapters.megatron.model import find_models
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.requests import LoadTarget, RankRole, Read, read_whole
from lightning_ckpt.errors import CheckpointError, misfit
from lightning_ckpt.plugin import backends
from lightning_ckpt.plugin.binding import Binding
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.shard import Address, TensorInfo
from lightning_ckpt.state.backend import StateBackend
from lightning_ckpt.state.live_tensors import LiveTensors, weight_names_of
from lightning_ckpt.state.model import Source
from lightning_ckpt.state.model_records import add_records
from lightning_ckpt.state.stages import keep_own_stage

Filter = Mapping[str, Callable[[str, Any], bool]]


class FabricState:
    """Gives each module and optimizer of a state its backend. Any other object is stateful, or a plain value.

    It serves one save or load, in the training thread. If it `is_sharded`, all ranks must call its methods together.

    Attributes:
        backends: The backend of each module and optimizer, by its key. An optimizer's has the module that it trains.
    """

    def __init__(self, binding: Binding, state: Any) -> None:
        self._strategy, self._state = binding.strategy, state
        self._modules = {key: value for key, value in state.items() if isinstance(value, nn.Module)}
        if find_models(nn.ModuleList(self._modules.values())):
            raise CheckpointError("lightning_ckpt serves Megatron models only under a Trainer. Use one.")
        backend_for = partial(backends.for_fabric, binding.strategy, binding.engine)
        self.backends = {key: backend_for(module, []) for key, module in self._modules.items()}
        for key, value in state.items():
            if isinstance(value, Optimizer):
                self.backends[key] = backend_for(self._module_trained_by(key, value), [value])

    @property
    def is_sharded(self) -> bool:
        """Whether any module or optimizer is sharded."""
        return any(backend.is_sharded for backend in self.backends.values())

    @property
    def weight_keys(self) -> Address:
        """The keys of the modules."""
        return tuple(self._modules)

    def is_sharded_at(self, key: object) -> bool:
        """Returns whether this key has a sharded module or optimizer."""
        return key in self.backends and self.backends[key].is_sharded

    def replicated_addresses(self) -> set[int]:
        """Returns the addresses of the tensors that DDP keeps equal. A module that it does not wrap may differ."""
        under_ddp = [backend for backend in self.backends.values() if backend.model.wrapped is not backend.model.module]
        return set().union(*(backend.replicated_addresses() for backend in under_ddp))

    def live_tensors(self, filters: Filter, coordinator: Coordinator) -> LiveTensors:
        """Returns what a save must know to compare the ranks' states."""
        ungathered = {}
        for key, backend in self.backends.items():
            if backend.model.optimizers:
                part = backend.ungathered_optimizer(self._state[key], coordinator)
            else:
                part = backend.ungathered_weights()
            if part is not None:
                keeps = filters.get(key, lambda name, value: True)
                ungathered[key] = {name: value for name, value in part.items() if keeps(name, value)}
        return LiveTensors(
            [backend.model for backend in self.backends.values()],
            {key: self.backends[key].model.module for key in self._modules},
            parallel_layout=backends.topology_of(self._strategy).parallel_layout,
            ungathered=ungathered,
        )

    def role(self) -> RankRole:
        """Returns what a load must know to give this rank the tensors that were its own."""
        topology = backends.topology_of(self._strategy)
        return RankRole(
            rank=topology.rank,
            world_size=topology.world_size,
            layout=topology.parallel_layout,
            meshes=lambda: [mesh for backend in self.backends.values() for mesh in backend.meshes()],
        )

    def keep_own_stage(self, checkpoint: Mapping[Any, Any], coordinator: Coordinator) -> None:
        """Drops what belongs to other ranks' pipeline stages. All ranks of the coordinator call this together."""
        optimizers = [checkpoint[key] for key in self.backends if key not in self._modules and key in checkpoint]
        weights = [checkpoint[key] for key in self._modules if key in checkpoint]
        names = set().union(*(weight_names_of(self.backends[key].model.module) for key in self._modules))
        keep_own_stage(weights, optimizers, names, coordinator.open("stages", "the state"))

    def collect(self, filters: Filter, coordinator: Coordinator) -> dict[Any, Any]:
        """Returns the checkpoint, with what Fabric's `filter` keeps of each entry."""
        checkpoint = {}
        for key in self._state:
            value, keeps = self._collect_one(key, coordinator), filters.get(key)
            if keeps is not None and isinstance(value, dict):
                checkpoint[key] = {name: item for name, item in value.items() if keeps(name, item)}
            elif keeps is None or keeps(key, value):
                checkpoint[key] = value
        add_records(checkpoint, {key: self.backends[key].model.module for key in self._modules})
        return checkpoint

    def load_target(self, root: Address) -> LoadTarget:
        """Returns the target for one load. `root` is put before each stored address, to give the state's own."""
        targets = {
            key: backend.load_target(with_optimizers=True, is_unseen=True) for key, backend in self.backends.items()
        }

        def target(info: TensorInfo) -> torch.Tensor | Read:
            # A backend knows the addresses of a Trainer's checkpoint, so each is translated to one of those.
            key, *rest = (*root, *info.address)
            if key not in targets:
                return next(iter(targets.values()))(info._replace(address=("", *info.address)))
            prefix = ("optimizer_states", 0) if self.backends[key].model.optimizers else ("state_dict",)
            return targets[key](info._replace(address=(*prefix, *rest)))

        return target if targets else read_whole

    def apply(self, checkpoint: dict[Any, Any], source: Source, *, skip_backends: bool = False) -> dict[Any, Any]:
        """Moves the checkpoint's entries into the state's objects, and returns what is left of it.

        With `skip_backends`, the modules and optimizers count as loaded already.
        """
        wanted = [key for key in self._state if not (skip_backends and key in self.backends)]
        if source.strict and (missing := [key for key in wanted if key not in checkpoint]):
            raise KeyError(
                f"{source.path} lacks {missing}, which the state asks for. Pass strict=False to leave them as they are."
            )
        weights_by_module = {id(module): checkpoint.get(key, {}) for key, module in self._modules.items()}
        for key in [key for key in wanted if key in checkpoint]:
            saved, backend = checkpoint.pop(key), self.backends.get(key)
            if backend is None and _is_stateful(self._state[key]):
                self._state[key].load_state_dict(saved)
            elif backend is None:
                self._state[key] = saved
            elif backend.model.optimizers:
                weights = weights_by_module.get(id(backend.model.wrapped), {})
                backend.load_optimizers([saved], weights, source, partial(self._state[key].load_state_dict, saved))
            else:
                self._load_weights(backend, saved, source)
        return checkpoint

    def _collect_one(self, key: Any, coordinator: Coordinator) -> Any:
        value, backend = self._state[key], self.backends.get(key)
        if backend is None:
            return value.state_dict() if _is_stateful(value) else value
        if backend.model.optimizers:
            return backend.collect_optimizer(
                value, lambda: dict(self._strategy.get_optimizer_state(value)), coordinator
            )
        return backend.collect_weights(partial(self._strategy.get_module_state_dict, value))

    def _load_weights(self, backend: StateBackend, saved: Any, source: Source) -> None:
        def load_as_stock() -> None:
            try:
                self._strategy.load_module_state_dict(
                    module=backend.model.wrapped, state_dict=saved, strict=source.strict
                )
            except RuntimeError as error:
                raise misfit(source.path, "the model", error) from error

        backend.load_weights(saved, source, load_as_stock)

    def _module_trained_by(self, key: object, optimizer: Optimizer) -> nn.Module:
        """Returns a module that holds the optimizer's parameters. Of several, each is named after its key."""
        trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        modules = {
            str(name).replace(".", "_"): module
            for name, module in self._modules.items()
            if not trained.isdisjoint(map(id, module.parameters()))
        }
        if is_a(self._strategy, FSDPStrategy) and not modules:
            raise CheckpointError(f"{key!r} trains an FSDP model that the state lacks. Add the model to it.")
        if len(modules) == 1:
            return next(iter(modules.values()))
        holder = nn.Module()
        holder._modules.update(modules)  # `add_module` would refuse a key such as "train".
        return holder


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
