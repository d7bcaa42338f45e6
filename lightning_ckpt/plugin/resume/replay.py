"""Brings the fit loop back to where a record was made.

Lightning's own restart skips or repeats whatever lay between the save and the next batch. So the loop is told that
it is not restarting, and its first epoch is entered by hand.
"""

from collections import OrderedDict
from contextlib import suppress
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ckpt.plugin import patches
from lightning_ckpt.plugin.compat import class_for, is_a
from lightning_ckpt.plugin.patching import Original, do_nothing, install, installed, undo
from lightning_ckpt.plugin.resume import random_state
from lightning_ckpt.plugin.resume.loaders import LoaderTracker, SamplerTracker, StatefulTracker
from lightning_ckpt.plugin.resume.recorder import Mark, Record, Recorder


class Replay:
    """Patches the loops of one fit so that they go on from a record. Each patch undoes itself once it has run.

    Args:
        salt: What to seed the random streams from. It is given only if the ranks have changed, so that the saved
            streams do not fit.
    """

    def __init__(self, recorder: Recorder, record: Record, salt: str | None) -> None:
        self._recorder, self._record, self._salt = recorder, record, salt
        self._trainer, self._differences = recorder.trainer, list[str]()
        self._fit, self._epoch = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        recorder.pending = record
        install(patches.REPLAY_RUN, self._fit, self._run)

    def _run(self, original: Original) -> None:
        """Sets the loops' counters to the last point that the record covers, and runs the fit loop."""
        fit, epochs = self._fit, self._fit.epoch_progress
        undo(patches.REPLAY_RUN, fit)
        for loop in (fit, self._epoch, self._epoch.val_loop):
            loop._restarting = False
            if hasattr(loop, "on_iteration_done"):  # It came with Lightning 2.5.
                loop.on_iteration_done()
        fit._combined_loader_states_to_load = []  # These are rank 0's, and each rank has its own.
        batches = self._epoch.batch_progress
        self._is_unfinished = epochs.current.started > epochs.current.processed
        self._is_ending = epochs.current.processed > epochs.current.completed
        # Lightning also counts an epoch that max_steps has cut short.
        was_cut = (
            epochs.current.started and not self._is_unfinished and not self._record["is_over"] and batches.current.ready
        )
        self._is_unfinished |= bool(was_cut) and epochs.current.ready == epochs.current.started
        for count in (epochs.total, epochs.current):
            count.ready = count.started
            count.processed = count.completed = count.started - self._is_unfinished
        batches.is_last_batch &= batches.current.ready == batches.current.processed
        for count in (batches.total, batches.current):
            count.ready = count.started = count.completed = count.processed
        install(patches.REPLAY_ADVANCE_START, fit, self._start_epoch)
        original()
        self._recorder.release()  # If there was nothing left to train, no hook has run.

    def _start_epoch(self, original: Original) -> None:
        """Starts the first epoch. One that the record left unfinished is not started again, but entered by `_enter`."""
        undo(patches.REPLAY_ADVANCE_START, self._fit)
        trainer, record, recorder = self._trainer, self._record, self._recorder
        self._set_up_validation()
        kinds = [loader.kind() for loader in recorder.loaders]
        self._fit._last_train_dl_reload_epoch, self._epoch.val_loop._last_val_dl_reload_epoch = record["reloaded"]
        trainer._logger_connector._callback_metrics.update(record["metrics"])
        if self._salt is not None or (record["kinds"], record["length"]) != (kinds, recorder.length()):
            self._adapt()
        batches = self._epoch.batch_progress
        record["is_over"] |= batches.current.ready >= trainer.num_training_batches
        batches.is_last_batch = record["is_over"]
        if record["is_over"]:
            recorder.carried = record["positions"]
            for loader, states in zip(recorder.loaders, record["generators"], strict=False):
                loader.set_generators(states)
                if isinstance(loader, SamplerTracker):
                    loader.carry_over(None)
        if self._is_unfinished:
            trainer.accumulate_grad_batches = self._accumulation()
            install(patches.REPLAY_RESET, self._epoch, do_nothing)
            install(patches.REPLAY_EPOCH_START, self._epoch, self._enter)
            return
        if not record["is_over"]:  # It was saved before the epoch's first batch.
            self._seek(self._fit._data_fetcher, 0)
        self._arrive()
        if self._is_ending and record["is_over"]:
            self._fit.epoch_progress.current.completed -= 1
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._fit.epoch_progress.current.completed += 1
        original()

    def _accumulation(self) -> int:
        """Returns how many batches to accumulate: what a scheduler had set, or else the user's present choice."""
        is_scheduled = any(
            kind.__name__ == "GradientAccumulationScheduler" for kind in map(type, self._trainer.callbacks)
        )
        return int(self._record["accumulate"] if is_scheduled else self._trainer.accumulate_grad_batches)

    def _enter(self, original: Original, fetcher: Any) -> None:
        """Takes the place of the epoch's start: moves the loaders on, and does what was left of the last batch."""
        epoch, record = self._epoch, self._record
        undo(patches.REPLAY_RESET, epoch)
        undo(patches.REPLAY_EPOCH_START, epoch)
        done = epoch.batch_progress.current.ready
        if not record["is_over"]:
            self._seek(fetcher, done - len(record["replay"]))
            self._make_gradients_again(fetcher, done)
            monitors = {config.monitor for config in self._trainer.lr_scheduler_configs}
            for name in sorted(monitors & set(record["running"])):
                self._differences.append(f"this epoch's {name!r}, which a scheduler watches, lacks the earlier batches")
        self._recorder.set_turn(False)
        self._arrive()
        for owner in (self._trainer.lightning_module, *self._trainer.callbacks) if record["is_over"] else ():
            if patches.REPLAY_EPOCH_END.name not in vars(owner) and not is_a(owner, Checkpoint):
                install(patches.REPLAY_EPOCH_END, owner, _end_empty_epoch)
        if record["phase"] == "validated":
            with installed(patches.REPLAY_SHOULD_VALIDATE, epoch, do_nothing):
                epoch.on_advance_end(fetcher)
        elif record["phase"] != "between":
            epoch.on_advance_end(fetcher)

    def _arrive(self) -> None:
        """Restores the random state, and says in what ways this resume is not exact."""
        self._recorder.pending = None
        if self._salt is None:
            random_state.restore(self._record["streams"])
        else:
            random_state.reseed(self._salt)
        if self._differences:
            rank_zero_warn(f"lightning_ckpt: this resume is not exact: {'; '.join(dict.fromkeys(self._differences))}.")

    def _set_up_validation(self) -> None:
        """Starts the validation workers that were running, since persistent ones draw a seed only at their start."""
        trainer, loop = self._trainer, self._epoch.val_loop
        if self._record["validation"] and trainer.enable_validation:
            trainer.validating = True
            loop.setup_data()
            trainer.training = True
            loaders = getattr(loop._combined_loader, "flattened", [])
            for loader, (had_workers_up, states) in zip(loaders, self._record["validation"], strict=False):
                if had_workers_up:
                    iter(loader)
                LoaderTracker(loader).set_generators(states)

    def _adapt(self) -> None:
        """Adapts the record to other ranks or loaders, which go on from the same share of the epoch."""
        record, batches, length = self._record, self._epoch.batch_progress, self._recorder.length()
        done = batches.current.ready - len(record["replay"])
        if float("inf") not in (length, record["length"]):
            done = int(done * length / record["length"])
        done -= 0 if record["is_over"] else done % self._trainer.accumulate_grad_batches
        batches.current.ready = batches.current.started = batches.current.processed = batches.current.completed = done
        pairs = zip(self._recorder.loaders, [*record["positions"], *[None] * len(self._recorder.loaders)], strict=False)
        positions = [at if isinstance(loader, SamplerTracker) and _is_pass(at) else None for loader, at in pairs]
        record.update(replay=[], prefetch=None, offset=0, positions=positions)
        if self._salt is not None:
            self._differences.append("the ranks have changed, so they get new random streams and other batches")
        elif not record["is_over"]:
            self._differences.append("the loaders have changed, so the epoch goes on from the same share of it")

    def _seek(self, fetcher: Any, batch: int) -> None:
        """Makes the fetcher give this batch next."""
        record, recorder, combined = self._record, self._recorder, self._fit._combined_loader
        recorder.offset, drops = record["offset"], []
        recorder.set_turn(True)
        if batch == 0 and fetcher.length is None:
            self._start_unsized(fetcher)
            return
        for loader, position in zip(recorder.loaders, record["positions"], strict=True):
            _set_sampler_epoch(loader.loader, self._trainer.current_epoch)
            count, length = max(0, batch - recorder.offset), sized_len(loader.loader)
            if count and length and combined._mode == "max_size_cycle":  # noqa: SLF001  # It is Lightning's.
                count = (count - 1) % length + 1
            drops.append(
                loader.seek(position if isinstance(loader, StatefulTracker) or _is_pass(position) else None, count)
            )
            if drops[-1] is None:
                self._differences.append("a loader has no state that fits, so it starts over")
            elif count and isinstance(loader, SamplerTracker) and loader.loader.num_workers:
                self._differences.append("whatever the loader's workers draw at random differs in this epoch")
        class_for(fetcher, _DataFetcher).__iter__(fetcher)
        for loader, states, iterator, count in zip(
            recorder.loaders, record["generators"], combined._iterator.iterators, drops, strict=False
        ):
            if isinstance(loader, SamplerTracker) and not loader.loader.num_workers:
                loader.set_generators(states)
            for _ in range(count or 0):
                next(iterator, None)
        fetcher.fetched = batch
        if fetcher.length is None:
            with random_state.borrowed(record["prefetch"]), suppress(StopIteration):
                recorder.mark(batch - 1)
                fetcher.batches.append(class_for(fetcher, _DataFetcher).__next__(fetcher))

    def _start_unsized(self, fetcher: Any) -> None:
        for loader, position in zip(self._recorder.loaders, self._record["positions"], strict=True):
            _set_sampler_epoch(loader.loader, self._trainer.current_epoch)
            loader.carry_over(position)
        with random_state.borrowed(self._record["prefetch"]):
            self._recorder.marks[-1] = Mark(random_state.capture(), self._record["positions"])
            iter(fetcher)

    def _make_gradients_again(self, fetcher: Any, done: int) -> None:
        """Runs the batches since the last optimizer step again, without their hooks."""
        trainer, epoch, streams = self._trainer, self._epoch, self._record["replay"]
        module = trainer.lightning_module
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()] if streams else []
        for index, then in enumerate(streams, done - len(streams)):
            random_state.restore(then)
            self._recorder.mark(index)
            batch = module._on_before_batch_transfer(
                trainer.precision_plugin.convert_input(next(fetcher)[0]), dataloader_idx=0
            )
            batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
            epoch.batch_progress.current.ready = index + 1
            trainer._logger_connector.on_batch_start(batch)
            if batch is not None:
                epoch.automatic_optimization.run(
                    trainer.optimizers[0], index, epoch._build_kwargs(OrderedDict(), batch, index)
                )
        with torch.no_grad():
            for buffer, saved in buffers:  # Batch norm's, for one, have seen these batches already.
                buffer.copy_(saved)


def _end_empty_epoch(original: Original, *arguments: object) -> None:
    """Runs a hook that Lightning would have skipped, and that may expect outputs which are in no checkpoint."""
    undo(original.patch, original.owner)
    try:
        original(*arguments)
    except Exception as error:
        rank_zero_warn(
            f"lightning_ckpt: this resume is not exact: {type(original.owner).__name__}.{original.patch.name} failed, "
            f"as its epoch's batches ran before the checkpoint ({error!r})."
        )


def _is_pass(position: object) -> bool:
    return isinstance(position, dict) and position.keys() <= {"iter", "first"}
