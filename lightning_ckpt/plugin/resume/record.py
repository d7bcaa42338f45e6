"""Builds a rank's *record*, which holds what an exact resume needs beyond Lightning's checkpoint.

docs/format.md lists the fields. Building a record is rank-local, runs in the training thread, and does not change the
run.
"""

from typing import Any

from lightning_ckpt.plugin.resume import (
    callbacks,
    ddp,
    gradients,
    hooks,
    layout,
    metrics,
    pruning,
    random_state,
)
from lightning_ckpt.plugin.resume.loaders.parts import generator_attributes
from lightning_ckpt.plugin.resume.loaders.stateful import StatefulTracker
from lightning_ckpt.plugin.resume.recorder import Record, Recorder


def record_of(recorder: Recorder) -> Record | None:
    """Returns this rank's record of the present moment, or None before training has begun."""
    if recorder.pending or recorder.final or not recorder.loaders:
        return recorder.pending or recorder.final
    trainer, fit = recorder.trainer, recorder.trainer.fit_loop
    progress = fit.epoch_loop.batch_progress.current
    phase, streams = _phase_and_streams(recorder)
    done = progress.processed
    is_over = done == progress.ready and fit.epoch_loop._num_ready_batches_reached()
    unstepped = 0 if is_over else done % recorder.accumulation
    first = done - unstepped if done - unstepped in recorder.marks else done
    pending_gradients = _gradients(recorder, done, is_over, unstepped)
    validation_loaders = getattr(fit.epoch_loop.val_loop._combined_loader, "flattened", [])
    return {
        "layout": layout.layout_of(trainer),
        "peers": recorder.peers,
        "phase": phase,
        "hooks": hooks.outstanding(trainer),
        "interrupted": _interrupted_work(recorder),
        "has_ended": False,
        "stopped_by": callbacks.early_stoppers(trainer),
        "saved_by": callbacks.savers_of_this_step(trainer, saving_now=hooks.running_hook(trainer)[1]),
        "streams": streams,
        "replay": [recorder.marks[batch].streams for batch in range(first, done)],
        "gradients": pending_gradients,
        "buffers": pending_gradients and ddp.capture_buffers(trainer),
        "accumulate": recorder.accumulation,
        "first_accumulate": recorder.first_accumulation,
        "is_over": bool(is_over),
        "offset": recorder.offset,
        "length": recorder.length(),
        "limits": (fit.max_batches, trainer.val_check_batch, fit._combined_loader.limits),
        "kinds": [loader.kind() for loader in recorder.loaders],
        **_loader_positions(recorder, first, is_over),
        "generators": [loader.generator_states() for loader in recorder.loaders],
        "loaders": [loader.describe() for loader in recorder.loaders],
        "setup": (recorder.setup_streams, recorder.global_seed),
        "reloaded": (fit._last_train_dl_reload_epoch, fit.epoch_loop.val_loop._last_val_dl_reload_epoch),
        "validation": [
            (_has_workers_up(loader), [generator.get_state() for generator in generator_attributes(loader)])
            for loader in validation_loaders
        ],
        "settings": recorder.settings.capture(),
        "pruning": pruning.capture(trainer),
        "metrics": metrics.latest_values(trainer),
        "sums": metrics.capture(trainer),
        "running": [],  # The first release reads this.
    }


def end_recording(recorder: Recorder) -> None:
    """Keeps the final record, since Lightning is about to tear the loaders down."""
    record = record_of(recorder)
    recorder.final = record and {**record, "has_ended": True}
    recorder.release()


def _phase_and_streams(recorder: Recorder) -> tuple[str, random_state.Streams]:
    """Returns the phase of the last batch, as `Recorder.phase` names it, and the random state to resume with."""
    progress = recorder.trainer.fit_loop.epoch_loop.batch_progress.current
    if recorder.phase == "trained":
        return "trained", recorder.before_validation
    if recorder.phase != "batch":
        return recorder.phase, random_state.capture()
    if progress.processed > progress.completed or progress.processed not in recorder.marks:
        return "trained", random_state.capture()
    return "between", recorder.marks[progress.processed].streams  # The batch is to be run again from its start.


def _interrupted_work(recorder: Recorder) -> str | None:
    """Returns "batch" or "validation" if this save interrupts one and holds some of its effects, or else None."""
    trainer = recorder.trainer
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    has_moved_a_loader = not recorder.is_unsized and any(isinstance(each, StatefulTracker) for each in recorder.loaders)
    if progress.started > progress.processed and recorder.phase == "batch":
        return "batch"
    if progress.ready > progress.processed and has_moved_a_loader:
        return "batch"
    if recorder.phase != "trained" or not trainer.validating:
        return None
    # A validation has effects if WeightAveraging has swapped the weights for it, if ModelPruning may have pruned them,
    # or if torchmetrics already hold some of its batches.
    return "validation" if callbacks.finishes_the_weights(trainer) or metrics.any_is_updated(trainer) else None


def _loader_positions(recorder: Recorder, batch: int, is_over: bool) -> Record:
    """Returns the positions from which the loaders give this batch next, and the random state before a read-ahead."""
    mark = None if is_over else recorder.marks.get(batch - recorder.is_unsized)
    positions = recorder.carried or recorder.present_positions(is_over)
    if mark and not recorder.carried:
        positions = [
            now if then is None and not recorder.is_unsized else then
            for then, now in zip(mark.positions, positions, strict=True)
        ]
    return {"positions": positions, "prefetch": mark and mark.streams}


def _gradients(recorder: Recorder, done: int, is_over: bool, unstepped: int) -> Record | None:
    """Returns the record's entry for gradients that a later optimizer step may use, or None if there are none.

    Args:
        unstepped: How many batches Lightning has accumulated since the last step.
    """
    trainer = recorder.trainer
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    is_mid_batch = recorder.phase == "batch" and progress.started > progress.processed
    if trainer.lightning_module.automatic_optimization:
        is_needed = is_useful = bool(unstepped) or (
            callbacks.swa_uses_leftover_gradients(trainer) and gradients.exist(trainer)
        )
    else:
        # Under manual optimization, the user accumulates by skipping the step. With several optimizers, the backward
        # pass for one optimizer may also leave gradients on the parameters of another.
        steps = 0 if recorder.step_before_batch is None else trainer.global_step - recorder.step_before_batch
        is_needed = steps < len(trainer.optimizers) and gradients.exist(trainer)
        is_useful = is_needed or (len(trainer.optimizers) > 1 and gradients.exist(trainer))
    values = gradients.capture(trainer) if is_useful and not is_mid_batch else None
    if values is not None:
        return {
            "values": values,
            "frozen": gradients.frozen(trainer),
            "checksum": gradients.checksum(trainer),
            **_loader_positions(recorder, done, is_over),
        }
    return {"values": None, "checksum": None if is_mid_batch else gradients.checksum(trainer)} if is_needed else None


def _has_workers_up(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None and getattr(loader, "persistent_workers", False)
