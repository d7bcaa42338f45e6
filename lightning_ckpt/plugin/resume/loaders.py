"""Where each training loader stands, and the way back there."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_ckpt.plugin.resume import random_state

_FINISHED = "_iterator_finished"  # in the state of torchdata's StatefulDataLoader
_ALMOST = "lightning_ckpt_almost_finished"


class LoaderTracker:
    """Any iterable. As it stands it has no state, so only a sequence can be put back where it was."""

    KIND = "Tracked"  # as resume records name it

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.is_trainings_turn = True  # validation and callbacks may iterate over it too

    def kind(self) -> tuple[str, int]:
        """A position fits only a loader of the same kind."""
        return self.KIND, getattr(self.loader, "num_workers", 0) if isinstance(self, StatefulTracker) else 0

    def position(self) -> Any:
        """With the number of batches taken, that says where it stands."""

    def seek(self, position: Any, count: int) -> int | None:
        """Call this before `iter`. Returns how many batches the caller must then drop, or None if it starts anew."""
        return count if isinstance(self.loader, Sequence) or not count else None

    def at_end(self, before_last_fetch: Any) -> Any:
        """Its position once it has run dry, given that from before the fetch that found it so."""
        return self.position()

    def carry_over(self, position: Any) -> None:
        """Call this before the `iter` that follows a finished epoch."""

    def generators(self) -> list[torch.Generator]:
        samplers = [
            getattr(self.loader, "sampler", None),
            getattr(getattr(self.loader, "batch_sampler", None), "sampler", None),
        ]
        samplers += [
            getattr(getattr(sampler, "dataset", None), "_sampler", None) for sampler in samplers
        ]  # Lightning's wrapper
        found = (getattr(holder, "generator", None) for holder in (self.loader, *samplers))
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self.generators()]

    def set_generators(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self.generators(), states, strict=False):
            generator.set_state(state)

    def release(self) -> None:
        pass


class StatefulTracker(LoaderTracker):
    KIND = "Stateful"

    def position(self) -> Any:
        return self.loader.state_dict()

    def seek(self, position: Any, count: int) -> int | None:
        if position is None:
            return None if count else 0
        self.loader.load_state_dict(position)
        return 0

    def at_end(self, before_last_fetch: Any) -> Any:
        """A dataset takes its state at its next iteration, so that must be the one that ends this epoch."""
        is_torchdatas = isinstance(before_last_fetch, dict) and _FINISHED in before_last_fetch
        return {**before_last_fetch, _ALMOST: True} if is_torchdatas else self.position()

    def carry_over(self, position: Any) -> None:
        if not (isinstance(position, dict) and _FINISHED in position):
            self.seek(position, 0)
            return
        # It applies a state to its next iterator, and so would spend the coming epoch on finishing the last one.
        self.loader.load_state_dict(
            {key: value for key, value in position.items() if key != _ALMOST} | {_FINISHED: False}
        )
        with random_state.borrowed():
            iterator = iter(self.loader)
            if _ALMOST in position:
                next(iterator, None)


class SamplerTracker(LoaderTracker):
    """A map-style DataLoader. Its order follows from the random state at two moments, which this notes."""

    KIND = "Indexed"

    def __init__(self, loader: Any, is_idle: bool) -> None:
        super().__init__(loader)
        self._name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._pass: dict[str, Any] = {}
        self._seeking: tuple[dict[str, Any], int] | None = None
        self._is_idle = is_idle  # Lightning starts an iterator at set-up, whose workers would load the first samples
        self._sampler, loader._get_iterator = getattr(loader, self._name), self._get_iterator
        if loader._iterator is not None:  # its persistent workers are up already
            loader._iterator._index_sampler = self

    def position(self) -> Any:
        return self._pass

    def seek(self, position: Any, count: int) -> int | None:
        self._is_idle, self._seeking = False, (position or {}, count)
        return 0

    def carry_over(self, position: Any) -> None:
        self._is_idle = False

    def release(self) -> None:
        vars(self.loader).pop("_get_iterator", None)
        self.is_trainings_turn = False  # persistent workers keep us

    def _get_iterator(self) -> Any:
        """The loader shows us as its sampler only while its iterator takes note of that."""
        attributes = vars(self.loader)
        self._sampler, attributes[self._name] = attributes[self._name], self
        try:
            return type(self.loader)._get_iterator(self.loader)
        finally:
            attributes[self._name] = self._sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if not self.is_trainings_turn:
            indices: Iterator[Any] = iter(self._sampler)
            return indices
        if self._is_idle:
            return iter(())
        if self._seeking is None:
            self._pass = {"iter": self._moment()}
            return self._noting(iter(self._sampler), self._pass)
        self._pass = saved = self._seeking[0]
        with random_state.borrowed(self._return_to(saved.get("iter"))):
            return self._skipping(iter(self._sampler), *self._seeking)

    def generators(self) -> list[torch.Generator]:
        attributes = vars(self.loader)
        shown = attributes[self._name]
        attributes[self._name] = self._sampler if shown is self else shown
        try:
            return super().generators()
        finally:
            attributes[self._name] = shown

    def _noting(self, indices: Iterator[Any], own_pass: dict[str, Any]) -> Iterator[Any]:
        own_pass["first"] = self._moment()
        yield from indices

    def _skipping(self, indices: Iterator[Any], saved: dict[str, Any], count: int) -> Iterator[Any]:
        self._seeking = None
        streams = self._return_to(saved.get("first"))
        if streams is not None and (count or self.loader.num_workers):  # else these draws are yet to be made
            with random_state.borrowed(streams):
                indices = itertools.chain(list(itertools.islice(indices, count, count + 1)), indices)
        else:
            saved.setdefault("first", self._moment())
            indices = itertools.islice(indices, count, None)
        yield from indices

    def _moment(self) -> tuple[random_state.Streams, list[torch.Tensor]]:
        return random_state.capture(), self.generator_states()

    def _return_to(self, moment: Any) -> random_state.Streams | None:
        if moment is None:
            return None
        self.set_generators(moment[1])
        return dict(moment[0])


def track(loader: Any, is_resuming: bool) -> LoaderTracker:
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return StatefulTracker(loader)
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return (
        SamplerTracker(loader, is_resuming)
        if is_plain and not isinstance(loader.dataset, IterableDataset)
        else LoaderTracker(loader)
    )
