"""The words that every room shares: boxes, shards, and the tensors that they make up."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

Shape = tuple[int, ...]
Address = tuple[str | int, ...]  # the dict keys and list positions that lead from a state's root to a tensor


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


class TensorInfo(NamedTuple):
    """A whole tensor, however it is spread over the ranks."""

    key: str
    address: Address
    dtype: torch.dtype
    shape: Shape
    stride: Shape | None = None  # None for row-major
    same_as: str | None = None  # the key that holds the values of a tied tensor


def tiles_exactly(shape: Shape, boxes: Sequence[Box]) -> bool:
    """Whether every element of a tensor of this shape lies in exactly one box, and no box sticks out."""
    if any(len(box.offset) != len(shape) or len(box.shape) != len(shape) or 0 in box.shape for box in boxes):
        return False
    if sum(math.prod(box.shape) for box in boxes) != math.prod(shape):
        return False
    # A box is the signed sum of the orthants at its corners, so boxes add up to the whole exactly when
    # their signed corners do. That takes linear time, where comparing pairs would take quadratic.
    cut = [dim for dim, size in enumerate(shape) if any((b.offset[dim], b.shape[dim]) != (0, size) for b in boxes)]
    corners: Counter[Shape] = Counter()
    whole = [(Box((0,) * len(shape), shape), -1)] if boxes else []
    for box, weight in [*whole, *((box, 1) for box in boxes)]:
        for far in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(box.offset[dim] + end * box.shape[dim] for dim, end in zip(cut, far, strict=True))
            corners[corner] += -weight if sum(far) % 2 else weight
    return not any(corners.values())
