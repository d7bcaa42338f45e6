"""Leads `fabric.save` and `fabric.load` to the calls that a `Checkpointer` makes, in the training thread."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ckpt.checkpointer.calls import RAW, load_objects, save_objects, without_our_keys
from lightning_ckpt.checkpointer.conventions import Conventions
from lightning_ckpt.checkpointer.live_objects import Filter, LiveObjects
from lightning_ckpt.engine.coordinator import LOCAL
from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.engine.verification import verify_stock_directory_together
from lightning_ckpt.plugin import backends, contract, patches
from lightning_ckpt.plugin.binding import Binding, PendingSave, binding_of
from lightning_ckpt.plugin.compat import is_a, takes_weights_only, weights_only_or_default
from lightning_ckpt.plugin.direct_save import finish_together, save_directly
from lightning_ckpt.plugin.io import SafeCheckpointIO, has_override, wants_background
from lightning_ckpt.plugin.overrides import refuse_self_saving
from lightning_ckpt.plugin.patching import Original, install
from lightning_ckpt.plugin.released_pickles import stand_ins_for
from lightning_ckpt.state.model import LiveModel, Source
from lightning_ckpt.storage import locate

__getattr__ = stand_ins_for(__name__)


def bind_fabric(fabric: Fabric, wanted: SafeCheckpointIO | None) -> Binding:
    """Checks the Fabric, chooses its IO and installs the patches. Calling it again changes nothing."""
    strategy: Any = fabric.strategy
    binding: Binding = binding_of(strategy) or Binding(strategy)
    binding.note_moves(contract.moves_in_fabric(fabric))
    refuse_self_saving(type(strategy), is_sharding=_is_sharding(strategy))
    binding.bind(present=strategy._checkpoint_io, wanted=wanted)
    with suppress(NotImplementedError):  # The sharding strategies take none.
        strategy.checkpoint_io = binding.io
    install(patches.FABRIC_SAVE, fabric, _save_on_all_ranks, binding)
    install(patches.FABRIC_LOAD, fabric, _load_on_all_ranks, binding)
    install(patches.FABRIC_STRATEGY_SAVE, strategy, _save_checkpoint, binding)
    install(patches.FABRIC_STRATEGY_LOAD, strategy, _load_checkpoint, binding)
    return binding


def _is_sharding(strategy: object) -> bool:
    return is_a(strategy, ModelParallelStrategy) or is_a(strategy, FSDPStrategy)


def _save_on_all_ranks(
    original: Original, binding: Binding, path: Any, *args: Any, storage_options: Any = None, **kwargs: Any
) -> None:
    """Replaces `fabric.save`. An override may call Lightning's method several times, or do its work in its place."""

    def announce_and_call(expected_path: object, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        pending = PendingSave(stage="ready", path=expected_path, storage_options=storage_options)
        with binding.saving_on_all_ranks(pending):
            save(*args, **kwargs)

    binding.coordinator()  # Connecting is a collective, so it must not be left to an override on one rank.
    with handlers_deferred():
        lightnings_save = partial(announce_and_call, None, original.stock)
        announce_and_call(path, partial(original.call_with_base, lightnings_save), path, *args, **kwargs)


def _load_on_all_ranks(original: Original, binding: Binding, path: Any, *args: Any, **kwargs: Any) -> Any:
    def announce_and_call(expected_path: object, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with binding.loading_on_all_ranks(expected_path):
            return load(*args, **kwargs)

    binding.coordinator()
    lightnings_load = partial(announce_and_call, None, original.stock)
    return announce_and_call(path, partial(original.call_with_base, lightnings_load), path, *args, **kwargs)


def _save_checkpoint(original: Original, binding: Binding, *args: Any, **kwargs: Any) -> None:
    save_via_overrides = partial(binding.call_strategy, original, partial(_save_directly, binding), *args, **kwargs)
    path = args[0] if args else kwargs.get("path")
    pending = binding.take_pending_save(path)
    if pending is None:
        save_via_overrides()
    elif not (original.is_overridden or has_override(binding.io, "save_checkpoint")):
        _save_together(binding, *args, **{"storage_options": pending.storage_options, **kwargs})
    else:
        wants_background(pending.storage_options)  # They are only checked, as an override may use the file at once.
        earlier_save = binding.engine.latest_save
        if _is_sharding(binding.strategy):
            save_via_overrides()  # A rank that failed here could not tell the others, which may be in a gather.
        else:
            finish_together(binding, path, save_via_overrides)
        if binding.engine.latest_save is earlier_save:
            binding.warn_of_bypass()


def _save_together(
    binding: Binding, path: Any, state: Any, storage_options: Any = None, filter: Filter | None = None
) -> None:
    objects, coordinator = _objects_of(binding, state), binding.coordinator()
    if coordinator.size > 1 or binding.strategy.is_global_zero:  # If the process group is gone, rank 0 saves by itself.
        save_objects(
            objects, locate(path), coordinator, background=wants_background(storage_options), filters=filter or {}
        )


def _save_directly(
    binding: Binding, path: Any, state: Any, storage_options: Any = None, filter: Filter | None = None
) -> None:
    objects = _objects_of(binding, state)
    coordinator = binding.coordinator() if objects.is_sharded else LOCAL
    with objects.settled(coordinator):
        checkpoint = objects.collect(filter or {}, coordinator)
        save_directly(binding, checkpoint, path, storage_options, weight_keys=objects.weight_keys)


def _load_checkpoint(original: Original, binding: Binding, *args: Any, **kwargs: Any) -> Any:
    # An override may hand the call on from only some ranks, so each of them then reads by itself.
    is_on_all_ranks = binding.take_pending_load(args[0] if args else kwargs.get("path")) and not original.is_overridden
    ours = partial(_load_into_state, original.stock, binding, is_on_all_ranks)
    return binding.call_strategy(original, ours, *args, **kwargs)


def _load_into_state(
    stock_load: Callable[..., dict[str, Any]],
    binding: Binding,
    is_on_all_ranks: bool,
    path: Any,
    state: Any = None,
    strict: bool = True,
    weights_only: bool | None = None,
) -> dict[str, Any]:
    """Loads into the state's objects, and returns the rest of the checkpoint. A sharded state needs all ranks."""
    strategy, is_raw = binding.strategy, isinstance(state, nn.Module | Optimizer)
    binding.engine.wait()
    torch.cuda.empty_cache()
    objects = _objects_of(binding, {RAW: state} if is_raw else state or {})
    source = Source(path=path, weights_only=weights_only_or_default(strategy, weights_only), strict=strict)
    coordinator = binding.coordinator() if is_on_all_ranks or objects.is_sharded else LOCAL
    place = locate(strategy.broadcast(str(path)) if objects.is_sharded else path)

    # Only the strategy that wrote such a directory can put its tensor subclasses back bit for bit.
    may_be_stocks = _is_sharding(strategy) and objects.is_sharded and not is_raw
    if not (may_be_stocks and verify_stock_directory_together(place, coordinator, objects.weight_keys)):
        return load_objects(objects, place, source, coordinator, is_raw=is_raw)
    options = {"weights_only": source.weights_only} if takes_weights_only(strategy) else {}
    rest = without_our_keys(stock_load(place, {key: state[key] for key in objects.backends}, strict, **options))
    objects.check_has_all(rest, source, except_backends=True)
    objects.apply(rest, source, coordinator.open("objects", place))
    return rest


class _FabricConventions(Conventions):
    """Leaves to the strategy what it would do without the plugin, so that its overrides stay in force."""

    is_plain_loop = False

    def __init__(self, strategy: Any) -> None:
        super().__init__(backends.topology_of(strategy))
        self._strategy, self.gathers = strategy, backends.gathers(strategy)

    @override
    def module_state(self, module: nn.Module) -> dict[str, Any]:
        weights: dict[str, Any] = self._strategy.get_module_state_dict(module)
        return weights

    @override
    def load_module_state(self, module: nn.Module, saved: Mapping[str, Any], *, strict: bool) -> None:
        self._strategy.load_module_state_dict(module=module, state_dict=saved, strict=strict)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return dict(self._strategy.get_optimizer_state(optimizer))

    @override
    def state_dict_type(self, model: LiveModel, *, gather: bool) -> AbstractContextManager[Any]:
        return backends.lightnings_state_dict_type(model, gather=gather)


def _objects_of(binding: Binding, state: Any) -> LiveObjects:
    return LiveObjects(state, binding.engine, _FabricConventions(binding.strategy))
