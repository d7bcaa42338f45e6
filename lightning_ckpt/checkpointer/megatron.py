"""A Megatron model in a state, which is saved and loaded together with its optimizers. All ranks call it together."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from lightning_ckpt.adapters.megatron import offloading
from lightning_ckpt.adapters.megatron.model import as_holder, find_models, is_megatron_module
from lightning_ckpt.adapters.megatron.slots import find_optimizers
from lightning_ckpt.adapters.megatron.torch_dist import is_torch_dist
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import OPTIMIZERS, WEIGHTS
from lightning_ckpt.state import megatron_loading
from lightning_ckpt.state.megatron import MegatronBackend
from lightning_ckpt.state.model import LiveModel, Source, Topology
from lightning_ckpt.storage import StoragePath

# For a model, weak references to its optimizers, and the frozen keys that the ranks have agreed on for those.
_agreed: weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], frozenset[str]]] = weakref.WeakKeyDictionary()


def is_chunk_list(value: object) -> bool:
    """Returns whether it is a list of Megatron's modules, as its loops keep one model's virtual pipeline stages."""
    return isinstance(value, list | tuple) and bool(value) and all(map(is_megatron_module, value))


class MegatronGroup:
    """One Megatron model of a state, and the optimizers that train it.

    Attributes:
        key: The model's key in the state.
        optimizers: They are by their keys.
        backend: Serves all of them.
    """

    def __init__(
        self, key: Any, holder: nn.Module, optimizers: dict[Any, Any], engine: Engine, topology: Topology
    ) -> None:
        self.key, self.optimizers = key, optimizers
        model = LiveModel(module=holder, wrapped=holder, optimizers=list(optimizers.values()), topology=topology)
        self.backend = MegatronBackend(model, engine, models=find_models(holder), frozen_keys=frozenset())

    def agree_on_frozen_weights(self, coordinator: Coordinator) -> None:
        """Finds out which weights some rank does not train, since all must key their optimizer state alike."""
        # A new optimizer may have an old one's id on only some ranks, which would then skip the step.
        backend, identities = self.backend, list(map(weakref.ref, self.optimizers.values()))
        first = backend.models[0].module
        if identities and _agreed.get(first, ([], ()))[0] != identities:
            channel = coordinator.open("frozen weights", self.key)
            channel.all_ok("start", backend.engine.wait)
            with offloading.resident(backend.ddp_chunks(), "describe"):
                _agreed[first] = identities, backend.agree_on_frozen_keys(channel)
        backend.frozen_keys = _agreed[first][1] if identities else frozenset()

    def refuse_whole_tensors(self, checkpoint: Mapping[Any, Any], path: StoragePath) -> None:
        """Raises if a single file has any of its entries, since nothing in that says which rank's shards they are."""
        if not checkpoint.keys().isdisjoint([self.key, *self.optimizers]):
            raise CheckpointError(
                f"{path} is a single file, so it holds no Megatron model that lightning_ckpt has saved. Load it as it "
                "was saved."
            )

    def load(self, checkpoint: dict[Any, Any], path: StoragePath, source: Source, coordinator: Coordinator) -> None:
        """Takes its entries out of a checkpoint whose sharded tensors are still on disk, and reads them into place."""
        # An optimizer that the checkpoint lacks comes last, and then takes its master weights from the loaded model.
        keys = sorted(self.optimizers, key=lambda key: key not in checkpoint)
        states = [checkpoint.pop(key) for key in keys if key in checkpoint]
        lazy = megatron_loading.LazyCheckpoint({OPTIMIZERS: states}, path=path, weights_only=source.weights_only)
        self.backend.model = replace(self.backend.model, optimizers=[self.optimizers[key] for key in keys])
        if self.key in checkpoint:
            lazy[WEIGHTS] = checkpoint.pop(self.key)
            megatron_loading.load_weights(self.backend, lazy, strict=source.strict, coordinator=coordinator)
            if not (keys or source.caller_reloads_masters):
                megatron_loading.warn_of_old_masters(self.backend, path)
        if keys and (states or WEIGHTS in lazy):
            megatron_loading.load_optimizers(self.backend, lazy, strict=source.strict, coordinator=coordinator)


def refuse_torch_dist(path: StoragePath) -> None:
    """Raises if Megatron wrote the checkpoint. Its keys are not those of a state, so a lax load would find nothing."""
    if isinstance(path, Path) and is_torch_dist(path):
        raise CheckpointError(
            f"{path} is in Megatron's torch_dist format, which does not load into a dict of objects. Load it once "
            "with Megatron's dist_checkpointing.load, as you did before. Later saves then load here."
        )


def groups_in(state: Mapping[Any, Any], engine: Engine, topology: Topology) -> list[MegatronGroup]:
    """Returns a group for each of a state's entries that is, lists or holds a Megatron model."""
    modules = {key: value for key, value in state.items() if isinstance(value, nn.Module) or is_chunk_list(value)}
    holders = {key: holder for key, value in modules.items() if find_models(holder := as_holder(value))}
    optimizers: dict[Any, dict[Any, Any]] = {key: {} for key in holders}
    for key, value in state.items():
        if key not in modules and (links := find_optimizers(value) if hasattr(value, "state_dict") else []):
            owners = [owner for owner, holder in holders.items() if len(holders) == 1 or _trains(links, holder)]
            if len(owners) != 1:
                raise CheckpointError(
                    f"{key!r} is Megatron's optimizer, and the state does not show which model it trains. Put that "
                    "model, or the list of its chunks, into the state."
                )
            optimizers[owners[0]][key] = value
        elif hasattr(value, "param_groups") and key not in modules:  # One of torch's may train such a model too.
            for owner in [owner for owner, holder in holders.items() if _trains([value], holder)][:1]:
                optimizers[owner][key] = value
    return [MegatronGroup(key, holder, optimizers[key], engine, topology) for key, holder in holders.items()]


def _trains(optimizers: list[Any], holder: nn.Module) -> bool:
    parameters = [parameter for model in find_models(holder) for parameter in model.module.parameters()]
    # In mixed precision, an optimizer steps a parameter's master weight.
    known = {
        id(tensor) for parameter in parameters for tensor in (parameter, getattr(parameter, "main_param", parameter))
    }
    chunks = [
        parameter
        for optimizer in optimizers
        for chunk in getattr(optimizer, "model_chunks", ())
        for parameter in chunk.parameters()
    ]
    stepped = [tensor for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]]
    return not known.isdisjoint(map(id, (*chunks, *stepped)))
