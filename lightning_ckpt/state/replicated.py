"""The backend for one device and for DDP."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.requests import LiveWeight
from lightning_ckpt.state.backend import StateBackend, StateDict
from lightning_ckpt.state.exact_state import loading_optimizers, loading_weights
from lightning_ckpt.state.fillable import fillable_weights
from lightning_ckpt.state.model import Source
from lightning_ckpt.state.named_optimizers import number_parameters


class ReplicatedBackend(StateBackend):
    """Serves a model that every rank holds whole. It leaves the work to the framework, and only keeps loads exact."""

    is_sharded = False

    @override
    def collect_weights(self, default: Callable[[], StateDict]) -> StateDict:
        return default()

    @override
    def collect_optimizer(
        self, optimizer: Optimizer, default: Callable[[], StateDict], coordinator: Coordinator
    ) -> StateDict:
        return default()

    @override
    def fillable_weights(self) -> list[LiveWeight]:
        return fillable_weights(self.model.module)

    @override
    def load_weights(self, saved: Mapping[str, Any], source: Source, default: Callable[[], object]) -> None:
        with loading_weights(self.model.module):
            default()

    @override
    def load_optimizers(
        self, saved: Sequence[StateDict], weights: Mapping[str, Any], source: Source, default: Callable[[], object]
    ) -> None:
        for optimizer, state in zip(self.model.optimizers, saved, strict=False):
            if isinstance(optimizer, Optimizer) and isinstance(state, dict):
                number_parameters(self.model.module, optimizer, state, source)
        with loading_optimizers(self.model, weights):
            default()
