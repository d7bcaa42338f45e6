"""Renames, splits and fuses stored tensors by a recipe that is plain data, and reads only what a shard needs.

A recipe is a dict of "nodes" and "outputs". Each node is one of the lists below, and refers only to earlier ones by
their positions. "outputs" gives the node of each tensor that the recipe makes, by its name. Tensors that no node names
pass through unchanged.

    ["weight", name]                        a tensor that is given
    ["view", node, shape, stride, offset]   `as_strided` of a row-major copy of that node
    ["cat", dim, nodes]                     those nodes, concatenated
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_ckpt.formats.limits import checked_shape
from lightning_ckpt.shard import Box, Shape, Shard, StoredTensor, overlap

Recipe = dict[str, Any]


def converted(tensors: Mapping[str, StoredTensor], recipe: Recipe) -> dict[str, StoredTensor]:
    """Returns the tensors that result from applying the recipe, without reading any values.

    A malformed recipe raises a built-in error, such as ValueError or KeyError.
    """
    nodes: list[StoredTensor] = []
    passed_through = dict(tensors)
    for kind, *fields in recipe["nodes"]:
        if kind == "weight":
            nodes.append(tensors[fields[0]])
            passed_through.pop(fields[0], None)
        elif kind == "view":
            nodes.append(_view(nodes[fields[0]], *fields[1:]))
        else:
            nodes.append(_concatenation(fields[0], [nodes[position] for position in fields[1]]))
    return passed_through | {name: nodes[position] for name, position in recipe["outputs"].items()}


def _view(parent: StoredTensor, sizes: Sequence[int], steps: Sequence[int], offset: int) -> StoredTensor:
    shape, stride = checked_shape(sizes), tuple(steps)
    last = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    if min(offset, *stride, 0) < 0 or max(last + 1, math.prod(shape)) > math.prod(parent.shape):
        raise ValueError("a view lies outside its tensor")
    return StoredTensor(_View(parent, shape, stride, offset), "", parent.dtype, shape, quantized=parent.quantized)


def _concatenation(dim: int, parts: list[StoredTensor]) -> StoredTensor:
    first = parts[0]
    if len({(part.dtype, part.shape[:dim], part.shape[dim:][1:]) for part in parts}) > 1:
        raise ValueError("tensors of different dtypes or shapes cannot be fused")
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    return StoredTensor(_Concatenation(dim, parts), "", first.dtype, checked_shape(shape), quantized=first.quantized)


@dataclass(eq=False)
class _View:
    """The `Source` of a strided view of another tensor."""

    parent: StoredTensor
    shape: Shape
    stride: Shape
    offset: int

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills the shards from the parent tensor.

        If a shard's values do not form a box of the parent, as after an interleaving, the whole parent is read.
        """
        in_parent = [self._in_parent(shard) for shard in shards]
        if all(shard is not None for shard in in_parent):
            self.parent.read([shard for shard in in_parent if shard is not None])
        else:
            values = self.parent.whole().as_strided(self.shape, self.stride, self.offset)
            Shard((0,) * values.ndim, values).copy_to(shards)

    def _in_parent(self, shard: Shard) -> Shard | None:
        """Describes the shard's memory as a shard of the parent, or returns None if its values form no box there."""
        shape = self.parent.shape
        dense = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        first = self.offset + sum(index * step for index, step in zip(shard.offset, self.stride, strict=True))
        corner = tuple(first // step % size for step, size in zip(dense, shape, strict=True))
        sizes, steps = [1] * len(shape), [1] * len(shape)
        for size, step, step_in_memory in zip(shard.values.shape, self.stride, shard.values.stride(), strict=True):
            if size > 1:
                dim = next((dim for dim in range(len(shape)) if dense[dim] == step and shape[dim] > 1), None)
                if dim is None or sizes[dim] > 1 or corner[dim] + size > shape[dim]:
                    return None
                sizes[dim], steps[dim] = size, step_in_memory
        return Shard(corner, shard.values.as_strided(sizes, steps))

    def close(self) -> None:
        """Does nothing, since it holds nothing open."""


@dataclass(eq=False)
class _Concatenation:
    """The `Source` of several tensors that follow each other along one dimension."""

    dim: int
    parts: list[StoredTensor]

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills the shards from the parts that overlap them."""
        start = 0
        for part in self.parts:
            box = Box(tuple(start * (dim == self.dim) for dim in range(len(part.shape))), part.shape)
            for shard in shards:
                if common := overlap(shard.box, box):
                    offset = tuple(index - corner for index, corner in zip(common.offset, box.offset, strict=True))
                    part.read([Shard(offset, shard.within(common))])
            start += part.shape[self.dim]

    def close(self) -> None:
        """Does nothing, since it holds nothing open."""
