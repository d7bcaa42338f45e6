"""Moves the loaders back to the position at which a record was made.

It runs in the training thread, and is rank-local unless a method says otherwise.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch.loops.fetchers import _DataFetcher

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.plugin.compat import class_for
from lightning_ckpt.plugin.resume import layout, random_state
from lightning_ckpt.plugin.resume.callbacks import pretended_epoch
from lightning_ckpt.plugin.resume.loaders.indexed import SamplerTracker, is_position
from lightning_ckpt.plugin.resume.loaders.parts import generator_attributes, set_states
from lightning_ckpt.plugin.resume.loaders.stateful import StatefulTracker
from lightning_ckpt.plugin.resume.loaders.tracker import Description, LoaderTracker
from lightning_ckpt.plugin.resume.recorder import Mark, Record, Recorder


class DataReplay:
    """Resumes one fit's loaders. Call its public methods in the order in which they are defined.

    Args:
        record: This rank's record, which is adapted in place if the ranks or the loaders have changed.
        saved_world_size: The number of ranks that saved.
    """

    def __init__(self, recorder: Recorder, record: Record, *, saved_world_size: int, has_same_ranks: bool) -> None:
        self._recorder, self._record, self._report = recorder, record, recorder.report
        self._saved_world_size, self._has_same_ranks = saved_world_size, has_same_ranks
        self._trainer, self._fit = recorder.trainer, recorder.trainer.fit_loop
        self._is_reload_due = self._is_adapted = False

    def build(self, *, is_unfinished: bool) -> None:
        """Has the user's hooks build the loaders as they did in the saved run. All ranks call this together.

        The hooks run under the random state that they had in the saved run. With `reload_dataloaders_every_n_epochs`,
        they also see the epoch of the last reload as the current epoch. Without that option they see the real epoch,
        because a hook that reads the epoch then most likely does so in order to resume.
        """
        trainer, fit, record = self._trainer, self._fit, self._record
        train_epoch, validation_epoch = record["reloaded"]
        interval = trainer.reload_dataloaders_every_n_epochs
        self._is_reload_due = bool(interval) and not is_unfinished and trainer.current_epoch - train_epoch >= interval
        streams = record["setup"][0] if "setup" in record and self._has_same_ranks else None
        with self._in_epoch(train_epoch), random_state.borrowed(streams) if streams else nullcontext():
            fit.setup_data()
        fit._last_train_dl_reload_epoch = trainer.current_epoch  # This prevents a reload until `prepare` has run.
        if record["validation"] and trainer.enable_validation and not fit.skip:
            trainer.validating = True
            with self._in_epoch(validation_epoch):
                fit.epoch_loop.val_loop.setup_data()
            trainer.training = True

    def _in_epoch(self, epoch: float) -> AbstractContextManager[None]:
        if not self._trainer.reload_dataloaders_every_n_epochs or self._is_reload_due:
            return nullcontext()
        return pretended_epoch(self._trainer, int(max(0, epoch)))

    def prepare(self, open_channel: Callable[[], Channel]) -> None:
        """Finds out how the loaders relate to the saved ones, and restores their seeds and counters.

        All ranks call this together.
        """
        record, fit, loaders = self._record, self._fit, self._recorder.loaders
        self._start_validation_workers()
        fit._last_train_dl_reload_epoch, fit.epoch_loop.val_loop._last_val_dl_reload_epoch = record["reloaded"]
        has_same_kinds = record["kinds"] == [loader.kind() for loader in loaders]
        if not has_same_kinds:
            record["loaders"] = []
        self._find_own_offsets()
        is_shortened = any(loader.own_offset and loader.own_offset.is_shortened for loader in loaders)
        if is_shortened and self._has_same_ranks:
            # Lightning counts the batches from the epoch's start, so it needs the length of the whole epoch.
            fit.max_batches, self._trainer.val_check_batch, fit._combined_loader.limits = record["limits"]
        elif not (self._has_same_ranks and has_same_kinds and record["length"] == self._recorder.length()):
            self._adapt()
        if not self._has_same_ranks:
            layout.keep_what_ranks_share(record, loaders, open_channel())
        record["is_over"] |= fit.epoch_loop.batch_progress.current.ready >= self._trainer.num_training_batches
        for loader, saved, position in self._with_descriptions():
            if self._is_reload_due:  # The loader is about to be rebuilt, so only the parts that outlive it matter.
                loader.parts.restore_counters(saved["parts"]["counters"])
            else:
                loader.restore_parts(saved, position, is_over=record["is_over"])

    def _with_descriptions(self) -> list[tuple[LoaderTracker, Description, Any]]:
        """Returns each tracker with what was saved of its loader. The first release saved no descriptions."""
        record = self._record
        return list(zip(self._recorder.loaders, record.get("loaders", []), record["positions"], strict=False))

    def _start_validation_workers(self) -> None:
        """Starts the persistent validation workers that the saved run had running.

        They draw a seed only when they start. If they started later, that draw would change the restored random state.
        """
        loaders = getattr(self._fit.epoch_loop.val_loop._combined_loader, "flattened", [])
        for loader, (had_workers_up, states) in zip(loaders, self._record["validation"], strict=False):
            if had_workers_up:
                iter(loader)
            set_states(generator_attributes(loader), states)

    def _find_own_offsets(self) -> None:
        """Detects the loaders that the user's code has already moved past the consumed batches."""
        record = self._record
        done = self._fit.epoch_loop.batch_progress.current.ready - record["offset"]
        counts = [0] if record["is_over"] else [done, done - done % record["accumulate"]]
        for loader, saved, position in () if self._is_reload_due else self._with_descriptions():
            loader.find_own_offset(saved, position, counts, self._saved_world_size)

    def _adapt(self) -> None:
        """Adapts the record to changed ranks or loaders, so that the epoch continues from the same fraction of it."""
        record, batches, length = self._record, self._fit.epoch_loop.batch_progress.current, self._recorder.length()
        self._is_adapted = True
        sizes = [loader.describe()["dataset_size"] for loader in self._recorder.loaders]
        saved_sizes = [description["dataset_size"] for description in record.get("loaders", [])]
        has_same_layout = self._has_same_ranks and sizes == saved_sizes and None not in sizes
        done = batches.ready
        if not record["is_over"]:
            done -= done % record["accumulate"]  # The batches that no optimizer step has used are taken again.
        if float("inf") not in (length, record["length"]):
            done = int(done * length / record["length"])
        if not record["is_over"]:
            done -= done % self._trainer.accumulate_grad_batches
        batches.ready = batches.started = batches.processed = batches.completed = done
        positions = []
        for index, loader in enumerate(self._recorder.loaders):
            saved = record["positions"][index] if index < len(record["positions"]) else None
            positions.append(loader.adapt(saved, has_same_layout=has_same_layout))
            loader.own_offset = loader.own_offset and replace(loader.own_offset, batches=done, is_shortened=False)
        record.update(replay=[], gradients=None, buffers=None, prefetch=None, offset=0, positions=positions)
        if not self._has_same_ranks:
            self._report.add("the ranks have changed, so they get new random streams and other batches")
        elif not record["is_over"]:
            self._report.add("the loaders have changed, so the epoch continues from the same fraction of its length")
        elif not self._is_reload_due:
            self._report.add("the loaders have changed")

    def compare_numbers(self) -> None:
        """Reports the loaders' numeric attributes that differ from the saved run's.

        Call it after the settings that the epoch hooks had made are restored.
        """
        if not (self._is_adapted or self._is_reload_due):
            for loader, saved, position in self._with_descriptions():
                loader.compare_numbers(saved, position)

    def can_go_back_to(self, batch: int) -> bool:
        """Returns False if the user's own code has moved a loader past this batch."""
        offsets = [loader.own_offset.batches for loader in self._recorder.loaders if loader.own_offset]
        return all(offset <= batch - self._record["offset"] for offset in offsets)

    def end_epoch(self) -> None:
        """Prepares the loaders for the next epoch. Call it instead of `seek` if the saved epoch has no batch left."""
        self._recorder.carried = self._record["positions"]
        for loader, states in zip(self._recorder.loaders, self._record["generators"], strict=False):
            loader.set_generators(states)
        for loader in self._recorder.loaders:
            if isinstance(loader, SamplerTracker):
                loader.carry_over(None)
                if "loaders" not in self._record and loader.parts.may_have_a_sampler_with_state():
                    self._report.add(f"the checkpoint lacks whatever the sampler of {loader.name} keeps between epochs")
            if loader.has_persistent_workers and not self._is_reload_due:
                self._report.add("whatever persistent workers draw at random or keep between epochs differs")

    def seek(self, fetcher: Any, batch: int) -> None:
        """Makes the fetcher give this batch next."""
        record, recorder = self._record, self._recorder
        recorder.offset = record["offset"]
        recorder.set_in_training_loop(True)
        for loader in recorder.loaders:
            _set_sampler_epoch(loader.loader, self._trainer.current_epoch)
            loader.history = recorder.accumulation
            if loader.has_workers and (batch or (loader.has_persistent_workers and self._trainer.current_epoch)):
                extent = "from now on" if loader.has_persistent_workers else "in this epoch"
                self._report.add(f"whatever the loader's workers draw at random differs {extent}")
        if batch == 0 and fetcher.length is None:
            self._start_unsized(fetcher)
            return
        pairs = zip(recorder.loaders, record["positions"], strict=True)
        drops = [self._seek_loader(loader, position, batch) for loader, position in pairs]
        fetcher_class = class_for(fetcher, _DataFetcher)
        fetcher_class.__iter__(fetcher)  # The subclass's `__iter__` would also read a batch ahead.
        iterators = self._fit._combined_loader._iterator.iterators
        for index, (loader, count) in enumerate(zip(recorder.loaders, drops, strict=True)):
            iterators[index] = loader.finish_seek(iterators[index])
            for _ in range(count):
                next(iterators[index], None)
        for loader, states in zip(recorder.loaders, record["generators"], strict=False):
            if isinstance(loader, SamplerTracker) and not (loader.has_workers or loader.own_offset):
                loader.set_generators(states)
        fetcher.fetched = batch
        if fetcher.length is None:
            with random_state.borrowed(record["prefetch"]), suppress(StopIteration):
                recorder.mark(batch - 1)
                fetcher.batches.append(fetcher_class.__next__(fetcher))
                recorder.note_fetch(batch - 1)
        elif any(loader.own_offset and loader.own_offset.is_shortened for loader in recorder.loaders):
            fetcher.length = self._fit.max_batches

    def _seek_loader(self, loader: LoaderTracker, position: Any, batch: int) -> int:
        """Moves one loader forward, and returns how many batches must still be taken from it and dropped."""
        count, length = max(0, batch - self._recorder.offset), loader.length or sized_len(loader.loader)
        if count and length and self._fit._combined_loader._mode == "max_size_cycle":  # noqa: SLF001  # Lightning's.
            count = (count - 1) % length + 1
        drops = loader.seek(position if isinstance(loader, StatefulTracker) or is_position(position) else None, count)
        if drops is None:
            self._report.add("a loader has no state that fits, so it starts over unless it restores its own position")
        return drops or 0

    def _start_unsized(self, fetcher: Any) -> None:
        """Starts an epoch of unknown length at its first batch, which Lightning reads ahead."""
        for loader, position in zip(self._recorder.loaders, self._record["positions"], strict=True):
            loader.carry_over(position)
        with random_state.borrowed(self._record["prefetch"]):
            self._recorder.marks[-1] = Mark(random_state.capture(), self._record["positions"])
            iter(fetcher)

    def arrive(self) -> None:
        """Restores the generators of the loaders' parts, and reports parts whose data is not the saved run's."""
        for loader, saved, _ in self._with_descriptions() if self._has_same_ranks else ():
            loader.restore_generators(saved, is_over=self._record["is_over"], must_exist=not self._is_reload_due)
            if not (self._is_adapted or self._is_reload_due):
                loader.compare_sequences(saved)
