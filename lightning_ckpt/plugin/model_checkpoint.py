"""Send ModelCheckpoint's routine saves to the background. This module holds all our uses of its private names."""

import copy
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_info

from lightning_ckpt.errors import StoreError
from lightning_ckpt.plugin import costs
from lightning_ckpt.plugin.compat import is_a, own
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.shadows import unwrap, wrap
from lightning_ckpt.storage import Url, is_published, locate

# A subclass that overrides one of these may use the file as soon as the save returns.
_ROUTINE_HOOKS = ("on_train_batch_end", "on_train_epoch_end", "on_validation_end")
_SAVING_METHODS = (
    *_ROUTINE_HOOKS,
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
_MAY_REMOVE = "_should_remove_checkpoint"
_RECORD = (  # what it knows of its checkpoints. It notes each one before saving it
    *("best_k_models", "best_model_path", "best_model_score", "kth_best_model_path", "kth_value", "current_score"),
    *("last_model_path", "_last_checkpoint_saved", "_last_global_step_saved"),
)


@dataclass
class _Hold:
    """It must pickle, since spawned DataLoader workers may take the Trainer along."""

    callback: ModelCheckpoint
    io: SafeCheckpointIO
    committed: ModelCheckpoint  # as of its last durable save. Loggers see this, since the callback may name the next
    is_routine: bool = False
    has_snapshot: bool = False  # from a save earlier in the same hook


def move_to_background(trainer: Trainer, io: SafeCheckpointIO) -> None:
    """Lasts for the training loop, so saves on an exception or at its end block."""
    move_to_foreground(trainer)
    savers = ((type(trainer), own(trainer, Trainer)), (type(io), SafeCheckpointIO))
    in_the_way = [
        f"{kind.__name__}.save_checkpoint" for kind, base in savers if _differs(kind, base, "save_checkpoint")
    ]
    for callback in trainer.checkpoint_callbacks:
        if not is_a(callback, ModelCheckpoint):
            continue
        kind, stock = type(callback), own(callback, ModelCheckpoint)
        overridden = [name for name in _SAVING_METHODS if name in vars(callback) or _differs(kind, stock, name)]
        hold = _Hold(callback, io, copy.copy(callback))
        vars(hold.committed).update(_record(callback))
        if reasons := in_the_way + [f"{kind.__name__}.{name}" for name in overridden]:
            rank_zero_info(
                f"lightning_ckpt: {kind.__name__}'s saves block, since {reasons[0]} may use the file at once."
            )
            vars(callback).setdefault("_save_checkpoint", partial(_save_blocking, hold))
            continue
        for name, method in _REPLACEMENTS.items():
            setattr(callback, name, partial(method, hold))
        for name in _ROUTINE_HOOKS:
            setattr(callback, name, partial(_routine, hold, name))


def move_to_foreground(trainer: Trainer) -> None:
    for callback in trainer.checkpoint_callbacks:
        for name in _SAVING_METHODS:
            if getattr(vars(callback).get(name), "func", None) in (*_REPLACEMENTS.values(), _routine, _save_blocking):
                delattr(callback, name)


def guard_stores(trainer: Trainer, is_on: bool) -> None:
    for callback in (each for each in trainer.checkpoint_callbacks if is_a(each, ModelCheckpoint)):
        if is_on:
            wrap(callback, _MAY_REMOVE, _may_remove, callback)
        elif getattr(vars(callback).get(_MAY_REMOVE), "func", None) is _may_remove:
            unwrap(callback, _MAY_REMOVE)


def _may_remove(
    stock: Callable[..., bool], callback: ModelCheckpoint, trainer: Trainer, previous: str, current: str
) -> bool:
    """Lightning spares the resumed checkpoint, and those of other directories, but not in a store."""
    if not stock(trainer, previous, current):
        return False
    if not isinstance(place := locate(previous), Url):
        return True
    is_resumed = bool(trainer.ckpt_path) and place == locate(trainer.ckpt_path or "")
    return not is_resumed and str(place).startswith(f"{locate(callback.dirpath or '')}/")


def forget_unsaved(trainer: Trainer) -> None:
    """After an exception, which may have struck between the noting of a checkpoint and its save."""
    for callback in trainer.checkpoint_callbacks:
        if getattr(save := vars(callback).get("_save_checkpoint"), "func", None) is _save:
            _settle(cast(partial[None], save).args[0], {}, [], succeeded=False)


def _differs(kind: type, base: type, name: str) -> bool:
    return getattr(kind, name) is not getattr(base, name)


def _routine(hold: _Hold, hook: str, *arguments: Any, **options: Any) -> None:
    """Whoever calls its methods from anywhere else may use the file at once."""
    hold.is_routine = True
    try:
        getattr(own(hold.callback, ModelCheckpoint), hook)(hold.callback, *arguments, **options)
    finally:
        hold.is_routine = hold.has_snapshot = False


def _save(hold: _Hold, trainer: Trainer, filepath: str) -> None:
    callback = hold.callback
    with _forgotten_if_it_fails(hold):
        if hold.has_snapshot and filepath == callback.last_model_path and hold.io._saver.save_again:
            start, receipt = time.monotonic(), hold.io._saver.save_again(locate(filepath), filepath)
            stall = time.monotonic() - start
            hold.io._saver.background.when_over(partial(costs.report, trainer, receipt, stall, trainer.global_step))
        else:
            _save_afresh(hold, trainer, filepath)
    callback._last_global_step_saved = trainer.global_step
    callback._last_checkpoint_saved = filepath
    if callback.save_last == "link" and callback.save_top_k != 0 and os.path.islink(callback.last_model_path):
        # ModelCheckpoint deletes first and relinks second. Killed in between, "last" would restart from step 0.
        _link(hold, trainer, filepath, callback.last_model_path)
    loggers = trainer.loggers if trainer.is_global_zero else []
    hold.io._saver.background.when_over(partial(_settle, hold, _record(callback), loggers))


def _save_afresh(hold: _Hold, trainer: Trainer, filepath: str) -> None:
    callback, runtime = hold.callback, hold.io._runtime
    hold.has_snapshot = hold.is_routine and callback.save_last is True
    runtime.saves_last_too = callback.state_key if hold.has_snapshot else None
    try:
        trainer.save_checkpoint(filepath, callback.save_weights_only, storage_options={"background": hold.is_routine})
    finally:
        runtime.saves_last_too = runtime.blank = None


def leave_blank(checkpoint: dict[str, Any], io: SafeCheckpointIO) -> None:
    """`last_model_path` is all that differs between a top-k checkpoint and the last one that follows it."""
    if (key := io._runtime.saves_last_too) is not None:
        state = checkpoint.get("callbacks", {}).get(key, {})
        io._runtime.blank = secrets.token_hex(16), str(state.get("last_model_path", ""))
        if "last_model_path" in state:
            checkpoint["callbacks"][key] = {**state, "last_model_path": io._runtime.blank[0]}


def _save_blocking(hold: _Hold, *arguments: Any, **options: Any) -> None:
    with _forgotten_if_it_fails(hold):
        type(hold.callback)._save_checkpoint(hold.callback, *arguments, **options)
    _settle(hold, _record(hold.callback), [], succeeded=True)


@contextmanager
def _forgotten_if_it_fails(hold: _Hold) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _settle(hold, {}, [], succeeded=False)
        raise


def _record(callback: ModelCheckpoint) -> dict[str, Any]:
    return {name: getattr(callback, name) for name in _RECORD} | {"best_k_models": dict(callback.best_k_models)}


def _settle(hold: _Hold, record: dict[str, Any], loggers: list[Logger], succeeded: bool) -> None:
    if not succeeded:
        vars(hold.callback).update(_record(hold.committed))
        return
    vars(hold.committed).update(record)
    for logger in loggers:
        logger.after_save_checkpoint(hold.committed)


def _link(hold: _Hold, trainer: Trainer, filepath: str, linkpath: str) -> None:
    if trainer.is_global_zero and os.path.abspath(filepath) != os.path.abspath(linkpath):
        hold.io._saver.link(Path(filepath).absolute(), Path(linkpath).absolute())
    hold.io._saver.background.when_over(partial(_settle, hold, _record(hold.callback), []))


def _will_exist(hold: _Hold, filepath: str | Path, trainer: Trainer) -> bool:
    """Version suffixes must come out as they would if every save and deletion had already happened."""
    path, queued = locate(filepath), hold.io._saver.background.will_exist
    try:
        exists: bool | str = trainer.is_global_zero and (queued[path] if path in queued else is_published(path))
    except StoreError as error:
        exists = str(error)
    if not isinstance(path, Url):
        return trainer.strategy.reduce_boolean_decision(bool(exists), all=False)
    if isinstance(exists := trainer.strategy.broadcast(exists), str):
        raise StoreError(exists)
    return exists


_REPLACEMENTS: dict[str, Callable[..., object]] = {
    "_save_checkpoint": _save,
    "_link_checkpoint": _link,
    "file_exists": _will_exist,
}
