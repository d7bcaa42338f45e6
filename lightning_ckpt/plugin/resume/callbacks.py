"""Restores what Lightning's built-in callbacks leave out of their state dicts.

Everything here is rank-local and runs in the training thread.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
)

from lightning_ckpt.plugin.compat import instances_of

# These replace the model's weights in `on_train_end`. WeightAveraging came with Lightning 2.6.
_FINISHING_CALLBACKS = (
    ModelPruning,
    StochasticWeightAveraging,
    getattr(lightning_callbacks, "WeightAveraging", StochasticWeightAveraging),
)


def of_class(trainer: Any, *kinds: type[Any]) -> list[Any]:
    """Returns the Trainer's callbacks that derive from one of these classes of Lightning's."""
    return [callback for kind in kinds for callback in instances_of(kind, trainer.callbacks)]


def finishes_the_weights(trainer: Any) -> bool:
    """Returns whether a callback sets the final weights in `on_train_end`, so that this hook must not be skipped."""
    return bool(of_class(trainer, *_FINISHING_CALLBACKS))


@contextmanager
def pretended_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    """Temporarily sets `trainer.current_epoch` to an earlier epoch, to repeat something that was done then."""
    progress = trainer.fit_loop.epoch_progress.current
    present = progress.processed, progress.completed
    progress.processed = progress.completed = epoch
    try:
        yield
    finally:
        progress.processed, progress.completed = present


def rebuild_parameter_groups(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Lets BaseFinetuning add the parameter groups of its unfrozen layers, before the optimizers get their state.

    The callback does that in `on_fit_start`. Under a strategy that restores the checkpoint after its setup, that hook
    has already run without the saved state, so it is called again here.
    """
    for callback in of_class(trainer, BaseFinetuning):
        if state := checkpoint.get("callbacks", {}).get(callback.state_key):
            callback.load_state_dict(copy.deepcopy(state))
            callback.on_fit_start(trainer, trainer.lightning_module)


def early_stoppers(trainer: Any) -> list[str]:
    """Returns the state keys of the EarlyStopping callbacks that have asked training to stop.

    Any other reason to stop, such as a time limit, applied only to the saved process, and is not recorded.
    """
    stoppers = of_class(trainer, EarlyStopping) if trainer.should_stop else []
    return [_stopper_key(callback) for callback in stoppers if _has_stopped(callback)]


def _stopper_key(callback: Any) -> str:
    """Returns the state key plus any thresholds, so that a stopped run continues if it is resumed with new ones."""
    thresholds = [callback.stopping_threshold, callback.divergence_threshold]
    if all(threshold is None for threshold in thresholds):
        return str(callback.state_key)
    return f"{callback.state_key}{[None if threshold is None else float(threshold) for threshold in thresholds]}"


def _has_stopped(callback: Any) -> bool:
    if hasattr(callback, "stopping_reason_message"):  # It came with Lightning 2.6.
        return callback.stopping_reason_message is not None
    return bool(callback.stopped_epoch or callback.wait_count >= max(1, callback.patience))


def has_any_stopper(trainer: Any, state_keys: list[str]) -> bool:
    """Returns whether this Trainer still has one of the callbacks that `early_stoppers` named."""
    return any(_stopper_key(callback) in state_keys for callback in of_class(trainer, EarlyStopping))


def savers_of_this_step(trainer: Any, saving_now: object) -> list[str]:
    """Returns the state keys of the ModelCheckpoints that have saved at this global step, and must not save again.

    Args:
        saving_now: The callback whose hook is running. It counts as having saved, although ModelCheckpoint records the
            step only after the save.
    """
    return [
        callback.state_key
        for callback in of_class(trainer, ModelCheckpoint)
        if callback is saving_now or callback._last_global_step_saved == trainer.global_step
    ]


def restore_savers(trainer: Any, state_keys: list[str]) -> None:
    """Tells the ModelCheckpoints that `savers_of_this_step` named that they have saved at this step."""
    for callback in of_class(trainer, ModelCheckpoint):
        if callback.state_key in state_keys:
            callback._last_global_step_saved = trainer.global_step


def swa_uses_leftover_gradients(trainer: Any) -> bool:
    """Returns whether SWA's extra epoch for batch norm is next or under way.

    That epoch runs no backward pass, but ends with an optimizer step, on the gradients of the epoch before it.
    """
    loop = trainer.fit_loop
    has_ended_epoch = loop.epoch_loop._num_ready_batches_reached() and not loop._skip_backward
    return any(
        callback._model_contains_batch_norm
        and (loop._skip_backward or (has_ended_epoch and loop.epoch_progress.current.started == callback.swa_end + 1))
        for callback in of_class(trainer, StochasticWeightAveraging)
    )


def restore_swa(trainer: Any, *, is_unfinished: bool, has_ended: bool) -> None:
    """Sets up what SWA does in `on_train_epoch_start`, without changing what the checkpoint has restored.

    Args:
        is_unfinished: Whether the epoch that was started last is to go on.
        has_ended: Whether the saved run had been through `on_train_end`.
    """
    module, last_started = trainer.lightning_module, trainer.fit_loop.epoch_progress.current.started - 1
    for callback in of_class(trainer, StochasticWeightAveraging):
        if callback._scheduler_state is not None and not callback._initialized:
            # Called for the epoch of SWA's last update, the hook only builds the scheduler. The new scheduler takes a
            # first step, so the parameter groups are put back afterwards.
            groups = trainer.optimizers[0].param_groups
            saved_groups = [copy.deepcopy({**group, "params": None}) for group in groups]
            with pretended_epoch(trainer, callback._latest_update_epoch):
                callback.on_train_epoch_start(trainer, module)
            for group, saved in zip(groups, saved_groups, strict=True):
                group.update(saved, params=group["params"])
        if last_started == callback.swa_end + 1 and callback._model_contains_batch_norm and not has_ended:
            with pretended_epoch(trainer, last_started), _weights_kept(module):
                callback.on_train_epoch_start(trainer, module)
            trainer.fit_loop._skip_backward = is_unfinished


@contextmanager
def _weights_kept(module: torch.nn.Module) -> Iterator[None]:
    saved = [tensor.detach().clone() for tensor in (*module.parameters(), *module.buffers())]
    yield
    with torch.no_grad():
        for tensor, value in zip((*module.parameters(), *module.buffers()), saved, strict=True):
            tensor.copy_(value)
