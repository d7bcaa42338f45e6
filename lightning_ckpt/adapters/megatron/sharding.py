"""Converts Megatron's sharded state dicts to boxes of global tensors.

A sharded state dict is a tree of dicts and lists. Its *leaves* are mostly of these classes of Megatron's:

- A `ShardedTensor` is a local tensor, with its place in a global one.
- A `ShardedTensorFactory` is a local tensor that `build` cuts into several `ShardedTensor`s, and `merge_fn` joins
  again.
- A `ShardedObject` is any picklable value, such as a layer's `_extra_state`.
- A `LocalNonpersistentObject` is not saved, and keeps its live value in a load.

docs/format.md lists the keys under which they are stored. Everything here is rank-local and runs in the caller's
thread.
"""

import copy
import functools
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import wrappers
from lightning_ckpt.adapters.megatron import is_a
from lightning_ckpt.adapters.objects import encode_object
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import Box, ScatteredTensor, Shape, Shard, StoredTensor, flat_boxes

# The codes and scales of each rank's quantized tensor are stored under the weight's key, followed by this.
CODES = "/codes_"


class Part(NamedTuple):
    """A box of a global tensor, whose values are one contiguous range of a flattened local tensor.

    Attributes:
        key: The global tensor's key in the checkpoint.
        shape: The global tensor's shape.
        box: Where the values lie in the global tensor.
        start: Where they begin in the flattened local tensor.
        padded: Whether the global shape depends on the parallel layout, as that of a padded vocabulary does.
        stacked: How many leading axes of the global tensor count layers or experts.
    """

    key: str
    shape: Shape
    box: Box
    start: int = 0
    padded: bool = False
    stacked: int = 0

    def unstacked(self) -> "Part":
        """Returns this part as a box of a global tensor that holds only its layer or expert, keyed like `<key>/3`."""
        axes = self.stacked
        return Part(
            key=self.key + "".join(f"/{index}" for index in self.box.offset[:axes]),
            shape=self.shape[axes:],
            box=Box(self.box.offset[axes:], self.box.shape[axes:]),
            start=self.start,
            padded=self.padded,
        )

    def shards(self, values: torch.Tensor, start: int) -> list[Shard]:
        """Returns views of those `values` that belong to this part, as shards of the global tensor.

        Args:
            values: A range of the flattened local tensor, or of optimizer state that corresponds to it.
            start: Where that range begins in the flattened local tensor.
        """
        common_start = max(start, self.start)
        common_stop = min(start + values.numel(), self.start + math.prod(self.box.shape))
        shards, position = [], common_start - start
        for offset_in_box, shape in flat_boxes(self.box.shape, common_start - self.start, common_stop - self.start):
            view = values[position : position + math.prod(shape)].view(shape)
            global_offset = tuple(map(sum, zip(self.box.offset, offset_in_box, strict=True)))
            shards.append(Shard(global_offset, view))
            position += view.numel()
        return shards

    def check(self, stored: StoredTensor) -> None:
        """Raises a `CheckpointError` if the stored tensor has another global shape, unless padding explains that."""
        if stored.shape != self.shape and not (self.padded and len(stored.shape) == len(self.shape)):
            raise CheckpointError(f"{self.key!r} has the shape {stored.shape} there, but {self.shape} here")


def is_kind(value: object, name: str) -> bool:
    """Returns whether a leaf is an instance of Megatron's class of this name, such as "ShardedTensor"."""
    return is_a(value, "dist_checkpointing.mapping", name)


def is_extra_state(key: str) -> bool:
    """Returns whether a stored key is that of a layer's `_extra_state`."""
    return "_extra_state/" in key


def model_prefix(keys: Iterable[str]) -> str:
    """Returns the prefix that a model's keys share before Megatron's names. That is the model's attribute path."""
    prefix = ""
    for steps in zip(*(key.split(".")[:-1] for key in keys), strict=False):
        if len(set(steps)) != 1 or steps[0] in ("embedding", "encoder", "decoder"):
            break
        prefix += f"{steps[0]}."
    return prefix


