"""The backend for a module that holds Megatron models, or whose optimizers are Megatron's."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ckpt.adapters.megatron import hooks, rng
from lightning_ckpt.adapters.megatron.model import Model, is_ddp, is_first_of_stage, pipeline_size
from lightning_ckpt.adapters.megatron.optimizer import collect_optimizers
from lightning_ckpt.adapters.megatron.sharding import collect
from lightning_ckpt.adapters.megatron.slots import ParameterMap, find_optimizers
from lightning_ckpt.engine.coordinator import LOCAL, Coordinator
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.requests import LoadTarget, Read
from lightning_ckpt.shard import ScatteredTensor, TensorInfo
from lightning_ckpt.state.backend import StateDict
from lightning_ckpt.state.model import LiveModel
from lightning_ckpt.state.replicated import ReplicatedBackend

RNG_TRACKER = "rng_tracker"  # An optimizer's state dict keeps Megatron's random streams under this key.


def read_scattered_lazily(info: TensorInfo) -> Read:
    """Is the load target that leaves Megatron's tensors on disk, for `megatron_loading` to read."""
    return Read.LAZY if info.scattered else Read.WHOLE


class MegatronBackend(ReplicatedBackend):
    """Collects Megatron's sharded state. Whatever lies outside Megatron's modules and optimizers counts as replicated.

    Its load methods take whole tensors, such as those of a file that stock Lightning wrote. `megatron_loading` applies
    a checkpoint whose tensors are sharded.

    Attributes:
        models: The Megatron models. There may be none, if only the optimizer is Megatron's.
        frozen_keys: The keys of the weights that some rank does not train.
    """

    def __init__(self, model: LiveModel, engine: Engine, *, models: Sequence[Model], frozen_keys: Set[str]) -> None:
        super().__init__(model, engine)
        self.models, self.frozen_keys = models, frozen_keys
        self.is_sharded = bool(models)

    @override
    def collect_weights(self, default: Callable[[], StateDict]) -> StateDict:
        if not self.models:
            return default()
        sharded: dict[str, ScatteredTensor] = {}
        for model in self.models:
            collect(model.sharded_state_dict(), model.prefix, sharded)
        state = self.outside_models(self.model.module.state_dict())
        if pipeline_size() > 1:  # Rank 0 then lacks the other stages' plain tensors, so each stage writes its own.
            for name, value in state.items():
                if isinstance(value, torch.Tensor):
                    sharded |= _written_by_first_of_stage(name, value)
        state.update(sharded)
        return state

    @override
    def collect_optimizer(
        self, optimizer: Optimizer, default: Callable[[], StateDict], coordinator: Coordinator
    ) -> StateDict:
        links = self.sharded_optimizers_in(optimizer)
        if not links:
            return default()
        return {**collect_optimizers(links, self.parameter_map(), self.frozen_keys), RNG_TRACKER: rng.collect_rng()}

    @override
    def load_target(self, *, with_optimizers: bool) -> LoadTarget:
        return read_scattered_lazily if self.models else super().load_target(with_optimizers=with_optimizers)

    @override
    def settled_weights(self) -> AbstractContextManager[None]:
        return hooks.fresh_weights(self.ddp_chunks(), find_optimizers(self.model.optimizers))

    @override
    def sample_weights(self) -> StateDict:
        return self.collect_weights(default=super().sample_weights)

    @override
    def replicated_addresses(self) -> set[int]:
        return set() if self.models else super().replicated_addresses()

    def ddp_chunks(self) -> list[Any]:
        """Returns Megatron's data-parallel wrappers, wherever the program keeps them."""

        def candidates() -> Iterator[Any]:
            yield self.model.wrapped
            for model in self.models:
                yield from model.wrappers
            for optimizer in find_optimizers(self.model.optimizers):
                yield from getattr(optimizer, "model_chunks", ())

        return list({id(chunk): chunk for chunk in candidates() if is_ddp(chunk)}.values())

    def sharded_optimizers_in(self, optimizer: Optimizer) -> list[Any]:
        """Returns the Megatron optimizers that it is or holds, or else itself if it trains a Megatron model."""
        if found := find_optimizers(optimizer):
            return found
        sharded = {id(parameter) for model in self.models for parameter in model.module.parameters()}
        trained = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
        return [] if sharded.isdisjoint(trained) else [optimizer]

    def parameter_map(self, metadata: dict[str, Any] | None = None) -> ParameterMap:
        """Returns what tells where each parameter lies in the checkpoint's tensors."""
        return ParameterMap(self.models, self.outside_models(dict(self.model.module.named_parameters())), metadata)

    def outside_models(self, named: Mapping[str, Any]) -> StateDict:
        """Returns those entries of a state dict that belong to no Megatron model."""
        paths = tuple(path for model in self.models for path in model.paths)
        outside = OrderedDict((name, value) for name, value in named.items() if not name.startswith(paths))
        vars(outside).update(getattr(named, "__dict__", {}))  # `_metadata` holds the modules' versions.
        return outside

    @override
    def _tensors_to_measure(self, optimizers: Sequence[Optimizer]) -> tuple[object, object]:
        if not self.models:
            return super()._tensors_to_measure(optimizers)
        states = [self.collect_optimizer(optimizer, optimizer.state_dict, LOCAL) for optimizer in optimizers]
        return self.sample_weights(), states


def _written_by_first_of_stage(name: str, value: torch.Tensor) -> dict[str, ScatteredTensor]:
    scattered: dict[str, ScatteredTensor] = {}
    collect(value, name, scattered)
    if is_first_of_stage():
        return scattered
    return {key: replace(tensor, shards=[]) for key, tensor in scattered.items()}
