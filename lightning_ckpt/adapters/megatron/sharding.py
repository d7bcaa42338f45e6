"""Megatron's sharded state dicts, to and from boxes of global tensors."""

import copy
import math
import pickle
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import wrappers
from lightning_ckpt.adapters.megatron import is_a
from lightning_ckpt.adapters.objects import decode_object, encode_object
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import Box, ScatteredTensor, Shape, Shard, StoredTensor, flat_boxes

CODES = "/codes_"  # after a quantized weight's key, for the parts of each rank's tensor


class Part(NamedTuple):
    """A box of a global tensor, whose values are a run of a flattened local tensor."""

    key: str
    shape: Shape
    box: Box
    start: int = 0  # in the local tensor
    padded: bool = False  # a vocabulary, whose length depends on the layout
    stacked: int = 0  # how many leading axes count layers or experts

    def unstacked(self) -> "Part":
        """Its layer or expert as a tensor of its own."""
        count, (offset, shape) = self.stacked, self.box
        key = self.key + "".join(f"/{index}" for index in offset[:count])
        return Part(key, self.shape[count:], Box(offset[count:], shape[count:]), self.start, self.padded)

    def shards(self, values: torch.Tensor, start: int) -> list[Shard]:
        """Views of `values`, which are the local tensor's from `start` on, as boxes of the global tensor."""
        first = max(start, self.start)
        last = min(start + values.numel(), self.start + math.prod(self.box.shape))
        shards, position = [], first - start
        for offset, shape in flat_boxes(self.box.shape, first - self.start, last - self.start):
            view = values[position : position + math.prod(shape)].view(shape)
            shards.append(Shard(tuple(map(sum, zip(self.box.offset, offset, strict=True))), view))
            position += view.numel()
        return shards

    def check(self, stored: StoredTensor) -> None:
        if stored.shape != self.shape and not (self.padded and len(stored.shape) == len(self.shape)):
            raise CheckpointError(f"{self.key!r} has the shape {stored.shape} there, but {self.shape} here")


def is_kind(value: object, name: str) -> bool:
    return is_a(value, "dist_checkpointing.mapping", name)


def is_weight(key: str) -> bool:
    """Not a layer's opaque state, nor a part of one rank's quantized tensor."""
    return "_extra_state/" not in key and CODES not in key


def leaves(tree: object, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict | list):
        for step, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(child, f"{path}.{step}" if path else str(step))
    else:
        yield path, tree


def part_of(tensor: Any, prefix: str, start: int = 0) -> Part:
    """Of a ShardedTensor. Megatron stacks layers and experts along axes that the local tensor lacks."""
    box = Box(_ints(tensor.global_offset), (1,) * tensor.prepend_axis_num + _ints(tensor.local_shape))
    shape = _ints(tensor.global_shape)
    return Part(prefix + tensor.key, shape, box, start, tensor.allow_shape_mismatch, tensor.prepend_axis_num)


def whole(key: str, tensor: torch.Tensor) -> Part:
    return Part(key, tuple(tensor.shape), Box((0,) * tensor.ndim, tuple(tensor.shape)))


def add(state: dict[str, ScatteredTensor], part: Part, dtype: torch.dtype, shards: list[Shard]) -> None:
    tensor = state.setdefault(part.key, ScatteredTensor(dtype, part.shape, []))
    if (tensor.dtype, tensor.shape) != (dtype, part.shape):
        raise CheckpointError(
            f"Megatron's shards of {part.key!r} disagree: {tensor.dtype} {tensor.shape} and {dtype} {part.shape}. "
            "Layers that differ need keys of their own; set the config's hetereogenous_dist_checkpoint."
        )
    tensor.shards.extend(shards)


def collect(tree: object, prefix: str, state: dict[str, ScatteredTensor]) -> None:
    """Add a sharded state dict's values to `state`. Every replica offers its boxes, so that all share the writing."""
    for path, leaf in leaves(tree):
        if (wrapper := _wrapper_in(leaf)) is not None:
            _collect_wrapper(leaf, wrapper, prefix, path, state)
        elif is_kind(leaf, "ShardedTensorFactory"):
            collect(leaf.build(), prefix, state)
        elif is_kind(leaf, "ShardedTensor"):
            part = part_of(leaf, prefix)
            values = adapters.plain_values(leaf.data, part.key)
            add(state, part, values.dtype, _shards(leaf, part, values))
        elif is_kind(leaf, "ShardedObject"):
            if not any(_replica(leaf)):  # replicas of an object need not be of one length
                state[prefix + leaf.unique_key] = encode_object(leaf.data)
        elif isinstance(leaf, torch.Tensor):
            shards = adapters.shards_of(leaf, prefix + path)
            add(state, whole(prefix + path, leaf), leaf.dtype, shards)
        elif not is_kind(leaf, "LocalNonpersistentObject"):
            state[prefix + path] = encode_object(leaf)


def _wrapper_in(leaf: Any) -> Any:
    is_sharded = is_kind(leaf, "ShardedTensor") or is_kind(leaf, "ShardedTensorFactory")
    tensor = wrappers.local_of(leaf.data if is_sharded else leaf)
    return tensor if wrappers.adapter_of(tensor) else None


def with_data(leaf: Any, values: torch.Tensor) -> Any:
    """The leaf with other data. A factory would cut a quantized tensor by rounding it to bf16."""
    if isinstance(leaf, torch.Tensor):
        return values
    leaf = copy.copy(leaf)
    leaf.data, leaf.dtype = values, values.dtype
    return leaf


