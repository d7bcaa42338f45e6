"""Collect and restore state under ModelParallelStrategy, which never calls a CheckpointIO by itself."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.engine.restore import map_file, on_every_rank, restore
from lightning_ckpt.errors import misfit
from lightning_ckpt.formats.dcp_directory import is_stock_directory, verify_stock_directory
from lightning_ckpt.plugin import named_optimizers
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.named_optimizers import plain_name
from lightning_ckpt.shard import Shape, TensorInfo
from lightning_ckpt.storage.local import local_path

_WEIGHTS, _OPTIMIZERS = "state_dict", "optimizer_states"


class _RestoredInPlace(dict[str, Any]):
    """What is left of a checkpoint once its weights and optimizers are in place."""


def gathers(strategy: Strategy) -> bool:
    """Whether the user asked Lightning to gather whole tensors on rank 0."""
    return isinstance(strategy, ModelParallelStrategy) and not strategy._save_distributed_checkpoint


def replacements(strategy: ModelParallelStrategy) -> dict[str, Callable[..., Any]]:
    # Lightning's own make a blocking copy of everything, and step an optimizer that has no state yet.
    weights = {} if gathers(strategy) else {"lightning_module_state_dict": _weights}
    return {"load_checkpoint": _load, "load_model_state_dict": _apply, "optimizer_state": _optimizer_state, **weights}


def _optimizer_state(trainer: Trainer, io: SafeCheckpointIO, optimizer: Optimizer) -> dict[str, Any]:
    return named_optimizers.collect(trainer, optimizer, gathers(trainer.strategy))


def _weights(trainer: Trainer, io: SafeCheckpointIO) -> dict[str, Any]:
    return _renamed(trainer.lightning_module.state_dict(), plain_name)


def _renamed(weights: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    renamed = OrderedDict((rename(name), value) for name, value in weights.items())
    vars(renamed).update(getattr(weights, "__dict__", {}))  # `_metadata` holds the modules' versions
    return renamed


class _Live:
    """The tensors of the running model, which say how a checkpoint's tensors must be sharded."""

    def __init__(self, trainer: Trainer) -> None:
        weights = trainer.lightning_module.state_dict()  # first, since it makes FSDP2 show its sharded parameters
        self.names = {plain_name(name): name for name in weights}
        self._weights = _renamed(weights, plain_name)
        self.fitting = trainer.state.fn == TrainerFn.FITTING
        self._parameters = [named_optimizers.parameters_of(trainer, optimizer) for optimizer in trainer.optimizers]
        self._in_order = [list(parameters.values()) for parameters in self._parameters]

    def place(self, info: TensorInfo) -> torch.Tensor | None:
        match info.address:
            case ("state_dict", str(name)):
                return _template(self._weights.get(plain_name(name)), info.shape)
            case ("optimizer_states", *_) if not self.fitting:
                return torch.empty(info.shape, dtype=info.dtype, device="meta")
            case ("optimizer_states", int(index), "state", owner, *_) if info.distributed and index < len(
                self._parameters
            ):
                in_order = self._in_order[index]
                by_position = isinstance(owner, int) and owner < len(in_order)
                parameter = in_order[int(owner)] if by_position else self._parameters[index].get(owner)
                return parameter if adapters.is_distributed(parameter) else None
        return None

    def weight(self, name: str, value: object) -> object:
        """Whole tensors come from single files, and from keys that `on_load_checkpoint` has renamed."""
        if not isinstance(value, torch.Tensor):
            return value
        template = _template(self._weights.get(plain_name(name)), tuple(value.shape))
        return value if template is None else adapters.distribute_like(value, template, name)


def _template(live: object, shape: Shape) -> torch.Tensor | None:
    return live if isinstance(live, torch.Tensor) and adapters.is_distributed(live) and live.shape == shape else None


def _load(
    trainer: Trainer, io: SafeCheckpointIO, checkpoint_path: Any, weights_only: bool | None = None
) -> dict[str, Any]:
    checkpoint = _read(trainer, io, checkpoint_path, weights_only)
    if io._runtime.callers is None:  # not the Trainer's restore, and this strategy's callers expect a load in place
        _apply(trainer, io, checkpoint, trainer.lightning_module.strict_loading)
        return _RestoredInPlace((key, value) for key, value in checkpoint.items() if key not in (_WEIGHTS, _OPTIMIZERS))
    return checkpoint


def _read(trainer: Trainer, io: SafeCheckpointIO, checkpoint_path: Any, weights_only: bool | None) -> dict[str, Any]:
    io.wait()
    strategy = trainer.strategy
    assert isinstance(strategy, ModelParallelStrategy)
    path, team = local_path(strategy.broadcast(checkpoint_path)), io._team(trainer.world_size)
    # Rank 0 decides, so that a rank that cannot see the path fails in the same step as the others.
    is_stock, is_file = strategy.broadcast((is_stock_directory(path), path.is_file()))
    if is_stock:
        on_every_rank(team, path, partial(verify_stock_directory, path, team.rank, team.size))
        return _RestoredInPlace(ModelParallelStrategy.load_checkpoint(strategy, path, weights_only))
    if not is_file:
        return restore(path, map_location="cpu", weights_only=weights_only, team=team, place=_Live(trainer).place)
    # Nothing that training keeps may stay mapped to the file, which top-k will delete. `_apply` copies the rest.
    mapped = map_file(path, weights_only=weights_only, team=team)
    if not hasattr(mapped.get(_WEIGHTS), "_metadata"):  # Lightning's gather drops it
        named_optimizers.name_gathered_parameters(trainer, mapped.get(_OPTIMIZERS, []))
    return {key: value if key in (_WEIGHTS, _OPTIMIZERS) else copy.deepcopy(value) for key, value in mapped.items()}


def _apply(trainer: Trainer, io: SafeCheckpointIO, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
    """Runs after `on_load_checkpoint`. Lightning leaves the optimizers to this strategy too."""
    module = trainer.lightning_module
    if not isinstance(checkpoint, _RestoredInPlace):
        live = _Live(trainer)
        weights = _renamed(checkpoint[_WEIGHTS], lambda name: live.names.get(plain_name(name), name))
        weights.update({name: live.weight(name, value) for name, value in weights.items()})
        try:
            module.load_state_dict(weights, strict=strict)
        except RuntimeError as error:
            raise misfit(trainer.ckpt_path, "the model", error) from error
        if live.fitting and _OPTIMIZERS in checkpoint:  # Lightning explains a weights-only checkpoint itself
            named_optimizers.restore(trainer, checkpoint[_OPTIMIZERS], strict)
    for parameter in module.parameters():
        adapters.after_load(parameter)
