"""Splits a state into its tensors and a skeleton, which is the pickle of everything else.

All of this runs on the training thread while training waits, so that later changes to the state cannot tear the
checkpoint. A state may hold tens of thousands of tensors, so the work for each is kept small. Nothing here communicates
with other ranks.
"""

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
from lightning_ckpt.formats.skeleton import StatePickler, reduce_lazy, reduce_tensor, reduce_to_key
from lightning_ckpt.shard import Address, LazyTensor, ScatteredTensor, Shard, TensorInfo

# A state's (address, tensor) pairs, by the tensor's id(). The type is Any, since Transformer Engine's Storage classes
# count as tensors here, and do not derive from torch.Tensor.
FoundTensors = dict[int, tuple[Address, Any]]


class HeldTensor(NamedTuple):
    """A tensor of a save in the shards layout.

    Attributes:
        info: Describes the whole tensor.
        shards: The parts that this rank holds, as views of the live memory. A tensor that is tied to an earlier one has
            none.
    """

    info: TensorInfo
    shards: list[Shard]


def find_tensors(state: object) -> FoundTensors:
    """Returns the tensors in a state's dicts, lists and tuples, each with the first address at which it occurs.

    Tensors inside other objects are not found here. They turn up when the state is pickled.
    """
    found: FoundTensors = {}
    with collector_paused():
        _visit(state, (), found, set())
    return found


def _visit(value: object, address: Address, found: FoundTensors, visited: set[int]) -> None:
    """Adds the tensors in a value to `found`. `visited` has the ids of containers seen, which may form loops."""
    if isinstance(value, torch.Tensor | ScatteredTensor):
        found.setdefault(id(value), (address, value))
    elif not isinstance(value, dict | list | tuple):
        if wrappers.adapter_of(value):
            found.setdefault(id(value), (address, value))
    elif id(value) not in visited:
        visited.add(id(value))
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for step, child in children:
            # An address is stored as JSON, so any other kind of key becomes its text.
            child_address = (*address, step if type(step) is str or type(step) is int else str(step))
            # Nearly all children are plain tensors, and a recursive call for each would double the cost.
            if type(child) is torch.Tensor:
                found.setdefault(id(child), (child_address, child))
            else:
                _visit(child, child_address, found, visited)


def unusual(found: FoundTensors) -> list[tuple[Address, Any]]:
    """Returns the (address, tensor) pairs whose type is not exactly `torch.Tensor`."""
    # Usually there are none, and this finds that out without a loop in Python.
    tensors = map(operator.itemgetter(1), found.values())
    if set(map(type, tensors)) <= {torch.Tensor}:
        return []
    return [item for item in found.values() if type(item[1]) is not torch.Tensor]


def distributed_tensors(found: FoundTensors) -> Iterator[tuple[str, torch.Tensor | ScatteredTensor]]:
    """Yields (name, tensor) for each DTensor, ShardedTensor and ScatteredTensor. The name is for error messages."""
    for address, tensor in unusual(found):
        if adapters.is_distributed(tensor):
            yield display_name(key_of(address)), tensor


def whole_tensor(tensor: torch.Tensor | ScatteredTensor, key: str) -> torch.Tensor:
    """Returns the tensor that the file layout stores for this one, or raises if this rank does not hold all of it."""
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
    """Returns a pickler for the file layout, which pickles tensors as `torch.save` does and collects their storages.

    It raises at once if a tensor is sharded over the ranks.
    """
    for key, tensor in distributed_tensors(found):
        whole_tensor(tensor, key)

    def reduce(pickler: StatePickler, tensor: torch.Tensor) -> Any:
        # A tensor that was not found, such as the data inside a Parameter, keeps the name of the one around it.
        if id(tensor) in found:
            address, _ = found[id(tensor)]
            pickler.name = key_of(address)
        if isinstance(tensor, LazyTensor):
            return reduce_lazy(tensor)
        return reduce_tensor(tensor if type(tensor) is torch.Tensor else whole_tensor(tensor, pickler.name))

    return StatePickler(reduce, keeps_storages=False)


