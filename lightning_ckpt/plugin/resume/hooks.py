"""Handles the hook calls that were still outstanding when a checkpoint was saved from inside a hook.

Lightning calls each hook on the callbacks and then on the module. So a save from a callback's `on_train_batch_end`, for
example, comes before the module's `on_train_batch_end`. The *owner* of a hook is the callback or module on which it is
called.

Everything here runs in the training thread, and is rank-local except `run_outstanding`.
"""

import inspect
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar

from lightning_ckpt.plugin import patches, patching
from lightning_ckpt.plugin.compat import class_for, is_a
from lightning_ckpt.plugin.resume import attributes, random_state
from lightning_ckpt.plugin.resume.report import Report

BATCH_END, VALIDATION_END, EPOCH_END = "on_train_batch_end", "on_validation_end", "on_train_epoch_end"

# The hook, and the names of the classes whose turn had not come.
Outstanding = tuple[str, list[str]]


def running_hook(trainer: Any) -> tuple[str | None, object]:
    """Returns the name of the innermost hook that Lightning is calling now, or None, and that hook's owner."""
    frame = inspect.currentframe()
    # Lightning does not record which callback it is calling, so only the call stack shows that.
    while frame is not None and frame.f_code.co_name not in ("_call_callback_hooks", "_call_lightning_module_hook"):
        frame = frame.f_back
    variables = {} if frame is None else frame.f_locals
    return variables.get("hook_name"), variables.get("callback", trainer.lightning_module)


def outstanding(trainer: Any) -> Outstanding | None:
    """Returns the hook that Lightning is calling now, and the owners on which it has not called it yet."""
    hook, current = running_hook(trainer)
    if hook is None or hook not in (BATCH_END, VALIDATION_END, EPOCH_END):
        return None
    owners = _owners_in_call_order(trainer, hook)
    place = next((index for index, owner in enumerate(owners) if owner is current), len(owners))
    return hook, [type(owner).__qualname__ for owner in owners[place + 1 :] if _may_affect_training(owner, hook)]


def _owners_in_call_order(trainer: Any, hook: str) -> list[Any]:
    if hook != EPOCH_END:
        return [*trainer.callbacks, trainer.lightning_module]
    # At an epoch's end, the callbacks that monitor a metric come after the module.
    last = [callback for callback in trainer.callbacks if is_a(callback, Checkpoint) or is_a(callback, EarlyStopping)]
    first = [callback for callback in trainer.callbacks if not any(callback is other for other in last)]
    return [*first, trainer.lightning_module, *last]


def _may_affect_training(owner: object, hook: str) -> bool:
    base = class_for(owner, LightningModule if is_a(owner, LightningModule) else Callback)
    is_overridden = getattr(type(owner), hook, None) not in (None, getattr(base, hook))
    return is_overridden and not is_a(owner, Checkpoint) and not is_a(owner, ProgressBar)


def epoch_starters(trainer: Any) -> list[str]:
    """Returns the class names of the user's own callbacks that have an `on_train_epoch_start`."""
    own = [callback for callback in trainer.callbacks if not attributes.is_from_torch_or_lightning(callback)]
    return [type(callback).__name__ for callback in own if _may_affect_training(callback, "on_train_epoch_start")]


def _outstanding_owners(trainer: Any, saved: Outstanding | None, hook: str) -> list[Any]:
    names = saved[1] if saved and saved[0] == hook else []
    # The search runs backwards, because if two callbacks have the same class, the later one is the outstanding one.
    owners: list[Any] = []
    left = list(names)
    for owner in reversed(_owners_in_call_order(trainer, hook)):
        if type(owner).__qualname__ in left:
            left.remove(type(owner).__qualname__)
            owners.insert(0, owner)
    return owners