def is_weight(key: str) -> bool:
    """Returns whether a stored key is a weight's, as opposed to a layer's `_extra_state` or quantized codes."""
    return not is_extra_state(key) and CODES not in key


def leaves(tree: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted path and the value of each leaf in a tree of dicts and lists, whose root is at `path`."""
    if not isinstance(tree, dict | list):
        yield path, tree
        return
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    for name, child in children:
        yield from leaves(child, f"{path}.{name}" if path else str(name))


def part_of(tensor: Any, prefix: str, start: int = 0) -> Part:
    """Returns the part that one of Megatron's `ShardedTensor`s describes.

    Args:
        tensor: The `ShardedTensor`.
        prefix: What to put before its key.
        start: Where its values begin in the flattened local tensor, if a factory has cut it out of a larger one.
    """
    # Megatron stacks layers and experts along leading axes that the local tensor lacks.
    box = Box(_ints(tensor.global_offset), (1,) * tensor.prepend_axis_num + _ints(tensor.local_shape))
    return Part(
        key=prefix + tensor.key,
        shape=_ints(tensor.global_shape),
        box=box,
        start=start,
        padded=tensor.allow_shape_mismatch,
        stacked=tensor.prepend_axis_num,
    )


def whole(key: str, tensor: torch.Tensor) -> Part:
    """Returns the part that covers all of a tensor that is not sharded."""
    shape = tuple(tensor.shape)
    return Part(key=key, shape=shape, box=Box((0,) * tensor.ndim, shape))


def layout_digest(parts: list[Part]) -> str:
    """Returns a digest of where the parts lie, as eight hex digits.

    The digest goes into the keys of data that can be loaded only into the same parts.
    """
    places = [(part.key, part.shape, tuple(part.box)) for part in parts]
    return f"{zlib.crc32(repr(places).encode()):08x}"


def add(state: dict[str, ScatteredTensor], part: Part, dtype: torch.dtype, shards: list[Shard]) -> None:
    """Adds shards to the part's global tensor in `state`, and creates that tensor if it is not there yet.

    Raises:
        CheckpointError: Earlier shards under the same key had another dtype or global shape.
    """
    tensor = state.setdefault(part.key, ScatteredTensor(dtype, part.shape, []))
    if (tensor.dtype, tensor.shape) != (dtype, part.shape):
        raise CheckpointError(
            f"Megatron's shards of {part.key!r} disagree: {tensor.dtype} {tensor.shape} and {dtype} {part.shape}. "
            "Layers that differ need keys of their own; set the config's hetereogenous_dist_checkpoint."
        )
    tensor.shards.extend(shards)


def collect(tree: object, prefix: str, state: dict[str, ScatteredTensor]) -> None:
    """Adds the values of a sharded state dict to `state`, as shards that alias the live tensors.

    Every replica of a tensor offers its shards, so that the planner can share the writing among them.

    Args:
        tree: The sharded state dict, or any subtree or leaf of one.
        prefix: What to put before each key.
        state: The global tensors by key, which this extends.
    """
    for path, leaf in leaves(tree):
        if (wrapper := wrapper_in(leaf)) is not None:
            _collect_wrapper(leaf, wrapper, prefix=prefix, path=path, state=state)
        elif is_kind(leaf, "ShardedTensorFactory"):
            collect(leaf.build(), prefix, state)
        elif is_kind(leaf, "ShardedTensor"):
            part = part_of(leaf, prefix)
            values = adapters.plain_values(leaf.data, part.key)
            add(state, part, values.dtype, shards_of_leaf(leaf, part, values))
        elif is_kind(leaf, "ShardedObject"):
            # Replicas of an object may pickle to different lengths, so only the first one is offered.
            if not any(_replica_id(leaf)):
                state[prefix + leaf.unique_key] = encode_object(leaf.data)
        elif isinstance(leaf, torch.Tensor):
            shards = adapters.shards_of(leaf, prefix + path)
            add(state, whole(prefix + path, leaf), leaf.dtype, shards)
        elif not is_kind(leaf, "LocalNonpersistentObject"):
            state[prefix + path] = encode_object(leaf)


def wrapper_in(leaf: Any) -> Any:
    """Returns the wrapper tensor, such as a quantized weight, that a leaf is or holds. Otherwise returns None."""
    is_sharded = is_kind(leaf, "ShardedTensor") or is_kind(leaf, "ShardedTensorFactory")
    tensor = wrappers.local_of(leaf.data if is_sharded else leaf)
    return tensor if wrappers.adapter_of(tensor) else None


def with_data(leaf: Any, values: torch.Tensor) -> Any:
    """Returns a copy of the leaf that holds `values` in place of its tensor.

    A factory must be given plain values, because cutting a quantized tensor would round it to bf16.
    """
    if isinstance(leaf, torch.Tensor):
        return values
    leaf = copy.copy(leaf)
    leaf.data, leaf.dtype = values, values.dtype
    return leaf


def cut_like_leaf(leaf: Any, prefix: str, path: str, values: torch.Tensor) -> list[tuple[Part, torch.Tensor]]:
    """Cuts `values` as the leaf would cut its own tensor, and returns each part with its values."""
    leaf = with_data(leaf, values)
    if isinstance(leaf, torch.Tensor):
        return [(whole(prefix + path, leaf), leaf)]
    tensors = [tensor for _, tensor in leaves(leaf.build())] if is_kind(leaf, "ShardedTensorFactory") else [leaf]
    pieces = []
    for tensor in tensors:
        part = part_of(tensor, prefix)
        pieces.append((part, tensor.data.reshape(part.box.shape)))
    return pieces


def codes_prefix_of(parts: list[Part]) -> str:
    """Returns what the keys of a wrapper's inner tensors start with. Only a rank with the same parts finds them."""
    return f"{parts[0].key}{CODES}{layout_digest(parts)}/"


def _collect_wrapper(leaf: Any, wrapper: Any, prefix: str, path: str, state: dict[str, ScatteredTensor]) -> None:
    """Adds a wrapper's inner tensors, for an exact resume, and its dequantized values, for any other layout."""
    parts = [part for part, _ in cut_like_leaf(leaf, prefix, path, torch.empty(wrapper.shape, device="meta"))]
    for name, tensor in wrappers.take_apart(wrapper).items():
        state[codes_prefix_of(parts) + name] = adapters.scattered(tensor, parts[0].key)
    if not wrappers.is_quantized(wrapper):
        return

    def values_of_part(index: int, local_values: torch.Tensor) -> torch.Tensor:
        _, part_values = cut_like_leaf(leaf, prefix, path, local_values)[index]
        return part_values

    for index, part in enumerate(parts):
        values = wrappers.lazy_values(wrapper).then(functools.partial(values_of_part, index))
        add(state, part, torch.float32, [Shard(part.box.offset, values)])


def is_first_model_replica(leaf: Any) -> bool:
    """Returns whether this rank holds the first copy of a leaf among the tensor- and pipeline-parallel ranks."""
    # The last number of a replica id counts the data-parallel ranks.
    return not any(_replica_id(leaf)[:-1])


def shards_of_leaf(leaf: Any, part: Part, values: torch.Tensor) -> list[Shard]:
    """Returns views of `values`, which have the shape of the leaf's local tensor, as shards of the global tensor."""
    # Before 0.16, a distributed optimizer's leaves hold only a range of the flattened local tensor.
    flat_range = getattr(leaf, "flattened_range", None)
    if flat_range is not None:
        return part.shards(values, flat_range.start)
    return [Shard(part.box.offset, values.view(part.box.shape))] if values.numel() else []


def _replica_id(leaf: Any) -> tuple[int, ...]:
    return (leaf.replica_id,) if isinstance(leaf.replica_id, int) else tuple(leaf.replica_id)


def _ints(values: Any) -> Shape:
    return tuple(map(int, values))