class ShardsSplit:
    """Splits one state for the shards layout. As the state is pickled, it gives each tensor a key and keeps its shards.

    Attributes:
        held: The tensors that have been pickled so far, by key.
    """

    def __init__(self, found: FoundTensors) -> None:
        self._found = found
        self._key_by_memory: dict[object, str] = {}  # The first key for each piece of memory, to detect tied tensors.
        self.held: dict[str, HeldTensor] = {}

    def pickler(self) -> StatePickler:
        """Returns a pickler that stores only each tensor's key in the skeleton, and adds the tensor to `held`."""
        return StatePickler(self._reduce, keeps_storages=True)

    def _reduce(self, pickler: StatePickler, tensor: torch.Tensor | ScatteredTensor) -> Any:
        found, held = self._found, self.held
        distributed = adapters.is_distributed(tensor)
        quantized = tensor.kind if isinstance(tensor, LazyTensor) else None
        if (
            isinstance(tensor, torch.Tensor)
            and not (distributed or quantized)
            and not adapters.is_plain(adapters.unwrap(tensor))
        ):
            # Such a tensor, a sparse one for example, pickles itself. The plain tensors inside it come back here.
            return NotImplemented

        address: Address
        if id(tensor) in found:
            address, _ = found[id(tensor)]
        else:  # It lies inside an object that is no dict, list or tuple.
            address = ("unnamed", len(held))
        key = unused_key(key_of(address), held)
        shards = adapters.shards_of(tensor, display_name(key))
        shape = tuple(tensor.shape)

        # Megatron's tensors may coincide on one rank and differ on the next, so they never count as tied. The scattered
        # tensors that `pack` makes, for a wrapper's values or its parts, may.
        may_tie = shards and (not isinstance(tensor, ScatteredTensor) or tensor.quantized or address[0] == WRAPPED)
        same_as = None
        if may_tie:
            first_key = self._key_by_memory.setdefault((shape, distributed, *map(_identity, shards)), key)
            if first_key != key:
                same_as, shards = first_key, []

        info = TensorInfo(key, address, tensor.dtype, shape, same_as=same_as, quantized=quantized)
        if isinstance(tensor, ScatteredTensor):
            info = info._replace(distributed=True, scattered=True, quantized=tensor.quantized)
        elif distributed:
            info = info._replace(distributed=True, sharding=adapters.sharding_of(tensor))
        elif not tensor.is_contiguous():
            info = info._replace(stride=_dense_stride(adapters.unwrap(tensor)))
        held[key] = HeldTensor(info, shards)
        return reduce_to_key(tensor, key)


def key_of(address: Address) -> str:
    """Returns an address joined by dots, such as "state_dict.head.weight"."""
    return ".".join(map(str, address))


def unused_key(wanted: str, held: Mapping[str, object]) -> str:
    """Returns the wanted key, with "#2", "#3" and so on added if `held` has it already or safetensors reserves it.

    Different addresses can give the same key, as in {"a": {"b": x}} and {"a.b": y}, or with the dict keys 1 and "1".
    """
    key = wanted
    count = 1
    while key in held or key in (METADATA, WEIGHTS_PREFIX + METADATA):
        count += 1
        key = f"{wanted}#{count}"
    return key


def _identity(shard: Shard) -> object:
    """Returns a value that is equal for the shards of tied tensors.

    A data pointer is safe to use in it, since the shards in `held` keep their memory from being reused.
    """
    values = shard.values
    if isinstance(values, LazyTensor):
        return shard.box, values.source
    return shard.box, values.device, values.data_ptr(), values.dtype, values.stride(), values.is_conj(), values.is_neg()


def _dense_stride(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the stride to load a tensor with: the same memory order as it has now, without any gaps.

    Kernels round differently in another memory format, so channels-last state must come back as such.
    """
    return torch.empty_like(tensor, device="meta").stride()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turns Python's garbage collector off for the whole process, until the context is left.

    Saving and loading make many short-lived objects, which would set off collections of the whole program's heap.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
