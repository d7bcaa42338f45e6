"""The words that every room shares: boxes, shards, and the tensors that they make up."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

Shape = tuple[int, ...]
Region = list[list[range]]  # the indices that a rank holds along each dimension, in the order that it holds them
Address = tuple[str | int, ...]  # the dict keys and list positions that lead from a state's root to a tensor

_MAX_CUT_DIMENSIONS = 12  # no real sharding comes near, and each one doubles the work of checking the coverage


class Box(NamedTuple):
    """A rectangular region of a tensor."""

    offset: Shape
    shape: Shape


class Shard(NamedTuple):
    """The values of one box of a tensor, as a plain view of the live memory."""

    offset: Shape
    values: torch.Tensor

    @property
    def box(self) -> Box:
        return Box(self.offset, tuple(self.values.shape))

    def within(self, box: Box) -> torch.Tensor:
        """The values of a box that lies inside this shard."""
        starts = [start - own for start, own in zip(box.offset, self.offset, strict=True)]
        return self.values[tuple(slice(start, start + size) for start, size in zip(starts, box.shape, strict=True))]

    def copy_to(self, shards: Sequence["Shard"]) -> int:
        """Fill what these shards have in common with this one, and return how many values that was."""
        common = [(shard, box) for shard in shards if (box := overlap(shard.box, self.box))]
        return sum(shard.within(box).copy_(self.within(box)).numel() for shard, box in common)


@dataclass(eq=False)
class ScatteredTensor:
    """Stands in a state for a global tensor, of which this rank holds these shards. Other ranks may lack its key."""

    dtype: torch.dtype
    shape: Shape
    shards: list[Shard]
    quantized: str | None = None  # the class whose values these are


class LazyTensor(torch.Tensor):
    """A quantized tensor's float32 values. It has no memory: only the rank that writes them computes them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    compute: Callable[[], torch.Tensor]
    source: object  # equal for tied weights
    kind: str

    @staticmethod
    def of(shape: Shape, compute: Callable[[], torch.Tensor], source: object, kind: str) -> "LazyTensor":
        lazy = torch.empty(shape, dtype=torch.float32, device="meta").as_subclass(LazyTensor)
        lazy.compute, lazy.source, lazy.kind = compute, source, kind
        return lazy

    def then(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "LazyTensor":
        shape = tuple(change(self.as_subclass(torch.Tensor)).shape)
        return LazyTensor.of(shape, lambda: change(self.compute()), self.source, self.kind)


def computed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.compute() if type(tensor) is LazyTensor else tensor


class Source(Protocol):
    def read(self, key: str, shards: Sequence[Shard]) -> None: ...

    def close(self) -> None:
        """Let go of files and threads, until the next read."""


@dataclass(eq=False)
class StoredTensor:
    """Stands in a loaded state for a global tensor that has not been read yet."""

    source: Source
    key: str
    dtype: torch.dtype
    shape: Shape
    stride: Shape | None = None  # this and the rest are set only for those who write it out again
    requires_grad: bool = False
    is_parameter: bool = False
    quantized: str | None = None  # the class whose values these are

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def identity(self) -> object:
        """Equal for tied tensors."""
        return self.source, self.key

    def read(self, shards: Sequence[Shard]) -> None:
        """Fill the shards, as far as they lie inside the tensor."""
        self.source.read(self.key, shards)

    def whole(self, stride: Shape | None = None) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if stride is not None:
            tensor = tensor.as_strided(self.shape, stride)
        self.read([Shard((0,) * tensor.ndim, tensor)] if tensor.numel() else [])
        return tensor

    @staticmethod
    def of(value: "StoredTensor | torch.Tensor") -> "StoredTensor":
        """Lets a whole tensor in memory take the place of one on disk."""
        return (
            value
            if isinstance(value, StoredTensor)
            else StoredTensor(_InMemory(value), "", value.dtype, tuple(value.shape))
        )


@dataclass(eq=False)
class _InMemory:
    tensor: torch.Tensor

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        Shard((0,) * self.tensor.ndim, self.tensor.detach()).copy_to(shards)

    def close(self) -> None:
        pass


class TensorInfo(NamedTuple):
    """A whole tensor, however it is spread over the ranks."""

    key: str
    address: Address
    dtype: torch.dtype
    shape: Shape
    stride: Shape | None = None  # None for row-major
    same_as: str | None = None  # the key that holds the values of a tied tensor
    distributed: bool = False  # it was a DTensor, or scattered
    scattered: bool = False  # rank 0, and so the skeleton, may lack it
    sharding: str | None = None  # a DTensor's mesh and placements
    quantized: str | None = None  # the class whose values these are


def shape_of(region: Region) -> Shape:
    return tuple(sum(map(len, runs)) for runs in region)


def cut(region: Region, local: torch.Tensor) -> list[Shard]:
    """The non-empty boxes of a region, as views of the tensor that holds it."""
    if all(len(runs) == 1 for runs in region):
        return [Shard(tuple(runs[0].start for runs in region), local)] if local.numel() else []
    placed = [list(zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False)) for runs in region]
    shards = []
    for box in itertools.product(*placed):
        view = operator.itemgetter(tuple(slice(at, at + len(run)) for run, at in box))
        values = local.then(view) if isinstance(local, LazyTensor) else view(local)
        shards.append(Shard(tuple(run.start for run, _ in box), values))
    return shards


