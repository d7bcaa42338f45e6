"""Follows the fit loop, so that at any moment a rank can say where it stands.

With `replay`, it holds all our uses of the loops' private names. Both run in the training thread, and talk to no other
rank.
"""

from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer

from lightning_ckpt.adapters.megatron import rng
from lightning_ckpt.plugin import patches, patching
from lightning_ckpt.plugin.backends import topology_of
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import Original
from lightning_ckpt.plugin.resume import random_state
from lightning_ckpt.plugin.resume.loaders import LoaderTracker, StatefulTracker, track

Record = dict[str, Any]  # docs/format.md has its fields.


class Mark(NamedTuple):
    """How things stood before a batch. Batch -1 stands for the start of the epoch's iterators."""

    streams: random_state.Streams
    positions: list[Any]


class Recorder:
    """Patches one fit's loops, and keeps what is needed to go on from any point in them.

    Attributes:
        loaders: A tracker for each training loader.
        pending: The record of the checkpoint that is being resumed, until the loop has got there.
        carried: The loaders' positions, if that checkpoint ended an epoch. The next epoch starts from them.
        final: The record of a fit that has ended.
        marks: How things stood before each batch that a resume might have to run again.
        offset: The batch at which the loaders began this epoch.
        phase: "between" batches, in a "batch", "trained" on it but not yet validated, or "validated".
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer
        self.loaders: list[LoaderTracker] = []
        self.pending: Record | None = None
        self.carried: list[Any] | None = None
        self.final: Record | None = None
        self.marks: dict[int, Mark] = {}
        self.offset = 0
        self.phase, self._before_validation = "between", random_state.Streams()
        loop = self.trainer.fit_loop
        patching.install(patches.SETUP_DATA, loop, self._set_up_data)
        patching.install(patches.LOAD_LOADER_STATES, loop, self._on_new_loaders)
        patching.install(patches.EPOCH_START, loop.epoch_loop, self._on_epoch)
        patching.install(patches.BATCH, loop.epoch_loop, self._on_batch)
        patching.install(patches.BATCH_END, loop.epoch_loop, self._after_batch)

    def record(self) -> Record | None:
        """Returns where this rank stands, or None before training has begun."""
        if self.pending or self.final or not self.loaders:
            return self.pending or self.final
        trainer, loop = self.trainer, self.trainer.fit_loop.epoch_loop
        progress, phase, streams = loop.batch_progress.current, self.phase, random_state.capture()
        done = first = progress.processed
        if phase == "batch" and (done > progress.completed or done not in self.marks):
            phase = "trained"
        elif phase == "batch":  # An exception has struck in it, so it is to be run again.
            phase, streams = "between", self.marks[done].streams
        elif phase == "trained":
            streams = self._before_validation
        is_over = done == progress.ready and loop._num_ready_batches_reached()
        if not is_over and done - done % trainer.accumulate_grad_batches in self.marks:
            first -= done % trainer.accumulate_grad_batches  # These batches' gradients are to be made again.
        # A loader without a length is read one batch ahead.
        is_unsized = trainer.num_training_batches == float("inf")
        fetched = None if is_over else self.marks.get(first - is_unsized)
        positions = self.carried or self._present_positions(is_over)
        if fetched and not self.carried:
            positions = [
                now if then is None and not is_unsized else then
                for then, now in zip(fetched.positions, positions, strict=True)
            ]
        validation = getattr(loop.val_loop._combined_loader, "flattened", [])
        return {
            "layout": layout_of(trainer),
            "phase": phase,
            "streams": streams,
            "replay": [self.marks[batch].streams for batch in range(first, done)],
            "prefetch": fetched and fetched.streams,
            "is_over": is_over,
            "offset": self.offset,
            "length": self.length(),
            "kinds": [loader.kind() for loader in self.loaders],
            "positions": positions,
            "generators": [loader.generator_states() for loader in self.loaders],
            "accumulate": trainer.accumulate_grad_batches,
            "reloaded": (trainer.fit_loop._last_train_dl_reload_epoch, loop.val_loop._last_val_dl_reload_epoch),
            "validation": [
                (_has_workers_up(loader), LoaderTracker(loader).generator_states()) for loader in validation
            ],
            **self._metrics(),
        }

    def _present_positions(self, is_over: bool) -> list[Any]:
        if is_over and self.marks and self.trainer.num_training_batches == float("inf"):
            last_positions = self.marks[max(self.marks)].positions
            return [loader.at_end(position) for loader, position in zip(self.loaders, last_positions, strict=True)]
        return [loader.position() for loader in self.loaders]

    def length(self) -> float:
        """Returns the length of the longest loader, whatever limits the Trainer sets."""
        return max(sized_len(tracker.loader) or float("inf") for tracker in self.loaders)

    def set_turn(self, is_trainings: bool) -> None:
        """Tells the trackers whether it is the training loop that now iterates over their loaders, and not a user's
        hook.
        """
        for loader in self.loaders:
            loader.is_trainings_turn = is_trainings

    def end(self) -> None:
        """Keeps the final record, since Lightning is about to tear the loaders down."""
        self.final = self.record()
        self.release()

    def release(self) -> None:
        """Lets go of the loaders."""
        for loader in self.loaders:
            loader.release()
        self.loaders = []

    def _metrics(self) -> Record:
        """Returns the metrics that schedulers and callbacks may look at before the next batch logs any."""
        metrics = dict(self.trainer._logger_connector._callback_metrics)
        running = {}
        for result in self.trainer.fit_loop.epoch_loop._results.values():
            if result.is_tensor and result.meta.on_epoch and not result.has_reset:
                value = result.value / result.cumulated_batch_size if result.meta.is_mean_reduction else result.value
                running[result.meta.forked_name(False)] = value
        scalars = {
            name: value.detach().cpu().clone()
            for name, value in (metrics | running).items()
            if torch.is_tensor(value) and value.numel() == 1
        }
        return {"metrics": scalars, "running": list(running)}

    def _set_up_data(self, original: Original) -> None:
        original()
        self.set_turn(False)

    def _on_new_loaders(self, original: Original) -> None:
        self.release()
        self.final = None
        self.loaders = [
            track(loader, self.pending is not None) for loader in self.trainer.fit_loop._combined_loader.flattened
        ]
        self.marks = {-1: Mark(random_state.capture(), [None] * len(self.loaders))}
        original()

    def _on_epoch(self, original: Original, fetcher: Any) -> None:
        self.offset = self.trainer.fit_loop.epoch_loop.batch_progress.current.ready
        carried, self.carried = self.carried, None
        self.set_turn(True)
        for loader, position in zip(self.loaders, carried or (), strict=False):
            loader.carry_over(position)
        if self.trainer.current_epoch:  # In the first epoch, the loaders were started at set-up.
            is_unsized = self.trainer.num_training_batches == float("inf")
            self.marks = (
                {-1: Mark(random_state.capture(), carried or self._present_positions(True))} if is_unsized else {}
            )
        original(fetcher)

    def mark(self, batch: int) -> None:
        """Notes how things stand before this batch, and drops the marks that no resume can need any more."""
        every, is_unsized = self.trainer.accumulate_grad_batches, self.trainer.num_training_batches == float("inf")
        # A loader's own state may be large, so it is asked for only where the present one will not do.
        asks = is_unsized or (every > 1 and batch % every == 0)
        positions = [
            loader.position() if asks or not isinstance(loader, StatefulTracker) else None for loader in self.loaders
        ]
        self.marks = {at: mark for at, mark in self.marks.items() if at >= batch - batch % every - 1}
        self.marks[batch] = Mark(random_state.capture(), positions)

    def _on_batch(self, original: Original, fetcher: Any) -> None:
        self.mark(self.trainer.fit_loop.epoch_loop.batch_progress.current.ready)
        self.phase = "batch"
        self.set_turn(True)  # It lasts until the batch is there, as the shorter of several loaders starts over.
        try:
            original(fetcher)
        except StopIteration:
            self.phase = "between"
            raise

    def _after_batch(self, original: Original, fetcher: Any) -> None:
        self.set_turn(False)
        self.phase, self._before_validation = "trained", random_state.capture()
        stepped = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        try:
            original(fetcher)
        except BaseException:
            if self.trainer.fit_loop.epoch_loop._batches_that_stepped > stepped:
                self.phase = "between"  # Lightning raises for SIGTERM once all else is done.
            raise
        self.phase = "between"


def layout_of(trainer: Trainer) -> str:
    """Returns a text that is equal for two runs whose ranks have the same roles."""
    return f"{topology_of(trainer.strategy).shape}{rng.parallel_layout()}"


def _has_workers_up(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None and getattr(loader, "persistent_workers", False)


def remove_patches(trainer: Trainer) -> None:
    """Undoes what any earlier recorder or replay has done to the loops."""
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop):
        patching.undo_feature(Feature.EXACT_RESUME, loop)
