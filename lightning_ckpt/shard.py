"""The types that every layer uses to describe a tensor and the parts of it that a rank holds.

A *global* tensor is the whole tensor, however it is spread over the ranks. A *box* is a rectangular part of one, and a
*shard* is a box together with its values. Everything here is rank-local and runs in the caller's thread.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

Shape = tuple[int, ...]
# For each dimension, the runs of global indices that a rank holds, in the order in which its local tensor has them.
Region = list[list[range]]
# The dict keys and list positions that lead from a state's root to a tensor.
Address = tuple[str | int, ...]

# Each dimension that is cut doubles the work of `tiles_exactly`. No real sharding comes near this limit.
_MAX_CUT_DIMENSIONS = 12


class Box(NamedTuple):
    """A rectangular part of a global tensor, given by the index of its first element and by its shape."""

    offset: Shape
    shape: Shape


class Shard(NamedTuple):
    """The values of one box of a global tensor.

    Attributes:
        offset: The index of the box's first element in the global tensor.
        values: A plain view of the memory that holds the box. A save reads from it, and a load writes into it.
    """

    offset: Shape
    values: torch.Tensor

    @property
    def box(self) -> Box:
        """The part of the global tensor that this shard covers."""
        return Box(self.offset, tuple(self.values.shape))

    def within(self, box: Box) -> torch.Tensor:
        """Returns a view of the values of `box`, which is in global indices and must lie inside this shard."""
        starts = [box_start - shard_start for box_start, shard_start in zip(box.offset, self.offset, strict=True)]
        return self.values[tuple(slice(start, start + size) for start, size in zip(starts, box.shape, strict=True))]

    def copy_to(self, shards: Sequence["Shard"]) -> int:
        """Copies this shard's values into `shards` wherever they overlap, and returns how many elements it copied."""
        copied = 0
        for target in shards:
            common = overlap(target.box, self.box)
            if common is not None:
                copied += target.within(common).copy_(self.within(common)).numel()
        return copied


@dataclass(eq=False)
class ScatteredTensor:
    """A global tensor in a state that is being saved, given by the shards that this rank holds.

    Unlike a DTensor, it need not be in every rank's state. A pipeline stage, for instance, has only its own layers.

    Attributes:
        dtype: The dtype of the values.
        shape: The global shape.
        shards: This rank's shards, if it has any.
        quantized: If these are dequantized values, the name of the quantized tensor's class.
    """

    dtype: torch.dtype
    shape: Shape
    shards: list[Shard]
    quantized: str | None = None


class LazyTensor(torch.Tensor):
    """A meta tensor that stands for the float32 values of a quantized tensor.

    It takes no memory, so a save can be planned with it. Only the rank that writes the values computes them.

    Attributes:
        compute: Returns the values, from what the quantized tensor holds at the time of the call.
        source: Identifies the quantized tensor's memory, so it is equal for tied weights.
        kind: The name of the quantized tensor's class.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    compute: Callable[[], torch.Tensor]
    source: object
    kind: str

    @staticmethod
    def of(shape: Shape, compute: Callable[[], torch.Tensor], source: object, kind: str) -> "LazyTensor":
        """Builds a lazy tensor with this shape and these attributes."""
        lazy = torch.empty(shape, dtype=torch.float32, device="meta").as_subclass(LazyTensor)
        lazy.compute, lazy.source, lazy.kind = compute, source, kind
        return lazy

    def then(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "LazyTensor":
        """Returns a lazy tensor for `change(values)`. To learn the new shape, it tries `change` on a meta tensor."""
        shape = tuple(change(self.as_subclass(torch.Tensor)).shape)
        return LazyTensor.of(shape, compute=lambda: change(self.compute()), source=self.source, kind=self.kind)


def computed(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the values of a `LazyTensor`, which each call computes anew. Any other tensor is returned as it is."""
    return tensor.compute() if type(tensor) is LazyTensor else tensor


