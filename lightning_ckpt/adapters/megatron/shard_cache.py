"""Remembers how a save's shards were cut out of the live tensors, so that the next save can cut them the same way.

The cache holds none of those tensors and no view of them, since a program that offloads them expects their memory back.
This code runs over thousands of shards while training waits for a save, so it uses `map` in place of Python loops where
it can. Everything here is rank-local and runs in the training thread.
"""

import bisect
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from lightning_ckpt import adapters
from lightning_ckpt.shard import ScatteredTensor, Shape, Shard

Key = TypeVar("Key", bound=Hashable)

_PROBES: list[Callable[[torch.Tensor], object]] = [
    operator.attrgetter("dtype", "shape", "is_meta"),
    torch.Tensor.is_contiguous,
    torch.Tensor.storage_offset,
]


class _View(NamedTuple):
    """One shard, as the position of its source tensor and the `as_strided` arguments that cut it out of the source."""

    global_offset: Shape
    source: int
    shape: Shape
    stride: Shape
    storage_offset: int


class _Entry(NamedTuple):
    """One global tensor. Its shards are either a span of the cache's views, or `constant_shards`."""

    dtype: torch.dtype
    shape: Shape
    span: slice
    constant_shards: list[Shard]


class ShardCache(Generic[Key]):
    """The description of some global tensors, whose shards are all views of a list of live tensors, the *sources*."""

    def __init__(self) -> None:
        self._valid_for: object = None
        self._entries: dict[Key, _Entry] = {}
        self._view_columns: list[Sequence[Any]] = []  # One for each field of `_View`.

    def shards(
        self,
        describe: Callable[[], dict[Key, ScatteredTensor]],
        *,
        signature: object,
        sources: list[torch.Tensor],
        is_constant: Callable[[Key], bool] = lambda key: False,
    ) -> dict[Key, ScatteredTensor]:
        """Returns the result of `describe`, but calls `describe` only if something has changed since the last call.

        Args:
            describe: Works the global tensors out afresh.
            signature: Everything that the result depends on, other than the sources. None turns the cache off.
            sources: The tensors that `describe` takes views of. If it makes any copy, nothing is cached.
            is_constant: Says whether a key's values follow from the signature alone. The shards of such a key are kept,
                and are not cut out again.
        """
        if signature is None or not set(map(type, sources)) <= {torch.Tensor, torch.nn.Parameter}:
            return describe()
        try:
            if (signature, _traits_of(sources)) == self._valid_for:
                return self._cut_from(sources)
        except RuntimeError:  # Some source is sparse or has been freed, and `describe` gives a better error.
            return describe()
        self._valid_for, described = None, describe()
        if self._remember(described, sources, is_constant):
            # Describing may have changed the sources, as Megatron's router casts its expert bias to float32.
            self._valid_for = signature, _traits_of(sources)
        return described

    def _cut_from(self, sources: list[torch.Tensor]) -> dict[Key, ScatteredTensor]:
        detached = [source.detach() if source.requires_grad else source for source in sources]
        global_offsets, positions, *arguments = self._view_columns
        views = map(torch.as_strided, map(detached.__getitem__, positions), *arguments)
        shards = list(map(Shard, global_offsets, views))
        return {
            key: ScatteredTensor(dtype, shape, shards[span] + constant_shards)
            for key, (dtype, shape, span, constant_shards) in self._entries.items()
        }

    def _remember(
        self, described: dict[Key, ScatteredTensor], sources: list[torch.Tensor], is_constant: Callable[[Key], bool]
    ) -> bool:
        """Finds each shard's source by its address, and returns whether every shard has exactly one."""
        if not all(adapters.is_plain(source) and source.is_contiguous() for source in sources):
            return False
        spans = sorted(
            (source.data_ptr(), source.data_ptr() + source.nbytes, position)
            for position, source in enumerate(sources)
            if source.numel()
        )
        if any(end > next_start for (_, end, _), (next_start, _, _) in itertools.pairwise(spans)):
            return False
        starts = [start for start, _, _ in spans]
        views: list[_View] = []
        self._entries = {}
        for key, tensor in described.items():
            first, constant_shards = len(views), list(tensor.shards) if is_constant(key) else []
            for offset, values in [] if constant_shards else tensor.shards:
                if type(values) is not torch.Tensor or not values.is_contiguous():
                    return False
                if (nearest := bisect.bisect_right(starts, values.data_ptr()) - 1) < 0:
                    return False
                _, end, position = spans[nearest]
                source = sources[position]
                is_view = values.untyped_storage() is source.untyped_storage() and values.dtype == source.dtype
                if not is_view or values.data_ptr() + values.nbytes > end:
                    return False
                arguments = tuple(values.shape), values.stride(), int(values.storage_offset())
                views.append(_View(offset, position, *arguments))
            self._entries[key] = _Entry(tensor.dtype, tensor.shape, slice(first, len(views)), constant_shards)
        self._view_columns = list(zip(*views, strict=True)) or [()] * len(_View._fields)
        return True


def _traits_of(sources: list[torch.Tensor]) -> list[list[object]]:
    """Returns the properties of the sources that must stay the same for the cached views to be valid."""
    return [list(map(probe, sources)) for probe in _PROBES]


_caches: weakref.WeakKeyDictionary[object, ShardCache[Any]] = weakref.WeakKeyDictionary()


def cache_of(owner: object) -> ShardCache[Any]:
    """Returns the cache of a model or an optimizer. The cache is dropped when its owner is garbage collected."""
    return _caches.setdefault(owner, ShardCache())
