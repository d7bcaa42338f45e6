"""Tells a save which of a state's tensors are a running model's, and which of those DDP keeps equal."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from lightning_ckpt import adapters
from lightning_ckpt.adapters import wrappers
from lightning_ckpt.engine.requests import LiveState
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.shard import Address
from lightning_ckpt.state.model import LiveModel


class LiveTensors(LiveState):
    """Answers one save's questions about the live models. It works lazily, because most saves need few answers.

    Args:
        models: The models, with their optimizers.
        modules: The modules whose weights the state holds, by their keys at its root.
    """

    def __init__(
        self,
        models: Sequence[LiveModel],
        modules: Mapping[Any, nn.Module],
        *,
        parallel_layout: str | None,
        ungathered: Mapping[Any, Any],
        sections_before_hooks: Set[Address] = frozenset(),
        is_compared: Callable[[Address], bool] = lambda section: True,
    ) -> None:
        self._models, self._modules, self.sections_before_hooks = models, modules, sections_before_hooks
        self.parallel_layout, self.ungathered, self._is_compared = parallel_layout, ungathered, is_compared

    @cached_property
    def averaged_state(self) -> Set[int]:  # type: ignore[override]
        """The data pointers of what torch's optimizers keep for the parameters whose gradients DDP averages."""
        tensors: list[torch.Tensor] = []
        for model in self._models:
            if model.ddp is not None:
                # Other optimizers may keep state that differs by rank, such as the error of a gradient compression.
                optimizers = [found for found in model.optimizers if type(found).__module__.startswith("torch.optim.")]
                tensors += _optimizer_state(optimizers, trained_parameters(model.module, model.ddp.ignored))
        return data_pointers_of(tensors)

    @cached_property
    def broadcast(self) -> Set[int]:  # type: ignore[override]
        """The data pointers of the buffers that DDP will overwrite with rank 0's before the next forward pass."""
        return data_pointers_of(
            buffer
            for model in self._models
            if model.ddp is not None and model.ddp.broadcasts_buffers
            for name, buffer in model.module.named_buffers()
            if name not in model.ddp.ignored
        )

    @override
    def is_compared(self, section: Address) -> bool:
        return self._is_compared(section)

    @override
    def plain_weights(self, section: Address) -> Mapping[str, torch.Tensor]:
        module = self._modules.get(section[0]) if len(section) == 1 else None
        if module is None:
            return {}
        named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        return {plain_name(name): value for name, value in named if not adapters.is_distributed(value)}

    @override
    def weight_names(self, section: Address) -> Set[str] | None:
        module = self._modules.get(section[0]) if len(section) == 1 else None
        return None if module is None else weight_names_of(module)


def weight_names_of(module: nn.Module) -> set[str]:
    """Returns the plain names of a module's weights, without making its state dict, which may be a collective."""
    return set(map(plain_name, _state_dict_keys(module)))


def trained_parameters(module: nn.Module, ignored: Set[str]) -> list[torch.Tensor]:
    """Returns the parameters that take gradients, except those with these names."""
    return [value for name, value in module.named_parameters() if value.requires_grad and name not in ignored]


def with_optimizer_state(model: LiveModel, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the parameters, and the tensors that the model's optimizers keep for them."""
    return [*parameters, *_optimizer_state(model.optimizers, parameters)]


def data_pointers_of(tensors: Iterable[torch.Tensor]) -> set[int]:
    """Returns the data pointers of the plain tensors, and of the inner tensors of the wrappers."""
    addresses: set[int] = set()
    for tensor in map(adapters.unwrap, tensors):
        parts = [tensor] if adapters.is_plain(tensor) else wrappers.parts_of(tensor).values()
        addresses.update(part.data_ptr() for part in parts if adapters.is_plain(part))
    return addresses - {0}


def _optimizer_state(optimizers: Iterable[Any], parameters: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    for optimizer in optimizers:
        state = getattr(optimizer, "state", None)  # A facade for another library's optimizer may have none.
        for parameter in parameters if isinstance(state, Mapping) else ():
            # After it has loaded a state dict, ZeroRedundancyOptimizer has None for the parameters of other ranks.
            if isinstance(fields := state.get(parameter), Mapping):  # type: ignore[union-attr]
                yield from (value for value in fields.values() if isinstance(value, torch.Tensor))


def _state_dict_keys(module: nn.Module) -> Iterator[str]:
    """Yields the keys that the module's state dict has if nothing customizes it."""
    yield from (name for name, _ in module.named_parameters(remove_duplicate=False))
    yield from (name for name, _ in module.named_buffers(remove_duplicate=False))
    for path, submodule in module.named_modules(remove_duplicate=False):
        if type(submodule).get_extra_state is not nn.Module.get_extra_state:
            yield f"{path}._extra_state".removeprefix(".")
