"""Bring the fit loop back to where a journal's record was made.

Lightning's own restart skips or repeats whatever lay between the save and the next batch. So the loop is told that
it is not restarting, and its first epoch is entered by hand.
"""

from collections import OrderedDict
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ckpt.plugin.compat import is_a, own
from lightning_ckpt.plugin.resume import random_state
from lightning_ckpt.plugin.resume.loaders import LoaderTracker, SamplerTracker, StatefulTracker
from lightning_ckpt.plugin.resume.recorder import Mark, Record, Recorder
from lightning_ckpt.plugin.shadows import shadowed, unwrap, wrap

_EPOCH_END = "on_train_epoch_end"


class Replay:
    """`salts` is given where the ranks have changed, and says which of them must not share a random stream."""

    def __init__(self, recorder: Recorder, record: Record, salts: dict[str, object] | None) -> None:
        self._recorder, self._record, self._salts = recorder, record, salts
        self._trainer, self._differences = recorder.trainer, list[str]()
        self._fit, self._epoch = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        recorder.pending = record
        wrap(self._fit, "run", self._run)

    def _run(self, original: Any) -> None:
        fit, epochs = self._fit, self._fit.epoch_progress
        unwrap(fit, "run")
        for loop in (fit, self._epoch, self._epoch.val_loop):
            loop._restarting = False
            getattr(loop, "on_iteration_done", _nothing)()  # since Lightning 2.5
        fit._combined_loader_states_to_load = []  # rank 0's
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
        wrap(fit, "on_advance_start", self._start_epoch)
        original()
        self._recorder.release()  # if there was nothing left to train, no hook has run

    def _start_epoch(self, original: Any) -> None:
        unwrap(self._fit, "on_advance_start")
        trainer, record, recorder = self._trainer, self._record, self._recorder
        self._set_up_validation()
        kinds = [loader.kind() for loader in recorder.loaders]
        self._fit._last_train_dl_reload_epoch, self._epoch.val_loop._last_val_dl_reload_epoch = record["reloaded"]
        trainer._logger_connector._callback_metrics.update(record["metrics"])
        if self._salts is not None or (record["kinds"], record["length"]) != (kinds, recorder.length()):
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
            self._epoch.reset, self._epoch.on_run_start, self._on_epoch = (
                _nothing,
                self._enter,
                self._epoch.on_run_start,
            )
            return
        if not record["is_over"]:  # it was saved before the epoch's first batch
            self._seek(self._fit._data_fetcher, 0)
        self._arrive()
        if self._is_ending and record["is_over"]:
            self._fit.epoch_progress.current.completed -= 1
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._fit.epoch_progress.current.completed += 1
        original()

    def _accumulation(self) -> int:
        """A scheduler of it acts at an epoch's start, which lies behind. The user's own new choice stands."""
        is_scheduled = any(type(c).__name__ == "GradientAccumulationScheduler" for c in self._trainer.callbacks)
        return int(self._record["accumulate"] if is_scheduled else self._trainer.accumulate_grad_batches)

    def _enter(self, fetcher: Any) -> None:
        epoch, record = self._epoch, self._record
        del epoch.reset
        epoch.on_run_start = self._on_epoch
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
            if _EPOCH_END not in vars(owner) and not is_a(owner, Checkpoint):
                wrap(owner, _EPOCH_END, partial(_end_empty_epoch, owner))
        if record["phase"] != "between":
            with shadowed(epoch, "_should_check_val_fx", _nothing) if record["phase"] == "validated" else nullcontext():
                epoch.on_advance_end(fetcher)

    def _arrive(self) -> None:
        self._recorder.pending = None
        if self._salts is None:
            random_state.restore(self._record["streams"])
        else:
            random_state.reseed(self._salts)
        if self._differences:
            rank_zero_warn(f"lightning_ckpt: this resume is not exact: {'; '.join(dict.fromkeys(self._differences))}.")

    def _set_up_validation(self) -> None:
        """Persistent workers draw a seed only when they start."""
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
        """To other ranks or loaders: go on from the same share of the epoch."""
        record, batches, length = self._record, self._epoch.batch_progress, self._recorder.length()
        done = batches.current.ready - len(record["replay"])
        if float("inf") not in (length, record["length"]):
            done = int(done * length / record["length"])
        done -= 0 if record["is_over"] else done % self._trainer.accumulate_grad_batches
        batches.current.ready = batches.current.started = batches.current.processed = batches.current.completed = done
        pairs = zip(self._recorder.loaders, [*record["positions"], *[None] * len(self._recorder.loaders)], strict=False)
        positions = [at if isinstance(loader, SamplerTracker) and _is_pass(at) else None for loader, at in pairs]
        record.update(replay=[], prefetch=None, offset=0, positions=positions)
        if self._salts is not None:
            self._differences.append("the ranks have changed, so they get new random streams and other batches")
        elif not record["is_over"]:
            self._differences.append("the loaders have changed, so the epoch goes on from the same share of it")

    def _seek(self, fetcher: Any, batch: int) -> None:
        record, recorder, combined = self._record, self._recorder, self._fit._combined_loader
        recorder.offset, drops = record["offset"], []
        recorder.set_turn(True)
        if batch == 0 and fetcher.length is None:
            self._start_unsized(fetcher)
            return
        for loader, position in zip(recorder.loaders, record["positions"], strict=True):
            _set_sampler_epoch(loader.loader, self._trainer.current_epoch)
            count, length = max(0, batch - recorder.offset), sized_len(loader.loader)
            if count and length and combined._mode == "max_size_cycle":
                count = (count - 1) % length + 1
            drops.append(
                loader.seek(position if isinstance(loader, StatefulTracker) or _is_pass(position) else None, count)
            )
            if drops[-1] is None:
                self._differences.append("a loader has no state that fits, so it starts over")
            elif count and isinstance(loader, SamplerTracker) and loader.loader.num_workers:
                self._differences.append("whatever the loader's workers draw at random differs in this epoch")
        own(fetcher, _DataFetcher).__iter__(fetcher)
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
                fetcher.batches.append(own(fetcher, _DataFetcher).__next__(fetcher))

    def _start_unsized(self, fetcher: Any) -> None:
        for loader, position in zip(self._recorder.loaders, self._record["positions"], strict=True):
            _set_sampler_epoch(loader.loader, self._trainer.current_epoch)
            loader.carry_over(position)
        with random_state.borrowed(self._record["prefetch"]):
            self._recorder.marks[-1] = Mark(random_state.capture(), self._record["positions"])
            iter(fetcher)

    def _make_gradients_again(self, fetcher: Any, done: int) -> None:
        """For a checkpoint from between two optimizer steps. The batches run without their hooks."""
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
            for buffer, saved in buffers:  # such as batch norm's, which has seen these batches already
                buffer.copy_(saved)


def _end_empty_epoch(owner: object, original: Any, *arguments: object) -> None:
    """Lightning would have skipped this hook, and many expect outputs of the epoch that are in no checkpoint."""
    delattr(owner, _EPOCH_END)
    try:
        original(*arguments)
    except Exception as error:
        rank_zero_warn(
            f"lightning_ckpt: this resume is not exact: {type(owner).__name__}.{_EPOCH_END} failed, as its epoch's "
            f"batches ran before the checkpoint ({error!r})."
        )


def _is_pass(position: object) -> bool:
    return isinstance(position, dict) and position.keys() <= {"iter", "first"}


def _nothing(*_: object) -> None:
    pass
