"""The backend for FSDP2, tensor parallelism, and any other model whose parameters are DTensors."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ckpt import adapters
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.requests import LiveWeight
from lightning_ckpt.shard import Shape
from lightning_ckpt.state import named_optimizers
from lightning_ckpt.state.backend import StateDict
from lightning_ckpt.state.fillable import fillable_weights
from lightning_ckpt.state.model import Source
from lightning_ckpt.state.names import with_plain_names
from lightning_ckpt.state.sharded import ShardedBackend


class DTensorBackend(ShardedBackend):
    """Collects views of the live tensors.

    Lightning uses torch's state dict helpers instead. Those make a blocking copy of everything, and step an optimizer
    that has no state yet.
    """

    @override
    def collect_weights(self, default: Callable[[], StateDict]) -> StateDict:
        if not self.gathers:
            return with_plain_names(self.live_weights())
        return get_model_state_dict(self.model.module, options=StateDictOptions(full_state_dict=True, cpu_offload=True))

    @override
    def collect_optimizer(
        self, optimizer: Optimizer, default: Callable[[], StateDict], coordinator: Coordinator
    ) -> StateDict:
        return named_optimizers.collect(
            self.model, optimizer, gather=self.gathers, engine=self.engine, coordinator=coordinator
        )

    @override
    def ungathered_weights(self) -> StateDict | None:
        return with_plain_names(self.live_weights()) if self.gathers else None

    @override
    def ungathered_optimizer(self, optimizer: Optimizer, coordinator: Coordinator) -> StateDict | None:
        if not self.gathers:
            return None
        return named_optimizers.collect(
            self.model, optimizer, gather=False, engine=self.engine, coordinator=coordinator
        )

    @override
    def sample_weights(self) -> StateDict:
        return {} if self.gathers else super().sample_weights()

    @override
    def meshes(self) -> list[Any]:
        self.live_weights()  # This makes FSDP2 reshard any parameters that it has left gathered.
        return super().meshes()

    @override
    def fillable_weights(self) -> list[LiveWeight]:
        self.live_weights()  # This makes FSDP2 reshard any parameters that it has left gathered.
        return fillable_weights(self.model.module)

    @override
    def optimizer_template(self, optimizer: int, parameter: str | int, shape: Shape) -> torch.Tensor | None:
        live = self._parameters[optimizer].get(parameter)
        return live if adapters.is_distributed(live) else None

    @cached_property
    def _parameters(self) -> list[dict[str | int, torch.Tensor]]:
        """Each optimizer's parameters, both by name and by position."""
        self.live_weights()  # This makes FSDP2 reshard any parameters that it has left gathered.
        named = [named_optimizers.parameters_of(self.model.module, optimizer) for optimizer in self.model.optimizers]
        return [parameters | dict(enumerate(parameters.values())) for parameters in named]

    @override
    def _load_sharded_weights(self, weights: StateDict, strict: bool) -> None:
        self.model.module.load_state_dict(weights, strict=strict)

    @override
    def _load_sharded_optimizers(self, saved: Sequence[StateDict], source: Source) -> None:
        self.live_weights()  # This makes FSDP2 reshard any parameters that it has left gathered.
        for optimizer, state in zip(self.model.optimizers, saved, strict=False):
            named_optimizers.restore(self.model, optimizer, state, source)
