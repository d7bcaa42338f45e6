"""Follows the fit loop, so that a rank can build its record at any moment.

It runs in the training thread, and talks to no other rank.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_ckpt.plugin import patches, patching
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import Original
from lightning_ckpt.plugin.resume import hooks, layout, random_state
from lightning_ckpt.plugin.resume.attributes import Objects
from lightning_ckpt.plugin.resume.loaders import track
from lightning_ckpt.plugin.resume.loaders.stateful import StatefulTracker
from lightning_ckpt.plugin.resume.loaders.tracker import LoaderTracker
from lightning_ckpt.plugin.resume.report import Report
from lightning_ckpt.plugin.resume.settings import Settings

Record = dict[str, Any]  # docs/format.md has its fields.

# `seed_everything` sets this, and Lightning seeds the DistributedSampler that it adds to a loader from it.
GLOBAL_SEED = "PL_GLOBAL_SEED"


class Mark(NamedTuple):
    """The random state and the loaders' positions before a batch.

    The mark of batch -1 is taken before the epoch's iterators are created.
    """

    streams: random_state.Streams
    positions: list[Any]


class Recorder:
    """Patches one fit's loops, and keeps what `record.record_of` needs to describe any point in them.

    Attributes:
        loaders: A tracker for each training loader.
        settings: What the run has set on its modules and its data.
        report: The ways in which this run differs from the one that it resumes.
        pending: The record of the checkpoint that is being resumed, until the loop has reached that point.
        carried: The loaders' saved positions, if the resumed checkpoint came at the end of an epoch. The next epoch
            starts from these positions.
        final: The record of a fit that has ended.
        marks: A `Mark` for each batch that a resume might have to run again, by batch index.
        offset: The batch at which the loaders began this epoch.
        phase: Where the loop is. It is "between" from the end of one batch to the start of the next, "batch" while a
            batch runs, "trained" after the batch and before any validation, and "validated" after that validation.
        before_validation: The random state at the end of the last batch.
        step_before_batch: The global step before the last batch, if this process has run one.
        setup_streams: The random state under which the training loaders were built.
        global_seed: The seed of `seed_everything` when the loaders were built. After a resume, it is the saved run's.
        first_accumulation: The Trainer's `accumulate_grad_batches` before any hook changed it.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer
        self.loaders: list[LoaderTracker] = []
        self.settings = Settings(trainer, self._data_parts)
        self.report = Report()
        self.pending: Record | None = None
        self.carried: list[Any] | None = None
        self.final: Record | None = None
        self.marks: dict[int, Mark] = {}
        self.offset = 0
        self.phase = "between"
        self.before_validation = random_state.Streams()
        self.step_before_batch: int | None = None
        self.setup_streams = random_state.Streams()
        self.global_seed: str | None = None
        self._keeps_global_seed = False
        self._before_carried_epoch: random_state.Streams | None = None
        self.first_accumulation = int(trainer.accumulate_grad_batches)
        loop = self.trainer.fit_loop
        patching.install(patches.SETUP_DATA, loop, self._set_up_data)
        patching.install(patches.LOAD_LOADER_STATES, loop, self._on_new_loaders)
        patching.install(patches.EPOCH_START, loop.epoch_loop, self._on_epoch)
        patching.install(patches.BATCH, loop.epoch_loop, self._on_batch)
        patching.install(patches.BATCH_END, loop.epoch_loop, self._after_batch)

    @cached_property
    def peers(self) -> str:
        """A hash of the ranks with which this one shares its weights. They stay the same for a whole fit."""
        return layout.peers_of(self.trainer)

    @property
    def is_unsized(self) -> bool:
        """Whether the epoch's length is unknown. Lightning then reads one batch ahead."""
        return bool(self.trainer.num_training_batches == float("inf"))

    @property
    def accumulation(self) -> int:
        """How many batches add to the gradients between two optimizer steps."""
        # SWA's epoch for batch norm runs no backward pass.
        return 1 if self.trainer.fit_loop._skip_backward else int(self.trainer.accumulate_grad_batches)

    def present_positions(self, is_over: bool) -> list[Any]:
        """Returns each loader's position now."""
        if is_over and self.marks and self.is_unsized:
            last_positions = self.marks[max(self.marks)].positions
            return [loader.at_end(position) for loader, position in zip(self.loaders, last_positions, strict=True)]
        return [loader.position() for loader in self.loaders]

    def length(self) -> float:
        """Returns the length of the longest loader, whatever limits the Trainer sets."""
        return max(tracker.length or float("inf") for tracker in self.loaders)

    def set_in_training_loop(self, is_training: bool) -> None:
        """Tells the trackers whether it is the training loop that now iterates over their loaders, or a user's hook."""
        for loader in self.loaders:
            loader.is_in_training_loop = is_training

    def on_batch_fetched(self) -> None:
        """Tells the trackers that the training loop has its batch, before the user's hooks see it."""
        self.set_in_training_loop(False)
        self.note_fetch(self.trainer.fit_loop.epoch_loop.batch_idx)

    def note_fetch(self, batch: int) -> None:
        """Tells the trackers that this batch has been fetched."""
        for loader in self.loaders if batch in self.marks else ():
            loader.after_fetch(batch, self.marks[batch].streams)

    def keep_global_seed(self, seed: str | None) -> None:
        """Builds all of this fit's training loaders under the seed that the saved run had."""
        self.global_seed, self._keeps_global_seed = seed, True

    def release(self) -> None:
        """Drops all references to the loaders and to the user's other objects, once training has ended."""
        self._release_loaders()
        self.settings.stop_watching()
        hooks.stop_watching(self.trainer)
        patching.undo_feature(Feature.EXACT_RESUME, self.trainer.fit_loop.epoch_loop._results)

    def _release_loaders(self) -> None:
        for loader in self.loaders:
            loader.release()
        self.loaders = []

    def _data_parts(self) -> Objects:
        return {path: part for loader in self.loaders for path, part in loader.parts.objects().items()}

    def _set_up_data(self, original: Original) -> None:
        streams, earlier_loaders = random_state.capture(), self.loaders
        seed = self.global_seed if self._keeps_global_seed else os.environ.get(GLOBAL_SEED)
        try:
            with _global_seed(seed):
                original()
        finally:
            if self.pending is not None and self.loaders is not earlier_loaders:
                self.trainer.fit_loop._combined_loader.flattened = [tracker.loader for tracker in self.loaders]
        if self.loaders is not earlier_loaders:
            self.setup_streams, self.global_seed = streams, seed
        self.set_in_training_loop(False)

    def _on_new_loaders(self, original: Original) -> None:
        self._carry_over()  # The user may have handed out the same loader again.
        self._release_loaders()
        self.final = None
        combined, is_resuming = self.trainer.fit_loop._combined_loader, self.pending is not None
        self.loaders = [
            track(loader, f"loader{index}", self.report, is_resuming=is_resuming)
            for index, loader in enumerate(combined.flattened)
        ]
        self.marks = {-1: Mark(random_state.capture(), [None] * len(self.loaders))}
        original()
        if is_resuming:  # Lightning now starts an iterator, which the resume is going to replace.
            combined.flattened = [tracker.for_unused_iterator() for tracker in self.loaders]

    def _carry_over(self) -> list[Any] | None:
        carried, self.carried = self.carried, None
        for loader, position in zip(self.loaders, carried or (), strict=False):
            loader.carry_over(position)
        return carried

    def _on_epoch(self, original: Original, data_fetcher: Any) -> None:
        self.settings.after_epoch_start()
        self.offset = self.trainer.fit_loop.epoch_loop.batch_progress.current.ready
        self.set_in_training_loop(True)
        carried = self._carry_over()
        for loader in self.loaders:
            loader.history = self.accumulation
        if self.trainer.current_epoch:  # In the first epoch, the loaders were started at set-up.
            self.marks = (
                {-1: Mark(random_state.capture(), carried or self.present_positions(True))} if self.is_unsized else {}
            )
        if carried and any(isinstance(loader, StatefulTracker) for loader in self.loaders):
            self._before_carried_epoch = random_state.capture()
        original(data_fetcher)

    def mark(self, batch: int) -> None:
        """Takes the `Mark` of this batch, and drops the marks that no resume can need any more."""
        accumulation = self.accumulation
        # A stateful loader's state may be large. It is taken only where a resume may have to go back to it: before a
        # read-ahead, and at the start of a group of accumulated batches.
        needs_state = self.is_unsized or (accumulation > 1 and batch % accumulation == 0)
        positions = [
            loader.position() if needs_state or not isinstance(loader, StatefulTracker) else None
            for loader in self.loaders
        ]
        self.marks = {at: mark for at, mark in self.marks.items() if at >= batch - batch % accumulation - 1}
        self.marks[batch] = Mark(random_state.capture(), positions)

    def _on_batch(self, original: Original, data_fetcher: Any) -> None:
        self.mark(self.trainer.fit_loop.epoch_loop.batch_progress.current.ready)
        self.phase, step = "batch", self.trainer.global_step
        # This must hold for every fetch, because the shorter of several loaders may start over during one.
        self.set_in_training_loop(True)
        earlier_step, self.step_before_batch = self.step_before_batch, step
        epoch_streams, self._before_carried_epoch = self._before_carried_epoch, None
        try:
            original(data_fetcher)
        except StopIteration:
            self.phase, self.step_before_batch = "between", earlier_step
            if epoch_streams is None or self.trainer.fit_loop.epoch_loop.batch_progress.current.ready:
                raise
            # The loader has applied the state that was saved at the end of the last epoch to this epoch, which would
            # then be empty. So the epoch is started again.
            random_state.restore(epoch_streams)
            iter(data_fetcher)
            self._on_batch(original, data_fetcher)

    def _after_batch(self, original: Original, data_fetcher: Any) -> None:
        self.set_in_training_loop(False)
        self.phase, self.before_validation = "trained", random_state.capture()
        stepped = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        try:
            original(data_fetcher)
        except BaseException:
            if self.trainer.fit_loop.epoch_loop._batches_that_stepped > stepped:
                self.phase = "between"  # Lightning raises for SIGTERM only after the batch's other work is done.
            raise
        self.phase = "between"


@contextmanager
def _global_seed(seed: str | None) -> Iterator[None]:
    present = os.environ.get(GLOBAL_SEED)
    if seed == present:
        yield
        return
    _set_global_seed(seed)
    try:
        yield
    finally:
        _set_global_seed(present)


def _set_global_seed(seed: str | None) -> None:
    if seed is None:
        os.environ.pop(GLOBAL_SEED, None)
    else:
        os.environ[GLOBAL_SEED] = seed


def remove_patches(trainer: Trainer) -> None:
    """Undoes what any earlier recorder or replay has done to the loops."""
    hooks.stop_watching(trainer)
    for owner in (trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop._results):
        patching.undo_feature(Feature.EXACT_RESUME, owner)
