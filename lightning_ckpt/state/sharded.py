"""The base class of the backends for torch's two kinds of sharding, DTensors and FSDP1."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from typing_extensions import override

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.requests import LoadTarget
from lightning_ckpt.errors import misfit
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.shard import Shape
from lightning_ckpt.state.backend import StateBackend, StateDict
from lightning_ckpt.state.exact_state import loading_optimizers, loading_weights
from lightning_ckpt.state.load_targets import LiveShards, ShardLikeLive
from lightning_ckpt.state.model import LiveModel, Source
from lightning_ckpt.state.names import with_plain_names


class ShardedBackend(StateBackend, LiveShards):
    """Loads by shards even where saves gather, so that no rank ever holds the whole model for a load.

    Attributes:
        gathers: Whether the user asked for saves to gather whole tensors on rank 0.
    """

    is_sharded = True

    def __init__(self, model: LiveModel, engine: Engine, *, gathers: bool) -> None:
        super().__init__(model, engine)
        self.gathers = gathers

    @override
    def load_target(self, *, with_optimizers: bool, is_unseen: bool = False) -> LoadTarget:
        return ShardLikeLive(
            self.model.topology,
            live=self,
            optimizer_count=len(self.model.optimizers),
            skips_optimizers=not with_optimizers,
            cuts_whole_state=is_unseen,
        )

    @override
    def has_weight(self, name: str) -> bool:
        return plain_name(name) in self._weights_by_plain_name

    @override
    def weight_template(self, name: str, shape: Shape) -> torch.Tensor | None:
        live = self._weights_by_plain_name.get(plain_name(name))
        is_template = isinstance(live, torch.Tensor) and adapters.is_distributed(live) and live.shape == shape
        return live if is_template else None

    @override
    def weight_destination(self, name: str, shape: Shape) -> torch.Tensor | None:
        # All weights are read before any is replaced. The copy of a trained weight takes the GPU memory that its
        # gradient will take later. The GPU may have no room for a copy of any other weight, such as a LoRA run's base,
        # so that copy stays on the CPU.
        live = self.weight_template(name, shape)
        if live is None or not dtensor.is_dtensor(live) or plain_name(name) in self._trained_weights:
            return live
        local = dtensor.local_tensor(live)
        if local.is_cpu:
            return live
        return dtensor.wrap_like(torch.empty((), dtype=live.dtype, device="cpu").expand(local.shape), live, shape)

    @override
    def load_weights(self, saved: Mapping[str, Any], source: Source, default: object = None) -> None:
        weights = with_plain_names(saved)  # `loading_weights` gives them their live names.
        for name, value in weights.items():
            # Whole tensors come from single files, and from keys that `on_load_checkpoint` has renamed.
            if isinstance(value, torch.Tensor):
                template = self.weight_destination(name, tuple(value.shape))
                if template is not None:
                    weights[name] = adapters.distribute_like(value, template, name)
        try:
            with loading_weights(self.model.module):
                self._load_sharded_weights(weights, source.strict)
        except RuntimeError as error:
            raise misfit(source.path, "the model", error) from error

    @override
    def load_optimizers(
        self, saved: Sequence[StateDict], weights: Mapping[str, Any], source: Source, default: object = None
    ) -> None:
        count = len(self.model.optimizers)
        if source.strict and len(saved) != count:
            raise misfit(source.path, "the optimizers", f"it holds {len(saved)} of them, and the model has {count}")
        with loading_optimizers(self.model, weights):
            self._load_sharded_optimizers(saved, source)

    @cached_property
    def _weights_by_plain_name(self) -> StateDict:
        """The model's sharded state dict, by plain names. Making it may be a collective."""
        return with_plain_names(self.live_weights())

    @cached_property
    def _trained_weights(self) -> set[str]:
        """The plain names of the weights that get gradients. Outside a fit there are no optimizers, so it is empty."""
        named = self.model.module.named_parameters(remove_duplicate=False) if self.model.optimizers else ()
        return {plain_name(name) for name, parameter in named if parameter.requires_grad}

    @abstractmethod
    def _load_sharded_weights(self, weights: StateDict, strict: bool) -> None:
        """Copies in weights that are sharded like the live ones."""

    @abstractmethod
    def _load_sharded_optimizers(self, saved: Sequence[StateDict], source: Source) -> None:
        """Gives each optimizer its state, whose tensors may be sharded already, or whole and mapped from a file."""
