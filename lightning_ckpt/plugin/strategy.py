"""Route a strategy's saves and loads through the IO, by shadowing its methods on the instance.

The replacements are partials of module-level functions, since closures would make the Trainer unpicklable.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, Strategy

from lightning_ckpt import adapters
from lightning_ckpt.adapters import wrappers
from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin import costs, fsdp, interruption, last, megatron, model_checkpoint, model_parallel
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.late_copy import LateOptimizers, state_of
from lightning_ckpt.plugin.names import take_live_names
from lightning_ckpt.plugin.placement import Placement
from lightning_ckpt.plugin.resume.checkpoint import encode_record, resume_from
from lightning_ckpt.plugin.resume.journal import Journal
from lightning_ckpt.storage.local import local_path

JOURNAL = "_lightning_ckpt_journal"  # on the Trainer, since the Tuner takes the callbacks away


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
    elif isinstance(strategy, FSDPStrategy):
        stock, replacements = FSDPStrategy, replacements | fsdp.REPLACEMENTS
    io = install_io(strategy, stock, list(replacements))
    if stock is Strategy:  # these hand over to the strategy's own unless Megatron turns up, so they refuse no subclass
        replacements |= megatron.REPLACEMENTS
    for name, method in replacements.items():
        setattr(strategy, name, partial(method, trainer, io))
    # Unlike the strategy's methods, these two lead to a barrier, so no rank ever calls them alone.
    _wrap(trainer, "save_checkpoint", _around_save, trainer, io)
    _wrap(trainer._checkpoint_connector, "resume_start", _around_restore, trainer, io)
    _wrap(trainer._checkpoint_connector, "restore_loops", _around_loops, trainer, io)
    _wrap(trainer, "_run", _around_run, trainer, io)
    _wrap(trainer._checkpoint_connector, "_parse_ckpt_path", last.around_parse, trainer, io)
    return io


def _wrap(owner: object, name: str, wrapper: Callable[..., Any], *arguments: object) -> None:
    current = getattr(owner, name)
    inner = current.args[0] if isinstance(current, partial) and current.func is wrapper else current
    setattr(owner, name, partial(wrapper, inner, *arguments))


def install_io(strategy: Any, stock: type, methods: list[str]) -> SafeCheckpointIO:
    """The strategy's SafeCheckpointIO, provided that it has these methods from the stock class."""
    for name in methods:
        if getattr(type(strategy), name) is not getattr(stock, name):
            raise CheckpointError(
                f"lightning_ckpt cannot serve {type(strategy).__name__}, which has a {name} of its own. Use a "
                "single-device, DDP, FSDP or ModelParallel strategy under a Trainer, or remove the plugin."
            )
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        strategy.checkpoint_io = SafeCheckpointIO()
    io = strategy.checkpoint_io
    if not isinstance(io, SafeCheckpointIO):
        raise CheckpointError(f"lightning_ckpt cannot work beside {type(io).__name__}. Keep only one of them.")
    return io


def saved_parameters(trainer: Trainer, io: SafeCheckpointIO) -> dict[str, Any]:
    """The parameters as a save will meet them, but with no gather."""
    if isinstance(trainer.strategy, FSDPStrategy):
        return fsdp.saved_parameters(trainer.strategy)
    if model_parallel.gathers(trainer.strategy):
        return {}
    if megatron.models_of(trainer):
        return megatron.weights(trainer, io)
    return dict((*trainer.lightning_module.named_parameters(), *trainer.lightning_module.named_buffers()))


def _around_save(save: Callable[..., None], trainer: Trainer, io: SafeCheckpointIO, *args: Any, **kw: Any) -> None:
    if io._runtime.is_alone and not interruption.can_save_alone(trainer):
        return
    start, runtime, earlier = time.monotonic(), io._runtime, io._saver.receipt
    runtime.first_step = None  # this save makes its own buffer
    with handlers_deferred(), io._called_by(io._team(trainer.world_size), partial(_replicated, trainer)):
        try:
            with megatron.fresh_weights(trainer):
                save(*args, **kw)
        finally:
            late, runtime.late = runtime.late, None
            if late is not None:
                late.confirm()
                io._saver.background.when_over(lambda _: late.lift())
        if (receipt := io._saver.receipt) is not None and receipt is not earlier:
            stall = time.monotonic() - start
            io._saver.background.when_over(partial(costs.report, trainer, receipt, stall, trainer.global_step))


