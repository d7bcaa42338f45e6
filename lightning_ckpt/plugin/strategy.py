"""Route a strategy's saves and loads through the IO, by shadowing its methods on the instance.

The replacements are partials of module-level functions, since closures would make the Trainer unpicklable.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy

from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin import model_parallel
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.shard import Address


def route_through_io(trainer: Trainer) -> SafeCheckpointIO:
    """Install a default IO if the Trainer has none. Calling this again changes nothing."""
    if not isinstance(trainer, Trainer):
        raise CheckpointError(
            f"lightning_ckpt serves the Trainer of lightning.pytorch, not of {type(trainer).__module__}. "
            "Import Trainer and LightningModule from lightning.pytorch."
        )
    strategy = trainer.strategy
    replacements: dict[str, Callable[..., Any]] = {"save_checkpoint": _save, "load_checkpoint": _load}
    stock: type = Strategy
    if isinstance(strategy, ModelParallelStrategy):
        stock, replacements = ModelParallelStrategy, replacements | model_parallel.replacements(strategy)
    io = install_io(strategy, stock, list(replacements))
    for name, method in replacements.items():
        setattr(strategy, name, partial(method, trainer, io))
    current = trainer.save_checkpoint
    inner = current.args[0] if isinstance(current, partial) and current.func is _save_on_all_ranks else current
    trainer.save_checkpoint = partial(_save_on_all_ranks, inner, trainer, io)  # type: ignore[method-assign]
    return io


def install_io(strategy: Any, stock: type, methods: list[str]) -> SafeCheckpointIO:
    """The strategy's SafeCheckpointIO, provided that it has these methods from the stock class."""
    for name in methods:
        if getattr(type(strategy), name) is not getattr(stock, name):
            raise CheckpointError(
                f"lightning_ckpt cannot serve {type(strategy).__name__}, which has a {name} of its own. Use a "
                "single-device, DDP or ModelParallel strategy under a Trainer, or remove the plugin."
            )
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        strategy.checkpoint_io = SafeCheckpointIO()
    io = strategy.checkpoint_io
    if not isinstance(io, SafeCheckpointIO):
        raise CheckpointError(f"lightning_ckpt cannot work beside {type(io).__name__}. Keep only one of them.")
    return io


def saved_parameters(trainer: Trainer) -> dict[str, torch.Tensor]:
    """The parameters as a save will meet them, without the collectives that a state_dict may need."""
    if model_parallel.gathers(trainer.strategy):
        return {}
    return dict(trainer.lightning_module.named_parameters())


def _save_on_all_ranks(
    save: Callable[..., None], trainer: Trainer, io: SafeCheckpointIO, *args: Any, **kw: Any
) -> None:
    """`Trainer.save_checkpoint` ends in a barrier, so unlike its strategy's, it is never called by one rank alone."""
    module = trainer.lightning_module
    names = () if module is None else module.named_parameters(remove_duplicate=False)
    with io._on_all_ranks(partial(_is_replicated, {model_parallel.plain_name(name) for name, _ in names})):
        save(*args, **kw)


def _is_replicated(parameters: set[str], address: Address) -> bool:
    """Buffers and callbacks' states may differ between the ranks, and Lightning keeps rank 0's."""
    if address[0] == "state_dict":
        return model_parallel.plain_name(str(address[-1])) in parameters
    return address[0] == "optimizer_states"


def _save(
    trainer: Trainer, io: SafeCheckpointIO, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
) -> None:
    if trainer.is_global_zero or io._saves_together(find_tensors(checkpoint)):
        io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)


def _load(
    trainer: Trainer, io: SafeCheckpointIO, checkpoint_path: Any, weights_only: bool | None = None
) -> dict[str, Any]:
    torch.cuda.empty_cache()
    is_trainers_restore = checkpoint_path is trainer.ckpt_path  # any other caller may be one rank alone
    with io._on_all_ranks() if is_trainers_restore else nullcontext():
        return io.load_checkpoint(checkpoint_path, weights_only=weights_only)