def overlap(first: Box, second: Box) -> Box | None:
    starts = tuple(map(max, first.offset, second.offset))
    ends = map(min, map(operator.add, *first), map(operator.add, *second))
    shape = tuple(map(operator.sub, ends, starts))
    return Box(starts, shape) if all(size > 0 for size in shape) else None


def flat_boxes(shape: Shape, start: int, stop: int) -> list[Box]:
    """A range of the flattened tensor as at most 2 * ndim - 1 boxes, in order."""
    if start >= stop or not shape:
        return [Box((), ())] if start < stop else []
    row_size = math.prod(shape[1:])
    first, last = -(-start // row_size), stop // row_size  # the rows that it holds whole

    def in_row(row: int, start: int, stop: int) -> list[Box]:
        boxes = flat_boxes(shape[1:], start - row * row_size, stop - row * row_size)
        return [Box((row, *box.offset), (1, *box.shape)) for box in boxes]

    if first > last:
        return in_row(last, start, stop)
    rows = [Box((first,) + (0,) * len(shape[1:]), (last - first, *shape[1:]))] if last > first else []
    return in_row(first - 1, start, first * row_size) + rows + in_row(last, last * row_size, stop)


def tiles_exactly(shape: Shape, boxes: Sequence[Box]) -> bool:
    """Whether every element of a tensor of this shape lies in exactly one box, and no box sticks out."""
    if any(len(box.offset) != len(shape) or len(box.shape) != len(shape) or 0 in box.shape for box in boxes):
        return False
    if sum(math.prod(box.shape) for box in boxes) != math.prod(shape):
        return False
    # A box is the signed sum of the orthants at its corners, so boxes add up to the whole exactly when
    # their signed corners do. That takes linear time, where comparing pairs would take quadratic.
    split = [dim for dim, size in enumerate(shape) if any((b.offset[dim], b.shape[dim]) != (0, size) for b in boxes)]
    if len(split) > _MAX_CUT_DIMENSIONS:
        return False
    corners: Counter[Shape] = Counter()
    whole = [(Box((0,) * len(shape), shape), -1)] if boxes else []
    for box, weight in [*whole, *((box, 1) for box in boxes)]:
        for far in itertools.product((0, 1), repeat=len(split)):
            corner = tuple(box.offset[dim] + end * box.shape[dim] for dim, end in zip(split, far, strict=True))
            corners[corner] += -weight if sum(far) % 2 else weight
    return not any(corners.values())