def _around_run(run: Callable[..., Any], trainer: Trainer, io: SafeCheckpointIO, model: Any, **options: Any) -> Any:
    """Lightning drops `weights_only` under the strategies that restore after their set-up."""
    io._runtime.run = options.get("ckpt_path"), options.get("weights_only")
    return run(model, **options)


def _around_restore(
    start: Callable[..., None],
    trainer: Trainer,
    io: SafeCheckpointIO,
    checkpoint_path: Any = None,
    *args: Any,
    **kw: Any,
) -> None:
    given_path, weights_only = io._runtime.run
    io._runtime.is_runs_own = checkpoint_path == given_path
    if io._runtime.is_runs_own and weights_only is not None and not args:
        kw["weights_only"] = weights_only
    with io._called_by(io._team(trainer.world_size)):
        last.resume(lambda path: start(path, *args, **kw), trainer, io, checkpoint_path)
    for key in ("state_dict", "current_model_state"):  # WeightAveraging loads these by itself
        if isinstance(weights := trainer._checkpoint_connector._loaded_checkpoint.get(key), dict):
            take_live_names(trainer.lightning_module, weights)


def _around_loops(restore: Callable[[], None], trainer: Trainer, io: SafeCheckpointIO) -> None:
    restore()
    if (journal := journal_of(trainer)) is not None and io._runtime.is_runs_own:
        resume_from(
            journal, trainer._checkpoint_connector._loaded_checkpoint, io._team(trainer.world_size), io._runtime.run[1]
        )


def journal_of(trainer: Trainer) -> Journal | None:
    return vars(trainer).get(JOURNAL)


def _replicated(trainer: Trainer) -> set[int]:
    """The addresses of what gradients keep equal on all ranks. Of anything else, Lightning saves rank 0's."""
    module = trainer.lightning_module
    if module is None or isinstance(trainer.strategy, FSDPStrategy) or megatron.models_of(trainer):
        return set()
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    trained = [value for name, value in module.named_parameters() if value.requires_grad and name not in ignored]
    states = [state_of(optimizer).get(parameter, {}) for optimizer in trainer.optimizers for parameter in trained]
    tensors = [*trained, *(value for state in states for value in state.values() if isinstance(value, torch.Tensor))]
    plain = [part for t in map(adapters.unwrap, tensors) for part in wrappers.parts_of(t).values() or [t]]
    return {values.data_ptr() for values in plain if adapters.is_plain(values)} - {0}


def _save(
    trainer: Trainer, io: SafeCheckpointIO, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
) -> None:
    runtime = io._runtime
    model_checkpoint.leave_blank(checkpoint, io)
    if runtime.callers and isinstance(storage_options, dict) and storage_options.get("background"):
        runtime.late = LateOptimizers(trainer.optimizers)
    if trainer.is_global_zero or (runtime.callers or io._savers(find_tensors(checkpoint))).size > 1:
        journal = journal_of(trainer) if runtime.callers and "lr_schedulers" in checkpoint else None
        runtime.own = partial(encode_record, journal) if journal else None
        try:
            io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)
        finally:
            runtime.own = None


def _load(
    trainer: Trainer, io: SafeCheckpointIO, checkpoint_path: Any, weights_only: bool | None = None
) -> dict[str, Any]:
    torch.cuda.empty_cache()
    if io._runtime.callers is not None and megatron.models_of(trainer):
        return megatron.load(trainer, io, local_path(trainer.strategy.broadcast(checkpoint_path)), weights_only)
    io._runtime.place = None if io._runtime.callers is None else Placement(trainer).place
    try:
        return io.load_checkpoint(checkpoint_path, weights_only=weights_only)
    finally:
        io._runtime.place = None
