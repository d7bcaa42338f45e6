"""Collect and restore state under ModelParallelStrategy, which never calls a CheckpointIO by itself."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.engine.restore import map_file, on_every_rank, restore
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.stock_directory import is_stock_directory, verify_stock_directory
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.shard import Shape, TensorInfo
from lightning_ckpt.storage.local import local_path

_WEIGHTS, _OPTIMIZERS = "state_dict", "optimizer_states"


class _RestoredByLightning(dict[str, Any]):
    """What is left of a stock directory once Lightning has put its weights and optimizers in place."""


def gathers(strategy: Strategy) -> bool:
    """Whether the user asked Lightning to gather whole tensors on rank 0."""
    return isinstance(strategy, ModelParallelStrategy) and not strategy._save_distributed_checkpoint


def replacements(strategy: ModelParallelStrategy) -> dict[str, Callable[..., Any]]:
    loading: dict[str, Callable[..., Any]] = {"load_checkpoint": _load, "load_model_state_dict": _apply}
    if gathers(strategy):
        return loading
    # Lightning's own make a blocking copy of everything, and step an optimizer that has no state yet.
    return {**loading, "lightning_module_state_dict": _weights, "optimizer_state": _optimizer_state}


def plain_name(name: str) -> str:
    """A name without the wrappers of torch.compile and activation checkpointing, as Lightning saves it."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def _weights(trainer: Trainer, io: SafeCheckpointIO) -> dict[str, Any]:
    return _renamed(trainer.lightning_module.state_dict(), plain_name)


