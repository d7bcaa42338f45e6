"""Tells a save which of a state's tensors are a running model's, and which of those DDP keeps equal."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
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
    """Looks at the models only when it is asked, since most saves need few of its answers. It serves one save.

    Args:
        models: The models, with their optimizers.
        modules: The modules whose weights the state holds, by their keys at its root.
    """

    def __init__(
        self,
        models: Sequence[LiveModel],
        modules: Mapping[Any, nn.Module],
        *,
        parallel_layout: str,
        ungathered: Mapping[Any, Any],
        from_rank_zero: Set[Address] = frozenset(),
    ) -> None:
        self._models, self._modules = models, modules
        self.parallel_layout, self.ungathered, self.from_rank_zero = parallel_layout, ungathered, from_rank_zero

    @cached_property
    def addresses(self) -> Set[int]:  # type: ignore[override]
        """The addresses of all parameters, buffers and optimizer state."""
        if self.ungathered:  # The live tensors themselves are compared, whatever a hook has done to the gathered ones.
            return frozenset()
        return addresses_of(
            tensor
            for model in self._models
            for tensor in (*model.module.buffers(), *with_optimizer_state(model, list(model.module.parameters())))
        )

    @cached_property
    def reduced(self) -> Set[int]:  # type: ignore[override]
        """The addresses of the parameters whose gradients DDP averages, and of their state in torch's optimizers."""
        tensors: list[torch.Tensor] = []
        for model in self._models:
            if model.ddp is not None:
                # Another optimizer may keep something of its own on each rank, such as the error of a compression.
                optimizers = [found for found in model.optimizers if type(found).__module__.startswith("torch.optim.")]
                parameters = trained_parameters(model.module, model.ddp.ignored)
                tensors += [*parameters, *_optimizer_state(optimizers, parameters)]
        return addresses_of(tensors)

    @cached_property
    def broadcast(self) -> Set[int]:  # type: ignore[override]
        """The addresses of the buffers that DDP overwrites with rank 0's before a forward pass."""
        return addresses_of(
            buffer
            for model in self._models
            if model.ddp is not None and model.ddp.broadcasts_buffers
            for name, buffer in model.module.named_buffers()
            if name not in model.ddp.ignored
        )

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


def addresses_of(tensors: Iterable[torch.Tensor]) -> set[int]:
    """Returns the addresses of those tensors that are plain, and of the parts of those that are wrappers."""
    addresses: set[int] = set()
    for tensor in map(adapters.unwrap, tensors):
        parts = [tensor] if adapters.is_plain(tensor) else wrappers.parts_of(tensor).values()
        addresses.update(part.data_ptr() for part in parts if adapters.is_plain(part))
    return addresses - {0}


def _optimizer_state(optimizers: Iterable[Any], parameters: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    for optimizer in optimizers:
        state = getattr(optimizer, "state", None)  # A facade for another library's optimizer may have none.
        for parameter in parameters if isinstance(state, Mapping) else ():
            # After its own load, ZeroRedundancyOptimizer has None for the parameters of other ranks.
            if isinstance(fields := state.get(parameter), Mapping):  # type: ignore[union-attr]
                yield from (value for value in fields.values() if isinstance(value, torch.Tensor))


def _state_dict_keys(module: nn.Module) -> Iterator[str]:
    """Yields the keys that the module's state dict has if nothing customizes it."""
    yield from (name for name, _ in module.named_parameters(remove_duplicate=False))
    yield from (name for name, _ in module.named_buffers(remove_duplicate=False))
    for path, submodule in module.named_modules(remove_duplicate=False):
        if type(submodule).get_extra_state is not nn.Module.get_extra_state:
            yield f"{path}._extra_state".removeprefix(".")