class Source(Protocol):
    """What a `StoredTensor` reads its values from, such as an open checkpoint.

    A source may also have a `start_reading` method, which takes the same arguments as `read` but does not wait. The
    next `read` then waits for all reads that have been started.
    """

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills the shards in place from the global tensor that is stored under `key`."""

    def close(self) -> None:
        """Releases its files and threads. A later `read` opens them again."""


@dataclass(eq=False)
class StoredTensor:
    """A global tensor in a loaded state, whose values have not been read yet.

    The attributes from `stride` on are set only for callers that describe the tensor or write it out again.

    Attributes:
        source: What the values are read from.
        key: The name under which the source has them.
        dtype: The dtype of the stored values.
        shape: The global shape.
        stride: The strides that the saved tensor had, or None for row-major.
        requires_grad: Whether the saved tensor required gradients.
        is_parameter: Whether the saved tensor was an `nn.Parameter`.
        quantized: If these are dequantized values, the name of the quantized tensor's class.
    """

    source: Source
    key: str
    dtype: torch.dtype
    shape: Shape
    stride: Shape | None = None
    requires_grad: bool = False
    is_parameter: bool = False
    quantized: str | None = None

    @property
    def nbytes(self) -> int:
        """The size of the global tensor in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def identity(self) -> object:
        """A hashable value that is equal for tied tensors."""
        return self.source, self.key

    def read(self, shards: Sequence[Shard]) -> None:
        """Fills the shards in place. Any part of them that lies outside the stored tensor is left as it is."""
        self.source.read(self.key, shards)

    def whole(self, stride: Shape | None = None) -> torch.Tensor:
        """Reads the global tensor into new CPU memory, which is row-major unless `stride` is given."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if stride is not None:
            tensor = tensor.as_strided(self.shape, stride)
        self.read([Shard((0,) * tensor.ndim, tensor)] if tensor.numel() else [])
        return tensor

    @staticmethod
    def of(value: "StoredTensor | torch.Tensor") -> "StoredTensor":
        """Wraps a tensor in memory, so that it is read like one on disk. A `StoredTensor` is returned as it is."""
        if isinstance(value, StoredTensor):
            return value
        return StoredTensor(source=_InMemorySource(value), key="", dtype=value.dtype, shape=tuple(value.shape))


class OverlappingReads:
    """Reads many stored tensors concurrently where their source allows it, and one after another elsewhere."""

    def __init__(self) -> None:
        self._last_started: dict[Source, StoredTensor] = {}

    def start(self, stored: StoredTensor, shards: Sequence[Shard]) -> None:
        """Starts what `stored.read` does. The shards are filled and checked only once `finish` has returned."""
        if (start_reading := getattr(stored.source, "start_reading", None)) is None:
            stored.read(shards)
        else:
            start_reading(stored.key, shards)
            self._last_started[stored.source] = stored

    def finish(self) -> None:
        """Waits for all reads, and raises if any has met damage."""
        while self._last_started:
            self._last_started.popitem()[1].read([])


@dataclass(eq=False)
class _InMemorySource:
    """A `Source` that holds one tensor, and serves it under any key."""

    tensor: torch.Tensor

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        Shard((0,) * self.tensor.ndim, self.tensor.detach()).copy_to(shards)

    def close(self) -> None:
        pass


class TensorInfo(NamedTuple):
    """The description of a global tensor, as a checkpoint's index records it.

    Attributes:
        key: Its unique name in the checkpoint, made from its address.
        address: Where it lies in the state.
        dtype: The dtype of the stored values.
        shape: The global shape.
        stride: The strides to load it with, or None for row-major.
        same_as: For a tied tensor, the key under which its values are stored.
        distributed: Whether it was spread over the ranks: a DTensor, a ShardedTensor or a `ScatteredTensor`.
        scattered: Whether it was a `ScatteredTensor`. Then rank 0's state, and so the skeleton, may lack it.
        sharding: A DTensor's mesh and placements, as JSON.
        quantized: If these are dequantized values, the name of the quantized tensor's class.
    """

    key: str
    address: Address
    dtype: torch.dtype
    shape: Shape
    stride: Shape | None = None
    same_as: str | None = None
    distributed: bool = False
    scattered: bool = False
    sharding: str | None = None
    quantized: str | None = None


def shape_of(region: Region) -> Shape:
    """Returns the shape of the local tensor that holds a region."""
    return tuple(sum(map(len, runs)) for runs in region)


def cut(region: Region, local: torch.Tensor) -> list[Shard]:
    """Cuts the local tensor that holds a region into views, one for each non-empty box of the region."""
    if all(len(runs) == 1 for runs in region):
        return [Shard(tuple(runs[0].start for runs in region), local)] if local.numel() else []
    # The local tensor holds a dimension's runs back to back, so each starts where the one before it ends.
    runs_with_local_starts = [
        list(zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False)) for runs in region
    ]
    shards = []
    for box_runs in itertools.product(*runs_with_local_starts):
        take_box = operator.itemgetter(tuple(slice(start, start + len(run)) for run, start in box_runs))
        values = local.then(take_box) if isinstance(local, LazyTensor) else take_box(local)
        shards.append(Shard(tuple(run.start for run, _ in box_runs), values))
    return shards


def overlap(first: Box, second: Box) -> Box | None:
    """Returns the intersection of two boxes, or None if they have no element in common."""
    starts = tuple(map(max, first.offset, second.offset))
    first_ends = map(operator.add, first.offset, first.shape)
    second_ends = map(operator.add, second.offset, second.shape)
    shape = tuple(map(operator.sub, map(min, first_ends, second_ends), starts))
    return Box(starts, shape) if all(size > 0 for size in shape) else None


def flat_boxes(shape: Shape, start: int, stop: int) -> list[Box]:
    """Returns the boxes that make up `tensor.flatten()[start:stop]` for a tensor of this shape, in that order.

    The range is the end of one row, some whole rows, and the beginning of another. The two partial rows are split in
    the same way, which gives at most `2 * ndim - 1` boxes.
    """
    if start >= stop:
        return []
    if not shape:
        return [Box((), ())]
    row_size = math.prod(shape[1:])
    # The rows in `range(first_row, end_row)` are covered in full, so the start is rounded up and the stop down.
    first_row, end_row = -(-start // row_size), stop // row_size

    def in_row(row: int, start: int, stop: int) -> list[Box]:
        boxes = flat_boxes(shape[1:], start - row * row_size, stop - row * row_size)
        return [Box((row, *box.offset), (1, *box.shape)) for box in boxes]

    if first_row > end_row:  # The range lies inside one row.
        return in_row(end_row, start, stop)
    boxes = in_row(first_row - 1, start, first_row * row_size)
    if end_row > first_row:
        boxes.append(Box((first_row,) + (0,) * len(shape[1:]), (end_row - first_row, *shape[1:])))
    return boxes + in_row(end_row, end_row * row_size, stop)


def tiles_exactly(shape: Shape, boxes: Sequence[Box]) -> bool:
    """Returns whether every element of a tensor of this shape lies in exactly one box, and no box sticks out."""
    if any(len(box.offset) != len(shape) or len(box.shape) != len(shape) or 0 in box.shape for box in boxes):
        return False
    if sum(math.prod(box.shape) for box in boxes) != math.prod(shape):
        return False
    cut_dims = [
        dim for dim, size in enumerate(shape) if any((box.offset[dim], box.shape[dim]) != (0, size) for box in boxes)
    ]
    if len(cut_dims) > _MAX_CUT_DIMENSIONS:
        return False
    # By inclusion and exclusion, a box is determined by its corners, counted with alternating signs. So the boxes
    # tile the tensor exactly when their signed corners cancel those of the whole tensor. Checking that takes linear
    # time, where comparing pairs of boxes would take quadratic time.
    weighted_boxes = [(box, 1) for box in boxes]
    if boxes:
        weighted_boxes.append((Box((0,) * len(shape), shape), -1))
    corners: Counter[Shape] = Counter()
    for box, weight in weighted_boxes:
        for sides in itertools.product((0, 1), repeat=len(cut_dims)):
            corner = tuple(box.offset[dim] + side * box.shape[dim] for dim, side in zip(cut_dims, sides, strict=True))
            corners[corner] += -weight if sum(sides) % 2 else weight
    return not any(corners.values())
