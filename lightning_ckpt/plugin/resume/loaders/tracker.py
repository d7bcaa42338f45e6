"""The base of all trackers, which also serves the loaders that have neither a state nor a sampler."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DistributedSampler

from lightning_ckpt.plugin.resume import attributes, random_state
from lightning_ckpt.plugin.resume.loaders.own_offset import OwnOffset
from lightning_ckpt.plugin.resume.loaders.parts import LoaderParts, generator_attributes
from lightning_ckpt.plugin.resume.report import Report, listed

Description = dict[str, Any]  # What `describe` returns.


def _size_of_dataset(loader: object) -> int | None:
    # Lightning asks only the loader for its length, so a dataset that cannot tell may raise anything.
    with suppress(Exception):
        return sized_len(getattr(loader, "dataset", None))
    return None


class _Empty:
    """An iterable that has a loader's length, but yields no batches."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return len(self._loader)


class LoaderTracker:
    """Tracks an iterable that has no state of its own.

    Such a loader has no position. A sequence is resumed by dropping batches, and anything else starts over.

    A resume calls the methods from `find_own_offset` to `restore_generators` roughly in the order in which they are
    defined.

    Attributes:
        KIND: The tracker's name in resume records. It is on disk, so it must not change.
        loader: The loader.
        name: The loader's name in records and warnings, and the root of its parts' paths.
        length: The number of batches in a whole epoch when the loader was built, if it has a length.
        is_in_training_loop: Whether an iteration that begins now is the training loop's. Validation and callbacks may
            iterate over the same loader, and must not change its position.
        history: How many batches may lie between two optimizer steps, which is how far a resume may have to go back.
        own_offset: What `find_own_offset` has found.
    """

    KIND = "Tracked"

    def __init__(self, loader: Any, name: str, report: Report) -> None:
        self.loader, self.name, self._report = loader, name, report
        self.is_in_training_loop = True
        self.history = 1
        self.own_offset: OwnOffset | None = None
        self._generators = generator_attributes(loader)
        self.parts = LoaderParts(loader, name, is_followed=self._follows, may_count=self._restores_counters_of)
        # The lengths are read only once, because a sampler that packs its batches may shuffle the whole dataset to
        # count them.
        with self.parts.draws_undone():
            self.length, self._dataset_size = sized_len(loader), _size_of_dataset(loader)

    def _follows(self, path: str, part: object) -> bool:
        return True

    def _restores_counters_of(self, path: str, part: object) -> bool:
        return True

    def kind(self) -> tuple[str, int]:
        """Returns what must be unchanged for a saved position to fit: `KIND`, and a stateful loader's worker count."""
        return self.KIND, 0

    @property
    def has_workers(self) -> bool:
        """Whether other processes load its samples."""
        return bool(getattr(self.loader, "num_workers", 0))

    @property
    def has_persistent_workers(self) -> bool:
        """Whether those processes last from one epoch to the next."""
        return self.has_workers and bool(getattr(self.loader, "persistent_workers", False))

    def for_unused_iterator(self) -> Any:
        """Returns what Lightning should iterate over in place of the loader, if that iterator will be thrown away.

        Starting an iterable may advance it, or use it up.
        """
        # Persistent workers draw their seed only once, so they have to be running before the streams are restored.
        return self.loader if self.has_persistent_workers else _Empty(self.loader)

    def position(self) -> Any:
        """Returns what `seek` needs, besides the number of batches taken, to come back to the present place."""

    def at_end(self, before_last_fetch: Any) -> Any:
        """Returns the position to save for a loader that has run out of batches, in an epoch of unknown length.

        Args:
            before_last_fetch: Its position from before the fetch that found it empty.
        """
        return self.position()

    def after_fetch(self, batch: int, streams_before: random_state.Streams) -> None:
        """Tells the tracker that the training loop has fetched this batch, and the random state before the fetch."""

    def describe(self) -> Description:
        """Returns what a resume needs to tell whether its loader is the same as this one."""
        batch_size = getattr(self.loader, "batch_size", None)
        return {
            "length": self.length,
            "batch_size": batch_size if type(batch_size) is int else None,
            "dataset_size": self._dataset_size,
            "parts": self.parts.capture(),
        }

    def find_own_offset(self, saved: Description, position: Any, counts: Sequence[int], world_size: int) -> None:
        """Looks for evidence that the user's code has already moved the loader on, and keeps it as `own_offset`.

        Args:
            saved: The saved run's description of its loader.
            counts: The numbers of batches that the user's code may regard as consumed: all batches so far, or only
                those up to the last optimizer step.
            world_size: The saved run's number of ranks.
        """
        present = self.describe()
        if None in (saved["length"], present["length"]) or saved["batch_size"] != present["batch_size"]:
            return
        is_in_dataset = saved["dataset_size"] != present["dataset_size"]
        if type(getattr(self.loader, "sampler", None)) is DistributedSampler and not is_in_dataset:
            return  # It is shorter only because there are more ranks.
        if (missing := saved["length"] - present["length"]) and missing in counts:
            self.own_offset = OwnOffset(batches=missing, is_shortened=True, is_in_dataset=is_in_dataset)
            self.length, self._dataset_size = saved["length"], saved["dataset_size"]

    def adapt(self, position: Any, *, has_same_layout: bool) -> Any:
        """Returns what can still be used of a position after the ranks or the loaders have changed, if anything.

        Args:
            has_same_layout: Whether the ranks, the kinds of loaders and the sizes of their datasets are as they were.
        """

    def restore_parts(self, saved: Description, position: Any, *, is_over: bool) -> None:
        """Restores the seeds and counters of the loader's parts. Call it before `seek` or `carry_over`.

        Args:
            is_over: Whether the saved epoch had no batch left.
        """
        # A loader that starts over keeps its new seed, which may be how the user avoids repeating its first batches.
        if is_over:
            self._restore_counters(saved)

    def _restore_counters(self, saved: Description) -> None:
        offsets = self.own_offset.attributes if self.own_offset else frozenset()
        if missed := [path for path in self.parts.restore_counters(saved["parts"]["counters"]) if path not in offsets]:
            self._report.add(f"the checkpoint lacks {listed(missed)}, which had changed during the run")
        if kept := attributes.iterators(self.parts.objects()):
            self._report.add(f"these iterators may last from one epoch to the next, and start over: {listed(kept)}")

    def seek(self, position: Any, count: int) -> int | None:
        """Makes the loader's next iterator continue from the middle of an epoch. Call it before `iter`.

        Args:
            position: What `position` returned in the saved run, or None if there is none that fits.
            count: How many batches had been taken in that epoch.

        Returns:
            How many batches the caller must then take and drop, or None if the loader can only start over.
        """
        if not isinstance(self.loader, Sequence) and count:
            return None
        return count - (self.own_offset.batches if self.own_offset else 0)

    def finish_seek(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Takes the iterator that was made after `seek`, and returns the one from which to take the batches."""
        return iterator

    def carry_over(self, position: Any) -> None:
        """Prepares the loader for a new epoch, from the position that was saved at the end of the last one.

        Call it before `iter`.
        """

    def compare_numbers(self, saved: Description, position: Any) -> None:
        """Reports the numeric attributes that are not as in the saved run. Call it before the loader is iterated."""
        present = self.parts.numbers()
        known = {(path, present.get(path)) for path in (self.own_offset.attributes if self.own_offset else ())}
        self._report_other_setup(self.parts.other_numbers(saved["parts"], known=known | self._numbers_in(position)))

    def _numbers_in(self, position: Any) -> set[tuple[str, object]]:
        return set()

    def compare_sequences(self, saved: Description) -> None:
        """Reports the lists and arrays that differ from the saved run's. Call it after the loader has been moved."""
        self._report_other_setup(self.parts.other_sequences(saved["parts"]))

    def _report_other_setup(self, paths: list[str]) -> None:
        if paths:
            self._report.add(f"the training data is not set up as in the saved run (it differs in {listed(paths)})")

    def restore_generators(self, saved: Description, *, is_over: bool, must_exist: bool) -> None:
        """Sets the generators of the loader's parts to their saved state. Call it once the loader has been moved."""
        # Within an epoch, a sampler's generators reach their saved state by drawing the same indices again.
        missed = self.parts.restore_generators(saved["parts"], of_samplers_too=is_over)
        if missed and must_exist:
            self._report.add(f"these random generators are gone or of another kind: {listed(missed)}")

    def generator_states(self) -> list[torch.Tensor]:
        """Returns the state of the `generator` attributes of the loader and its samplers."""
        return [generator.get_state() for generator in self._generators]

    def set_generators(self, states: list[torch.Tensor]) -> None:
        """Sets those generators to what `generator_states` returned."""
        for generator, state in zip(self._generators, states, strict=False):
            if generator not in self.parts.reseeded:
                generator.set_state(state)

    def release(self) -> None:
        """Undoes whatever the tracker has changed on the loader."""
