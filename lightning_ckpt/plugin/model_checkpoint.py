"""Send ModelCheckpoint's routine saves to the background. This module holds all our uses of its private names."""

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lightning_ckpt.engine.save import Saver
from lightning_ckpt.storage.local import local_path

# A subclass that overrides one of these may use the file as soon as the save returns.
_SAVING_METHODS = (
    "on_train_batch_end",
    "on_train_epoch_end",
    "on_validation_end",
    "_save_topk_checkpoint",
    "_save_monitor_checkpoint",
    "_save_none_monitor_checkpoint",
    "_update_best_and_save",
    "_save_last_checkpoint",
    "_save_checkpoint",
    "_link_checkpoint",
    "_remove_checkpoint",
    "file_exists",
)


def move_to_background(trainer: Trainer, saver: Saver) -> None:
    """Lasts for the training loop, so saves on an exception or at its end block."""
    move_to_foreground(trainer)
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, ModelCheckpoint):
            continue
        own = [name for name in _SAVING_METHODS if _is_overridden(callback, name)]
        if own:
            rank_zero_info(
                f"lightning_ckpt: the saves of {type(callback).__name__} block, since it overrides {own[0]} "
                "and may use the file at once."
            )
        for name, method in {} if own else _REPLACEMENTS.items():
            setattr(callback, name, partial(method, callback, saver))


def move_to_foreground(trainer: Trainer) -> None:
    for callback in trainer.checkpoint_callbacks:
        for name, method in _REPLACEMENTS.items():
            if getattr(vars(callback).get(name), "func", None) is method:
                delattr(callback, name)


def _is_overridden(callback: ModelCheckpoint, name: str) -> bool:
    return name in vars(callback) or getattr(type(callback), name) is not getattr(ModelCheckpoint, name)


def _save(callback: ModelCheckpoint, saver: Saver, trainer: Trainer, filepath: str) -> None:
    trainer.save_checkpoint(filepath, callback.save_weights_only, storage_options={"background": True})
    callback._last_global_step_saved = trainer.global_step
    callback._last_checkpoint_saved = filepath
    if callback.save_last == "link" and callback.save_top_k != 0 and os.path.islink(callback.last_model_path):
        # ModelCheckpoint deletes first and relinks second. Killed in between, "last" would restart from step 0.
        _link(callback, saver, trainer, filepath, callback.last_model_path)
    if trainer.is_global_zero:
        # By the time that the loggers hear of this checkpoint, the callback may already have named the next.
        record = copy.copy(callback)
        record.best_k_models = dict(callback.best_k_models)
        for name in _REPLACEMENTS:
            delattr(record, name)
        for logger in trainer.loggers:
            saver.background.when_done(partial(logger.after_save_checkpoint, record))


def _link(callback: ModelCheckpoint, saver: Saver, trainer: Trainer, filepath: str, linkpath: str) -> None:
    if trainer.is_global_zero and os.path.abspath(filepath) != os.path.abspath(linkpath):
        saver.link(local_path(filepath), local_path(linkpath))


def _will_exist(callback: ModelCheckpoint, saver: Saver, filepath: str | Path, trainer: Trainer) -> bool:
    """Version suffixes must come out as they would if every save and deletion had already happened."""
    path = local_path(filepath)
    exists = trainer.is_global_zero and saver.background.will_exist.get(path, path.exists())
    return trainer.strategy.reduce_boolean_decision(exists, all=False)


_REPLACEMENTS: dict[str, Callable[..., object]] = {
    "_save_checkpoint": _save,
    "_link_checkpoint": _link,
    "file_exists": _will_exist,
}
