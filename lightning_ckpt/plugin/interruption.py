"""After an exception: finish the save in flight, and keep exception saves from waiting for ranks that never come."""

import logging
import math
import traceback
from contextlib import nullcontext
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_ckpt.engine.coordinator import LOCAL
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin import megatron
from lightning_ckpt.plugin.compat import PACKAGES, is_a
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.shadows import shadowed

_log = logging.getLogger("lightning_ckpt")


def on_exception(trainer: Trainer, io: SafeCheckpointIO, exception: BaseException) -> None:
    coordinator = (trainer.world_size > 1 and io._runtime.coordinator) or LOCAL
    savers = [callback for callback in _callbacks(trainer) if _may_save(callback)]
    together = True
    if coordinator.size > 1 and (savers or io._saver.background.is_busy):
        if isinstance(exception, Exception):  # now, since Python prints it only after all that follows
            _log.error(
                "lightning_ckpt: rank %d raised\n%s", coordinator.rank, "".join(traceback.format_exception(exception))
            )
        # A launcher ends the job within seconds of a rank's death, so rank 0 hurries where it can save alone.
        together = coordinator.roll_call(patience=math.inf if _is_sharded(trainer) else 0.25)
    try:
        with nullcontext() if together else coordinator.hurried():
            io.wait()
    except CheckpointError as error:
        exception.add_note(f"The save that was in flight failed: {error}")
        if isinstance(exception, SystemExit) and not exception.code:  # as after SIGTERM
            exception.code = 1
    if savers and together:
        coordinator.start_over()
    elif savers:
        _go_alone(trainer, io, savers)
        io._runtime.undo_alone.callback((LOCAL if _is_sharded(trainer) else coordinator).dismiss)


def can_save_alone(trainer: Trainer) -> bool:
    return trainer.is_global_zero and not _is_sharded(trainer)


def _is_sharded(trainer: Trainer) -> bool:
    return megatron.shards_by_torch(trainer) or bool(megatron.models_of(trainer))


def _callbacks(trainer: Any) -> list[Callback]:
    return list(trainer.callbacks)


def _may_save(callback: Callback) -> bool:
    home = type(callback).on_exception.__module__
    is_users = not home.startswith((*PACKAGES, "lightning_ckpt."))
    return is_users or is_a(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False)


def _go_alone(trainer: Trainer, io: SafeCheckpointIO, savers: list[Callback]) -> None:
    """Lasts until the strategy's `on_exception`, which Lightning calls after those of the callbacks."""
    strategy, undo = trainer.strategy, io._runtime.undo_alone

    def shadow(owner: object, name: str, value: object) -> None:
        undo.enter_context(shadowed(owner, name, value))

    shadow(io._runtime, "is_alone", True)
    shadow(strategy, "on_exception", partial(_rejoin, strategy, io))
    shadow(strategy, "barrier", _nothing)
    shadow(strategy, "broadcast", _own_value)
    shadow(strategy, "reduce_boolean_decision", _own_value)
    if can_save_alone(trainer):
        _log.warning("lightning_ckpt: not every rank has raised yet, so rank 0 saves on the exception by itself.")
        return
    _log.warning("lightning_ckpt: not every rank has raised, so rank %d saves nothing on it.", trainer.global_rank)
    for callback in savers:
        if is_a(callback, ModelCheckpoint):  # which would link last.ckpt to what it believes it has saved
            shadow(callback, "save_on_exception", False)


def _rejoin(strategy: Any, io: SafeCheckpointIO, exception: BaseException) -> None:
    io._runtime.undo_alone.close()
    strategy.on_exception(exception)


def _nothing(*_: object, **__: object) -> None:
    pass


def _own_value(value: Any, *_: object, **__: object) -> Any:
    return value
