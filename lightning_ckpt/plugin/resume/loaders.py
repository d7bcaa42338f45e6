"""Tracks where each training loader stands in its epoch, and puts it back there on a resume.

A loader's place is given by its *position*, a value that its tracker defines and a checkpoint stores, and by the number
of batches that have been taken. `track` picks the tracker for a loader. Everything here is rank-local and runs in the
training thread.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import override

from lightning_ckpt.plugin import patches, patching
from lightning_ckpt.plugin.released_pickles import stand_ins_for
from lightning_ckpt.plugin.resume import random_state

__getattr__ = stand_ins_for(__name__)

# torchdata's StatefulDataLoader has this key in its state, to say whether its iterator has run out.
_FINISHED = "_iterator_finished"
# We add this key to such a state if the next fetch from it is the one that finds the iterator empty.
_ALMOST_FINISHED = "lightning_ckpt_almost_finished"

# The global random streams, and the states of a loader's own generators. Checkpoints hold these, and must load under
# `weights_only`, so this has to be a plain tuple.
_RandomSnapshot = tuple[random_state.Streams, list[torch.Tensor]]


class LoaderTracker:
    """Tracks an iterable that has no state of its own, and is the base of the other trackers.

    Such a loader has no position. A sequence is resumed by dropping batches, and anything else starts over.

    Attributes:
        KIND: The tracker's name in resume records. It is on disk, so it must not change.
        loader: The loader.
        is_trainings_turn: Whether an iteration that begins now is the training loop's. Validation and callbacks may
            iterate over the same loader, and must not change its position.
    """

    KIND = "Tracked"

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.is_trainings_turn = True

    def kind(self) -> tuple[str, int]:
        """Returns what must be unchanged for a saved position to fit: `KIND`, and a stateful loader's worker count."""
        return self.KIND, 0

    def position(self) -> Any:
        """Returns what `seek` needs, besides the number of batches taken, to come back to the present place."""

    def seek(self, position: Any, count: int) -> int | None:
        """Makes the loader's next iterator go on in the middle of an epoch. Call it before `iter`.

        Args:
            position: What `position` returned in the saved run, or None if there is none that fits.
            count: How many batches had been taken in that epoch.

        Returns:
            How many batches the caller must then take and drop, or None if the loader can only start over.
        """
        return count if isinstance(self.loader, Sequence) or not count else None

    def at_end(self, before_last_fetch: Any) -> Any:
        """Returns the position to save for a loader that has run out of batches, in an epoch of unknown length.

        Args:
            before_last_fetch: Its position from before the fetch that found it empty.
        """
        return self.position()

    def carry_over(self, position: Any) -> None:
        """Prepares the loader for a new epoch, from the position that was saved at the end of the last one.

        Call it before `iter`.
        """

    def generators(self) -> list[torch.Generator]:
        """Returns the `generator` attributes of the loader and its samplers, where they have one."""
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        samplers = [getattr(self.loader, "sampler", None), getattr(batch_sampler, "sampler", None)]
        # Lightning's DistributedSamplerWrapper keeps the user's sampler in `dataset._sampler`.
        wrapped_samplers = [getattr(getattr(sampler, "dataset", None), "_sampler", None) for sampler in samplers]
        candidates = [getattr(holder, "generator", None) for holder in [self.loader, *samplers, *wrapped_samplers]]
        return [generator for generator in candidates if isinstance(generator, torch.Generator)]

    def generator_states(self) -> list[torch.Tensor]:
        """Returns the state of each of `generators`."""
        return [generator.get_state() for generator in self.generators()]

    def set_generators(self, states: list[torch.Tensor]) -> None:
        """Sets the generators to what `generator_states` returned, as far as both lists go."""
        for generator, state in zip(self.generators(), states, strict=False):
            generator.set_state(state)

    def release(self) -> None:
        """Undoes whatever the tracker has changed on the loader."""


class StatefulTracker(LoaderTracker):
    """Tracks a loader that has a `state_dict`, such as torchdata's `StatefulDataLoader`. That state is its position."""

    KIND = "Stateful"

    @override
    def kind(self) -> tuple[str, int]:
        return self.KIND, getattr(self.loader, "num_workers", 0)

    @override
    def position(self) -> Any:
        return self.loader.state_dict()

    @override
    def seek(self, position: Any, count: int) -> int | None:
        if position is None:
            return None if count else 0
        self.loader.load_state_dict(position)
        return 0

    @override
    def at_end(self, before_last_fetch: Any) -> Any:
        # Under torchdata, a dataset takes up a loaded state at its next iteration, so that iteration must be the one
        # that ends this epoch. We save the state from before the last fetch, and `carry_over` repeats that fetch.
        if _is_torchdata_state(before_last_fetch):
            return {**before_last_fetch, _ALMOST_FINISHED: True}
        return self.position()

    @override
    def carry_over(self, position: Any) -> None:
        if not _is_torchdata_state(position):
            self.seek(position, 0)
            return
        # torchdata applies a loaded state to its next iterator, which would spend the coming epoch on finishing the
        # last one. So an iterator that is made here, and thrown away, takes up the state.
        state = {key: value for key, value in position.items() if key != _ALMOST_FINISHED}
        state[_FINISHED] = False
        self.loader.load_state_dict(state)
        with random_state.borrowed():
            iterator = iter(self.loader)
            if _ALMOST_FINISHED in position:
                next(iterator, None)


def _is_torchdata_state(position: Any) -> bool:
    return isinstance(position, dict) and _FINISHED in position


