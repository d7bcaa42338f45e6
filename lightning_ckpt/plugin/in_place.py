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
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.loader import map_file, restore
from lightning_ckpt.engine.opening import on_every_rank
from lightning_ckpt.errors import misfit
from lightning_ckpt.formats.dcp.directory import is_stock_directory, verify_stock_directory
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.plugin import contract
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.plugin.exact_state import forget_derived, loading_optimizers, loading_weights
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.named_optimizers import name_gathered_parameters
from lightning_ckpt.plugin.placement import Placement
from lightning_ckpt.plugin.trainee import Trainee
from lightning_ckpt.storage import StoragePath, locate

WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"


class _RestoredInPlace(dict[str, Any]):
    """What is left of a checkpoint once its weights and optimizers are in place."""


class Live(Placement, ABC):
    """The running model, into which a checkpoint's state goes."""

    @abstractmethod
    def load_weights(self, weights: dict[str, Any], strict: bool) -> None: ...

    @abstractmethod
    def load_optimizers(self, states: list[dict[str, Any]], strict: bool) -> None: ...

    def apply_weights(self, saved: Mapping[str, Any], strict: bool) -> None:
        """Whole tensors come from single files, and from keys that `on_load_checkpoint` has renamed."""
        weights = with_plain_names(saved)  # `loading_weights` gives them the live ones
        for name, value in weights.items():
            if isinstance(value, torch.Tensor) and (template := self.template(name, tuple(value.shape))) is not None:
                weights[name] = adapters.distribute_like(value, template, name)
        try:
            with loading_weights(self.trainee.module):
                self.load_weights(weights, strict)
        except RuntimeError as error:
            raise misfit(self.trainee.path, "the model", error) from error


def with_plain_names(weights: Mapping[str, Any]) -> dict[str, Any]:
    result = OrderedDict((plain_name(name), value) for name, value in weights.items())
    vars(result).update(getattr(weights, "__dict__", {}))  # `_metadata` holds the modules' versions
    return result


def survey(coordinator: Coordinator, path: StoragePath) -> list[bool]:
    """Whether it is one of Lightning's directories, and whether it is a file.

    Rank 0 decides, so that a rank that cannot see the path fails in the same step as the others.
    """
    verdict: list[bool] = coordinator.exchange(
        "look", path, lambda: None, lambda ranks: [[is_stock_directory(path), path.is_file()]] * len(ranks)
    )
    return verdict


Kind = Callable[[Trainee], Live]


def replacements(kind: Kind) -> dict[str, Callable[..., Any]]:
    return {"load_checkpoint": partial(_load, kind), "load_model_state_dict": partial(_apply, kind)}


def _load(
    kind: Kind, trainer: Trainer, io: SafeCheckpointIO, checkpoint_path: Any, weights_only: bool | None = None
) -> dict[str, Any]:
    weights_only = contract.default_weights_only(trainer.strategy, weights_only)
    checkpoint = _read(kind, Trainee.of(trainer, io), checkpoint_path, weights_only)
    if io._runtime.callers is None:  # not the Trainer's restore, and this strategy's callers expect a load in place
        _apply(kind, trainer, io, checkpoint, trainer.lightning_module.strict_loading)
        return _RestoredInPlace((key, value) for key, value in checkpoint.items() if key not in (WEIGHTS, OPTIMIZERS))
    return checkpoint


def _read(kind: Kind, trainee: Trainee, checkpoint_path: Any, weights_only: bool | None) -> dict[str, Any]:
    trainee.io.wait()
    strategy = trainee.strategy
    path, coordinator = locate(strategy.broadcast(checkpoint_path)), trainee.io._team(strategy.world_size)
    is_stock, is_file = survey(coordinator, path)
    if is_stock:
        on_every_rank(coordinator, path, partial(verify_stock_directory, path, coordinator.rank, coordinator.size))
        options = [weights_only] if contract.takes_weights_only(strategy) else []
        return _RestoredInPlace(type(strategy).load_checkpoint(strategy, path, *options))
    if not is_file:
        return restore(
            path, map_location="cpu", weights_only=weights_only, coordinator=coordinator, place=kind(trainee).place
        )
    # Nothing that training keeps may stay mapped to the file, which top-k will delete. `_apply` copies the rest.
    mapped, is_ours = map_file(path, weights_only=weights_only, coordinator=coordinator)
    # ModelParallelStrategy's gather drops `_metadata`. FSDPStrategy takes every file for one of its own.
    if not is_ours and (is_a(strategy, FSDPStrategy) or not hasattr(mapped.get(WEIGHTS), "_metadata")):
        name_gathered_parameters(trainee, mapped.get(OPTIMIZERS, []))
    return {key: value if key in (WEIGHTS, OPTIMIZERS) else copy.deepcopy(value) for key, value in mapped.items()}


def _apply(
    kind: Kind, trainer: Trainer, io: SafeCheckpointIO, checkpoint: Mapping[str, Any], strict: bool = True
) -> None:
    """Runs after `on_load_checkpoint`. Lightning leaves the optimizers to these strategies too."""
    if isinstance(checkpoint, _RestoredInPlace):
        forget_derived(trainer.lightning_module)
        return
    live = kind(trainee := Trainee.of(trainer, io))
    live.apply_weights(checkpoint[WEIGHTS], strict)
    if trainee.fitting and OPTIMIZERS in checkpoint:  # Lightning explains a weights-only checkpoint itself
        states, count = checkpoint[OPTIMIZERS], len(trainee.optimizers)
        if strict and len(states) != count:
            raise misfit(trainee.path, "the optimizers", f"it holds {len(states)} of them, and the model has {count}")
        with loading_optimizers(trainee, checkpoint[WEIGHTS]):
            live.load_optimizers(states, strict)
