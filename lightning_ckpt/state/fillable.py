"""Finds the live weights that a load may write into directly, since `load_state_dict` would only copy into them."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor
from lightning_ckpt.engine.requests import LiveWeight
from lightning_ckpt.formats.keys import plain_name

# The load hooks in these packages never look at a weight's values.
_TORCH_PACKAGES = ("torch.nn.", "torch.distributed.", "torch._dynamo.")


def fillable_weights(module: nn.Module) -> list[LiveWeight]:
    """Returns the plain parameters and buffers, and DTensors of plain tensors, that are loaded without user code."""
    by_storage: dict[int, list[tuple[str, torch.Tensor, bool]]] = defaultdict(list)
    for name, tensor, is_only_copied in _weights_of(module, "", is_only_copied=True):
        if adapters.is_plain(local := _local(tensor)) and local.numel():
            by_storage[local.untyped_storage().data_ptr()].append((plain_name(name), tensor, is_only_copied))
    weights = []
    for sharing in by_storage.values():
        names, tensors, are_only_copied = zip(*sharing, strict=True)
        # Different views of the same storage may overlap, and then the order of the copies matters.
        if all(are_only_copied) and len(set(map(id, tensors))) == 1 and _local(tensors[0]).is_contiguous():
            weights.append(LiveWeight(names=names, tensor=tensors[0].detach()))
    return weights


def _weights_of(module: nn.Module, prefix: str, is_only_copied: bool) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Yields each weight's name, the weight, and whether only torch's code will see its saved value."""
    hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    # `set_extra_state` runs before the children are loaded, and so may count on their weights being overwritten.
    steps = [module._load_from_state_dict, module.set_extra_state, *(getattr(hook, "func", hook) for hook in hooks)]
    is_only_copied &= all((getattr(step, "__module__", None) or "").startswith(_TORCH_PACKAGES) for step in steps)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            yield prefix + name, tensor, is_only_copied and name not in module._non_persistent_buffers_set
    for name, child in module._modules.items():
        if child is not None:
            yield from _weights_of(child, f"{prefix}{name}.", is_only_copied)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return dtensor.local_tensor(tensor) if dtensor.is_dtensor(tensor) else tensor
