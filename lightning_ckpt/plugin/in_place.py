"""Load under the strategies that shard a model, and whose `load_checkpoint` puts the state in place by itself."""

import copy
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy

from lightning_ckpt import adapters
from lightning_ckpt.engine.restore import map_file, on_every_rank, restore
from lightning_ckpt.errors import misfit
from lightning_ckpt.formats.dcp_directory import is_stock_directory, verify_stock_directory
from lightning_ckpt.plugin.exact_state import loading_optimizers, loading_weights
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.named_optimizers import name_gathered_parameters
from lightning_ckpt.plugin.names import plain_name
from lightning_ckpt.plugin.placement import Placement
from lightning_ckpt.storage.local import local_path

WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"


class _RestoredInPlace(dict[str, Any]):
    """What is left of a checkpoint once its weights and optimizers are in place."""


class Live(Placement, ABC):
    """The running model, into which a checkpoint's state goes."""

    def __init__(self, trainer: Trainer, weights: Mapping[str, Any]) -> None:
        super().__init__(trainer, weights)
        self._names = {plain_name(name): name for name in weights}

    @abstractmethod
    def load_weights(self, weights: dict[str, Any], strict: bool) -> None: ...

    @abstractmethod
    def load_optimizers(self, states: list[dict[str, Any]], strict: bool) -> None: ...

    def sharded(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Whole tensors come from single files, and from keys that `on_load_checkpoint` has renamed."""
        weights = renamed(saved, lambda name: self._names.get(plain_name(name), name))
        for name, value in weights.items():
            if isinstance(value, torch.Tensor) and (template := self.template(name, tuple(value.shape))) is not None:
                weights[name] = adapters.distribute_like(value, template, name)
        return weights


def renamed(weights: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    result = OrderedDict((rename(name), value) for name, value in weights.items())
    vars(result).update(getattr(weights, "__dict__", {}))  # `_metadata` holds the modules' versions
    return result


Kind = Callable[[Trainer], Live]


def replacements(kind: Kind) -> dict[str, Callable[..., Any]]:
    return {"load_checkpoint": partial(_load, kind), "load_model_state_dict": partial(_apply, kind)}


def _load(
    kind: Kind, trainer: Trainer, io: SafeCheckpointIO, checkpoint_path: Any, weights_only: bool | None = None
) -> dict[str, Any]:
    checkpoint = _read(kind, trainer, io, checkpoint_path, weights_only)
    if io._runtime.callers is None:  # not the Trainer's restore, and this strategy's callers expect a load in place
        _apply(kind, trainer, io, checkpoint, trainer.lightning_module.strict_loading)
        return _RestoredInPlace((key, value) for key, value in checkpoint.items() if key not in (WEIGHTS, OPTIMIZERS))
    return checkpoint


def _read(
    kind: Kind, trainer: Trainer, io: SafeCheckpointIO, checkpoint_path: Any, weights_only: bool | None
) -> dict[str, Any]:
    io.wait()
    strategy = trainer.strategy
    path, team = local_path(strategy.broadcast(checkpoint_path)), io._team(trainer.world_size)
    # Rank 0 decides, so that a rank that cannot see the path fails in the same step as the others.
    is_stock, is_file = strategy.broadcast((is_stock_directory(path), path.is_file()))
    if is_stock:
        on_every_rank(team, path, partial(verify_stock_directory, path, team.rank, team.size))
        return _RestoredInPlace(type(strategy).load_checkpoint(strategy, path, weights_only))
    if not is_file:
        return restore(path, map_location="cpu", weights_only=weights_only, team=team, place=kind(trainer).place)
    # Nothing that training keeps may stay mapped to the file, which top-k will delete. `_apply` copies the rest.
    mapped, is_ours = map_file(path, weights_only=weights_only, team=team)
    # ModelParallelStrategy's gather drops `_metadata`. FSDPStrategy takes every file for one of its own.
    if not is_ours and (isinstance(strategy, FSDPStrategy) or not hasattr(mapped.get(WEIGHTS), "_metadata")):
        name_gathered_parameters(trainer, mapped.get(OPTIMIZERS, []))
    return {key: value if key in (WEIGHTS, OPTIMIZERS) else copy.deepcopy(value) for key, value in mapped.items()}


def _apply(
    kind: Kind, trainer: Trainer, io: SafeCheckpointIO, checkpoint: Mapping[str, Any], strict: bool = True
) -> None:
    """Runs after `on_load_checkpoint`. Lightning leaves the optimizers to these strategies too."""
    if not isinstance(checkpoint, _RestoredInPlace):
        live = kind(trainer)
        weights = live.sharded(checkpoint[WEIGHTS])
        try:
            with loading_weights(trainer.lightning_module):
                live.load_weights(weights, strict)
        except RuntimeError as error:
            raise misfit(trainer.ckpt_path, "the model", error) from error
        if live.fitting and OPTIMIZERS in checkpoint:  # Lightning explains a weights-only checkpoint itself
            states, count = checkpoint[OPTIMIZERS], len(trainer.optimizers)
            if strict and len(states) != count:
                detail = f"it holds {len(states)} of them, and the model has {count}"
                raise misfit(trainer.ckpt_path, "the optimizers", detail)
            with loading_optimizers(trainer, checkpoint):
                live.load_optimizers(states, strict)
    for parameter in trainer.lightning_module.parameters():
        adapters.after_load(parameter)
