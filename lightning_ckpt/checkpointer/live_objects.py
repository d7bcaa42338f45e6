"""The user's own dict of live objects, as a `Checkpointer` or Fabric saves and loads it."""

import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import MappingProxyType
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.checkpointer import megatron
from lightning_ckpt.checkpointer.conventions import Conventions, show_shards, without_ddp
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.rank_local.sections import value_at
from lightning_ckpt.engine.requests import LiveWeight, LoadTarget, RankRole, Read, read_whole
from lightning_ckpt.errors import CheckpointError, misfit, some_of
from lightning_ckpt.formats.keys import OPTIMIZERS, WEIGHTS
from lightning_ckpt.shard import Address, TensorInfo
from lightning_ckpt.state.backend import StateBackend
from lightning_ckpt.state.dtensor import DTensorBackend
from lightning_ckpt.state.fsdp1 import FSDP1Backend
from lightning_ckpt.state.live_tensors import LiveTensors, weight_names_of
from lightning_ckpt.state.model import DDPSettings, LiveModel, Source
from lightning_ckpt.state.model_records import add_records
from lightning_ckpt.state.names import with_plain_names, without_ddp_prefix
from lightning_ckpt.state.replicated import ReplicatedBackend
from lightning_ckpt.state.stages import keep_own_stage

Filter = Mapping[str, Callable[[str, Any], bool]]


