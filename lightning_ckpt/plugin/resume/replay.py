"""Brings the fit loop back to where a record was made. It runs in the training thread, on all ranks together.

Lightning's restart skips or repeats the work that lay between the save and the next batch. So the loop is told that it
is not restarting, and the patches here enter its first epoch at the saved point.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.callbacks import BaseFinetuning, GradientAccumulationScheduler, ModelPruning
from lightning.pytorch.utilities import rank_zero_info

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.plugin import patches
from lightning_ckpt.plugin.patching import Original, do_nothing, install, installed, undo
from lightning_ckpt.plugin.released_pickles import stand_ins_for
from lightning_ckpt.plugin.resume import callbacks, ddp, gradients, hooks, metrics, pruning, random_state
from lightning_ckpt.plugin.resume.data import DataReplay
from lightning_ckpt.plugin.resume.recorder import Record, Recorder
from lightning_ckpt.plugin.resume.rerun import rerun_batches

__getattr__ = stand_ins_for(__name__)


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """What the ranks have found out together about their records.

    Attributes:
        has_same_ranks: Whether every rank has the same place in the parallel layout as the rank that made its record.
        salt: A value that is equal on all ranks. It is mixed into their new seeds if the ranks have changed.
        all_hold_gradients: Whether every record holds its gradients. Batches can run again only on all ranks or none.
    """

    saved_world_size: int
    has_same_ranks: bool
    salt: str
    all_hold_gradients: bool


class Replay:
    """Patches the loops of one fit so that they continue from a record. Each patch undoes itself once it has run.

    A record of the first release lacks many fields, so those are read with `get`.

    Args:
        masks: The pruning masks that were taken out of the checkpoint's weights.
        open_channel: Opens a channel to the other ranks.
    """

    def __init__(
        self,
        recorder: Recorder,
        record: Record,
        agreement: Agreement,
        *,
        masks: dict[str, torch.Tensor],
        open_channel: Callable[[], Channel],
    ) -> None:
        self._recorder, self._record, self._agreement = recorder, record, agreement
        self._masks, self._open_channel = masks, open_channel
        self._trainer, self._report = recorder.trainer, recorder.report
        self._fit, self._epoch = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        self._data = DataReplay(
            recorder, record, saved_world_size=agreement.saved_world_size, has_same_ranks=agreement.has_same_ranks
        )
        self._has_stopped_early = callbacks.has_any_stopper(self._trainer, record.get("stopped_by", []))
        self._is_unfinished = False  # Whether the epoch's `on_train_epoch_end` is still to come.
        self._is_ending = False  # Whether the save was made from inside `on_train_epoch_end`.
        recorder.pending = record
        install(patches.REPLAY_RUN, self._fit, self._run)

    def _run(self, original: Original) -> None:
        """Runs the fit loop from the last point that the record covers."""
        fit = self._fit
        undo(patches.REPLAY_RUN, fit)
        self._reset_counters()
        self._data.build(is_unfinished=self._is_unfinished)
        install(patches.REPLAY_ADVANCE_START, fit, self._start_epoch)
        must_end = callbacks.finishes_the_weights(self._trainer) and not self._record.get("has_ended", True)
        if must_end and self._recorder.loaders and fit.max_batches and fit.done:
            self._finish_training()
        else:
            original()
        if self._recorder.pending:
            self._finish_without_training()
        self._recorder.release()

    def _finish_without_training(self) -> None:
        """Restores the random state and finishes the last epoch's end, if no batch was left and so no hook has run."""
        trainer, record = self._trainer, self._record
        if self._agreement.has_same_ranks:
            random_state.restore(record["streams"])
        if self._is_ending and "sums" in record:
            trainer._logger_connector._callback_metrics.update(record["metrics"])
            metrics.restore(trainer, record["sums"], self._report)
            self._finish_epoch_end()
            record.update(sums=metrics.capture(trainer), hooks=None)  # A later save still writes this record.

    def _reset_counters(self) -> None:
        """Turns off Lightning's restart logic, and rolls its progress counters back to the last finished batch."""
        fit, epochs, batches = self._fit, self._fit.epoch_progress, self._epoch.batch_progress
        for loop in (fit, self._epoch, self._epoch.val_loop):
            loop._restarting = False
            if hasattr(loop, "on_iteration_done"):  # It came with Lightning 2.5.
                loop.on_iteration_done()
        # Lightning saved only rank 0's loader states, and each rank's record has the right ones.
        fit._combined_loader_states_to_load = []
        self._is_unfinished = epochs.current.started > epochs.current.processed
        self._is_ending = epochs.current.processed > epochs.current.completed
        # Lightning counts an epoch as finished even if max_steps has cut it short. Such an epoch continues if there are
        # steps left now.
        was_cut = epochs.current.started and batches.current.ready and not self._record["is_over"]
        may_go_on = not self._has_stopped_early and not 0 <= fit.max_steps <= self._trainer.global_step
        self._is_unfinished |= bool(was_cut) and may_go_on and epochs.current.ready == epochs.current.started
        for count in (epochs.total, epochs.current):
            count.ready = count.started
            count.processed = count.completed = count.started - self._is_unfinished
        batches.is_last_batch &= batches.current.ready == batches.current.processed
        for count in (batches.total, batches.current):
            count.ready = count.started = count.completed = count.processed

    def _finish_training(self) -> None:
        """Runs the hooks that follow the last batch, which Lightning skips when there is no batch left to train on."""
        fit = self._fit
        fit.reset()
        fit.on_run_start()
        with suppress(StopIteration):
            fit.on_advance_start()
            fit.advance()
            fit.on_advance_end()
        fit.on_run_end()

    def _start_epoch(self, original: Original) -> None:
        """Starts the first epoch, unless the record has left one unfinished. `_enter` continues that one."""
        undo(patches.REPLAY_ADVANCE_START, self._fit)
        record = self._record
        self._restore_accumulation()
        self._data.prepare(self._open_channel)
        self._epoch.batch_progress.is_last_batch = record["is_over"]
        self._restore_model()
        self._data.compare_numbers()
        if record["is_over"]:
            self._data.end_epoch()
        if self._is_unfinished:
            install(patches.REPLAY_RESET, self._epoch, do_nothing)
            install(patches.REPLAY_EPOCH_START, self._epoch, self._enter)
            return
        if not record["is_over"] and not self._epoch.batch_progress.current.ready:  # No batch had run yet.
            self._data.seek(self._fit._data_fetcher, 0)
        self._restore_saved_gradients()
        self._arrive()
        if self._is_ending:
            self._finish_epoch_end()
        if self._fit.done:
            raise StopIteration  # This is how an epoch ends the fit loop, which then calls `on_train_end`.
        original()

    def _restore_accumulation(self) -> None:
        """Restores the `accumulate_grad_batches` that a hook had set, unless the user has configured a new value."""
        trainer, record = self._trainer, self._record
        is_scheduled = bool(callbacks.of_class(trainer, GradientAccumulationScheduler))
        if is_scheduled or trainer.accumulate_grad_batches == record.get("first_accumulate"):
            trainer.accumulate_grad_batches = record["accumulate"]
        elif trainer.accumulate_grad_batches != record["accumulate"]:
            self._report.add("accumulate_grad_batches has changed")

    def _restore_model(self) -> None:
        """Restores what callbacks and hooks had done to the model and the data, beyond what the checkpoint holds."""
        trainer, record = self._trainer, self._record
        trainer._logger_connector._callback_metrics.update(record["metrics"])
        callbacks.restore_savers(trainer, record.get("saved_by", []))
        pruning.restore(trainer, record.get("pruning"), self._masks, self._report)
        callbacks.restore_swa(trainer, is_unfinished=self._is_unfinished, has_ended=record.get("has_ended", False))
        if "settings" in record:
            is_mid_epoch = self._is_unfinished and not record["is_over"]
            self._recorder.settings.restore(record["settings"], self._report, is_mid_epoch=is_mid_epoch)
        elif callbacks.of_class(trainer, BaseFinetuning, ModelPruning):
            self._report.add("a checkpoint of an earlier release does not say which weights were frozen or pruned")

    def _enter(self, original: Original, data_fetcher: Any) -> None:
        """Replaces the start of an unfinished epoch. It moves the loaders on, and finishes the last batch's work."""
        epoch, record = self._epoch, self._record
        undo(patches.REPLAY_RESET, epoch)
        undo(patches.REPLAY_EPOCH_START, epoch)
        if record["is_over"]:
            self._restore_saved_gradients()
            hooks.guard_epoch_end(self._trainer, self._report)
        else:
            self._seek_with_gradients(data_fetcher)
        self._recorder.set_in_training_loop(False)
        self._arrive()
        hooks.watch_batch_end(self._trainer, record.get("hooks"), self._report)
        if record["phase"] == "validated":
            self._finish_validation()
            with installed(patches.REPLAY_SHOULD_VALIDATE, epoch, do_nothing):
                epoch.on_advance_end(data_fetcher)
        elif record["phase"] != "between":
            epoch.on_advance_end(data_fetcher)

    def _seek_with_gradients(self, fetcher: Any) -> None:
        """Moves the fetcher to the next batch, and restores or recomputes the gradients of the batches before it."""
        trainer, record, done = self._trainer, self._record, self._epoch.batch_progress.current.ready
        saved, streams = record.get("gradients") or {}, record["replay"]
        if saved and self._agreement.all_hold_gradients and gradients.can_restore(trainer, saved["values"]):
            record.update(positions=saved["positions"], prefetch=saved["prefetch"])
            streams = []
        elif not self._data.can_go_back_to(done - len(streams)):
            streams = []
        self._data.seek(fetcher, done - len(streams))
        if not streams:
            self._restore_saved_gradients()
            return
        rerun_batches(fetcher, streams, self._recorder)
        if saved.get("checksum") not in (None, gradients.checksum(trainer)):
            self._report.add("the batches since the last optimizer step ran again, and gave other gradients")

    def _restore_saved_gradients(self) -> None:
        if not (saved := self._record.get("gradients")):
            return
        if gradients.can_restore(self._trainer, saved["values"]):
            gradients.restore(self._trainer, saved["values"], saved.get("frozen", []), self._report)
        else:
            self._report.add("the checkpoint lacks the gradients that no optimizer step had used yet")

    def _arrive(self) -> None:
        """Restores the state that rerunning batches would have changed, and warns if this resume is not exact."""
        trainer, record, report = self._trainer, self._record, self._report
        self._recorder.pending = None
        self._data.arrive()
        ddp.restore_buffers(trainer, record.get("buffers"), report)
        if "sums" in record:
            metrics.restore(trainer, record["sums"], report)
        if self._is_unfinished and not record["is_over"]:
            monitors = {config.monitor for config in trainer.lr_scheduler_configs}
            monitors |= {getattr(callback, "monitor", None) for callback in trainer.callbacks}
            for name in filter(monitors.__contains__, record["running"]):  # Only the first release lists any.
                report.add(f"this epoch's {name!r}, which is monitored, lacks the earlier batches")
        if interrupted := record.get("interrupted"):
            report.add(f"the checkpoint was saved in the middle of a {interrupted}, and holds some of its effects")
        if self._agreement.has_same_ranks:
            ddp.report_first_reduction(trainer, report)
        self._restore_random_state()
        report.publish(self._open_channel())
        if self._has_stopped_early:
            trainer.should_stop = True
            rank_zero_info("lightning_ckpt: EarlyStopping had stopped the saved run. Remove it to keep training.")

    def _restore_random_state(self) -> None:
        record, device = self._record, self._trainer.strategy.root_device.type
        if not self._agreement.has_same_ranks:
            random_state.reseed(self._agreement.salt)
            return
        if "settings" in record:
            reseeded = [generator for loader in self._recorder.loaders for generator in loader.parts.reseeded]
            self._recorder.settings.restore_generators(record["settings"], self._report, skip=reseeded)
        if not random_state.can_restore_numpy(record["streams"]):
            self._report.add("NumPy's stream came from a bit generator that this process has not set")
        if device != "cpu" and device not in record["streams"]:
            self._report.add(f"the checkpoint lacks the random stream of the {device} device")
        random_state.restore(record["streams"])

    def _finish_validation(self) -> None:
        """Calls the `on_validation_end` hooks that came after the one that saved."""
        trainer, loop, outstanding = self._trainer, self._epoch.val_loop, self._record.get("hooks")
        if not (outstanding and outstanding[0] == hooks.VALIDATION_END and outstanding[1]):
            return
        trainer.validating, self._recorder.phase = True, "validated"
        loop._on_evaluation_model_eval()
        with torch.no_grad():
            hooks.run_outstanding(trainer, outstanding, hooks.VALIDATION_END, self._report)
        loop._on_evaluation_model_train()
        trainer.training = True

    def _finish_epoch_end(self) -> None:
        """Does what comes after the `on_train_epoch_end` that saved: the other hooks, and the plateau schedulers."""
        trainer, connector = self._trainer, self._trainer._logger_connector
        connector.epoch_end_reached()
        self._recorder.settings.before_epoch_hooks()
        with callbacks.pretended_epoch(trainer, trainer.current_epoch - 1):
            hooks.run_outstanding(trainer, self._record.get("hooks"), hooks.EPOCH_END, self._report)
            connector.on_epoch_end()
            if self._record["is_over"]:
                self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        connector.reset_results()
