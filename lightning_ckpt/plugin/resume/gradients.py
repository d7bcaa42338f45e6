"""Saves and restores the accumulated gradients that exist when a save comes between two optimizer steps.

A record holds the gradients if they are small and are all in `parameter.grad`. Otherwise `rerun` computes them again,
and the record holds a checksum to compare them with. Everything here is rank-local and runs in the training thread.
"""

import zlib
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt.plugin.resume import budget
from lightning_ckpt.plugin.resume.report import Report

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _parameters(trainer: Any) -> list[Any]:
    return [value for optimizer in trainer.optimizers for group in optimizer.param_groups for value in group["params"]]


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def exist(trainer: Any) -> bool:
    """Returns whether any parameter that is optimized has a gradient."""
    return any(parameter.grad is not None for parameter in _parameters(trainer))


def capture(trainer: Any) -> list[torch.Tensor | None] | None:
    """Returns a copy of this rank's part of each gradient, or None if the batches must run again instead."""
    parameters = _parameters(trainer)
    if _keeps_more_than_gradients(trainer.strategy.model) or any(map(_may_have_gradient_elsewhere, parameters)):
        return None
    gradients = [None if parameter.grad is None else _local(parameter.grad).detach() for parameter in parameters]
    if not budget.fits((gradient for gradient in gradients if gradient is not None), trainer.world_size):
        return None
    return [None if gradient is None else budget.copy_of(gradient) for gradient in gradients]


def _keeps_more_than_gradients(model: torch.nn.Module) -> bool:
    """Returns whether the DDP or FSDP1 wrapper keeps other state from the batches, such as the parameters used."""
    if isinstance(model, DistributedDataParallel):
        return bool(model.find_unused_parameters or model.static_graph)
    return bool(FullyShardedDataParallel.fsdp_modules(model))


def _may_have_gradient_elsewhere(parameter: Any) -> bool:
    """Returns whether a gradient may be in Megatron's buffer, or may wait for FSDP2 or DTensor to reduce it."""
    if isinstance(parameter, DTensor) and parameter.requires_grad:
        return getattr(parameter.grad, "placements", None) != parameter.placements
    return hasattr(parameter, "main_grad") or hasattr(parameter, "main_param")


def can_restore(trainer: Any, saved: list[torch.Tensor | None] | None) -> bool:
    """Returns whether what `capture` returned fits the present parameters."""
    parameters = _parameters(trainer)
    if saved is None or len(saved) != len(parameters):
        return False
    return all(
        gradient is None or (gradient.shape, gradient.dtype) == (_local(parameter).shape, parameter.dtype)
        for parameter, gradient in zip(parameters, saved, strict=True)
    )


def frozen(trainer: Any) -> list[int]:
    """Returns the indices of the parameters that are frozen but still have a gradient, as a GAN's critic may."""
    return [
        index for index, value in enumerate(_parameters(trainer)) if value.grad is not None and not value.requires_grad
    ]


def restore(trainer: Any, saved: list[torch.Tensor | None], was_frozen: list[int], report: Report) -> None:
    """Gives the parameters the gradients that `capture` returned.

    A parameter that has been frozen since the save gets no gradient, because the next step would update it.

    Args:
        was_frozen: What `frozen` returned.
    """
    for index, (parameter, gradient) in enumerate(zip(_parameters(trainer), saved, strict=True)):
        if gradient is not None and not parameter.requires_grad and index not in was_frozen:
            report.add("parameters that are now frozen have lost the gradients that no optimizer step had used yet")
            continue
        if gradient is not None:
            gradient = gradient.to(_local(parameter).device)
            if isinstance(parameter, DTensor):
                mesh, placements = parameter.device_mesh, parameter.placements
                gradient = DTensor.from_local(
                    gradient, mesh, placements, shape=parameter.shape, stride=parameter.stride()
                )
        parameter.grad = gradient


def checksum(trainer: Any) -> int:
    """Returns a checksum of the bits of this rank's gradients. They are summed on their device, without a copy."""
    sums = []
    for parameter in _parameters(trainer):
        gradient = None if parameter.grad is None else _local(parameter.grad).detach()
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.coalesce().values()
        if type(gradient) is torch.Tensor and (integer := _INTEGERS_BY_SIZE.get(gradient.element_size())):
            # A sum of integers that wraps around does not depend on the order of its terms.
            sums.append(gradient.view(integer).sum(dtype=integer))
    return zlib.crc32(repr([int(value) for value in sums]).encode())
