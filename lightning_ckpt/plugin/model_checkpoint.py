"""Sends ModelCheckpoint's routine saves to the background, and keeps its record of checkpoints correct.

A save is routine if one of ModelCheckpoint's hooks makes it during training. No code uses the file right after such a
save. Everything here runs in the training thread, on all ranks.
"""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lightning_ckpt.engine.handle import SaveHandle
from lightning_ckpt.errors import StoreError
from lightning_ckpt.plugin import costs, patches, patching, released_pickles
from lightning_ckpt.plugin.binding import TrainerBinding
from lightning_ckpt.plugin.compat import instances_of
from lightning_ckpt.plugin.io import has_override
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import Original, install, is_overridden
from lightning_ckpt.shard import Address
from lightning_ckpt.storage import locate, storage_for

# A subclass that overrides one of these may use the file as soon as the save returns.
SAVING_METHODS = (
    *(hook.name for hook in patches.ROUTINE_HOOKS),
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
# These attributes are the callback's record of its checkpoints. It enters a checkpoint there before saving it.
RECORD_FIELDS = (
    "best_k_models",
    "best_model_path",
    "best_model_score",
    "kth_best_model_path",
    "kth_value",
    "current_score",
    "last_model_path",
    "_last_checkpoint_saved",
    "_last_global_step_saved",
)
Record = dict[str, Any]

__getattr__ = released_pickles.stand_ins_for(__name__)


class RoutineSave(dict[str, Any]):
    """The `storage_options` of a routine save.

    Attributes:
        varying_text: As in `SaveRequest`. It is set if the same snapshot is to serve as the last checkpoint.
    """

    def __init__(self, varying_text: Address | None) -> None:
        super().__init__(background=True)
        self.varying_text = varying_text


def last_path_address(state_key: str) -> Address:
    """Returns the address of `last_model_path`, the only value in which a top-k and a last checkpoint differ."""
    return "callbacks", state_key, "last_model_path"


@dataclass
class _RunningHook:
    """One call of a routine hook.

    Attributes:
        snapshot: The hook's top-k save, whose snapshot can be written as the last checkpoint too.
        announcements: The hook's saves, each with the function that tells the loggers of that save.
    """

    snapshot: SaveHandle | None = None
    announcements: list[tuple[SaveHandle | None, Callable[[bool], None]]] = field(default_factory=list)


class _Tracker:
    """Follows one ModelCheckpoint through a fit, so that it never goes on naming a checkpoint that has failed."""

    def __init__(self, binding: TrainerBinding, callback: ModelCheckpoint) -> None:
        self.binding, self.callback = binding, callback
        self.hook: _RunningHook | None = None
        self._durable = self.record()

    def record(self) -> Record:
        """Returns a copy of the callback's present record of its checkpoints."""
        return _copied({name: getattr(self.callback, name) for name in RECORD_FIELDS})

    def keep_once_durable(self) -> None:
        """Marks the present record as durable once the save in flight succeeds, and rolls back if that save fails."""
        _when_done(self.binding.engine.unreported_save, partial(self._settle, self.record()))

    def roll_back(self) -> None:
        """Resets the callback's record to what it was at the last durable save."""
        vars(self.callback).update(_copied(self._durable))

    @contextmanager
    def rolled_back_on_failure(self) -> Iterator[None]:
        """Rolls back if the block raises."""
        try:
            yield
        except BaseException:
            self.roll_back()
            raise

    def announce(self, record: Record, succeeded: bool) -> None:
        """Calls the loggers' `after_save_checkpoint` with a copy of the callback as it was at the time of the save.

        The live callback may already name the next checkpoint.
        """
        trainer = self.binding.trainer
        if succeeded and trainer.is_global_zero and trainer.loggers:
            view = copy.copy(self.callback)
            vars(view).update(record)
            patching.undo_feature(Feature.BACKGROUND, view)
            patching.undo_feature(Feature.LINK, view)
            for logger in trainer.loggers:
                logger.after_save_checkpoint(view)

    def _settle(self, record: Record, succeeded: bool) -> None:
        if succeeded:
            self._durable = record
        else:
            self.roll_back()


class _TrainerView:
    """Stands in for the Trainer in ModelCheckpoint's `_save_checkpoint`.

    Its `save_checkpoint` makes a routine save. It has no loggers, since they must not be told until the save is
    durable.
    """

    loggers = ()

    def __init__(self, trainer: Trainer, save_checkpoint: Callable[..., None]) -> None:
        self._trainer, self.save_checkpoint = trainer, save_checkpoint

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def move_to_background(binding: TrainerBinding) -> None:
    """Patches the Trainer's ModelCheckpoints for the training loop. Saves on an exception or at its end still block."""
    trainer = binding.trainer
    move_to_foreground(trainer)
    for callback in _model_checkpoints(trainer):
        if not (binding.supports(Feature.LINK) and binding.supports(Feature.BACKGROUND)):
            return
        tracker, kind = _Tracker(binding, callback), type(callback).__name__
        if override := next(_overrides(binding, callback), None):
            rank_zero_info(f"lightning_ckpt: {kind}'s saves block, since {override} may use the file at once.")
            install(patches.CALLBACK_SAVE, callback, _save_and_block, tracker)
            continue
        for hook in patches.ROUTINE_HOOKS:
            install(hook, callback, _run_routine_hook, tracker)
        install(patches.CALLBACK_SAVE, callback, _save_and_queue, tracker)
        install(patches.CALLBACK_FILE_EXISTS, callback, _exists_after_save, binding)


def move_to_foreground(trainer: Trainer) -> None:
    """Undoes `move_to_background`."""
    for callback in _model_checkpoints(trainer):
        patching.undo_feature(Feature.BACKGROUND, callback)


def forget_unsaved(trainer: Trainer) -> None:
    """Rolls the callbacks back after an exception, which may have come between recording a checkpoint and saving it."""
    for callback in _model_checkpoints(trainer):
        if tracker := _background_tracker(callback):
            tracker.roll_back()


def guard_files(binding: TrainerBinding) -> None:
    """Patches how the ModelCheckpoints link and delete checkpoints, until `unguard_files`.

    Links are replaced atomically, and top-k keeps the same checkpoints in a store as it keeps on a filesystem.
    """
    for callback in _model_checkpoints(binding.trainer):
        if binding.supports(Feature.STORE_RETENTION):
            install(patches.CALLBACK_SHOULD_REMOVE, callback, _should_remove)
        if binding.supports(Feature.LINK):
            install(patches.CALLBACK_LINK, callback, _link_after_save, binding)


def unguard_files(trainer: Trainer) -> None:
    """Undoes `guard_files`."""
    for callback in _model_checkpoints(trainer):
        patching.undo(patches.CALLBACK_SHOULD_REMOVE, callback)
        patching.undo(patches.CALLBACK_LINK, callback)


def _background_tracker(callback: ModelCheckpoint) -> _Tracker | None:
    """Returns the callback's tracker while its saves go to the background."""
    save = vars(callback).get(patches.CALLBACK_SAVE.name)
    return save.args[1] if isinstance(save, partial) and save.func is _save_and_queue else None


def _model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return instances_of(ModelCheckpoint, trainer.checkpoint_callbacks)


def _overrides(binding: TrainerBinding, callback: ModelCheckpoint) -> Iterator[str]:
    """Yields the name of each method of the user's that a save would pass through."""
    for owner in (binding.trainer, binding.strategy):
        if is_overridden(owner, "save_checkpoint"):
            yield f"{type(owner).__name__}.save_checkpoint"
    if has_override(binding.io, "save_checkpoint"):
        yield f"{type(binding.io).__name__}.save_checkpoint"
    yield from (f"{type(callback).__name__}.{name}" for name in SAVING_METHODS if is_overridden(callback, name))


def _run_routine_hook(original: Original, tracker: _Tracker, *args: Any, **kwargs: Any) -> None:
    tracker.hook = hook = _RunningHook()
    try:
        original(*args, **kwargs)
    finally:
        tracker.hook = None
        # The loggers are told only after the hook has returned. A logger might save a file on rank 0, and that save
        # would overwrite rank 0's snapshot before the last checkpoint has been written from it.
        for save, announce in hook.announcements:
            _when_done(save, announce)


def _save_and_block(original: Original, tracker: _Tracker, *args: Any, **kwargs: Any) -> None:
    with tracker.rolled_back_on_failure():
        original(*args, **kwargs)
    tracker.keep_once_durable()


def _save_and_queue(original: Original, tracker: _Tracker, trainer: Trainer, filepath: str) -> None:
    """Saves in the background if a routine hook is running. Any other caller may use the file at once."""
    callback, hook = tracker.callback, tracker.hook
    with tracker.rolled_back_on_failure():
        original(_TrainerView(trainer, partial(_save_routinely, tracker, hook)) if hook else trainer, filepath)
    if callback.save_last == "link" and callback.save_top_k != 0 and os.path.islink(callback.last_model_path):
        # ModelCheckpoint deletes the old checkpoint before it relinks. If the job were killed in between, "last" would
        # restart from step 0. So the link is queued here, ahead of the deletion.
        _queue_link(tracker.binding, filepath, callback.last_model_path)
    tracker.keep_once_durable()
    if hook is not None:
        hook.announcements.append((tracker.binding.engine.unreported_save, partial(tracker.announce, tracker.record())))


def _save_routinely(tracker: _Tracker, hook: _RunningHook, filepath: str, *args: Any, **kwargs: Any) -> None:
    """Starts a background save. The last checkpoint reuses the snapshot of this hook's top-k save where it can."""
    callback, trainer = tracker.callback, tracker.binding.trainer
    if hook.snapshot is not None and hook.snapshot.can_save_also and filepath == callback.last_model_path:
        save = hook.snapshot.save_also(locate(filepath), filepath)
        save.on_done(partial(costs.report, tracker.binding, save))
        return
    saves_last_too = callback.save_last is True
    options = RoutineSave(last_path_address(callback.state_key) if saves_last_too else None)
    trainer.save_checkpoint(filepath, *args, **{**kwargs, "storage_options": options})
    hook.snapshot = tracker.binding.engine.latest_save if saves_last_too else None


def _link_after_save(
    original: Original, binding: TrainerBinding, trainer: Trainer, filepath: str, linkpath: str
) -> None:
    """Replaces `_link_checkpoint`, and changes the link atomically once the save is durable.

    Lightning's method deletes the old link first. On a filesystem without links, it also cannot copy a directory.
    """
    if original.is_overridden:
        original(trainer, filepath, linkpath)
        return
    _queue_link(binding, filepath, linkpath)
    if tracker := _background_tracker(original.owner):
        tracker.keep_once_durable()
    else:
        binding.engine.wait()
        trainer.strategy.barrier()


def _queue_link(binding: TrainerBinding, filepath: str, linkpath: str) -> None:
    if binding.trainer.is_global_zero and os.path.abspath(filepath) != os.path.abspath(linkpath):
        binding.engine.link(Path(filepath).absolute(), Path(linkpath).absolute())


def _exists_after_save(original: Original, binding: TrainerBinding, filepath: str | Path, trainer: Trainer) -> bool:
    """Replaces `file_exists`, and counts queued saves and deletions as done, so that version suffixes are right."""
    path = locate(filepath)
    if storage_for(path).is_mounted:
        exists = trainer.is_global_zero and binding.engine.will_exist(path)
        return trainer.strategy.reduce_boolean_decision(exists, all=False)
    answer: bool | str  # If the store fails, all ranks must raise, so rank 0 sends the message.
    try:
        answer = trainer.is_global_zero and binding.engine.will_exist(path)
    except StoreError as error:
        answer = str(error)
    if isinstance(answer := trainer.strategy.broadcast(answer), str):
        raise StoreError(answer)
    return answer


def _should_remove(original: Original, trainer: Trainer, previous: str, current: str) -> bool:
    """Keeps the resumed checkpoint, and checkpoints in other directories. Lightning does so only on a filesystem."""
    if not original(trainer, previous, current):
        return False
    path = locate(previous)
    if storage_for(path).is_mounted:
        return True
    is_resumed = bool(trainer.ckpt_path) and path == locate(trainer.ckpt_path or "")
    return not is_resumed and str(path).startswith(f"{locate(original.owner.dirpath or '')}/")


def _when_done(save: SaveHandle | None, listener: Callable[[bool], None]) -> None:
    if save is None:
        listener(True)
    else:
        save.on_done(listener)


def _copied(record: Record) -> Record:
    return {**record, "best_k_models": dict(record["best_k_models"])}
