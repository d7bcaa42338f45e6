"""Opens a checkpoint of any format as a tree whose tensors are still on disk.

It imports and runs nothing that the checkpoint names, so it needs none of the classes in it. The commands are built on
it, and the plugin uses it to look up single values. It involves no other rank.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from lightning_ckpt.adapters import torchao
from lightning_ckpt.engine.rank_local.loading import StoredOverlays
from lightning_ckpt.engine.rank_local.sections import value_at
from lightning_ckpt.engine.rank_local.stages import StageJoiner
from lightning_ckpt.engine.split import key_of, unused_key
from lightning_ckpt.engine.unpacking import Unpacker
from lightning_ckpt.engine.verification import verify_open
from lightning_ckpt.engine.wrapped import kind_of, replaced
from lightning_ckpt.errors import CheckpointError, damaged
from lightning_ckpt.formats import inert, parsing
from lightning_ckpt.formats.blocks import Progress
from lightning_ckpt.formats.keys import CONFIGS, OVERLAYS, RANKS, WEIGHTS, WRAPPED
from lightning_ckpt.formats.opening import open_checkpoint
from lightning_ckpt.formats.reader import CheckpointReader
from lightning_ckpt.formats.torch_zip.subclasses import AS_VALUES
from lightning_ckpt.shard import Address, Shard, StoredTensor
from lightning_ckpt.storage import StoragePath


@dataclass
class Item:
    """One tensor of a checkpoint, and its place in the state.

    Attributes:
        key: The address joined by dots, and made unique.
        address: The keys, positions and attribute names that lead to the tensor.
        tensor: The tensor, which has not been read.
        same_as: The key of an earlier tensor that this one is tied to.
        part_of: The name of a wrapper's class, if the tensor is only a part of that wrapper, such as its codes or its
            scales. A wrapper shows as parts when its values cannot be computed without its class.
    """

    key: str
    address: Address
    tensor: StoredTensor
    same_as: str | None
    part_of: str | None


@dataclass
class Contents:
    """An open checkpoint. Its tensors can be read until the context of `open_contents` is left.

    Attributes:
        path: Where the checkpoint is.
        reader: The reader that has it open.
        layout: As in `CheckpointReader`.
        state: The saved state, with a `StoredTensor` for each tensor and a stand-in from `formats.inert` for each
            object of another class. It lacks the table of wrappers and the ranks' records. Callers may change it.
        world_size: How many ranks saved, if the checkpoint says.
        written_by_us: Whether this package wrote it.
        rank_records: Returns each rank's own state for an exact resume, or an empty list if there is none.
        verify: Checks every byte of the open checkpoint, even if its path now names another, and raises on damage.
        scattered: The keys of Megatron's weights.
        opaque: The names of the wrapper classes whose values cannot be computed without the class itself.
        has_checksums: False for safetensors, and for a file that torch.save wrote with checksums turned off.
        overlays: The overlays of the ranks that held tensors of their own, by rank. The weights that rank 0 lacked are
            in `state` too.
        unplaced: The addresses at which the ranks saved different tensors. `state` has only the lowest rank's.
        unplaced_weights: The addresses in `unplaced` that belong to weights.
    """

    path: StoragePath
    reader: CheckpointReader
    layout: str
    state: Any
    world_size: int | None
    written_by_us: bool
    rank_records: Callable[[], list[Any]]
    verify: Callable[[], None]
    scattered: frozenset[str] = frozenset()
    opaque: frozenset[str] = frozenset()
    has_checksums: bool = True
    overlays: dict[int, Any] = field(default_factory=dict)
    unplaced: list[Address] = field(default_factory=list)
    unplaced_weights: list[Address] = field(default_factory=list)

    def get(self, key: str, default: object = None) -> Any:
        """Returns a value at the root of the state, or the default if it is missing or the state is no dict."""
        return self.state.get(key, default) if isinstance(self.state, dict) else default

    def weights_key(self) -> str | None:
        """Returns the key at the state's root under which a model's weights usually lie, if it has such a key."""
        records = self.get(CONFIGS)
        recorded = [str(prefix).partition(".")[0] for prefix in records] if isinstance(records, dict) else []
        return next(
            (key for key in (WEIGHTS, *recorded, "model") if isinstance(inert.as_dict(self.get(key)), dict)), None
        )

    def refuse_parts(self, items: Iterable[Item]) -> None:
        """Raises if any of these tensors is only a part of a wrapper, such as its codes, which mean nothing alone."""
        if item := next((item for item in items if item.part_of), None):
            raise CheckpointError(
                f"{item.key!r} in {self.path} is part of a {item.part_of}, whose values only its class can give. Load "
                "it in your program, and save it with the plugin; see lightning_ckpt.register_adapter for your own "
                "classes."
            )

    def optimizers(self) -> dict[Address, dict[str, Any]]:
        """Returns the optimizers' state dicts by address. They are the objects in `state`, and not copies.

        A Trainer keeps them in "optimizer_states". In a Fabric's checkpoint, any value at the root may be one.
        """
        candidates: dict[Address, Any] = {}
        if isinstance(self.state, dict):
            for key, value in self.state.items():
                candidates[(key,)] = value
        for position, value in inert.children(self.get("optimizer_states")):
            candidates["optimizer_states", position] = value
        return {address: value for address, value in candidates.items() if _is_optimizer(value)}

    def items(self, *, with_overlays: bool = False) -> dict[str, Item]:
        """Returns every tensor in the state as it is now, by key, including those inside objects.

        `with_overlays` adds the tensors that differ by rank, under keys such as "rank 1.state_dict.expert.weight".
        """
        tensors = list(_walk(self.state, address=(), part_of=None, ancestors=set()))
        unplaced = set(self.unplaced)
        for rank, overlay in self.overlays.items() if with_overlays else ():
            for address in (address for address, _, _ in overlay[OVERLAYS]["own"] if address in unplaced):
                tensors += _walk(value_at(overlay, address), (f"rank {rank}", *address), part_of=None, ancestors=set())
        items: dict[str, Item] = {}
        key_by_identity: dict[object, str] = {}
        for address, tensor, part_of in tensors:
            key = unused_key(key_of(address), items)
            # Empty tensors have no values to share, so they never count as tied.
            first_key = key_by_identity.setdefault(tensor.identity, key) if tensor.nbytes else key
            items[key] = Item(key, address, tensor, same_as=None if first_key == key else first_key, part_of=part_of)
        return items


def _is_optimizer(state: Any) -> bool:
    """Returns whether a value has the form of an optimizer's state dict."""
    if not isinstance(state, dict) or not isinstance(state.get("state"), dict):
        return False
    groups = state.get("param_groups")
    return isinstance(groups, list) and all(isinstance(group, dict) for group in groups)


