"""Get ready for the first save, and report what each one has cost."""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities import rank_zero_info

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, wrappers
from lightning_ckpt.engine.save import Receipt
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.plugin import megatron
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.shard import ScatteredTensor
from lightning_ckpt.storage import StoragePath

_ALLOWANCE = 1.02  # for headers, and for an uneven share


def prepare_buffer(trainer: Trainer, io: SafeCheckpointIO, directory: StoragePath, weights_only: bool) -> None:
    """After the first step, when the optimizers have their state. A save that needs more gets a new buffer."""
    coordinator, module, is_file = io._team(trainer.world_size), trainer.lightning_module, io._runtime.layout == "file"
    optimizers = [] if weights_only else trainer.optimizers
    if megatron.models_of(trainer):
        state: Any = [
            megatron.weights(trainer, io),
            [megatron.optimizer_state(trainer, io, each) for each in optimizers],
        ]
    else:
        state = [dict(module.named_parameters()), dict(module.named_buffers()), [dict(o.state) for o in optimizers]]
    size = sum(_share(tensor, address[0] == 0, trainer, is_file) for address, tensor in find_tensors(state).values())
    if is_a(trainer.strategy, FSDPStrategy):  # whose live tensors are plain shards
        size *= coordinator.size
    gpu = trainer.strategy.root_device if trainer.strategy.root_device.type == "cuda" else None
    needed = 0 if is_file and coordinator.rank else int(size * _ALLOWANCE)
    io._saver.prepare(coordinator, directory, needed, io._runtime.mode == "spawn", gpu)


def _share(tensor: Any, is_weight: bool, trainer: Trainer, is_file: bool) -> float:
    if isinstance(tensor, ScatteredTensor):
        own = sum(shard.values.nbytes for shard in tensor.shards)
        return min(own, math.prod(tensor.shape) * tensor.dtype.itemsize / trainer.world_size) if is_weight else own
    local = wrappers.local_of(tensor)
    size = sum(part.nbytes for part in wrappers.parts_of(local).values() or [local] if adapters.is_plain(part))
    size += 4 * local.numel() * (is_weight and wrappers.is_quantized(local))
    if dtensor.is_dtensor(tensor):
        size = size * tensor.numel() / max(1, local.numel())
    elif isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad and not is_file:
        return float(size * trainer.is_global_zero)
    return float(size if is_file else size / trainer.world_size)


def report(trainer: Trainer, receipt: Receipt, stall: float, step: int, succeeded: bool) -> None:
    if not (succeeded and trainer.is_global_zero):
        return
    rank_zero_info(
        f"lightning_ckpt: saved {receipt.target}: {receipt.size / 1e9:.3g} GB. "
        f"The write took {receipt.write_seconds:.2f} s, and training waited {stall:.3f} s."
    )
    metrics = {"stall_seconds": stall, "write_seconds": receipt.write_seconds, "bytes": receipt.size}
    for logger in trainer.loggers if trainer.state.status == TrainerStatus.RUNNING else ():  # else they are finalized
        logger.log_metrics({f"checkpoint/{name}": value for name, value in metrics.items()}, step=step)