class LiveObjects:
    """Gives each module and optimizer of a state its backend. Any other object is stateful, or a plain value.

    It serves one save or load, in the training thread. If it `is_sharded`, all ranks must call its methods together.

    Attributes:
        backends: The backend of each module and optimizer, by its key. An optimizer's has the module that it trains.
        weight_keys: The keys of the modules.
        megatron_groups: Each of Megatron's models, with its optimizers.
    """

    def __init__(self, state: MutableMapping[Any, Any], engine: Engine, conventions: Conventions) -> None:
        self._state, self.engine, self.conventions = state, engine, conventions
        self.megatron_groups = megatron.groups_in(state, engine, conventions.topology)
        self.backends: dict[Any, StateBackend] = {
            key: group.backend for group in self.megatron_groups for key in (group.key, *group.optimizers)
        }
        others = {key: value for key, value in state.items() if key not in self.backends}
        self._modules = {key: value for key, value in others.items() if isinstance(value, nn.Module)}
        self.weight_keys: Address = (*self._modules, *(group.key for group in self.megatron_groups))
        self.backends |= {key: self._backend_for(module, []) for key, module in self._modules.items()}
        for key, value in others.items():
            if isinstance(value, Optimizer):
                self.backends[key] = self._backend_for(self._module_trained_by(key, value), [value])

    @property
    def is_sharded(self) -> bool:
        """Whether any module or optimizer is sharded."""
        return any(backend.is_sharded for backend in self.backends.values())

    @property
    def optimizers(self) -> list[Optimizer]:
        """The state's optimizers."""
        return [self._state[key] for key in self.backends if key not in self.weight_keys]

    @property
    def keys_kept_by_rank(self) -> list[Any]:
        """The keys of the entries, besides modules and optimizers, of which each rank is to get its own back."""
        others = (key for key in self._state if key not in self.backends)
        return [key for key in others if self.conventions.is_plain_loop or is_stateful(self._state[key])]

    @property
    def parallel_layout(self) -> str | None:
        """A text that is equal for two runs whose ranks have the same roles, or None if nothing shows those."""
        topology = self.conventions.topology
        # A plain loop shows its mesh only through its modules, and may save or load its data loader without them.
        is_hidden = (
            self.conventions.is_plain_loop and not self.weight_keys and topology.parallel_layout == topology.shape
        )
        return None if is_hidden else topology.parallel_layout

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
            if key in self.weight_keys:
                part = backend.ungathered_weights()
            else:
                part = backend.ungathered_optimizer(self._state[key], coordinator)
            if part is not None:
                keeps = filters.get(key, lambda name, value: True)
                ungathered[key] = {name: value for name, value in part.items() if keeps(name, value)}
        return LiveTensors(
            [backend.model for backend in self.backends.values()],
            {key: self.backends[key].model.module for key in self.weight_keys},
            parallel_layout=self.parallel_layout,
            ungathered=ungathered,
        )

    def role(self) -> RankRole:
        """Returns what a load must know to give this rank the tensors that were its own."""
        topology = self.conventions.topology
        return RankRole(
            rank=topology.rank,
            world_size=topology.world_size,
            layout=self.parallel_layout,
            meshes=lambda: [mesh for backend in self.backends.values() for mesh in backend.meshes()],
        )

    def keep_own_stage(self, checkpoint: Mapping[Any, Any], coordinator: Coordinator) -> None:
        """Drops what belongs to other ranks' pipeline stages. All ranks of the coordinator call this together."""
        of_megatron = {key for group in self.megatron_groups for key in (group.key, *group.optimizers)}
        saved = {key: checkpoint[key] for key in self.backends if key in checkpoint and key not in of_megatron}
        weights = [value for key, value in saved.items() if key in self._modules]
        optimizers = [value for key, value in saved.items() if key not in self._modules]
        names = set().union(*(weight_names_of(self.backends[key].model.module) for key in self._modules))
        keep_own_stage(weights, optimizers, names, coordinator.open("stages", "the state"))

    @contextmanager
    def settled(self, coordinator: Coordinator) -> Iterator[None]:
        """Within it the weights are up to date, and stay so. A save must take its snapshot before it ends."""
        with ExitStack() as stack:
            for group in self.megatron_groups:
                group.agree_on_frozen_weights(coordinator)
                stack.enter_context(group.backend.settled_weights())
            yield

    def collect_together(self, coordinator: Coordinator) -> dict[Any, Any]:
        """Returns the states whose collection may take collectives: those of sharded modules, and of optimizers."""
        keys = [key for key in self._state if key in self.backends]
        return {
            key: self._collect_one(key, coordinator)
            for key in keys
            if self.is_sharded_at(key) or key not in self.weight_keys
        }

    def collect(
        self, filters: Filter, coordinator: Coordinator, collected: Mapping[Any, Any] = MappingProxyType({})
    ) -> dict[Any, Any]:
        """Returns the checkpoint, with what Fabric's `filter` keeps of each entry. Some may be `collected` already."""
        checkpoint = {}
        for key in self._state:
            value, keeps = collected[key] if key in collected else self._collect_one(key, coordinator), filters.get(key)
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

        @cache
        def live_entry(key: Any) -> Any:
            value = self._state[key]
            return value.state_dict() if is_stateful(value) else value

        def target(info: TensorInfo) -> torch.Tensor | Read:
            # A backend knows the addresses of a Trainer's checkpoint, so each is translated to one of those.
            key, *rest = self._flat_address((*root, *info.address))
            if key in targets:
                prefix = (WEIGHTS,) if key in self.weight_keys else (OPTIMIZERS, 0)
                return targets[key](info._replace(address=(*prefix, *rest)))
            if info.sharding and key in self._state and self.conventions.is_plain_loop:
                # Objects that were written for torch.distributed.checkpoint expect their present sharding.
                live = value_at(live_entry(key), tuple(rest))
                if isinstance(live, torch.Tensor) and adapters.is_distributed(live) and live.shape == info.shape:
                    return live
            return next(iter(targets.values()), read_whole)(info._replace(address=("", *info.address)))

        return target

    def fillable_weights(self) -> tuple[str, list[LiveWeight]]:
        """Returns the key of the largest module that a load may write into directly, and its weights."""
        fillable = {
            key: self.backends[key].fillable_weights()
            for key in self._modules
            if self.conventions.is_plain_loop
            and isinstance(key, str)
            and _loads_as_torch_does(self.backends[key].model.module)
        }
        return max(
            fillable.items(), key=lambda item: sum(live.tensor.nbytes for live in item[1]), default=(WEIGHTS, [])
        )

    def check_has_all(self, checkpoint: Mapping[Any, Any], source: Source, *, except_backends: bool = False) -> None:
        """Raises if the load is strict, and the checkpoint lacks a key of the state's."""
        wanted = [key for key in self._state if not (except_backends and key in self.backends)]
        if source.strict and (missing := [key for key in wanted if key not in checkpoint]):
            advice = "Pass strict=False to leave them as they are."
            if checkpoint and all(isinstance(value, torch.Tensor) for value in checkpoint.values()):
                advice = "If those are a model's weights, load them with lightning_ckpt.load_weights."
            raise KeyError(
                f"{source.path} lacks {missing}, which the state asks for. It has {some_of(list(checkpoint))}. {advice}"
            )

    def remove_ddp_prefixes(self, checkpoint: dict[Any, Any]) -> None:
        """Renames weights that a loop took from DDP's own `state_dict`, and that therefore start with "module."."""
        for key in self._modules.keys() & checkpoint.keys():
            if isinstance(saved := checkpoint[key], dict) and not hasattr(self.backends[key].model.module, "module"):
                checkpoint[key] = without_ddp_prefix(saved)

    def apply(self, checkpoint: dict[Any, Any], source: Source, channel: Channel) -> None:
        """Moves the checkpoint's entries out of it, into those of the state's objects that have their keys.

        All ranks of the channel call this together. If an object refuses its entry on one rank, all raise.
        """
        weights_by_module = {id(module): checkpoint.get(key, {}) for key, module in self._modules.items()}

        def apply_all() -> None:
            for key in [key for key in self._state if key in checkpoint]:
                self._apply_one(key, checkpoint.pop(key), weights_by_module, source)

        channel.all_ok("apply", apply_all)

    def _flat_address(self, address: Address) -> Address:
        """Returns an address as the state has it, where another writer has kept an entry such as "heads.0" nested."""
        if self.conventions.is_plain_loop and address[0] not in self._state:
            for length in range(2, len(address) + 1):
                if (key := ".".join(map(str, address[:length]))) in self._state:
                    return (key, *address[length:])
        return address

    def _warn_if_no_weight_matches(self, key: Any, saved: Mapping[str, Any], source: Source) -> None:
        """A load that is not strict would otherwise leave the whole module as it is, and say nothing."""
        live = with_plain_names(self.backends[key].live_weights())
        if saved and live and live.keys().isdisjoint(with_plain_names(saved)):
            warnings.warn(
                f"lightning_ckpt: {key!r} is unchanged, because {source.path} has none of its weights. The checkpoint "
                f"has names such as {next(iter(saved))!r}, and the module has names such as {next(iter(live))!r}.",
                stacklevel=1,
            )

    def _apply_one(self, key: Any, saved: Any, weights_by_module: Mapping[int, Any], source: Source) -> None:
        value, backend = self._state[key], self.backends.get(key)
        if backend is None and is_stateful(value):
            value.load_state_dict(saved)
        elif backend is None:
            self._state[key] = saved
        elif not isinstance(saved, Mapping):
            raise CheckpointError(f"{key!r} in {source.path} is no state dict. Its type is {type(saved).__name__}.")
        elif key in self.weight_keys:
            if self.conventions.is_plain_loop and not source.strict:
                self._warn_if_no_weight_matches(key, saved, source)
            backend.load_weights(saved, source, partial(self._load_whole_module, value, saved, source))
        else:
            weights, state = weights_by_module.get(id(backend.model.wrapped), {}), dict(saved)
            backend.load_optimizers([state], weights, source, partial(self._load_whole_optimizer, key, state, source))

    def _backend_for(self, wrapped: nn.Module, optimizers: Sequence[Optimizer]) -> StateBackend:
        """Returns the backend for a module, or for an optimizer of it. One state may mix sharded and whole ones."""
        conventions, module = self.conventions, without_ddp(wrapped)
        model = LiveModel(
            module=module,
            wrapped=wrapped,
            optimizers=optimizers,
            topology=conventions.topology,
            ddp=DDPSettings.of(wrapped),
        )
        if FullyShardedDataParallel.fsdp_modules(module):
            return FSDP1Backend(
                model, self.engine, gathers=conventions.gathers, state_dict_type=conventions.state_dict_type
            )
        if any(map(adapters.is_distributed, (*module.parameters(), *_parameters_of(optimizers)))) or _has_fsdp2(module):
            return DTensorBackend(model, self.engine, gathers=conventions.gathers)
        return ReplicatedBackend(model, self.engine)

    def _collect_one(self, key: Any, coordinator: Coordinator) -> Any:
        value, backend = self._state[key], self.backends.get(key)
        if backend is None:
            return value.state_dict() if is_stateful(value) else value
        if key in self.weight_keys:
            return backend.collect_weights(partial(self.conventions.module_state, value))
        return backend.collect_optimizer(value, partial(self.conventions.optimizer_state, value), coordinator)

    def _load_whole_module(self, module: nn.Module, saved: Any, source: Source) -> None:
        try:
            self.conventions.load_module_state(module, saved, strict=source.strict)
        except RuntimeError as error:
            raise misfit(source.path, "the model", error) from error

    def _load_whole_optimizer(self, key: object, saved: Any, source: Source) -> None:
        try:
            self._state[key].load_state_dict(saved)
        except (KeyError, ValueError) as error:
            if not self.conventions.is_plain_loop:  # A Fabric's program may catch torch's own error.
                raise
            raise CheckpointError(
                f"{source.path} does not fit the optimizer {key!r}: {error!r}. Give that the parameter groups that it "
                "was saved with, or leave it out of the state."
            ) from error

    def _module_trained_by(self, key: object, optimizer: Optimizer) -> nn.Module:
        """Returns a module that holds the optimizer's parameters. Of several, each is named after its key."""
        parameters = _parameters_of([optimizer])
        trained = set(map(id, parameters))
        for module in self._modules.values():
            show_shards(module)
        modules = {
            str(name).replace(".", "_"): module
            for name, module in self._modules.items()
            if not trained.isdisjoint(map(id, module.parameters()))
        }
        is_flattened = any(getattr(parameter, "_fsdp_flattened", False) for parameter in parameters)
        if is_flattened and not modules:
            raise CheckpointError(f"{key!r} trains an FSDP model that the state lacks. Add the model to it.")
        if len(modules) == 1:
            return next(iter(modules.values()))
        holder = nn.Module()
        holder._modules.update(modules)  # `add_module` would refuse a key such as "train".
        return holder


def is_stateful(value: object) -> bool:
    """Returns whether it is an object that gives and takes a state dict."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)


def _parameters_of(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def _has_fsdp2(module: nn.Module) -> bool:
    """Returns whether FSDP2 shards any of it. After a forward pass, its parameters may all be gathered and plain."""
    return any(isinstance(part, FSDPModule) for part in module.modules())


def _loads_as_torch_does(module: nn.Module) -> bool:
    return getattr(module.load_state_dict, "__func__", None) is nn.Module.load_state_dict
