"""Tracks a map-style `DataLoader` by the indices that its sampler draws."""

import itertools
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import SequentialSampler
from typing_extensions import override

from lightning_ckpt.plugin import patches, patching
from lightning_ckpt.plugin.resume import attributes, random_state
from lightning_ckpt.plugin.resume.loaders.own_offset import Consumed, OwnOffset
from lightning_ckpt.plugin.resume.loaders.parts import is_in_sampler
from lightning_ckpt.plugin.resume.loaders.tracker import Description, LoaderTracker
from lightning_ckpt.plugin.resume.report import Report

# Describes one pass over the sampler. docs/format.md lists its fields. The first release wrote only "iter" and "first".
Position = dict[str, Any]

# The global random streams, and the states of a loader's own generators. Checkpoints hold these, and must load under
# `weights_only`, so this has to be a plain tuple.
_RandomSnapshot = tuple[random_state.Streams, list[torch.Tensor]]


def is_position(value: object) -> bool:
    """Returns whether a saved position was made by a `SamplerTracker`."""
    return isinstance(value, dict) and (not value or "iter" in value or "first" in value)


class SamplerTracker(LoaderTracker):
    """Tracks a map-style `DataLoader`, and resumes it by running its sampler again and skipping indices.

    The tracker stands between the loader's iterator and its sampler, so no skipped sample is loaded. A sampler may
    shuffle when `iter` is called on it or, if it is a generator, when its first index is drawn. So the position has
    the random state at both moments. It also has a running checksum of the indices, by which a resume checks that it
    skips the very samples that the saved run had consumed.

    Args:
        loader: The loader. Its `_get_iterator` is replaced until `release`.
        is_idle: Whether to give the training loop no indices until `seek` or `carry_over` is called. Lightning starts
            an iterator during setup, and its workers would otherwise load the epoch's first samples, which the resume
            is about to skip.
    """

    KIND = "Indexed"

    def __init__(self, loader: Any, name: str, report: Report, *, is_idle: bool) -> None:
        super().__init__(loader, name, report)
        self._sampler_attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, self._sampler_attribute)
        self._position: Position = {}
        self._is_idle = is_idle
        # The arguments of `seek` wait here until an iterator draws its first index.
        self._pending_seek: tuple[Position, int] | None = None
        self._resumed_pass: Iterator[Any] = iter(())
        # If the user's code has moved the sampler forward, this is the length that it should have again in later
        # epochs.
        self._full_length = 0
        patching.install(patches.LOADER_ITERATOR, loader, self._get_iterator)
        if loader._iterator is not None:
            # Its persistent workers are already running, so it will reuse this iterator and not ask for a new one.
            loader._iterator._index_sampler = self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_resumed_pass": iter(())}  # A Trainer may be pickled, and a generator cannot be.

    @override
    def _restores_counters_of(self, path: str, part: object) -> bool:
        return is_in_sampler(path)  # What a map-style dataset counts does not decide the order.

    @override
    def position(self) -> Any:
        return self._position

    @override
    def find_own_offset(self, saved: Description, position: Any, counts: Sequence[int], world_size: int) -> None:
        super().find_own_offset(saved, position, counts, world_size)
        if not is_position(position) or "drawn" not in position:
            return
        at_start, parts = position["numbers"], saved["parts"]
        # A sampler's attribute may be an offset if it has a value that the saved run had neither when the loader was
        # built nor at the start of the epoch. A dataset's attribute must also have stayed constant during the saved
        # epoch.
        candidates = {
            path: value
            for path, value in self.parts.numbers().items()
            if path in at_start and value not in (at_start[path], parts["first_numbers"].get(path))
            if is_in_sampler(path) or parts["numbers"].get(path) == at_start[path]
        }
        length = saved["length"] or 0
        for count in [self.own_offset.batches] if self.own_offset else counts:
            consumed = Consumed(
                batches=count,
                samples=position["drawn"].get(count, (0, 0))[1],
                epoch_batches=length,
                epoch_samples=length * position.get("first_batch", (0, 0))[1],
                dataset_size=saved["dataset_size"] or 0,
                world_size=world_size,
            )
            if paths := consumed.attributes_that_count_it(candidates, at_start):
                found = self.own_offset or OwnOffset(batches=count, is_in_dataset=not any(map(is_in_sampler, paths)))
                self.own_offset = replace(found, attributes=paths)
                break
        if self.own_offset:
            self._full_length = length

    @override
    def adapt(self, position: Any, *, has_same_layout: bool) -> Any:
        if not is_position(position):
            return None
        # The indices are bound to differ, so there is nothing to compare them with.
        return {key: value for key, value in position.items() if key != "first_batch"} | {"drawn": {}}

    @override
    def restore_parts(self, saved: Description, position: Any, *, is_over: bool) -> None:
        self.parts.restore_seeds(saved["parts"])
        if is_over:
            self._restore_counters(saved)
        elif is_position(position):
            # If restoring the counters is not enough, the checksum of the indices will show it.
            self.parts.restore_counters(position.get("counters", {}))
            if self.own_offset and _have_states(self.parts.samplers, saved["parts"]["generators"]):
                position.pop("generators", None)  # The user's code has restored them along with the offset.

    @override
    def compare_numbers(self, saved: Description, position: Any) -> None:
        super().compare_numbers(saved, position)
        self._report_other_setup(self.parts.keep_reseeded_generators(saved["parts"]))

    @override
    def _numbers_in(self, position: Any) -> set[tuple[str, object]]:
        return set(position.get("numbers", {}).items()) if is_position(position) else set()

    @override
    def seek(self, position: Any, count: int) -> int | None:
        self._is_idle = False
        self._pending_seek = (position if is_position(position) else {}, count)
        return 0

    @override
    def finish_seek(self, iterator: Iterator[Any]) -> Iterator[Any]:
        if self._pending_seek is not None and self._pending_seek[1]:
            # Skip the indices now, so that any mismatch is found in time for the resume's warning.
            next(self._resumed_pass, None)
        return iterator

    @override
    def carry_over(self, position: Any) -> None:
        self._is_idle = False

    @override
    def release(self) -> None:
        patching.undo(patches.LOADER_ITERATOR, self.loader)
        # An iterator with persistent workers keeps this tracker, which from now on only passes the indices through.
        self.is_in_training_loop = False

    def _get_iterator(self, original: patching.Original) -> Any:
        """Builds the loader's iterator with this tracker as its sampler.

        The iterator keeps the sampler that it finds, so the loader gets its real one back at once.
        """
        loader_attributes = vars(self.loader)  # A DataLoader's `__setattr__` refuses a new sampler.
        self._sampler = loader_attributes[self._sampler_attribute]
        loader_attributes[self._sampler_attribute] = self
        try:
            return original()
        finally:
            loader_attributes[self._sampler_attribute] = self._sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        """Returns the sampler's indices. For the training loop, it also records the position or resumes a saved one."""
        if not self.is_in_training_loop:
            indices: Iterator[Any] = iter(self._sampler)
            return indices
        if self._is_idle:
            return iter(())
        if self._pending_seek is None:
            self._position = self._begin_position()
            return self._new_pass(iter(self._sampler), self._position)
        saved, count = self._pending_seek
        attributes.set_generator_states(self.parts.samplers, saved.get("generators", {}), skip=self.parts.reseeded)
        with random_state.borrowed(self._rewind_generators(saved.get("iter"))):
            self._position = self._begin_position() | saved | {"drawn": {}}
            self._resumed_pass = self._resume_pass(iter(self._sampler), saved, count)
        return (batch for batch in self._resumed_pass if batch is not _SKIPPING_DONE)

    def _begin_position(self) -> Position:
        return {
            "iter": self._snapshot(),
            "generators": attributes.generator_states(self.parts.samplers),
            "numbers": self.parts.numbers(),
            "counters": self.parts.counters(),
            "drawn": {},
        }

    def _new_pass(self, indices: Iterator[Any], position: Position) -> Iterator[Any]:
        """Yields an epoch's indices, and notes the random state just before the first one is drawn."""
        position["first"] = self._snapshot()
        if self._full_length:
            with self.parts.draws_undone():
                self._check_length(sized_len(self._sampler))
        yield from self._record_indices(indices, position)
        self._check_length(max(position["drawn"], default=0))

    def _check_length(self, length: int | None) -> None:
        if length is not None and length < self._full_length:
            self._report.add(f"{self.name} has restored its own offset, and still applies it in a later epoch")

    def _record_indices(
        self, indices: Iterator[Any], position: Position, count: int = 0, expected: dict[int, Any] | None = None
    ) -> Iterator[Any]:
        """Yields the indices, and records their running checksum and sample count in the position.

        Args:
            count: How many of the pass's batches lie before these.
            expected: The checksums and sample counts that the saved run had recorded.
        """
        drawn, expected = position["drawn"], expected or {}
        checksum, samples = drawn[count] = expected.get(count, (0, 0))
        read_ahead = self.loader.num_workers * (self.loader.prefetch_factor or 0)
        for batch in indices:
            count += 1
            checksum, samples = drawn[count] = self._add_to_checksum(batch, checksum, samples)
            drawn.pop(count - self.history - read_ahead - 2, None)
            if count == 1:
                position["first_batch"] = drawn[count]
            if expected.get(count, drawn[count]) != drawn[count]:
                self._report_other_indices()
            yield batch

    def _add_to_checksum(self, batch: Any, checksum: int, samples: int) -> tuple[int, int]:
        """Adds one more batch of indices to a checksum and a count of samples."""
        indices = [batch] if self._sampler_attribute == "sampler" else batch
        return zlib.crc32(_as_bytes(indices), checksum), samples + (sized_len(indices) or 0)

    def _resume_pass(self, indices: Iterator[Any], saved: Position, count: int) -> Iterator[Any]:
        """Skips the consumed indices, yields `_SKIPPING_DONE`, and then yields the remaining indices.

        Indices that the sampler leaves out by itself are not skipped a second time.
        """
        # With workers, a DataLoader calls `iter` on its sampler twice and uses only the second iterator. So the seek
        # counts as done only here, when an index is drawn.
        self._pending_seek, position = None, self._position
        streams = self._rewind_generators(saved.get("first"))
        if streams is None or not (count or self.has_workers):
            # The saved run had yet to make its first draw, or left no position, so this one draws from its own streams.
            position["first"] = self._snapshot()
            indices = self._skip(indices, saved, count)
        else:
            # The saved run had made its first draw, so repeating it must not advance the streams.
            with random_state.borrowed(streams):
                indices = self._skip(indices, saved, count)
        yield _SKIPPING_DONE
        yield from indices

    def _skip(self, indices: Iterator[Any], saved: Position, count: int) -> Iterator[Any]:
        """Draws the sampler's first batch to see where it begins, and returns its indices from batch `count` on."""
        head = list(itertools.islice(indices, 1))
        start = self._find_start(head, saved, count)
        rest = self._record_indices(itertools.chain(head, indices), self._position, start, saved.get("drawn"))
        for _ in range(count - start):
            next(rest, None)
        return rest

    def _find_start(self, head: list[Any], saved: Position, count: int) -> int:
        """Returns the number of the batch at which the sampler begins. `head` holds its first batch, or is empty."""
        offset = self.own_offset
        is_known = all(map(attributes.is_from_torch_or_lightning, self.parts.samplers.values()))
        if offset and offset.is_in_dataset:
            if not isinstance(self.loader.sampler, SequentialSampler):
                self._report.add(f"{self.name} leaves out samples by itself, and may draw the rest in another order")
            saved["drawn"] = {
                number: noted for number, noted in saved.get("drawn", {}).items() if number <= offset.batches
            }
            return min(offset.batches, count)
        if "first_batch" not in saved:  # The record is from the first release, or from other ranks or loaders.
            if count and not offset and not is_known and "drawn" not in saved:
                self._report.add(f"the checkpoint cannot show whether the sampler of {self.name} skips samples itself")
            return min(offset.batches, count) if offset else 0
        starts_as_saved = [self._add_to_checksum(batch, 0, 0) for batch in head] == [saved["first_batch"]]
        if starts_as_saved and not (offset and offset.is_shortened):
            return 0
        if offset:
            return min(offset.batches, count)
        self._report_other_indices()
        # A user's sampler may have moved itself forward in a way that we cannot see. Skipping would then lose samples.
        return 0 if is_known else count

    def _report_other_indices(self) -> None:
        self._report.add(f"the sampler of {self.name} does not draw the indices that it drew in the saved run")

    def _snapshot(self) -> _RandomSnapshot:
        return random_state.capture(), self.generator_states()

    def _rewind_generators(self, snapshot: _RandomSnapshot | None) -> random_state.Streams | None:
        """Sets the loader's generators from a snapshot, and returns its global streams for the caller to borrow."""
        if snapshot is None:
            return None
        streams, generator_states = snapshot
        self.set_generators(generator_states)
        return dict(streams)


_SKIPPING_DONE = object()  # This marker lets `finish_seek` run a resumed pass up to its first batch, and no further.


def _have_states(samplers: attributes.Objects, saved: dict[str, Any]) -> bool:
    present = attributes.generator_states(samplers)
    return random_state.digest(present) == random_state.digest({path: saved.get(path) for path in present})


def _as_bytes(indices: Any) -> bytes:
    """Returns bytes that are equal for equal indices in any process. Those need not be integers."""
    if isinstance(indices, list | tuple | range):
        try:
            return array("q", indices).tobytes()
        except (TypeError, OverflowError):
            return b",".join(map(_as_bytes, indices))
    if hasattr(indices, "tolist"):
        return _as_bytes(indices.tolist())
    return (repr(indices) if isinstance(indices, str | int | float | bytes) else type(indices).__name__).encode()