class Opaque(dict[str, Any]):
    """The pieces, by label, of a wrapper whose values only its own class can give.

    Attributes:
        kind: The name of that class.
    """

    kind: str


def _walk(
    value: Any, address: Address, part_of: str | None, ancestors: set[int]
) -> Iterator[tuple[Address, StoredTensor, str | None]]:
    """Yields the address of each tensor inside a value, the tensor, and the outermost wrapper class around it.

    `ancestors` has the ids of the containers that lead to this value, so that a loop is not followed.
    """
    if isinstance(value, StoredTensor):
        yield address, value, part_of
        return
    if id(value) in ancestors:
        return
    ancestors.add(id(value))
    for step, child in inert.children(value):
        child_address = (*address, step if type(step) in (str, int) else str(step))
        yield from _walk(child, child_address, part_of or wrapper_kind(value), ancestors)
    ancestors.remove(id(value))


def wrapper_kind(value: object) -> str | None:
    """Returns the class name of a tensor that is more than its values, or None for any other value.

    Such a tensor comes either from the table of wrappers, or from one of the `_rebuild_...` calls with which torch.save
    stores subclasses, sparse tensors and the like.
    """
    if isinstance(value, Opaque):
        return value.kind
    if isinstance(value, inert.Foreign) and value.name.startswith("_rebuild_") and value.module.startswith("torch."):
        for argument in value.arguments:
            # A private name is not the class, but another of torch's `_rebuild_...` functions.
            if inert.is_foreign_class(argument) and argument.name[0] != "_":
                return str(argument.name)
        return value.name.removeprefix("_rebuild_")
    return None


