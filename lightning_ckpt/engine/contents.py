"""A checkpoint of either layout as a tree whose tensors are still on disk. It needs none of the classes in it."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from lightning_ckpt.adapters import torchao
from lightning_ckpt.engine.loader import add_at
from lightning_ckpt.engine.opening import checked_zip, is_directory, shard_directory
from lightning_ckpt.engine.split import key_of, unused_key
from lightning_ckpt.engine.wrapped import Unpacker, kind_of, replaced
from lightning_ckpt.errors import CheckpointError, damaged
from lightning_ckpt.formats import inert, parsing
from lightning_ckpt.formats.blocks import BlockReader, Progress
from lightning_ckpt.formats.keys import RANKS, WRAPPED
from lightning_ckpt.formats.sharded.directory import ShardDirectory
from lightning_ckpt.formats.skeleton import stored_tensor
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.torch_zip.inert_archive import read_archive
from lightning_ckpt.shard import Address, Shard, StoredTensor
from lightning_ckpt.storage import StoragePath
from lightning_ckpt.storage.memory import Reader

_STORED_TENSOR = f"{stored_tensor.__module__}.{stored_tensor.__name__}"


@dataclass
class Item:
    key: str
    address: Address
    tensor: StoredTensor
    same_as: str | None  # the key of the tensor that it is tied to
    part_of: str | None  # the class of the wrapper whose codes or scales these are, where its values cannot be had


@dataclass
class Contents:
    path: StoragePath
    layout: str
    state: Any
    world_size: int | None
    written_by_us: bool
    rank_records: Callable[[], list[Any]]
    scattered: frozenset[str] = frozenset()  # the keys of Megatron's weights
    opaque: frozenset[str] = frozenset()  # the classes in our table of wrappers whose values cannot be had
    has_checksums: bool = True

    def get(self, key: str, default: object = None) -> Any:
        return self.state.get(key, default) if isinstance(self.state, dict) else default

    def optimizers(self) -> dict[Address, dict[str, Any]]:
        """A Trainer's, or those among the values of a Fabric's state."""
        roots = self.state.items() if isinstance(self.state, dict) else ()
        found: dict[Address, Any] = {(key,): value for key, value in roots}
        found |= {("optimizer_states", n): own for n, own in inert.children(self.get("optimizer_states"))}
        return {at: own for at, own in found.items() if _is_optimizer(own)}

    def items(self) -> dict[str, Item]:
        found: dict[str, Item] = {}
        owners: dict[object, str] = {}
        for address, tensor, part_of in _walk(self.state, (), None, set()):
            key = unused_key(key_of(address), found)
            owner = owners.setdefault(tensor.identity, key) if tensor.nbytes else key
            found[key] = Item(key, address, tensor, None if owner == key else owner, part_of)
        return found


def _is_optimizer(state: Any) -> bool:
    groups = state.get("param_groups") if isinstance(state, dict) else None
    return (
        isinstance(groups, list) and isinstance(state.get("state"), dict) and all(isinstance(g, dict) for g in groups)
    )


class Opaque(dict[str, Any]):
    """The pieces of a wrapper whose values only its own class can give."""

    kind: str


def _walk(
    value: Any, address: Address, part_of: str | None, way: set[int]
) -> Iterator[tuple[Address, StoredTensor, Any]]:
    if isinstance(value, StoredTensor):
        yield address, value, part_of
    elif id(value) not in way and (children := inert.children(value)):
        way.add(id(value))
        for step, child in children:
            step = step if type(step) in (str, int) else str(step)
            yield from _walk(child, (*address, step), part_of or wrapper_kind(value), way)
        way.remove(id(value))


def wrapper_kind(value: object) -> str | None:
    """The class of a tensor that is more than its values, in our table or in a file of torch.save's."""
    if isinstance(value, Opaque):
        return value.kind
    if isinstance(value, inert.Foreign) and value.name.startswith("_rebuild_") and value.module.startswith("torch."):
        classes = [argument.name for argument in value.arguments if inert.is_foreign_class(argument)]
        return str(next((name for name in classes if name[0] != "_"), value.name.removeprefix("_rebuild_")))
    return None


