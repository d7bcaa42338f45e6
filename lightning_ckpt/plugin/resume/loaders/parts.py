"""Tracks the *parts* of a loader: its samplers, datasets and transforms, whose state Lightning does not save."""

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_ckpt.plugin.resume import attributes, random_state
from lightning_ckpt.plugin.resume.attributes import Objects
from lightning_ckpt.plugin.resume.change_log import ChangeLog

# People choose small seeds. A seed that comes from a generator, the clock or the system is nearly always larger.
_LEAST_DRAWN_SEED = 10**8


class LoaderParts:
    """Follows the parts of one loader. It restores their seeds, counters and generators, and compares the rest.

    Args:
        name: The loader's path.
        is_followed: Takes a part's path and the part, and returns whether this class tracks it. A stateful loader
            restores most of its parts by itself.
        may_count: Takes the same arguments, and returns whether the part's counters are restored.
    """

    def __init__(
        self,
        loader: object,
        name: str,
        *,
        is_followed: Callable[[str, object], bool],
        may_count: Callable[[str, object], bool],
    ) -> None:
        self._loader, self._name, self._is_followed = loader, name, is_followed
        # The parts are looked up once and kept, because a `SamplerTracker` hides the sampler while an iterator is being
        # made.
        self._first_objects = self.objects()
        self.samplers = {path: part for path, part in self._first_objects.items() if is_in_sampler(path)}
        self._counting = {
            path: part for path, part in _user_defined(self._first_objects).items() if may_count(path, part)
        }
        self._first_numbers = self.numbers()
        self._generator_seeds = _seeds_of_generators(self._first_objects)
        self.reseeded: list[object] = []
        self._log = ChangeLog()
        self._log.watch(self._counting)

    def objects(self) -> Objects:
        """Returns the parts that can be reached from the loader now, by their paths."""
        parts = attributes.parts_of(self._loader, self._name)
        return {path: part for path, part in parts.items() if self._is_followed(path, part)}

    def numbers(self) -> dict[str, int | float]:
        """Returns the numeric attributes of the parts that the user has defined, and the seeds of all parts."""
        seeds = seeds_in(attributes.numbers(self._first_objects))
        numbers = attributes.numbers(_user_defined(self._first_objects)) | seeds
        return {path: value for path, value in numbers.items() if not _is_ignored(path)}

    @contextmanager
    def draws_undone(self) -> Iterator[None]:
        """Puts back the global streams and the parts' generators when the context ends."""
        states = attributes.generator_states(self._first_objects)
        try:
            with random_state.borrowed():
                yield
        finally:
            attributes.set_generator_states(self._first_objects, states)

    def counters(self) -> dict[str, Any]:
        """Returns the scalars that have changed since the loader was built, as `restore_counters` takes them."""
        return self._log.changes(self._counting)

    def may_have_a_sampler_with_state(self) -> bool:
        """Returns whether a sampler of the user's has numbers or generators, and is not told the epoch."""
        stateful = {
            path: part for path, part in _user_defined(self.samplers).items() if not hasattr(type(part), "set_epoch")
        }
        return bool(attributes.numbers(stateful) or attributes.generators(stateful))

    def capture(self) -> dict[str, Any]:
        """Returns the parts' present state for a record."""
        objects = self.objects()
        return {
            "first_numbers": self._first_numbers,
            "numbers": self.numbers(),
            "counters": self.counters(),
            "generators": attributes.generator_states(objects),
            # A generator that the run reseeds, for example in each epoch, has no fixed seed and is left out.
            "generator_seeds": dict(sorted(self._generator_seeds.items() & _seeds_of_generators(objects).items())),
            "sequences": attributes.sequence_fingerprints(objects),
        }

    def restore_seeds(self, saved: dict[str, Any]) -> None:
        """Gives each part the seed that it was built with in the saved run, unless the user has set another."""
        first_numbers = dict(saved["first_numbers"])
        for path, value in seeds_in(self.numbers()).items():
            if path not in first_numbers or value == saved["numbers"].get(path):
                continue
            if _is_new_user_seed(value, first_numbers[path]):
                del first_numbers[path]
            else:
                attributes.assign(self._first_objects, path, first_numbers[path])
        self._first_numbers = self._first_numbers | first_numbers
        self._log.watch(self._counting)

    def keep_reseeded_generators(self, saved: dict[str, Any]) -> list[str]:
        """Returns the paths of the torch generators that the user has given a new seed. They will not be restored."""
        seeds = saved.get("generator_seeds", {})
        paths = [path for path, seed in self._generator_seeds.items() if _is_new_user_seed(seed, seeds.get(path, seed))]
        generators = attributes.generators(self._first_objects)
        self.reseeded = [generators[path] for path in paths if path in generators]
        return paths

    def restore_counters(self, counters: dict[str, Any]) -> list[str]:
        """Applies the saved run's `counters`, and returns the attributes that could not be given their saved value."""
        return self._log.restore(self._counting, counters)

    def restore_generators(self, saved: dict[str, Any], *, of_samplers_too: bool) -> list[str]:
        """Sets the generators to their state at the save, and returns the paths of those that it could not set."""
        states = saved["generators"]
        wanted = {path: state for path, state in states.items() if of_samplers_too or not self._draws_indices(path)}
        return attributes.set_generator_states(self.objects(), wanted, skip=self.reseeded)

    def _draws_indices(self, path: str) -> bool:
        return is_in_sampler(path) or path == f"{self._name}.generator"

    def other_numbers(self, saved: dict[str, Any], *, known: Set[tuple[str, object]]) -> list[str]:
        """Returns the attributes with a value that the saved run is not known to have had.

        Args:
            known: Additional (path, value) pairs that are expected, and so are not returned.
        """
        return [
            path
            for path, value in self.numbers().items()
            if path in saved["first_numbers"]
            and value not in (saved["first_numbers"][path], saved["numbers"].get(path))
            and (path, value) not in known
        ]

    def other_sequences(self, saved: dict[str, Any]) -> list[str]:
        """Returns the lists and arrays that have other elements than at the save, such as another split's indices.

        A sequence whose length has changed is left out, since it is most likely a cache, or else the change already
        shows in the loader's length.
        """
        objects = self.objects()
        return [
            path
            for path, (length, fingerprint) in attributes.sequence_fingerprints(objects).items()
            if (then := saved["sequences"].get(path)) and then[0] == length and then[1] != fingerprint
            if not (_is_ignored(path) or attributes.is_empty_cache(objects, path))
        ]