def _built(leaf: Any, prefix: str, path: str, values: torch.Tensor) -> list[tuple[Part, torch.Tensor]]:
    leaf = with_data(leaf, values)
    if isinstance(leaf, torch.Tensor):
        return [(whole(prefix + path, leaf), leaf)]
    tensors = [tensor for _, tensor in leaves(leaf.build())] if is_kind(leaf, "ShardedTensorFactory") else [leaf]
    return [(part, tensor.data.reshape(part.box.shape)) for tensor in tensors for part in [part_of(tensor, prefix)]]


def _codes_key(parts: list[Part]) -> str:
    return f"{parts[0].key}{CODES}{zlib.crc32(repr([(p.key, p.shape, tuple(p.box)) for p in parts]).encode()):08x}/"


def _collect_wrapper(leaf: Any, wrapper: Any, prefix: str, path: str, state: dict[str, ScatteredTensor]) -> None:
    parts = [part for part, _ in _built(leaf, prefix, path, torch.empty(wrapper.shape, device="meta"))]
    for name, tensor in wrappers.take_apart(wrapper).items():
        state[_codes_key(parts) + name] = adapters.scattered(tensor, parts[0].key)
    for nth, part in enumerate(parts if wrappers.is_quantized(wrapper) else ()):
        values = wrappers.lazy_values(wrapper).then(lambda own, nth=nth: _built(leaf, prefix, path, own)[nth][1])  # type: ignore[misc]
        add(state, part, torch.float32, [Shard(part.box.offset, values)])


def is_first_model_replica(leaf: Any) -> bool:
    """Whether it is the first copy among tensor- and pipeline-parallel ranks. The last id counts data-parallel ones."""
    return not any(_replica(leaf)[:-1])


class ShardedStateReader:
    """Reads what a sharded state dict describes into new tensors. What the checkpoint lacks keeps its live value."""

    def __init__(self, saved: Mapping[str, StoredTensor], weights_only: bool | None) -> None:
        self._saved, self._weights_only = saved, weights_only
        self._codes: dict[str, list[str]] = {}
        self.used: set[str] = set()
        self.missing: set[str] = set()

    def rebuild(self, tree: Any, prefix: str, path: str = "") -> Any:
        dot = f"{path}." if path else ""
        if isinstance(tree, dict):
            return {step: self.rebuild(child, prefix, f"{dot}{step}") for step, child in tree.items()}
        if isinstance(tree, list):
            return [self.rebuild(child, prefix, f"{dot}{step}") for step, child in enumerate(tree)]
        if (wrapper := _wrapper_in(tree)) is not None:
            return self._wrapper(tree, wrapper, prefix, path)
        if is_kind(tree, "ShardedTensorFactory"):
            return tree.merge_fn(self.rebuild(tree.build(), prefix))
        if is_kind(tree, "LocalNonpersistentObject"):
            return tree.unwrap()
        if is_kind(tree, "ShardedTensor"):
            return self._tensor(part_of(tree, prefix), tree.data, tree)
        if isinstance(tree, torch.Tensor):
            return self._tensor(whole(prefix + path, tree), tree, None)
        key, live = (tree.unique_key, tree.data) if is_kind(tree, "ShardedObject") else (path, tree)
        if live is None and prefix + key not in self._saved:  # the empty _extra_state of a layer without any
            return None
        stored = self._find(prefix + key)
        return live if stored is None else decode_object(stored, self._weights_only)

    def _wrapper(self, leaf: Any, live: Any, prefix: str, path: str) -> Any:
        """From its own codes on the layout that saved them, and else from the values."""
        stand_in = torch.empty(live.shape, device="meta")
        parts = [part for part, _ in _built(leaf, prefix, path, stand_in)]
        key = _codes_key(parts)
        self._codes = self._codes or _by_owner(self._saved)
        if key in self._codes:
            self.used.update(part.key for part in parts)
            with suppress(pickle.UnpicklingError):
                own = {name: self._saved[key + name].whole() for name in self._codes[key]}
                return wrappers.put_together(own, self._weights_only)
        if not all(self._find(part.key) for part in parts):
            return live
        return self.rebuild(with_data(leaf, stand_in), prefix, path)

    def unused(self) -> list[str]:
        return [key for key in self._saved.keys() - self.used if is_weight(key)]

    def _find(self, key: str) -> StoredTensor | None:
        (self.used if key in self._saved else self.missing).add(key)
        return self._saved.get(key)

    def _tensor(self, part: Part, live: torch.Tensor, leaf: Any) -> torch.Tensor:
        stored = self._find(part.key)
        if stored is None:
            return live
        part.check(stored)
        values = (torch.zeros if part.padded else torch.empty)(live.shape, dtype=stored.dtype, device="cpu")
        stored.read(_shards(leaf, part, values))
        return values


def _by_owner(saved: Mapping[str, StoredTensor]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for owner, slash, name in (key.rpartition("/") for key in saved if CODES in key):
        names.setdefault(owner + slash, []).append(name)
    return names


def _shards(leaf: Any, part: Part, values: torch.Tensor) -> list[Shard]:
    flat_range = getattr(leaf, "flattened_range", None)  # releases before 0.16 use it for distributed optimizers
    if flat_range is not None:
        return part.shards(values, flat_range.start)
    return [Shard(part.box.offset, values.view(part.box.shape))] if values.numel() else []


def _replica(leaf: Any) -> tuple[int, ...]:
    return (leaf.replica_id,) if isinstance(leaf.replica_id, int) else tuple(leaf.replica_id)


def _ints(values: Any) -> Shape:
    return tuple(map(int, values))