@contextmanager
def open_contents(path: StoragePath, progress: Progress | None = None) -> Iterator[Contents]:
    with ExitStack() as stack:
        if is_directory(path):
            directory = stack.enter_context(shard_directory(path, progress))
            contents = _directory_contents(path, directory)
        else:
            archive = stack.enter_context(checked_zip(path, progress))
            if not archive.is_zip:
                raise CheckpointError(f"{path} has the format of torch before 1.6. Load it, and save it again.")
            state = inert.as_dict(_parse(path, archive, {}))
            ranks = state.pop(RANKS, ()) if isinstance(state, dict) else ()
            contents = Contents(path, "file", state, len(ranks) or None, archive.is_ours, lambda: list(ranks))
            contents.has_checksums = archive.has_checksums
        if isinstance(contents.state, dict) and (table := contents.state.pop(WRAPPED, None)):
            with parsing(damaged(path, "its table of wrapper tensors cannot be parsed")):
                values = {id(record["stand_in"]): _values(path, key, record) for key, record in table.items()}
            contents.state = replaced(contents.state, values)
            contents.opaque = frozenset(each.kind for each in values.values() if isinstance(each, Opaque))
        yield contents


def _parse(path: StoragePath, archive: CheckedZip, known: dict[str, Callable[..., object]]) -> Any:
    damage = damaged(path, "its pickle cannot be parsed")
    try:
        with parsing(damage):
            return read_archive(archive, {"torch._tensor._rebuild_from_type_v2": _subclass, **known})
    except (pickle.UnpicklingError, EOFError) as error:
        raise damage from error


def _subclass(rebuild: Any, kind: Any, arguments: tuple[Any, ...], state: Any) -> object:
    """torch.save's way of storing a tensor with a class or attributes of its own."""
    inner = torchao.values_attribute(kind.module, kind.name)
    if inner is not None:
        return (state[0] if isinstance(state, tuple) else state)[inner]
    if not inert.is_foreign_class(rebuild):
        return rebuild(*arguments)
    return inert.foreign("torch._tensor", "_rebuild_from_type_v2")(rebuild, kind, arguments, state)


def _directory_contents(path: StoragePath, directory: ShardDirectory) -> Contents:
    def tensor(key: str, requires_grad: bool = False, is_parameter: bool = False) -> StoredTensor:
        info = directory.entries[key].info
        directory.check_size(key)
        flags = info.stride, requires_grad, is_parameter, info.quantized
        return StoredTensor(directory, info.same_as or key, info.dtype, info.shape, *flags)

    skeleton = CheckedZip(str(path), Reader(directory.skeleton), BlockReader())
    state = _parse(path, skeleton, {_STORED_TENSOR: tensor})
    scattered = [info for info, _ in directory.entries.values() if info.scattered]
    with parsing(damaged(path, "its index and its skeleton disagree")):
        for info in scattered:
            add_at(state, info.address, tensor(info.key))
    wrapped = state.get(WRAPPED, ()) if isinstance(state, dict) else ()
    keys = frozenset(info.key for info in scattered if info.address[0] == "state_dict" and info.key not in wrapped)
    return Contents(
        path, "shards", state, directory.manifest.world_size, True, partial(directory.rank_files, None), keys
    )


def _values(path: StoragePath, key: str, record: dict[str, Any]) -> StoredTensor | Opaque:
    kind, stand_in = max(map(kind_of, record["pieces"]), default="") or None, record["stand_in"]
    if isinstance(stand_in, StoredTensor):
        return replace(stand_in, quantized=kind or stand_in.quantized)
    if any(own and own not in torchao.LOW_BIT_STATE for own in map(kind_of, record["pieces"])):
        opaque = Opaque(record["pieces"])
        opaque.kind = kind or ""
        return opaque
    unpacker = Unpacker(path, None, _whole, weights_only=True, dequantize=True)
    source = _Computed(partial(unpacker.values, key, record))
    return StoredTensor(source, key, torch.float32 if kind else record["dtype"], tuple(record["shape"]), quantized=kind)


def _whole(tensor: StoredTensor | torch.Tensor) -> torch.Tensor:
    return tensor.whole() if isinstance(tensor, StoredTensor) else tensor


@dataclass(eq=False)
class _Computed:
    compute: Callable[[], torch.Tensor]

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        StoredTensor.of(self.compute()).read(shards)

    def close(self) -> None:
        pass
