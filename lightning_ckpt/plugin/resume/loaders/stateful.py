"""Tracks the loaders that have a `state_dict`."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from typing_extensions import override

from lightning_ckpt.plugin import patches, patching
from lightning_ckpt.plugin.resume import attributes, random_state
from lightning_ckpt.plugin.resume.loaders.tracker import Description, LoaderTracker
from lightning_ckpt.plugin.resume.report import Report

# torchdata's StatefulDataLoader has this key in its state, to say whether its iterator has run out.
_FINISHED = "_iterator_finished"
# We add this key to such a state if the next fetch from it is the one that finds the iterator empty.
_ALMOST_FINISHED = "lightning_ckpt_almost_finished"
_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class StatefulTracker(LoaderTracker):
    """Tracks a loader that has a `state_dict`, such as torchdata's `StatefulDataLoader`. That state is its position."""

    KIND = "Stateful"

    def __init__(self, loader: Any, name: str, report: Report) -> None:
        super().__init__(loader, name, report)
        # If `__iter__` is a generator function, its setup code runs only when the first batch is fetched. By then a
        # resume has already restored the random streams.
        self._starts_late = inspect.isgeneratorfunction(type(loader).__iter__)
        # Whether a fetch draws from the global streams. It is None until a fetch without setup code has been seen.
        self._fetches_draw: bool | None = None
        self._is_mid_epoch = False

    @override
    def _follows(self, path: str, part: object) -> bool:
        # Only a map-style dataset's parts are tracked. Any other loader's state is expected to cover all its parts.
        dataset = getattr(self.loader, "dataset", None)
        return dataset is not None and not isinstance(dataset, IterableDataset)

    @override
    def _restores_counters_of(self, path: str, part: object) -> bool:
        return False

    @override
    def restore_parts(self, saved: Description, position: Any, *, is_over: bool) -> None:
        self.parts.restore_seeds(saved["parts"])
        self._fetches_draw = saved.get("fetches_draw")

    @override
    def after_fetch(self, batch: int, streams_before: random_state.Streams) -> None:
        if self._starts_late and batch and not self._fetches_draw and not self._is_mid_epoch:
            self._fetches_draw = not random_state.are_equal(streams_before, random_state.capture())
        self._is_mid_epoch = False

    @override
    def describe(self) -> Description:
        return {**super().describe(), "fetches_draw": self._fetches_draw}

    @override
    def adapt(self, position: Any, *, has_same_layout: bool) -> Any:
        return position if has_same_layout else None

    @override
    def kind(self) -> tuple[str, int]:
        return self.KIND, int(getattr(self.loader, "num_workers", 0) or 0)

    @override
    def for_unused_iterator(self) -> Any:
        # The real loader is needed. If it had no iterator, torchdata would start one during the next save, and draw a
        # seed for it.
        return self.loader

    @override
    def position(self) -> Any:
        return _copy_containers(self.loader.state_dict())

    @override
    def seek(self, position: Any, count: int) -> int | None:
        if position is None:
            return None if count else 0
        self.loader.load_state_dict(position)
        self._is_mid_epoch = count > 0
        if count and _is_torchdata_state(position) and self._sampler_forgets_its_order():
            self._report.add(f"the sampler of {self.name} shuffles and has no state, so it draws another order")
        return 0

    def _sampler_forgets_its_order(self) -> bool:
        """Returns whether torchdata will skip ahead in a sampler that cannot repeat its order."""
        samplers = self.parts.samplers.values()
        if any(hasattr(sampler, "state_dict") for sampler in samplers):
            return False
        if type(getattr(self.loader, "sampler", None)).__module__.startswith("torchdata."):
            return False  # torchdata's samplers keep their state on their iterators.
        is_random = any(isinstance(sampler, _RANDOM_SAMPLERS) for sampler in samplers)
        return is_random or bool(attributes.generator_states(self.parts.samplers))

    @override
    def finish_seek(self, iterator: Iterator[Any]) -> Iterator[Any]:
        if not (self._starts_late and self._is_mid_epoch):
            return iterator
        if isinstance(self.loader, DataLoader):
            patching.install(patches.LOADER_ITERATOR, self.loader, _start_with_borrowed_streams)
            return iterator
        return self._with_late_start(iterator)

    def _with_late_start(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Yields the batches, and undoes the random draws of the iterator's setup, which the saved run had made."""
        before = random_state.capture()
        first = list(itertools.islice(iterator, 1))
        if self._fetches_draw is False:
            random_state.restore(before)
        elif self.length is not None and not random_state.are_equal(before, random_state.capture()):
            self._report.add(f"{self.name} draws from the global random streams, perhaps also when it starts")
        yield from first
        yield from iterator

    @override
    def release(self) -> None:
        if isinstance(self.loader, DataLoader):
            patching.undo(patches.LOADER_ITERATOR, self.loader)

    @override
    def at_end(self, before_last_fetch: Any) -> Any:
        # Under torchdata, a dataset applies a loaded state at its next iteration, so that iteration must be the one
        # that ends this epoch. We save the state from before the last fetch, and `carry_over` repeats that fetch.
        if _is_torchdata_state(before_last_fetch):
            return {**before_last_fetch, _ALMOST_FINISHED: True}
        return self.position()

    @override
    def carry_over(self, position: Any) -> None:
        if not _is_torchdata_state(position):
            self.seek(position, 0)
            return
        # torchdata applies a loaded state to its next iterator, so the coming epoch would only finish the last one. To
        # prevent that, a throwaway iterator is made here to consume the state.
        state = {key: value for key, value in position.items() if key != _ALMOST_FINISHED}
        state[_FINISHED] = False
        self.loader.load_state_dict(state)
        with random_state.borrowed():
            iterator = iter(self.loader)
            if _ALMOST_FINISHED in position:
                next(iterator, None)
        for sampler in self.parts.samplers.values():
            if getattr(sampler, "next_yielded", None) is not None:
                # StatefulDistributedSampler would otherwise apply the old state when it yields its first index.
                sampler.next_yielded = None


def _copy_containers(state: Any) -> Any:
    """Copies a state's dicts and lists, because the loader may keep changing the originals."""
    if type(state) is dict:
        return {key: _copy_containers(value) for key, value in state.items()}
    return list(state) if type(state) is list else state


def _start_with_borrowed_streams(original: patching.Original) -> Any:
    """Builds a `DataLoader`'s iterator, which draws a seed that the saved run had drawn already."""
    patching.undo(original.patch, original.owner)
    with random_state.borrowed():
        return original()


def _is_torchdata_state(position: Any) -> bool:
    return isinstance(position, dict) and _FINISHED in position