@contextmanager
def open_contents(path: StoragePath, progress: Progress | None = None) -> Iterator[Contents]:
    """Opens a checkpoint of any format without reading its tensors.

    Args:
        path: The checkpoint.
        progress: Is told how many bytes have been read, as the tensors are read later.
    """
    with open_checkpoint(path, progress) as reader, ExitStack() as open_overlays:
        contents = _contents_of(reader, path)
        if stored := StoredOverlays.take_from(contents.state, reader, path):
            joiner = StageJoiner(contents.state)
            for rank in stored.ranks():
                overlay = _contents_of(open_overlays.enter_context(stored.open(rank)), path).state
                joiner.add(overlay[OVERLAYS], partial(dict, overlay))
                contents.overlays[rank] = overlay
            contents.world_size, contents.unplaced = stored.world_size, joiner.finish(load=lambda tensor: tensor)
            contents.unplaced_weights = stored.weights_among(contents.unplaced)
        yield contents


def _contents_of(reader: CheckpointReader, path: StoragePath) -> Contents:
    state = inert.as_dict(reader.inert_skeleton(AS_VALUES))
    inert.check_extent(state, path)
    records_in_skeleton = list(state.pop(RANKS, ())) if isinstance(state, dict) else []
    contents = Contents(
        path=path,
        reader=reader,
        layout=reader.layout,
        state=state,
        world_size=len(records_in_skeleton) or reader.world_size,
        written_by_us=reader.written_by_us,
        rank_records=lambda: records_in_skeleton or reader.rank_state(None),
        verify=partial(verify_open, reader, path),
        scattered=_megatron_weight_keys(reader, state),
        has_checksums=reader.has_checksums,
    )
    _resolve_wrappers(contents)
    return contents


def _megatron_weight_keys(reader: CheckpointReader, state: Any) -> frozenset[str]:
    if reader.tensors is None:
        return frozenset()
    # The values of a quantized DTensor are scattered too, but those are listed in the table of wrappers.
    table = state.get(WRAPPED, ()) if isinstance(state, dict) else ()
    # A model's weights lie right under a key of the root, and an optimizer's state lies deeper.
    scattered = [info for info in reader.tensors.infos.values() if info.scattered]
    return frozenset(info.key for info in scattered if len(info.address) == 2 and info.key not in table)


def _resolve_wrappers(contents: Contents) -> None:
    """Takes the table of wrappers out of the state, and replaces each stand-in by the values, or else by the pieces."""
    table = contents.state.pop(WRAPPED, None) if isinstance(contents.state, dict) else None
    if not table:
        return
    with parsing(damaged(contents.path, "its table of wrapper tensors cannot be parsed")):
        replacements = {
            id(record["stand_in"]): _values_or_pieces(contents.path, key, record) for key, record in table.items()
        }
    contents.state = replaced(contents.state, replacements)
    contents.opaque = frozenset(value.kind for value in replacements.values() if isinstance(value, Opaque))


def _values_or_pieces(path: StoragePath, key: str, record: dict[str, Any]) -> StoredTensor | Opaque:
    """Returns the values for a record in the table of wrappers, or its pieces if only its class can compute them."""
    piece_kinds = [kind_of(label) for label in record["pieces"]]
    kind = max(piece_kinds, default="") or None  # Any class name beats the empty one of a plain piece.
    stand_in = record["stand_in"]
    if isinstance(stand_in, StoredTensor):  # A quantized weight, whose values were saved too.
        return replace(stand_in, quantized=kind or stand_in.quantized)
    if any(piece_kind and piece_kind not in torchao.LOW_BIT_STATE for piece_kind in piece_kinds):
        opaque = Opaque(record["pieces"])
        opaque.kind = kind or ""
        return opaque
    # The pieces are plain, or are torchao's low-bit optimizer state, which can be decoded without torchao.
    unpacker = Unpacker(path, None, _read_whole, weights_only=True, dequantize=True)
    source = _Computed(partial(unpacker.values, key, record))
    dtype = torch.float32 if kind else record["dtype"]
    return StoredTensor(source, key, dtype, tuple(record["shape"]), quantized=kind)


def _read_whole(tensor: StoredTensor | torch.Tensor) -> torch.Tensor:
    return tensor.whole() if isinstance(tensor, StoredTensor) else tensor


@dataclass(eq=False)
class _Computed:
    """The `Source` of a tensor whose values are computed anew for each read, so that they are not kept in memory."""

    compute: Callable[[], torch.Tensor]

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Computes the whole tensor, and fills the shards from it."""
        StoredTensor.of(self.compute()).read(shards)

    def close(self) -> None:
        """Does nothing, since it holds nothing open."""
