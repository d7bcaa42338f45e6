"""Split a state into a skeleton, pickled at once so that later changes cannot tear it, and tensors."""

import gc
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import wrappers
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import WEIGHTS_PREFIX, WRAPPED, display_name
from lightning_ckpt.formats.safetensors_layout import METADATA
from lightning_ckpt.formats.skeleton import PROTOCOL, StatePickler, reduce_lazy, reduce_to_key
from lightning_ckpt.shard import Address, LazyTensor, ScatteredTensor, Shard, TensorInfo

FoundTensors = dict[int, tuple[Address, Any]]  # by id(). Transformer Engine's Storage classes are not tensors


class HeldTensor(NamedTuple):
    info: TensorInfo
    shards: list[Shard]


def find_tensors(state: object) -> FoundTensors:
    """The tensors in the state's dicts, lists and tuples. Pickling finds those that hide in other objects."""
    found: FoundTensors = {}
    with collector_paused():
        _visit(state, (), found, set())
    return found


def _visit(value: object, address: Address, found: FoundTensors, visited: set[int]) -> None:
    if isinstance(value, torch.Tensor | ScatteredTensor):
        found.setdefault(id(value), (address, value))
    elif not isinstance(value, dict | list | tuple):
        if wrappers.adapter_of(value):
            found.setdefault(id(value), (address, value))
    elif id(value) not in visited:
        visited.add(id(value))
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            way = (*address, step if type(step) is str or type(step) is int else str(step))
            if type(child) is torch.Tensor:  # nearly all are, and a call costs as much as the rest
                found.setdefault(id(child), (way, child))
            else:
                _visit(child, way, found, visited)


def unusual(found: FoundTensors) -> list[tuple[Address, Any]]:
    """All but the plain tensors."""
    if set(map(type, map(operator.itemgetter(1), found.values()))) <= {torch.Tensor}:
        return []
    return [item for item in found.values() if type(item[1]) is not torch.Tensor]


def distributed_tensors(found: FoundTensors) -> Iterator[tuple[str, torch.Tensor | ScatteredTensor]]:
    for address, tensor in unusual(found):
        if adapters.is_distributed(tensor):
            yield display_name(key_of(address)), tensor


def whole_tensor(tensor: torch.Tensor | ScatteredTensor, key: str) -> torch.Tensor:
    """What the file layout stores for a tensor."""
    if isinstance(tensor, ScatteredTensor):
        raise CheckpointError(f"{display_name(key)!r} is sharded over the ranks. Use layout='shards'.")
    if not adapters.is_distributed(tensor):
        return adapters.unwrap(tensor)
    shards = adapters.shards_of(tensor, display_name(key))
    if len(shards) != 1 or shards[0].values.shape != tensor.shape:
        raise CheckpointError(
            f"{display_name(key)!r} is sharded over the ranks, and the file layout needs whole tensors. "
            "Use layout='shards', or let ModelParallelStrategy gather them with save_distributed_checkpoint=False."
        )
    return shards[0].values


def file_pickler(found: FoundTensors) -> StatePickler:
    for key, tensor in distributed_tensors(found):
        whole_tensor(tensor, key)

    def reduce(pickler: StatePickler, tensor: torch.Tensor) -> Any:
        pickler.name = key_of(found[id(tensor)][0]) if id(tensor) in found else pickler.name
        if isinstance(tensor, LazyTensor):
            return reduce_lazy(tensor)
        return whole_tensor(tensor, pickler.name).__reduce_ex__(PROTOCOL)

    return StatePickler(reduce, keeps_storages=False)


class ShardsSplit:
    """Gives each tensor a key as the state is pickled, and keeps its shards."""

    def __init__(self, found: FoundTensors) -> None:
        self._found = found
        self._first_key: dict[object, str] = {}
        self.held: dict[str, HeldTensor] = {}

    def pickler(self) -> StatePickler:
        return StatePickler(self._reduce, keeps_storages=True)

    def _reduce(self, pickler: StatePickler, tensor: torch.Tensor | ScatteredTensor) -> Any:
        found, held, first_key = self._found, self.held, self._first_key
        distributed = adapters.is_distributed(tensor)
        quantized = tensor.kind if isinstance(tensor, LazyTensor) else None
        if (
            isinstance(tensor, torch.Tensor)
            and not (distributed or quantized)
            and not adapters.is_plain(adapters.unwrap(tensor))
        ):
            return NotImplemented  # it pickles itself, and the plain tensors inside it come back here
        address = found[id(tensor)][0] if id(tensor) in found else ("unnamed", len(held))
        key = unused_key(key_of(address), held)
        shards = adapters.shards_of(tensor, display_name(key))
        shape = tuple(tensor.shape)
        # Megatron's tensors may coincide on one rank and differ on the next.
        may_tie = shards and (not isinstance(tensor, ScatteredTensor) or tensor.quantized or address[0] == WRAPPED)
        owner = first_key.setdefault((shape, distributed, *map(_identity, shards)), key) if may_tie else key
        info = TensorInfo(
            key, address, tensor.dtype, shape, same_as=None if owner == key else owner, quantized=quantized
        )
        if isinstance(tensor, ScatteredTensor):
            info = info._replace(distributed=True, scattered=True, quantized=tensor.quantized)
        elif distributed:
            info = info._replace(distributed=True, sharding=adapters.sharding_of(tensor))
        elif not tensor.is_contiguous():
            info = info._replace(stride=_dense_stride(adapters.unwrap(tensor)))
        held[key] = HeldTensor(info, shards if owner == key else [])
        return reduce_to_key(tensor, key)


def key_of(address: Address) -> str:
    return ".".join(map(str, address))


def unused_key(wanted: str, held: Mapping[str, object]) -> str:
    """{"a": {"b": x}} and {"a.b": y}, or the keys 1 and "1", would otherwise share a key."""
    key, count = wanted, 1
    while key in held or key in (METADATA, WEIGHTS_PREFIX + METADATA):
        count += 1
        key = f"{wanted}#{count}"
    return key


def _identity(shard: Shard) -> object:
    """Equal for tied tensors. The shards in `held` keep their memory alive, so an address is never reused."""
    values = shard.values
    if isinstance(values, LazyTensor):
        return shard.box, values.source
    return shard.box, values.device, values.data_ptr(), values.dtype, values.stride(), values.is_conj(), values.is_neg()


def _dense_stride(tensor: torch.Tensor) -> tuple[int, ...]:
    """Kernels round differently in another memory format, so channels-last state must come back as such."""
    return torch.empty_like(tensor, device="meta").stride()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Splitting makes many short-lived objects, which would set off collections of the whole program's heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
