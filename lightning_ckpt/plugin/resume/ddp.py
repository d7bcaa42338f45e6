"""Handles the state that DistributedDataParallel keeps between steps.

Everything here is rank-local and runs in the training thread.
"""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt.plugin.resume import budget
from lightning_ckpt.plugin.resume.report import Report


def capture_buffers(trainer: Any) -> dict[str, torch.Tensor] | None:
    """Returns copies of this rank's buffers, or None if DDP is about to overwrite them or there is nothing to keep.

    DDP overwrites every rank's buffers with rank 0's before a forward pass, which is why a checkpoint holds only rank
    0's. But DDP skips that after a pass under `no_sync`, so each rank keeps its own buffers between two optimizer
    steps.

    The result is an empty dict if the buffers are needed but are too large for a record.
    """
    model = trainer.strategy.model
    if not isinstance(model, DistributedDataParallel) or model.require_forward_param_sync or trainer.world_size == 1:
        return None
    buffers = dict(trainer.lightning_module.named_buffers())
    if not (buffers and model.broadcast_buffers):
        return None
    fits = budget.fits(buffers.values(), trainer.world_size)
    return {name: budget.copy_of(buffer) for name, buffer in buffers.items()} if fits else {}


def restore_buffers(trainer: Any, saved: dict[str, torch.Tensor] | None, report: Report) -> None:
    """Restores what `capture_buffers` returned, and keeps DDP from overwriting it in the next forward pass.

    All ranks must call this, because DDP's broadcast has to be skipped on all of them or on none.
    """
    model = trainer.strategy.model
    if saved is None or not isinstance(model, DistributedDataParallel):
        return
    if not saved:
        report.add("every rank has rank 0's buffers, since the buffers of all ranks were too large for the checkpoint")
        return
    model.require_forward_param_sync = False
    with torch.no_grad():
        for name, buffer in trainer.lightning_module.named_buffers():
            if name in saved and saved[name].shape == buffer.shape and not torch.equal(saved[name], buffer.cpu()):
                buffer.copy_(saved[name])


def report_first_reduction(trainer: Any, report: Report) -> None:
    """Reports if the first step will sum the ranks' gradients in another order than the saved run would have.

    A new DDP regroups its buckets after its first backward pass, and a value's place in its bucket decides in which
    order the ranks' terms are added. With two terms, the order makes no difference.
    """
    model = trainer.strategy.model
    if not isinstance(model, DistributedDataParallel) or not trainer.global_step:
        return
    regroups = model.static_graph or not model.find_unused_parameters
    if regroups and model.process_group.size() > 2:
        report.add("on more than two ranks, DDP's first step may round the sum of the gradients differently")
