"""Route a Trainer's saves and loads through the IO, by shadowing its strategy's methods."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, Strategy

from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.plugin import (
    cli,
    contract,
    costs,
    fsdp,
    interruption,
    last,
    megatron,
    model_checkpoint,
    model_parallel,
    nemo,
)
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.plugin.install import install_io, refuse_own_methods
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.late_copy import LateOptimizers
from lightning_ckpt.plugin.names import rename_to_live_names
from lightning_ckpt.plugin.placement import Placement
from lightning_ckpt.plugin.resume.checkpoint import encode_record, resume_from
from lightning_ckpt.plugin.resume.recorder import Recorder
from lightning_ckpt.plugin.shadows import shadowed, wrap
from lightning_ckpt.plugin.trainee import Trainee
from lightning_ckpt.plugin.transformers_config import add_configs
from lightning_ckpt.storage import locate

RECORDER = "_lightning_ckpt_journal"  # on the Trainer, since the Tuner takes the callbacks away


def route_through_io(trainer: Trainer, wanted: SafeCheckpointIO | None) -> SafeCheckpointIO:
    """Install a default IO if the Trainer has none. Calling this again changes nothing."""
    contract.check_trainer(trainer)
    io = nemo.route_through_io(trainer, wanted) if nemo.serves(trainer.strategy) else _route_strategy(trainer, wanted)
    # Unlike the strategy's methods, these two lead to a barrier, so no rank ever calls them alone.
    wrap(trainer, "save_checkpoint", _around_save, trainer, io)
    wrap(trainer._checkpoint_connector, "resume_start", _around_restore, trainer, io)
    wrap(trainer._checkpoint_connector, "restore_loops", _around_loops, trainer, io)
    wrap(trainer, "_run", _around_run, trainer, io)
    wrap(trainer._checkpoint_connector, "_parse_ckpt_path", last.around_parse, trainer, io)
    return io


def _route_strategy(trainer: Trainer, wanted: SafeCheckpointIO | None) -> SafeCheckpointIO:
    strategy = trainer.strategy
    replacements: dict[str, Callable[..., Any]] = {"save_checkpoint": _save, "load_checkpoint": _load}
    stock: type = Strategy
    if is_a(strategy, ModelParallelStrategy):
        stock, replacements = ModelParallelStrategy, replacements | model_parallel.replacements(strategy)
    elif is_a(strategy, FSDPStrategy):
        stock, replacements = FSDPStrategy, replacements | fsdp.REPLACEMENTS
    refuse_own_methods(strategy, stock, replacements)
    io = install_io(strategy, wanted)
    if stock is Strategy:  # these hand over to the strategy's own unless Megatron turns up, so they refuse no subclass
        replacements |= megatron.REPLACEMENTS
    for name, method in replacements.items():
        setattr(strategy, name, partial(method, trainer, io))
    return io


def saved_parameters(trainer: Trainer, io: SafeCheckpointIO) -> dict[str, Any]:
    """The parameters as a save will meet them, but with no gather."""
    if is_a(trainer.strategy, FSDPStrategy):
        return {} if fsdp.gathers(trainer.strategy) else trainer.strategy.lightning_module_state_dict()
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
    with handlers_deferred(), io._called_by(io._team(trainer.world_size), partial(_replicated, trainer, io)):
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
    io._runtime.run = (
        options.get("ckpt_path"),
        contract.default_weights_only(trainer.strategy, options.get("weights_only")),
    )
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
    if (
        io._runtime.is_runs_own
        and weights_only is not None
        and not args
        and contract.takes_weights_only(trainer.strategy)
    ):
        kw["weights_only"] = weights_only
    with io._called_by(io._team(trainer.world_size)):
        last.resume(lambda path: start(path, *args, **kw), trainer, io, checkpoint_path)
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint
    for key in ("state_dict", "current_model_state"):  # WeightAveraging loads these by itself
        if isinstance(checkpoint.get(key), dict):
            rename_to_live_names(trainer.lightning_module, checkpoint[key])
    if io._runtime.is_runs_own:
        cli.warn_of_other_hyperparameters(trainer.lightning_module, checkpoint, trainer.ckpt_path)


def _around_loops(restore: Callable[[], None], trainer: Trainer, io: SafeCheckpointIO) -> None:
    restore()
    if (recorder := recorder_of(trainer)) is not None and io._runtime.is_runs_own:
        resume_from(
            recorder, trainer._checkpoint_connector._loaded_checkpoint, io._team(trainer.world_size), io._runtime.run[1]
        )


def recorder_of(trainer: Trainer) -> Recorder | None:
    return vars(trainer).get(RECORDER)


def _replicated(trainer: Trainer, io: SafeCheckpointIO) -> set[int]:
    is_sharded = trainer.lightning_module is None or is_a(trainer.strategy, FSDPStrategy) or megatron.models_of(trainer)
    return set() if is_sharded else Trainee.of(trainer, io).replicated()


def _save(
    trainer: Trainer, io: SafeCheckpointIO, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
) -> None:
    runtime = io._runtime
    model_checkpoint.leave_blank(checkpoint, io)
    if runtime.callers and isinstance(storage_options, dict) and storage_options.get("background"):
        runtime.late = LateOptimizers(trainer.optimizers)
    if trainer.is_global_zero or (runtime.callers or io._savers(find_tensors(checkpoint))).size > 1:
        recorder = recorder_of(trainer) if runtime.callers and "lr_schedulers" in checkpoint else None
        if runtime.callers:
            add_configs(checkpoint, {"state_dict": trainer.lightning_module})
        with shadowed(runtime, "own", partial(encode_record, recorder) if recorder else None):
            io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)


def _load(
    trainer: Trainer, io: SafeCheckpointIO, checkpoint_path: Any, weights_only: bool | None = None
) -> dict[str, Any]:
    torch.cuda.empty_cache()
    weights_only = contract.default_weights_only(trainer.strategy, weights_only)
    if io._runtime.callers is not None and megatron.models_of(trainer):
        return megatron.load(trainer, io, locate(trainer.strategy.broadcast(checkpoint_path)), weights_only)
    with shadowed(io._runtime, "place", io._runtime.callers and Placement(Trainee.of(trainer, io)).place):
        return io.load_checkpoint(checkpoint_path, weights_only=weights_only)
