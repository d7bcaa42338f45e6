"""A rank's own buffers while DDP accumulates gradients. Everything here is rank-local, in the training thread.

DDP overwrites every rank's buffers with rank 0's before a forward pass, which is why a checkpoint holds only those. But
it does not after a pass under `no_sync`, so between two optimizer steps a rank goes on with its own.
"""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt.plugin.resume import budget
from lightning_ckpt.plugin.resume.report import Report


def capture(trainer: Any) -> dict[str, torch.Tensor] | None:
    """Returns this rank's buffers if the next pass will not overwrite them. It is empty if they are too large."""
    model = trainer.strategy.model
    if not isinstance(model, DistributedDataParallel) or model.require_forward_param_sync or trainer.world_size == 1:
        return None
    buffers = dict(trainer.lightning_module.named_buffers())
    if not (buffers and model.broadcast_buffers):
        return None
    fits = budget.fits(buffers.values(), trainer.world_size)
    return {name: budget.copy_of(buffer) for name, buffer in buffers.items()} if fits else {}


def restore(trainer: Any, saved: dict[str, torch.Tensor] | None, report: Report) -> None:
    """Puts back what `capture` returned, and keeps DDP from overwriting it. All ranks must do that alike."""
    model = trainer.strategy.model
    if saved is None or not isinstance(model, DistributedDataParallel):
        return
    if not saved:
        report.add("every rank has rank 0's buffers, since their own were too large for the checkpoint")
        return
    model.require_forward_param_sync = False
    with torch.no_grad():
        for name, buffer in trainer.lightning_module.named_buffers():
            if name in saved and saved[name].shape == buffer.shape and not torch.equal(saved[name], buffer.cpu()):
                buffer.copy_(saved[name])