def run_outstanding(trainer: Any, saved: Outstanding | None, hook: str, report: Report) -> None:
    """Calls a hook that takes no batch on the owners that the saved run had not reached.

    All ranks call this together, since a hook may run a collective.
    """
    module = trainer.lightning_module
    for owner in _outstanding_owners(trainer, saved, hook):
        module._current_fx_name = hook  # `self.log` works only while this is set.
        try:
            getattr(owner, hook)(*(() if owner is module else (trainer, module)))
        except Exception as error:
            _report_failure(report, owner, hook, error)
        finally:
            module._current_fx_name = None


def guard_epoch_end(trainer: Any, report: Report) -> None:
    """Turns an error in the next `on_train_epoch_end` into a warning.

    The hook may expect outputs of the epoch's batches, which ran in the saved process and are in no checkpoint.
    """
    for owner in (trainer.lightning_module, *trainer.callbacks):
        if EPOCH_END not in vars(owner) and not is_a(owner, Checkpoint):
            patching.install(patches.REPLAY_EPOCH_END, owner, _end_empty_epoch, report)


def _end_empty_epoch(original: patching.Original, report: Report, *args: object, **kwargs: object) -> None:
    patching.undo(original.patch, original.owner)
    try:
        original(*args, **kwargs)
    except Exception as error:
        _report_failure(report, original.owner, EPOCH_END, error)


def _report_failure(report: Report, owner: object, hook: str, error: Exception) -> None:
    report.add(f"{type(owner).__name__}.{hook} failed, as the epoch's batches ran before the resume ({error!r})")


def watch_batch_end(trainer: Any, saved: Outstanding | None, report: Report) -> None:
    """Finds out whether the `on_train_batch_end` calls that the checkpoint missed would have changed the run.

    Those calls cannot be repeated, because the batch is gone. So the same hooks are watched in the resumed run on three
    occasions: its first batch, the first batch that ends with an optimizer step, and the first that saves a checkpoint.
    """
    for owner in _outstanding_owners(trainer, saved, BATCH_END):
        if BATCH_END not in vars(owner):
            patching.install(patches.REPLAY_BATCH_END, owner, _BatchEndWatch(trainer, report))


def stop_watching(trainer: Any) -> None:
    """Undoes what is left of `watch_batch_end` and `guard_epoch_end`."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        patching.undo_feature(patches.Feature.EXACT_RESUME, owner)


class _BatchEndWatch:
    """Wraps one owner's `on_train_batch_end`, and reports if the hook changes any state that a checkpoint holds."""

    def __init__(self, trainer: Any, report: Report) -> None:
        self._trainer, self._report = trainer, report
        self._first_step = trainer.global_step
        self._occasions_left = {"batch", "step", "save"}

    def __call__(self, original: patching.Original, *args: Any, **kwargs: Any) -> None:
        trainer, owner = self._trainer, original.owner
        saved_steps = [getattr(callback, "_last_global_step_saved", 0) for callback in trainer.checkpoint_callbacks]
        has_stepped = trainer.global_step > self._first_step
        occasions = {"batch": True, "step": has_stepped, "save": has_stepped and trainer.global_step in saved_steps}
        due = {name for name in self._occasions_left if occasions[name]}
        before = _state_fingerprints(trainer, owner) if due else None
        original(*args, **kwargs)
        self._occasions_left -= due
        if due and _state_fingerprints(trainer, owner) != before:
            self._occasions_left.clear()
            self._report.add(
                f"{type(owner).__name__}.{BATCH_END} changes the run, and the checkpoint was saved just before it ran"
            )
        if not self._occasions_left:
            patching.undo(original.patch, owner)


def _state_fingerprints(trainer: Any, owner: Any) -> list[object]:
    """Returns a sample of all the state that a hook may change and a checkpoint holds."""
    module = trainer.lightning_module
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    values = [*module.parameters(), *module.buffers(), *({**group, "params": None} for group in groups)]
    if owner is not module:
        values.append(owner.state_dict())
    return [random_state.digest(random_state.capture()), *map(attributes.fingerprint, values)]
