"""Finds the frozen weights that a checkpoint has left out among the pretrained weights, which are called its *base*.

A tensor of the base is taken only if it has the hash that the checkpoint has recorded. Names only decide which tensors
are tried first.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch

from lightning_ckpt.engine.contents import Contents
from lightning_ckpt.errors import CheckpointError, damaged, some_of
from lightning_ckpt.formats import parsing
from lightning_ckpt.formats.content_hash import hash_of
from lightning_ckpt.formats.conversions import converted
from lightning_ckpt.formats.keys import CONFIGS, FROZEN, WEIGHTS, name_in_base, plain_name
from lightning_ckpt.formats.limits import checked_shape
from lightning_ckpt.formats.model_record import FROM_DISK, unpack_json
from lightning_ckpt.shard import Shape, Shard, StoredTensor


class OtherBaseError(CheckpointError):
    """The base that was given lacks some of the weights that the checkpoint leaves out."""


@dataclass(eq=False)
class _FromBase:
    """The `Source` of a weight that was left out. Weights with equal values, such as tied ones, share an instance."""

    names: list[str]
    dtype: torch.dtype
    shape: Shape
    hash: str
    found: StoredTensor | None = None

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills the shards, once `LeftOutWeights.find` has found the weight."""
        assert self.found is not None
        if self.found.dtype == self.dtype:
            self.found.read(shards)
        else:
            Shard((0,) * len(self.shape), self.found.whole()).copy_to(shards)

    def close(self) -> None:
        """Does nothing, since this source holds no file open."""


class LeftOutWeights:
    """The frozen weights that one checkpoint has left out. There may be none.

    Attributes:
        base: The pretrained weights that were given as the checkpoint's base, or None.
        names: The names of the left-out weights in the checkpoint's state dict.
    """

    def __init__(self, contents: Contents, base: Contents | None) -> None:
        self._contents, self.base = contents, base
        self._sources: dict[object, _FromBase] = {}
        self._tensors: dict[str, StoredTensor] = {}
        self._hashes: dict[object, str] = {}  # The hashes of the base's tensors, by identity and dtype.
        with parsing(damaged(contents.path, "its list of frozen weights cannot be parsed")):
            for name, (dtype_name, sizes, digits) in contents.get(FROZEN, {}).items():
                dtype, shape = vars(torch)[dtype_name], checked_shape(sizes)
                source = self._sources.setdefault((dtype, shape, digits), _FromBase([], dtype, shape, digits))
                source.names.append(name)
                self._tensors[name] = StoredTensor(source, "", dtype, shape)
        self.names = self._tensors.keys()

    def put_back(self) -> None:
        """Adds the left-out weights to the checkpoint's state. `find` must be called before any of them is read."""
        if self._tensors:
            self._contents.state[WEIGHTS].update(self._tensors)
            del self._contents.state[FROZEN]

    def find(self, tensors: Iterable[StoredTensor]) -> None:
        """Finds in the base each of these tensors that was left out. It raises and names any that the base lacks."""
        wanted = list({tensor.source: None for tensor in tensors if isinstance(tensor.source, _FromBase)})
        if wanted and self.base is None:
            raise CheckpointError(
                f"{self._contents.path} leaves out frozen weights, such as {wanted[0].names[0]!r}. Give --base the "
                "pretrained weights that its run started from."
            )
        lacking = []
        for source in wanted:
            source.found = next((tensor for tensor in self._candidates(source) if self._has_hash(tensor, source)), None)
            lacking += [] if source.found else source.names[:1]
        if lacking and self.base is not None:
            raise OtherBaseError(
                f"{self._contents.path} was saved on another base than {self.base.path}, which lacks the values of "
                f"{some_of(lacking)}. Give --base the pretrained weights that its run started from."
            )

    def _candidates(self, source: _FromBase) -> Iterator[StoredTensor]:
        """Yields the base's tensors of the right shape. Those whose names end most like the weight's come first."""
        wanted_names = [name_in_base(name).split(".")[::-1] for name in source.names]

        def likeness(candidate: tuple[str, StoredTensor]) -> int:
            steps = candidate[0].split(".")[::-1]
            return max(sum(a == b for a, b in zip(steps, wanted, strict=False)) for wanted in wanted_names)

        for _, tensor in sorted(self._by_shape.get(source.shape, ()), key=likeness, reverse=True):
            yield tensor

    def _has_hash(self, tensor: StoredTensor, source: _FromBase) -> bool:
        can_cast = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (tensor.dtype, source.dtype))
        if tensor.dtype != source.dtype and not can_cast:
            return False
        if (key := (tensor.identity, source.dtype)) not in self._hashes:
            self._hashes[key] = hash_of(tensor.whole().to(source.dtype))
        return self._hashes[key] == source.hash

    @cached_property
    def _by_shape(self) -> dict[Shape, list[tuple[str, StoredTensor]]]:
        """The base's weights with their names, both as they are stored and as transformers would fuse them."""
        assert self.base is not None
        root = f"{key}." if (key := self.base.weights_key()) else ""
        items = self.base.items().values()
        stored = {plain_name(item.key).removeprefix(root): item.tensor for item in items if item.key.startswith(root)}
        named = list(stored.items())
        for record in self._contents.get(CONFIGS, {}).values():
            # The recipe fails if the base's tensors have other names, such as the names that they have in memory.
            with suppress(LookupError, ValueError):
                recipe = unpack_json(record[FROM_DISK])
                named += [item for item in converted(stored, recipe).items() if item[0] in recipe["outputs"]]
        by_shape = defaultdict(list)
        for name, tensor in named:
            by_shape[tensor.shape].append((name, tensor))
        return by_shape