def is_in_sampler(path: str) -> bool:
    """Returns whether this path leads to a sampler, or through one."""
    return "sampler" in path


def _user_defined(objects: Objects) -> Objects:
    return {
        path: part
        for path, part in objects.items()
        if not attributes.is_from_torch_or_lightning(part) and not issubclass(type(part), DataLoader)
    }


def _is_seed(path: str) -> bool:
    return "seed" in path.rpartition(".")[2]


def _seeds_of_generators(objects: Objects) -> dict[str, int]:
    generators = attributes.generators(objects).items()
    return {path: generator.initial_seed() for path, generator in generators if isinstance(generator, torch.Generator)}


def _is_new_user_seed(seed: float, saved: float) -> bool:
    """Returns whether the seeds differ, and both are small enough to have been chosen by a person."""
    return seed != saved and max(abs(seed), abs(saved)) < _LEAST_DRAWN_SEED


def _is_ignored(path: str) -> bool:
    name = path.rpartition(".")[2]
    # Lightning keeps a loader's arguments and a sampler's draws under these names.
    return name.startswith("__") or name == "_sampler_list" or attributes.is_process_specific(name)


def generator_attributes(loader: object) -> list[torch.Generator]:
    """Returns the `generator` attributes of a loader and its samplers, in the order in which records list them."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)]
    # Lightning's DistributedSamplerWrapper keeps the user's sampler in `dataset._sampler`.
    wrapped_samplers = [getattr(getattr(sampler, "dataset", None), "_sampler", None) for sampler in samplers]
    # A property may make a new generator each time, and draw its seed.
    holders = [each for each in (loader, *samplers, *wrapped_samplers) if not _has_property(each, "generator")]
    candidates = [getattr(holder, "generator", None) for holder in holders]
    return [generator for generator in candidates if isinstance(generator, torch.Generator)]


def _has_property(owner: object, name: str) -> bool:
    return isinstance(getattr(type(owner), name, None), property)


def set_states(generators: list[torch.Generator], states: list[torch.Tensor]) -> None:
    """Sets each generator to the state at the same index. Extra entries of either list are ignored."""
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(state)


def seeds_in(numbers: dict[str, int | float]) -> dict[str, int | float]:
    """Returns those of the numeric attributes that are named like seeds."""
    return {path: value for path, value in numbers.items() if _is_seed(path)}