def _renamed(weights: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    renamed = OrderedDict((rename(name), value) for name, value in weights.items())
    vars(renamed).update(getattr(weights, "__dict__", {}))  # `_metadata` holds the modules' versions
    return renamed


def _optimizer_state(trainer: Trainer, io: SafeCheckpointIO, optimizer: Optimizer) -> dict[str, Any]:
    if isinstance(optimizer, LightningOptimizer):
        optimizer = optimizer.optimizer
    names = list(_parameters(trainer, optimizer))
    state = optimizer.state_dict()
    return {
        **state,
        "state": {names[index]: value for index, value in state["state"].items()},
        "param_groups": [{**group, "params": [names[i] for i in group["params"]]} for group in state["param_groups"]],
    }


def _parameters(trainer: Trainer, optimizer: Optimizer) -> dict[str | int, torch.Tensor]:
    """An optimizer's parameters in its order, by name, or by position for those that the module does not hold."""
    names = {id(value): plain_name(name) for name, value in trainer.lightning_module.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {names.get(id(parameter), position): parameter for position, parameter in enumerate(parameters)}


class _Live:
    """The tensors of the running model, which say how a checkpoint's tensors must be sharded."""

    def __init__(self, trainer: Trainer) -> None:
        weights = trainer.lightning_module.state_dict()  # first, since it makes FSDP2 show its sharded parameters
        self.names = {plain_name(name): name for name in weights}
        self._weights = _renamed(weights, plain_name)
        self.fitting = trainer.state.fn == TrainerFn.FITTING
        self.parameters = [_parameters(trainer, optimizer) for optimizer in trainer.optimizers]
        self._in_order = [list(parameters.values()) for parameters in self.parameters]

    def place(self, info: TensorInfo) -> torch.Tensor | None:
        match info.address:
            case ("state_dict", str(name)):
                return _template(self._weights.get(plain_name(name)), info.shape)
            case ("optimizer_states", *_) if not self.fitting:
                return torch.empty(info.shape, dtype=info.dtype, device="meta")
            case ("optimizer_states", int(index), "state", owner, *_, field) if index < len(self.parameters):
                in_order = self._in_order[index]
                by_position = isinstance(owner, int) and owner < len(in_order)
                parameter = in_order[int(owner)] if by_position else self.parameters[index].get(owner)
                return None if field == "step" else _template(parameter, info.shape)
        return None

    def weight(self, name: str, value: object) -> object:
        return _shard_like(self._weights.get(plain_name(name)), value, name)


def _template(live: object, shape: Shape) -> torch.Tensor | None:
    return live if isinstance(live, torch.Tensor) and adapters.is_distributed(live) and live.shape == shape else None


def _shard_like(live: object, value: object, key: str) -> object:
    """Whole tensors come from single files, and from keys that `on_load_checkpoint` has renamed."""
    if not isinstance(value, torch.Tensor) or adapters.is_distributed(value):
        return value
    template = _template(live, tuple(value.shape))
    return value if template is None else adapters.distribute_like(value, template, key)


def _load(
    trainer: Trainer, io: SafeCheckpointIO, checkpoint_path: Any, weights_only: bool | None = None
) -> dict[str, Any]:
    io.wait()
    strategy = trainer.strategy
    assert isinstance(strategy, ModelParallelStrategy)
    path, team = local_path(strategy.broadcast(checkpoint_path)), io._all_ranks()
    # Rank 0 decides, so that a rank that cannot see the path fails in the same step as the others.
    is_stock, is_file = strategy.broadcast((is_stock_directory(path), path.is_file()))
    if is_stock:
        on_every_rank(team, path, partial(verify_stock_directory, path, team.rank, team.size))
        return _RestoredByLightning(ModelParallelStrategy.load_checkpoint(strategy, path, weights_only))
    if not is_file:
        return restore(path, map_location="cpu", weights_only=weights_only, team=team, place=_Live(trainer).place)
    # Nothing that training keeps may stay mapped to the file, which top-k will delete. `_apply` copies the rest.
    mapped = map_file(path, weights_only=weights_only, team=team)
    return {key: value if key in (_WEIGHTS, _OPTIMIZERS) else copy.deepcopy(value) for key, value in mapped.items()}


def _apply(trainer: Trainer, io: SafeCheckpointIO, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
    """Runs after `on_load_checkpoint`. Lightning leaves the optimizers to this strategy too."""
    module = trainer.lightning_module
    if not isinstance(checkpoint, _RestoredByLightning):
        live = _Live(trainer)
        weights = _renamed(checkpoint[_WEIGHTS], lambda name: live.names.get(plain_name(name), name))
        weights.update({name: live.weight(name, value) for name, value in weights.items()})
        try:
            module.load_state_dict(weights, strict=strict)
        except RuntimeError as error:
            raise CheckpointError(f"{trainer.ckpt_path} does not fit the model. {error}\n{_REMEDY}") from error
        if live.fitting and _OPTIMIZERS in checkpoint:  # Lightning explains a weights-only checkpoint itself
            _restore_optimizers(trainer, live, checkpoint[_OPTIMIZERS], strict)
    for parameter in module.parameters():
        adapters.after_load(parameter)


_REMEDY = "Adapt the checkpoint in on_load_checkpoint, or set strict_loading = False to skip missing and extra keys."


def _restore_optimizers(trainer: Trainer, live: _Live, states: list[dict[str, Any]], strict: bool) -> None:
    def mismatch(detail: str) -> CheckpointError:
        return CheckpointError(f"{trainer.ckpt_path} does not fit the optimizers: {detail}. {_REMEDY}")

    if strict and len(states) != len(trainer.optimizers):
        raise mismatch(f"it holds {len(states)} of them, and the model has {len(trainer.optimizers)}")
    for optimizer, parameters, saved in zip(trainer.optimizers, live.parameters, states, strict=False):
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        names = list(parameters)
        if len(saved["param_groups"]) != len(optimizer.param_groups):
            raise mismatch(f"it holds {len(saved['param_groups'])} parameter groups, not {len(optimizer.param_groups)}")
        if any(isinstance(key, str) for key in keys):
            saved_key = {plain_name(key) if isinstance(key, str) else key: key for key in keys}
        elif len(keys) == len(names):  # other strategies save positions, not names
            saved_key = dict(zip(names, keys, strict=True))
        else:
            raise mismatch(f"it holds {len(keys)} unnamed parameters, not {len(names)}")
        if strict and (odd := saved_key.keys() ^ parameters.keys()):
            raise mismatch(f"only one side has {sorted(odd, key=str)[:8]}")
        state = {
            position: _parameter_state(saved["state"][saved_key[name]], parameter, str(name))
            for position, (name, parameter) in enumerate(parameters.items())
            if name in saved_key and saved_key[name] in saved["state"]
        }
        groups = [
            {**group, **{key: own[key] for key in ("params", "param_names") if key in own}}
            for group, own in zip(saved["param_groups"], optimizer.state_dict()["param_groups"], strict=True)
        ]
        optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})


def _parameter_state(state: Mapping[str, Any], parameter: torch.Tensor, key: str) -> dict[str, Any]:
    restored = {}
    for field, value in state.items():
        placed = value if field == "step" else _shard_like(parameter, value, f"{key}.{field}")
        restored[field] = placed if adapters.is_distributed(placed) else copy.deepcopy(placed)  # off the mapped file
    return restored
