"""The interface between a running model and its state dicts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.adapters import wrappers
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.requests import LoadTarget
from lightning_ckpt.state import buffer_size
from lightning_ckpt.state.late_copy import state_of
from lightning_ckpt.state.load_targets import ShardLikeLive
from lightning_ckpt.state.model import LiveModel, Source

StateDict = dict[str, Any]


class StateBackend(ABC):
    """Collects one model's state for a save, names the targets for a load, and puts loaded state in place.

    A backend is cheap to make, and is made anew for each use, since models and optimizers come and go. Only the
    training thread calls it. If it `is_sharded`, all ranks must call its methods together.

    Some methods take a `default`, which is how the caller's framework would do the same thing. A backend uses that for
    state that every rank holds whole, so that the framework's customizations stay in force.

    Attributes:
        is_sharded: Whether no single rank holds the whole state.
    """

    is_sharded: bool
    _holds_plain_shards: ClassVar[bool] = False  # Its live tensors are shards that do not say so.

    def __init__(self, model: LiveModel, engine: Engine) -> None:
        self.model, self.engine = model, engine

    @abstractmethod
    def collect_weights(self, default: Callable[[], StateDict]) -> StateDict:
        """Returns the weights to save. They may be views of the live ones."""

    @abstractmethod
    def collect_optimizer(
        self, optimizer: Optimizer, default: Callable[[], StateDict], coordinator: Coordinator
    ) -> StateDict:
        """Returns one optimizer's state to save. `coordinator` has the ranks that are known to make this call."""

    @abstractmethod
    def load_weights(self, saved: Mapping[str, Any], source: Source, default: Callable[[], object]) -> None:
        """Copies loaded weights into the model."""

    @abstractmethod
    def load_optimizers(
        self, saved: Sequence[StateDict], weights: Mapping[str, Any], source: Source, default: Callable[[], object]
    ) -> None:
        """Gives each optimizer its loaded state. The `weights` that were saved with it show which dtypes changed."""

    def load_target(self, *, with_optimizers: bool) -> LoadTarget:
        """Returns what says, for one load, how to read each tensor of a Trainer's checkpoint."""
        return ShardLikeLive(self.model.topology, live=None, optimizer_count=len(self.model.optimizers))

    def settled_weights(self) -> AbstractContextManager[None]:
        """Returns a context within which the live weights are up to date, and stay so."""
        return nullcontext()

    def sample_weights(self) -> StateDict:
        """Returns the weights in the form in which a save will meet them, as far as that takes no gather or copy."""
        module = self.model.module
        return dict((*module.named_parameters(), *module.named_buffers()))

    def replicated_addresses(self) -> set[int]:
        """Returns the addresses of the plain tensors that data parallelism keeps equal on all ranks.

        Those are the trained parameters and their optimizer state. Of anything else, Lightning saves rank 0's.
        """
        module = self.model.module
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        trained = [value for name, value in module.named_parameters() if value.requires_grad and name not in ignored]
        tensors: list[torch.Tensor] = list(trained)
        for state in map(state_of, self.model.optimizers):
            for parameter in trained:
                tensors += [value for value in state.get(parameter, {}).values() if isinstance(value, torch.Tensor)]
        parts = [
            part for tensor in map(adapters.unwrap, tensors) for part in wrappers.parts_of(tensor).values() or [tensor]
        ]
        return {part.data_ptr() for part in parts if adapters.is_plain(part)} - {0}

    def estimate_snapshot(self, layout: str, *, with_optimizers: bool) -> int:
        """Returns about how many bytes this rank's snapshot will take, without collecting the state if it can."""
        optimizers = self.model.optimizers if with_optimizers else []
        weights, others = self._tensors_to_measure(optimizers)
        size = buffer_size.estimate(weights, others, layout=layout, topology=self.model.topology)
        return size * self.model.topology.world_size if self._holds_plain_shards else size

    def _tensors_to_measure(self, optimizers: Sequence[Optimizer]) -> tuple[object, object]:
        """Returns a tree with the weights, and one with the other tensors of a save."""
        module = self.model.module
        others = [dict(module.named_buffers()), [dict(optimizer.state) for optimizer in optimizers]]
        return dict(module.named_parameters()), others