class SamplerTracker(LoaderTracker):
    """Tracks a map-style `DataLoader`, and resumes it by running its sampler again and skipping indices.

    A sampler may shuffle when `iter` is called on it or, if it is a generator, when its first index is drawn. So the
    position is a dict of the random state at those two moments, under "iter" and "first". To see them, the tracker
    stands between the loader's iterator and its sampler. No skipped sample is loaded.

    Args:
        loader: The loader. Its `_get_iterator` is replaced until `release`.
        is_idle: Whether to give training no indices until `seek` or `carry_over`. Lightning starts an iterator at
            set-up, whose workers would otherwise load the epoch's first samples, which a resume is about to skip.
    """

    KIND = "Indexed"

    def __init__(self, loader: Any, is_idle: bool) -> None:
        super().__init__(loader)
        self._sampler_attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._position: dict[str, Any] = {}
        # The arguments of `seek` wait here until an iterator draws its first index.
        self._pending_seek: tuple[dict[str, Any], int] | None = None
        self._is_idle = is_idle
        self._sampler = getattr(loader, self._sampler_attribute)
        patching.install(patches.LOADER_ITERATOR, loader, self._get_iterator)
        if loader._iterator is not None:
            # Its persistent workers are already running, so it will reuse this iterator and not ask for a new one.
            loader._iterator._index_sampler = self

    @override
    def position(self) -> Any:
        return self._position

    @override
    def seek(self, position: Any, count: int) -> int | None:
        self._is_idle = False
        self._pending_seek = (position or {}, count)
        return 0

    @override
    def carry_over(self, position: Any) -> None:
        self._is_idle = False

    @override
    def generators(self) -> list[torch.Generator]:
        # During `_get_iterator` the loader has this tracker for a sampler, which would hide the real one's generator.
        attributes = vars(self.loader)
        current = attributes[self._sampler_attribute]
        attributes[self._sampler_attribute] = self._sampler if current is self else current
        try:
            return super().generators()
        finally:
            attributes[self._sampler_attribute] = current

    @override
    def release(self) -> None:
        patching.undo(patches.LOADER_ITERATOR, self.loader)
        # An iterator with persistent workers keeps this tracker, which from now on only passes the indices through.
        self.is_trainings_turn = False

    def _get_iterator(self, original: patching.Original) -> Any:
        """Builds the loader's iterator with this tracker as its sampler.

        The iterator keeps the sampler that it finds, so the loader gets its real one back at once.
        """
        attributes = vars(self.loader)  # A DataLoader's `__setattr__` refuses a new sampler.
        self._sampler = attributes[self._sampler_attribute]
        attributes[self._sampler_attribute] = self
        try:
            return original()
        finally:
            attributes[self._sampler_attribute] = self._sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        """Returns the sampler's indices. For training, it also notes the position, or goes on from a saved one."""
        if not self.is_trainings_turn:
            indices: Iterator[Any] = iter(self._sampler)
            return indices
        if self._is_idle:
            return iter(())
        if self._pending_seek is None:
            self._position = {"iter": self._snapshot()}
            return self._record_first_draw(iter(self._sampler), self._position)
        position, count = self._pending_seek
        self._position = position
        with random_state.borrowed(self._rewind_generators(position.get("iter"))):
            return self._skip_taken(iter(self._sampler), position, count)

    def _record_first_draw(self, indices: Iterator[Any], position: dict[str, Any]) -> Iterator[Any]:
        """Yields the indices, and notes the random state in `position` just before the first one is drawn."""
        position["first"] = self._snapshot()
        yield from indices

    def _skip_taken(self, indices: Iterator[Any], position: dict[str, Any], count: int) -> Iterator[Any]:
        """Yields all but the first `count` indices, in the order that the saved run had them."""
        # With workers, a DataLoader calls `iter` on its sampler twice and uses only the second iterator. So the seek
        # counts as done only here, when an index is drawn.
        self._pending_seek = None
        streams = self._rewind_generators(position.get("first"))
        if streams is not None and (count or self.loader.num_workers):
            # The saved run had made its first draw, so repeating it must not advance the streams. The first index to
            # keep is drawn here too, so that the sampler shuffles under the saved streams even if `count` is 0.
            with random_state.borrowed(streams):
                first_kept = list(itertools.islice(indices, count, count + 1))
            indices = itertools.chain(first_kept, indices)
        else:
            # The saved run had yet to make its first draw, or left no position, so this one draws from its own streams.
            position.setdefault("first", self._snapshot())
            indices = itertools.islice(indices, count, None)
        yield from indices

    def _snapshot(self) -> _RandomSnapshot:
        return random_state.capture(), self.generator_states()

    def _rewind_generators(self, snapshot: _RandomSnapshot | None) -> random_state.Streams | None:
        """Sets the loader's generators from a snapshot, and returns its global streams for the caller to borrow."""
        if snapshot is None:
            return None
        streams, generator_states = snapshot
        self.set_generators(generator_states)
        return dict(streams)


def track(loader: Any, is_resuming: bool) -> LoaderTracker:
    """Builds the tracker that suits a training loader.

    Args:
        loader: Any iterable of batches.
        is_resuming: Whether a checkpoint is being resumed. A map-style loader then gives training no batches until
            its tracker's `seek` or `carry_over` has been called.
    """
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return StatefulTracker(loader)
    # A subclass with its own `__iter__` may not get its batches from the sampler.
    iterates_as_usual = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if iterates_as_usual and not isinstance(loader.dataset, IterableDataset):
        return SamplerTracker(loader, is_idle=is_resuming)
    return LoaderTracker(loader)
