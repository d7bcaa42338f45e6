"""Route `fabric.save` and `fabric.load` through the IO. The state is the user's own dict of live objects."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy, Strategy
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.adapters.megatron.model import find_models
from lightning_ckpt.engine.coordinator import LOCAL
from lightning_ckpt.engine.loader import map_file, restore
from lightning_ckpt.engine.opening import on_every_rank
from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.errors import CheckpointError, misfit
from lightning_ckpt.formats.dcp.directory import verify_stock_directory
from lightning_ckpt.formats.keys import RANKS
from lightning_ckpt.plugin import contract, fsdp, in_place, model_parallel, named_optimizers
from lightning_ckpt.plugin.compat import is_a, own
from lightning_ckpt.plugin.exact_state import loading_optimizers, loading_weights
from lightning_ckpt.plugin.install import install_io, refuse_own_methods
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.placement import Placement
from lightning_ckpt.plugin.shadows import shadowed, wrap
from lightning_ckpt.plugin.trainee import Trainee
from lightning_ckpt.plugin.transformers_config import CONFIGS, add_configs
from lightning_ckpt.shard import TensorInfo
from lightning_ckpt.storage import locate

Filter = Mapping[str, Callable[[str, Any], bool]]


def route_through_io(fabric: Fabric, wanted: SafeCheckpointIO | None) -> SafeCheckpointIO:
    contract.check_fabric(fabric, own(fabric, Fabric))
    strategy: Any = fabric.strategy
    stock = next(kind for kind in (ModelParallelStrategy, FSDPStrategy, Strategy) if is_a(strategy, kind))
    refuse_own_methods(strategy, stock, ["save_checkpoint", "load_checkpoint"])
    io = install_io(strategy, wanted)
    strategy.save_checkpoint, strategy.load_checkpoint = partial(_save, strategy, io), partial(_load, strategy, io)
    # Unlike the strategy's methods and `load_raw`, these two end in a barrier, so no rank ever calls them alone.
    wrap(fabric, "save", _around_save, strategy, io)
    wrap(fabric, "load", _around_load, strategy, io)
    return io


def _around_save(
    save: Callable[..., None], strategy: Any, io: SafeCheckpointIO, *args: Any, storage_options: Any = None, **kw: Any
) -> None:
    with_options = partial(strategy.save_checkpoint, storage_options=storage_options)
    coordinator = io._team(strategy.world_size)
    with handlers_deferred(), io._called_by(coordinator), shadowed(strategy, "save_checkpoint", with_options):
        save(*args, **kw)


def _around_load(load: Callable[..., Any], strategy: Any, io: SafeCheckpointIO, *args: Any, **kw: Any) -> Any:
    with io._called_by(io._team(strategy.world_size)):
        return load(*args, **kw)


class _State:
    """The modules and optimizers of a state, each optimizer with the module whose parameters it trains."""

    def __init__(self, strategy: Any, io: SafeCheckpointIO, state: Mapping[Any, Any], path: object) -> None:
        self._strategy, self._io, self._path = strategy, io, path
        self.modules = {key: value for key, value in state.items() if isinstance(value, nn.Module)}
        if find_models(nn.ModuleList(self.modules.values())):
            raise CheckpointError("lightning_ckpt serves Megatron models only under a Trainer. Use one.")
        self.trainees = {key: self._trainee(module, []) for key, module in self.modules.items()}
        for key, optimizer in ((key, value) for key, value in state.items() if isinstance(value, Optimizer)):
            trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            owners = {
                str(name).replace(".", "_"): module
                for name, module in self.modules.items()
                if not trained.isdisjoint(map(id, module.parameters()))
            }
            if is_a(strategy, FSDPStrategy) and not owners:
                raise CheckpointError(f"{key!r} trains an FSDP model that the state lacks. Add the model to it.")
            self.trainees[key] = self._trainee(_holding(owners), [optimizer])

    def _trainee(self, wrapped: nn.Module, optimizers: list[Optimizer]) -> Trainee:
        module = wrapped.module if isinstance(wrapped, DistributedDataParallel) else wrapped
        return Trainee(self._strategy, self._io, module, wrapped, optimizers, self._path)

    def replicated(self) -> set[int]:
        under_ddp = [trainee for trainee in self.trainees.values() if trainee.wrapped is not trainee.module]
        return set().union(*(trainee.replicated() for trainee in under_ddp))


def _holding(modules: Mapping[str, nn.Module]) -> nn.Module:
    """Of several, each one's parameters are named after its key, whatever the order of the state."""
    if len(modules) == 1:
        return next(iter(modules.values()))
    holder = nn.Module()
    holder._modules.update(modules)  # `add_module` would refuse a key such as "train"
    return holder


def _kind(trainee: Trainee) -> type[in_place.Live] | None:
    """None for what every rank holds whole."""
    if FullyShardedDataParallel.fsdp_modules(trainee.module):
        return fsdp.Live
    trained = (parameter for each in trainee.optimizers for group in each.param_groups for parameter in group["params"])
    return model_parallel.Live if any(map(adapters.is_distributed, (*trainee.module.parameters(), *trained))) else None


