"""Follow the fit loop, so that at any moment a rank can say where it stands. With `replay`, it holds all our uses of
the loops' private names."""

from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer

from lightning_ckpt.adapters.megatron import rng
from lightning_ckpt.plugin.resume import random_state
from lightning_ckpt.plugin.resume.loaders import LoaderTracker, StatefulTracker, track
from lightning_ckpt.plugin.shadows import unwrap, wrap
from lightning_ckpt.plugin.trainee import rank_key

Record = dict[str, Any]  # docs/format.md has its fields


class Mark(NamedTuple):
    """How things stood before a batch. Batch -1 stands for the start of the epoch's iterators."""

    streams: random_state.Streams
    positions: list[Any]


class Recorder:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer
        self.loaders: list[LoaderTracker] = []
        self.pending: Record | None = None  # of the checkpoint that is being resumed, until the loop has got there
        self.carried: list[Any] | None = None  # the loaders' positions, where that checkpoint ended an epoch
        self.final: Record | None = None  # of a fit that has ended
        self.marks: dict[int, Mark] = {}
        self.offset = 0  # the batch at which the loaders began this epoch
        self.phase, self._before_validation = "between", random_state.Streams()
        loop = self.trainer.fit_loop
        wrap(loop, "setup_data", self._set_up_data)
        wrap(loop, "_load_combined_loader_states", self._on_new_loaders)
        wrap(loop.epoch_loop, "on_run_start", self._on_epoch)
        wrap(loop.epoch_loop, "advance", self._on_batch)
        wrap(loop.epoch_loop, "on_advance_end", self._after_batch)

    def record(self) -> Record | None:
        """None before training has begun."""
        if self.pending or self.final or not self.loaders:
            return self.pending or self.final
        trainer, loop = self.trainer, self.trainer.fit_loop.epoch_loop
        progress, phase, streams = loop.batch_progress.current, self.phase, random_state.capture()
        done = first = progress.processed
        if phase == "batch" and (done > progress.completed or done not in self.marks):
            phase = "trained"
        elif phase == "batch":  # an exception has struck in it, so it is to be run again
            phase, streams = "between", self.marks[done].streams
        elif phase == "trained":
            streams = self._before_validation
        is_over = done == progress.ready and loop._num_ready_batches_reached()
        if not is_over and done - done % trainer.accumulate_grad_batches in self.marks:
            first -= done % trainer.accumulate_grad_batches  # these batches' gradients are to be made again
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
            "validation": [(has_workers_up(each), LoaderTracker(each).generator_states()) for each in validation],
            **self._metrics(),
        }

    def _present_positions(self, is_over: bool) -> list[Any]:
        if is_over and self.marks and self.trainer.num_training_batches == float("inf"):
            return [
                each.at_end(then)
                for each, then in zip(self.loaders, self.marks[max(self.marks)].positions, strict=True)
            ]
        return [loader.position() for loader in self.loaders]

    def length(self) -> float:
        """Of the longest loader, whatever limits the Trainer sets."""
        return max(sized_len(each.loader) or float("inf") for each in self.loaders)

    def set_turn(self, is_trainings: bool) -> None:
        for loader in self.loaders:
            loader.is_trainings_turn = is_trainings

    def end(self) -> None:
        """Lightning is about to tear the loaders down."""
        self.final = self.record()
        self.release()

    def release(self) -> None:
        for loader in self.loaders:
            loader.release()
        self.loaders = []

    def _metrics(self) -> Record:
        """Those that schedulers and callbacks may look at before the next batch logs any."""
        trainer = self.trainer
        metrics = dict(trainer._logger_connector._callback_metrics)
        sums = [
            m
            for m in trainer.fit_loop.epoch_loop._results.values()
            if m.is_tensor and m.meta.on_epoch and not m.has_reset
        ]
        running = {
            m.meta.forked_name(False): m.value / m.cumulated_batch_size if m.meta.is_mean_reduction else m.value
            for m in sums
        }
        scalars = {
            k: v.detach().cpu().clone() for k, v in (metrics | running).items() if torch.is_tensor(v) and v.numel() == 1
        }
        return {"metrics": scalars, "running": list(running)}

    def _set_up_data(self, original: Any) -> None:
        original()
        self.set_turn(False)

    def _on_new_loaders(self, original: Any) -> None:
        self.release()
        self.final = None
        self.loaders = [
            track(each, self.pending is not None) for each in self.trainer.fit_loop._combined_loader.flattened
        ]
        self.marks = {-1: Mark(random_state.capture(), [None] * len(self.loaders))}
        original()

    def _on_epoch(self, original: Any, fetcher: Any) -> None:
        self.offset = self.trainer.fit_loop.epoch_loop.batch_progress.current.ready
        carried, self.carried = self.carried, None
        self.set_turn(True)
        for loader, position in zip(self.loaders, carried or (), strict=False):
            loader.carry_over(position)
        if self.trainer.current_epoch:  # else the loaders were started at set-up
            is_unsized = self.trainer.num_training_batches == float("inf")
            self.marks = (
                {-1: Mark(random_state.capture(), carried or self._present_positions(True))} if is_unsized else {}
            )
        original(fetcher)

    def mark(self, batch: int) -> None:
        every, is_unsized = self.trainer.accumulate_grad_batches, self.trainer.num_training_batches == float("inf")
        # A loader's own state may be large, so it is asked for only where the present one will not do.
        asks = is_unsized or (every > 1 and batch % every == 0)
        positions = [
            each.position() if asks or not isinstance(each, StatefulTracker) else None for each in self.loaders
        ]
        self.marks = {at: mark for at, mark in self.marks.items() if at >= batch - batch % every - 1}
        self.marks[batch] = Mark(random_state.capture(), positions)

    def _on_batch(self, original: Any, fetcher: Any) -> None:
        self.mark(self.trainer.fit_loop.epoch_loop.batch_progress.current.ready)
        self.phase = "batch"
        self.set_turn(True)  # until the batch is there: the shorter of several loaders starts over
        try:
            original(fetcher)
        except StopIteration:
            self.phase = "between"
            raise

    def _after_batch(self, original: Any, fetcher: Any) -> None:
        self.set_turn(False)
        self.phase, self._before_validation = "trained", random_state.capture()
        stepped = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        try:
            original(fetcher)
        except BaseException:
            if self.trainer.fit_loop.epoch_loop._batches_that_stepped > stepped:  # SIGTERM, once all else is done
                self.phase = "between"
            raise
        self.phase = "between"


def layout_of(trainer: Trainer) -> str:
    return f"{rank_key(trainer.strategy).partition(' of ')[2]}{rng.parallel_layout()}"


def has_workers_up(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None and getattr(loader, "persistent_workers", False)


def unshadow(trainer: Any) -> None:
    for owner in (trainer.fit_loop, trainer.fit_loop.epoch_loop):
        for name, value in list(vars(owner).items()):
            if isinstance(value, partial) and value.func.__module__.startswith(__package__):
                unwrap(owner, name)
