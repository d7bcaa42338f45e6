"""Handles an exception in a run. It all runs in the training thread.

It finishes the save in flight, and keeps a callback's save on the exception from waiting for ranks that have not
raised.
"""

import logging
import math
import traceback
from contextlib import ExitStack, nullcontext
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_ckpt.engine.coordinator import LOCAL, Coordinator
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin import patches
from lightning_ckpt.plugin.binding import TrainerBinding
from lightning_ckpt.plugin.collectives import NeedsAllRanksError
from lightning_ckpt.plugin.compat import PACKAGES, is_a
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import Original, do_nothing, installed

_log = logging.getLogger("lightning_ckpt")
# A launcher ends the job within seconds of a rank's death. So if rank 0 can save alone, it waits only this long for the
# other ranks to raise too.
_SECONDS_BEFORE_GOING_ALONE = 0.25


def on_exception(binding: TrainerBinding, exception: BaseException) -> None:
    """Finishes the save in flight, and decides whether the callbacks will save on all ranks or on rank 0 alone.

    It runs on each rank that has raised, before the other callbacks' `on_exception`.
    """
    trainer: Any = binding.trainer
    engine = binding.engine
    coordinator = engine.connected_ranks if trainer.world_size > 1 else LOCAL
    savers = list(filter(_may_save_on_exception, trainer.callbacks))
    are_all_here = not _has_only_launched_the_ranks(trainer)
    is_agreed_stop = binding.is_stopping_together and is_a(exception, SIGTERMException)
    if coordinator.size > 1 and (savers or engine.is_busy) and not is_agreed_stop:
        # Log the exception now, since Python prints it only after all the waiting and saving.
        if isinstance(exception, Exception):
            trace = "".join(traceback.format_exception(exception))
            _log.error("lightning_ckpt: rank %d raised\n%s", coordinator.rank, trace)
        are_all_here = coordinator.roll_call(math.inf if _needs_all_ranks(binding) else _SECONDS_BEFORE_GOING_ALONE)
    try:
        with nullcontext() if are_all_here else coordinator.hurried():
            engine.wait()
    except CheckpointError as error:
        exception.add_note(f"The save that was in flight failed: {error}")
        # After SIGTERM, Lightning exits with code 0, which would hide the failure.
        if isinstance(exception, SystemExit) and not exception.code:
            exception.code = 1
    if is_agreed_stop or not savers:
        return
    if are_all_here:
        coordinator.start_over()
    elif binding.supports(Feature.EXCEPTION_SAVE):
        _go_alone(binding, coordinator, savers)


def can_save_alone(binding: TrainerBinding) -> bool:
    """Returns whether this rank can write a whole checkpoint without the others."""
    trainer = binding.trainer
    return trainer.is_global_zero and not _has_only_launched_the_ranks(trainer) and not _needs_all_ranks(binding)


def rejoin(binding: TrainerBinding) -> None:
    """Undoes `_go_alone` if it is in effect, so that this rank's collectives involve the other ranks again."""
    alone, binding.alone = binding.alone, None
    if alone is not None:
        alone.close()


def spawns_ranks(trainer: Any) -> bool:
    """Returns whether the ranks are children of a main process that does not train, as with ddp_spawn."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def _has_only_launched_the_ranks(trainer: Any) -> bool:
    """Returns whether this is the main process of ddp_spawn or ddp_fork.

    Lightning calls `on_exception` there too, but that process's untrained model must not replace a checkpoint.
    """
    return spawns_ranks(trainer) and bool(trainer.strategy.launcher.procs) and not dist.is_initialized()


def _needs_all_ranks(binding: TrainerBinding) -> bool:
    """Returns whether it takes all ranks to collect the state, as far as that is known."""
    if binding.collects_together or binding.engine.have_ranks_differed:
        return True
    # Lightning has ZeRO, and any other optimizer with this method, gather its state on rank 0.
    if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in binding.trainer.optimizers):
        return True
    try:
        return binding.backend().is_sharded
    # The backend refuses an unsupported Megatron model, and that error may be the one being handled.
    except CheckpointError:
        return True


def _may_save_on_exception(callback: Callback) -> bool:
    # A callback need not derive from Callback, and its hook may be any callable that is set on the instance.
    home = getattr(getattr(callback, "on_exception", None), "__module__", None)
    is_users = not str(home).startswith((*PACKAGES, "lightning_ckpt."))
    return is_users or is_a(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False)


def _go_alone(binding: TrainerBinding, coordinator: Coordinator, savers: list[Callback]) -> None:
    """Turns off the strategy's collectives until its `on_exception`, which Lightning calls after the callbacks'."""
    strategy = binding.strategy
    binding.alone = alone = ExitStack()
    alone.enter_context(binding.engine.isolated())
    alone.enter_context(installed(patches.ALONE_END, strategy, _rejoin_first, binding))
    alone.enter_context(installed(patches.ALONE_BARRIER, strategy, do_nothing))
    alone.enter_context(installed(patches.ALONE_BROADCAST, strategy, _keep_value))
    alone.enter_context(installed(patches.ALONE_DECISION, strategy, _keep_value))
    if coordinator.size > 1 and not _needs_all_ranks(binding):
        alone.callback(coordinator.dismiss)
    if can_save_alone(binding):
        _log.warning("lightning_ckpt: not every rank has raised yet, so rank 0 saves on the exception by itself.")
        for callback in savers:
            alone.enter_context(installed(patches.ALONE_SAVER, callback, _save_unless_collective))
        return
    if not _has_only_launched_the_ranks(binding.trainer):
        _log.warning(
            "lightning_ckpt: not every rank has raised, so rank %d saves nothing on the exception.",
            strategy.global_rank,
        )
    for callback in savers:
        # ModelCheckpoint would otherwise link last.ckpt to a checkpoint that was never saved.
        if is_a(callback, ModelCheckpoint) and getattr(callback, "save_on_exception", False):
            alone.callback(setattr, callback, "save_on_exception", callback.save_on_exception)
            callback.save_on_exception = False


def _save_unless_collective(original: Original, *args: Any, **kwargs: Any) -> None:
    try:
        original(*args, **kwargs)
    except NeedsAllRanksError as error:  # This error must not replace the program's exception.
        _log.warning("lightning_ckpt: rank 0 saves nothing on the exception, since %s.", error)


def _rejoin_first(original: Original, binding: TrainerBinding, exception: BaseException) -> None:
    rejoin(binding)
    original(exception)


def _keep_value(original: Original, value: Any, *args: object, **kwargs: object) -> Any:
    return value