def _collect(trainee: Trainee) -> dict[str, Any]:
    strategy, kind = trainee.strategy, _kind(trainee)
    gathers = getattr(strategy, "_state_dict_type", None) == "full"
    gathers |= not getattr(strategy, "_save_distributed_checkpoint", True)
    for optimizer in trainee.optimizers:
        if kind is None:
            return dict(strategy.get_optimizer_state(optimizer))
        return (fsdp.collect_optimizer if kind is fsdp.Live else named_optimizers.collect)(trainee, optimizer, gathers)
    if kind is fsdp.Live:
        return fsdp.collect_weights(trainee, gathers)
    if kind is not None and gathers:
        return get_model_state_dict(trainee.module, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    weights: dict[str, Any] = strategy.get_module_state_dict(trainee.wrapped)
    return weights if kind is None else in_place.with_plain_names(weights)


def _save(
    strategy: Any,
    io: SafeCheckpointIO,
    path: Any,
    state: Mapping[Any, Any],
    storage_options: Any = None,
    filter: Filter | None = None,
) -> None:
    live, checkpoint = _State(strategy, io, state, path), {}
    for key, value in state.items():
        value = _collect(live.trainees[key]) if key in live.trainees else _state_dict(value)
        keeps = (filter or {}).get(key)
        if keeps is not None and isinstance(value, dict):
            checkpoint[key] = {name: own for name, own in value.items() if keeps(name, own)}
        elif keeps is None or keeps(key, value):
            checkpoint[key] = value
    add_configs(checkpoint, {key: live.trainees[key].module for key in live.modules})
    runtime = io._runtime
    if strategy.is_global_zero or (runtime.callers or io._savers(find_tensors(checkpoint))).size > 1:
        with shadowed(runtime, "replicated", live.replicated), shadowed(runtime, "weights", tuple(live.modules)):
            io.save_checkpoint(checkpoint, path, storage_options=storage_options)


def _state_dict(value: Any) -> Any:
    return value.state_dict() if _is_stateful(value) else value


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _load(
    strategy: Any,
    io: SafeCheckpointIO,
    path: Any,
    state: Any = None,
    strict: bool = True,
    weights_only: bool | None = None,
) -> dict[str, Any]:
    io.wait()
    torch.cuda.empty_cache()
    is_raw = isinstance(state, nn.Module | Optimizer)
    objects: dict[Any, Any] = {"": state} if is_raw else state or {}
    live, weights_only = _State(strategy, io, objects, path), contract.default_weights_only(strategy, weights_only)
    checkpoint, placements = _read(strategy, io, path, live, state, strict, weights_only)
    for key in (RANKS, CONFIGS):
        checkpoint.pop(key, None)
    checkpoint = {"": checkpoint} if is_raw else checkpoint
    wanted = [key for key in objects if key in placements or key not in live.trainees]
    if strict and (missing := [key for key in wanted if key not in checkpoint]):
        raise KeyError(
            f"{path} lacks {missing}, which the state asks for. Pass strict=False to leave them as they are."
        )
    weights = {id(module): checkpoint.get(key, {}) for key, module in live.modules.items()}
    with shadowed(io._runtime, "run", (path, weights_only)):
        for key in [key for key in wanted if key in checkpoint]:
            if key in placements:
                _apply(placements[key], checkpoint.pop(key), weights.get(id(live.trainees[key].wrapped), {}), strict)
            elif _is_stateful(objects[key]):
                objects[key].load_state_dict(checkpoint.pop(key))
            else:
                objects[key] = checkpoint.pop(key)
    return checkpoint


def _read(
    strategy: Any, io: SafeCheckpointIO, path: Any, live: _State, state: Any, strict: bool, weights_only: bool | None
) -> tuple[dict[Any, Any], dict[Any, Placement]]:
    """The checkpoint, and the modules and optimizers into which it has yet to go."""
    kinds, is_raw = {key: _kind(trainee) for key, trainee in live.trainees.items()}, not isinstance(state, Mapping)
    is_sharded = any(kinds.values())
    coordinator = io._runtime.callers or (io._team(strategy.world_size) if is_sharded else LOCAL)
    place = locate(strategy.broadcast(str(path)) if is_sharded else path)
    is_stock, is_file = in_place.survey(coordinator, place) if is_sharded else (False, False)
    if is_stock and not is_raw:
        on_every_rank(coordinator, place, partial(verify_stock_directory, place, coordinator.rank, coordinator.size))
        options = {"weights_only": weights_only} if contract.takes_weights_only(strategy) else {}
        sharded = {key: state[key] for key in kinds}
        return type(strategy).load_checkpoint(strategy, place, sharded, strict, **options), {}
    placements = {key: (kinds[key] or Placement)(trainee) for key, trainee in live.trainees.items()}
    if is_file:  # what is not copied into shards must not stay mapped
        mapped = map_file(place, weights_only=weights_only, coordinator=coordinator)[0]
        return {key: own if is_raw or kinds.get(key) else copy.deepcopy(own) for key, own in mapped.items()}, placements
    placer = partial(_place, placements, is_raw) if placements else None
    return restore(
        place, map_location="cpu", weights_only=weights_only, coordinator=coordinator, place=placer
    ), placements


def _place(placements: Mapping[Any, Placement], is_raw: bool, info: TensorInfo) -> torch.Tensor | None:
    """A Placement knows the addresses of a Trainer's checkpoint."""
    key, *rest = ("", *info.address) if is_raw else info.address
    if key not in placements:
        return next(iter(placements.values())).place(info._replace(address=("", *info.address)))
    root = ("optimizer_states", 0) if placements[key].trainee.optimizers else ("state_dict",)
    return placements[key].place(info._replace(address=(*root, *rest)))


def _apply(placement: Placement, saved: Any, weights: Mapping[str, Any], strict: bool) -> None:
    trainee = placement.trainee
    if trainee.optimizers:
        with loading_optimizers(trainee, weights):
            if isinstance(placement, in_place.Live):
                placement.load_optimizers([saved], strict)
            else:
                trainee.optimizers[0].load_state_dict(saved)
    elif isinstance(placement, in_place.Live):
        placement.apply_weights(saved, strict)
    else:
        try:
            with loading_weights(trainee.module):
                trainee.strategy.load_module_state_dict(module=trainee.wrapped, state_dict=saved, strict=strict)
        except RuntimeError as error:
            raise misfit(trainee.path, "the model", error) from error
