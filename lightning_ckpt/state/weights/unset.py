"""Allocates meta tensors, and initializes tensors that the file does not hold. Nothing here talks to other ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, peft, transformers, wrappers
from lightning_ckpt.formats.keys import plain_name

Tensors = Mapping[str, torch.Tensor]


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns all parameters and buffers by their plain names, including non-persistent buffers."""
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {plain_name(name): tensor for name, tensor in named}


def is_meta(tensor: torch.Tensor) -> bool:
    """Returns whether this rank's part of the tensor is on the meta device."""
    return bool(wrappers.local_of(tensor).is_meta)


def first_values(module: nn.Module, wanted: Tensors, seed: int) -> dict[str, torch.Tensor]:
    """Returns whole initial values for the `wanted` tensors that their library can initialize. The module is unchanged.

    Ranks that give the same seed get the same values.
    """
    values: dict[int, torch.Tensor] = {}
    pending = {id(tensor) for tensor in wanted.values()}
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        for scope, initialize in _initializers(module, pending) if pending else ():
            with _standing_in(scope, pending) as results:
                initialize()
                values |= results()
            pending.difference_update(values)
    return {name: values[id(tensor)] for name, tensor in wanted.items() if id(tensor) in values}


def _initializers(module: nn.Module, pending: set[int]) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    """Yields every submodule that still has a pending tensor, with the function that initializes it."""

    def has_pending(scope: nn.Module, *, recurse: bool) -> bool:
        return not pending.isdisjoint(map(id, (*scope.parameters(recurse), *scope.buffers(recurse))))

    for _, layer, initialize in peft.initializers(module):
        if has_pending(layer, recurse=True):
            yield layer, initialize
    added = peft.adapter_prefixes(module)
    models: dict[str, Any] = {}
    for path, part in module.named_modules():
        # The innermost model is used, because the parts of a composite model have separate initializers.
        model = models[path] = part if transformers.is_pretrained(part) else models.get(path.rpartition(".")[0])
        if has_pending(part, recurse=False) and not plain_name(f"{path}.").startswith(added):
            if model is not None:
                yield part, partial(transformers.initialize, model, part)
            elif callable(reset := getattr(part, "reset_parameters", None)):
                yield part, reset


@contextmanager
def _standing_in(scope: nn.Module, wanted: set[int]) -> Iterator[Callable[[], dict[int, torch.Tensor]]]:
    """Temporarily replaces a module's tensors by plain stand-ins, so that an initializer cannot touch the real tensors.

    Only the stand-ins for the `wanted` ids have memory. The context yields a function that returns the stand-ins that
    have been initialized, keyed by those ids.
    """
    places: list[tuple[dict[str, Any], str, torch.Tensor]] = []

    def results() -> dict[int, torch.Tensor]:
        candidates = {id(real): holder[name].detach() for holder, name, real in places if id(real) in wanted}
        return {key: values for key, values in candidates.items() if not (values.is_meta or _is_blank(values))}

    with ExitStack() as undo:
        for part in scope.modules():
            holders: list[dict[str, Any]] = [part._parameters, part._buffers]
            for holder in holders:
                for name, real in holder.items():
                    if real is not None:
                        places.append((holder, name, real))
                        undo.callback(holder.__setitem__, name, real)
                        blank = _blank_like(real, "cpu" if id(real) in wanted else "meta")
                        holder[name] = nn.Parameter(blank, requires_grad=False) if holder is part._parameters else blank
        yield results


def _blank_value(dtype: torch.dtype) -> float:
    """Returns a marker value that no initializer would fill a whole tensor with, if the dtype has such a value."""
    if dtype.is_floating_point or dtype.is_complex:
        return float("nan")
    return False if dtype == torch.bool else torch.iinfo(dtype).max


def _blank_like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.full(tensor.shape, _blank_value(tensor.dtype), dtype=tensor.dtype, device=device)


def _is_blank(values: torch.Tensor) -> bool:
    if values.is_floating_point() or values.is_complex():
        return bool(values.isnan().any())
    return bool(values.numel() and (values == _blank_value(values.dtype)).all())


def materialize(module: nn.Module, names: set[str]) -> None:
    """Gives uninitialized memory to the meta tensors with these plain names. Unlike `to_empty`, it keeps their ties."""
    tensors = tensors_of(module)
    device = _device_for(list(tensors.values()))
    wanted = {id(tensor): tensor for name, tensor in tensors.items() if name in names and is_meta(tensor)}
    subclassed = set()
    for key, tensor in wanted.items():
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            subclassed.add(key)
            continue
        empty = torch.empty_like(tensor.detach(), device=device)
        empty = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
        vars(empty).update(vars(tensor))
        torch.utils.swap_tensors(tensor, empty)
    if subclassed:  # `to_empty` also goes through `_apply`, after which FSDP2 picks up the new memory.

        def with_memory(tensor: torch.Tensor) -> torch.Tensor:
            return torch.empty_like(tensor, device=device) if id(tensor) in subclassed and is_meta(tensor) else tensor

        module._apply(with_memory)


def _device_for(tensors: list[Any]) -> torch.device:
    """Returns the device of a model's mesh, or else that of its allocated tensors, or else the default device."""
    for tensor in filter(adapters.is_distributed, tensors):
        if dtensor.is_dtensor(tensor) and is_meta(tensor):
            return torch.device(tensor.device_mesh.device_type)
    devices = (*(wrappers.local_of(tensor).device for tensor in tensors), torch.get_default_device())
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))
