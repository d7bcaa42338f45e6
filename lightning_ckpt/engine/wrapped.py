"""Turns wrapper tensors and Partial DTensors into plain tensors and back, so a checkpoint opens without their classes.

A wrapper is a tensor subclass that is made of other tensors, such as a quantized weight with its codes and scales. A
Partial DTensor is a DTensor whose value is a reduction, such as the sum, of one term per rank.

`pack` puts a table at the root of the state, with a record for each such tensor. docs/format.md lists a record's
fields. These words are used throughout:

- A piece is what one rank holds of the tensor. Its label gives its region, its term and its class.
- A piece's parts are plain tensors: either just its values, or a wrapper's inner tensors and the pickled recipe that
  puts them together.
- The stand-in takes the tensor's place in the state. For a quantized weight it is the float32 values, which anyone can
  read. For any other tensor it is a small dict that points to the table.

Nothing here communicates with other ranks.
"""

import copy
import pickle
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, torchao, wrappers
from lightning_ckpt.engine.split import FoundTensors, find_tensors, key_of, unused_key, unusual, whole_tensor
from lightning_ckpt.errors import CheckpointError, damaged
from lightning_ckpt.formats.keys import WRAPPED, display_name
from lightning_ckpt.shard import (
    Address,
    Region,
    ScatteredTensor,
    Shard,
    StoredTensor,
    TensorInfo,
    cut,
    overlap,
    shape_of,
)
from lightning_ckpt.storage import StoragePath

# A function that says how to load a tensor, by returning a template. If the template is distributed, the tensor is
# sharded like it. If it is None, the tensor is loaded whole. Any other template, such as a meta tensor, takes the
# tensor's place, and nothing is read.
Templates = Callable[[TensorInfo], torch.Tensor | None]

_PLAIN = "values"  # The name of the only part of a piece that is not a wrapper.
_REDUCTIONS = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}


def pack(
    state: object, found: FoundTensors, layout: str, weights: Address = ("state_dict",)
) -> tuple[object, FoundTensors]:
    """Replaces a state's wrappers and Partial DTensors by stand-ins, and adds the table that holds their parts.

    It runs on the training thread. It leaves the caller's state as it is, and copies no tensor's values.

    Args:
        state: The state to save. A state that is not a dict has no room for the table, and is returned unchanged.
        found: What `find_tensors` returned for it.
        layout: "file" or "shards".
        weights: The keys at the state's root that hold weights. A quantized weight is also stored as its values.

    Returns:
        The state to pickle, and its tensors.
    """
    weight_roots = [(key,) for key in weights]
    to_pack = [
        (address, tensor) for address, tensor in unusual(found) if _needs_packing(tensor, address[:1] in weight_roots)
    ]
    if not to_pack or not isinstance(state, dict):
        return state, found

    table: dict[str, Any] = {}
    stand_ins = {}  # Keyed by the id of the tensor that the stand-in replaces.
    for address, tensor in to_pack:
        key = unused_key(key_of(address), table)
        try:
            scatter = layout == "shards" and adapters.is_distributed(tensor)
            table[key] = _make_record(key, address, tensor, scatter=scatter, is_weight=address[:1] in weight_roots)
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"{display_name(key)!r} is a {type(wrappers.local_of(tensor)).__name__} that cannot be taken apart "
                f"({error!r}). Make what its __tensor_flatten__ returns picklable."
            ) from error
        stand_ins[id(tensor)] = table[key]["stand_in"]
    state = replaced(state, stand_ins)
    state[WRAPPED] = table
    return state, find_tensors(state)


def _needs_packing(tensor: Any, is_weight: bool) -> bool:
    """Returns whether a tensor gets a record in the table."""
    adapter = wrappers.adapter_of(wrappers.local_of(tensor))
    if adapter is None:
        # A piecewise DTensor is plain on this rank, but may be a wrapper on others, and all ranks must store it alike.
        return dtensor.is_partial(tensor) or adapters.is_piecewise(tensor)
    # A wrapper that cannot be taken apart still has its values stored if it is a weight.
    return adapter.flatten is not None or is_weight


def _make_record(key: str, address: Address, tensor: Any, scatter: bool, is_weight: bool) -> dict[str, Any]:
    """Returns a tensor's record, with this rank's piece of it.

    With `scatter`, every rank stores the piece that it holds. Otherwise the whole tensor is a single piece.
    """
    name = display_name(key)
    local = wrappers.local_of(tensor)
    shape, dtype = wrappers.shape_and_dtype(tensor)
    record: dict[str, Any] = {
        "address": address,
        "shape": shape,
        "dtype": dtype,
        "pieces": {},
        "stand_in": {"see": (WRAPPED, key)},
        "requires_grad": getattr(tensor, "requires_grad", False),
    }

    region: Region | None = _whole_region(shape)  # It is None on a rank that is outside the tensor's mesh.
    if scatter:
        region = dtensor.region_of(tensor, name)
        record["sharding"] = dtensor.sharding_of(tensor)
        if dtensor.is_partial(tensor):
            record["reduction"] = dtensor.reduction_of(tensor, name)
    elif adapters.is_distributed(tensor) and tensor.device_mesh.size() > 1:
        # This raises the error that says that the file layout cannot hold shards.
        whole_tensor(ScatteredTensor(dtype, shape, []), key)
    holds_some = region is not None and 0 not in shape_of(region)

    if is_weight and wrappers.is_quantized(local) and "reduction" not in record:
        values = wrappers.lazy_values(local)  # Only the rank that writes them dequantizes them.
        shards = cut(region, values) if region is not None and holds_some else []
        record["stand_in"] = ScatteredTensor(torch.float32, shape, shards, values.kind) if scatter else values

    if region is None or (scatter and not holds_some):
        return record
    label = _label(region, tensor if scatter else None)
    parts: dict[str, Any]
    if wrappers.adapter_of(local) is not None:
        parts = wrappers.take_apart(local)
        label += f"={type(local).__name__}"
    else:
        parts = {_PLAIN: local.detach()}
    if scatter:  # Other ranks have other labels, so each part is a tensor that only some ranks hold.
        parts = {part_name: adapters.scattered(part, name) for part_name, part in parts.items()}
    if parts:
        record["pieces"][label] = parts
    return record


def _whole_region(shape: tuple[int, ...]) -> Region:
    return [[range(size)] for size in shape]


def _label(region: Region, tensor: torch.Tensor | None) -> str:
    """Returns a piece's label without its class, such as "[0:64,0:128]", or "[0:3]@1of2" for a Partial DTensor."""
    dimensions = ["+".join(f"{run.start}:{run.stop}" for run in runs) for runs in region]
    term = dtensor.term_of(tensor) if tensor is not None else ""
    return f"[{','.join(dimensions)}]{term}"


class _ParsedLabel(NamedTuple):
    """What a piece's label says.

    Attributes:
        region: The indices of the whole tensor that the piece holds.
        term: Which term of a Partial DTensor the piece is, such as "@1of2". It is empty for other tensors.
        kind: The name of the piece's class. It is empty for plain values.
    """

    region: Region
    term: str
    kind: str


def _parse_label(label: str) -> _ParsedLabel:
    dimensions, term, kind = re.findall(r"^\[(.*)\]([^=]*)=?(.*)$", label)[0]
    region = []
    if dimensions:  # A scalar has none.
        for dimension in dimensions.split(","):
            runs = re.findall(r"(\d+):(\d+)", dimension)
            region.append([range(int(start), int(stop)) for start, stop in runs])
    return _ParsedLabel(region, term, kind)


def kind_of(label: str) -> str:
    """Returns the name of the class in a piece's label, or an empty string if the piece is plain values."""
    return _parse_label(label).kind


def _has_wrapper_piece(record: dict[str, Any]) -> bool:
    return any(kind_of(label) for label in record["pieces"])


def replaced(tree: Any, by_id: Mapping[int, Any], seen: dict[int, Any] | None = None) -> Any:
    """Returns a tree of dicts, lists and tuples with some objects replaced, and leaves the given tree as it is.

    Only the containers that lead to a replaced object are copied.

    Args:
        tree: The tree.
        by_id: The replacements, keyed by the id of the object to replace.
        seen: For the recursion only. It maps the id of each container visited to its result, so that a container that
            occurs twice is copied once.
    """
    if seen is None:
        seen = {}
    tree_id = id(tree)
    if tree_id in by_id:
        return by_id[tree_id]
    if not isinstance(tree, dict | list | tuple):
        return tree
    if tree_id in seen:
        return seen[tree_id]

    seen[tree_id] = tree  # This ends the recursion if the container holds itself.
    changes = {}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    for step, child in children:
        new_child = replaced(child, by_id, seen)
        if new_child is not child:
            changes[step] = new_child
    if not changes:
        return tree

    result: Any
    if isinstance(tree, tuple):
        # This keeps the type of a named tuple, whose constructor takes different arguments.
        result = tuple.__new__(type(tree), [changes.get(step, child) for step, child in enumerate(tree)])
    else:
        result = copy.copy(tree)
        for step, new_child in changes.items():
            result[step] = new_child
    seen[tree_id] = result
    return result


@dataclass
class Unpacker:
    """Undoes `pack` in a loaded state. Every rank that loads runs it independently.

    A tensor is restored by the first of these methods that applies:

    1. If one piece is exactly what this rank is to hold, the tensor is rebuilt from it, bit for bit.
    2. If the stand-in has the tensor's values, those are read.
    3. The values are assembled from the pieces that overlap what this rank is to hold.

    Attributes:
        path: The checkpoint's path, for errors.
        templates: Says how to load each tensor. With None, all are loaded whole.
        read: Turns a part or a stand-in, which may still be on disk, into a tensor on the device that it belongs on.
        weights_only: Means what it does for `torch.load`, and applies to the wrappers' recipes.
        dequantize: Whether quantized weights come as their float32 values, even where they could be rebuilt.
        lenient: Whether a tensor that cannot be put together becomes a dict of its pieces, with a warning. Otherwise it
            is an error.
    """

    path: StoragePath
    templates: Templates | None
    read: Callable[[StoredTensor | torch.Tensor], torch.Tensor]
    weights_only: bool | None
    dequantize: bool = False
    lenient: bool = False

    def unpack(self, state: Any) -> Any:
        """Takes the table out of the given state, and returns the state with a tensor in place of each stand-in."""
        table = state.pop(WRAPPED, None) if isinstance(state, dict) else None
        if table is None:
            return state
        tensors = {id(record["stand_in"]): self._load_tensor(key, record) for key, record in table.items()}
        return replaced(state, tensors)

    def values(self, key: str, record: dict[str, Any]) -> torch.Tensor:
        """Returns a record's whole tensor as values. Its pieces must be plain, or decodable without their class."""
        dtype = torch.float32 if _has_wrapper_piece(record) else record["dtype"]
        result = torch.empty(record["shape"], dtype=dtype)
        self._assemble(record, adapters.shards_of(result, key))
        return result

    def _load_tensor(self, key: str, record: dict[str, Any]) -> Any:
        """Returns what takes the place of a record's stand-in."""
        shape, sharding, stand_in = record["shape"], record.get("sharding"), record["stand_in"]
        info = TensorInfo(key, record["address"], record["dtype"], shape, distributed=bool(sharding), sharding=sharding)
        template = self.templates(info) if self.templates else None
        if template is not None and not adapters.is_distributed(template):
            return template

        has_values = not isinstance(stand_in, dict)
        # Why the wrapper's class could not be rebuilt. The error reports it if the other methods fail too.
        refusal = None
        if not (has_values and self.dequantize):
            try:
                exact = self._rebuild_exactly(key, record, template)
                if exact is not None:
                    return exact.requires_grad_() if record["requires_grad"] else exact
            except (pickle.UnpicklingError, ImportError) as error:
                refusal = error

        if has_values and template is None:
            return self.read(stand_in)
        dtype = torch.float32 if has_values or _has_wrapper_piece(record) else record["dtype"]
        result = torch.empty(shape, dtype=dtype) if template is None else adapters.empty_like(template, dtype, shape)
        if has_values:
            StoredTensor.of(stand_in).read(adapters.shards_of(result, key))
        elif not self._assemble(record, adapters.shards_of(result, key)):
            return self._give_up(key, record, refusal)
        return self.read(result) if template is None else result

    def _rebuild_exactly(self, key: str, record: dict[str, Any], template: torch.Tensor | None) -> Any:
        """Rebuilds the tensor from the piece that exactly matches this rank's part, or returns None if none does."""
        shape = record["shape"]
        region = None
        if template is None:
            region = _whole_region(shape)
        elif dtensor.is_dtensor(template) and template.shape == shape:
            region = dtensor.region_of(template, key)
        if region is None:
            return None

        wanted_label = _label(region, template)
        for label, parts in record["pieces"].items():
            label_without_class = label.partition("=")[0]
            if label_without_class != wanted_label:
                continue
            if template is None:
                return self._put_together(self._read_parts(parts))
            device = dtensor.local_tensor(template).device
            local = self._put_together({name: self.read(part).to(device) for name, part in parts.items()})
            return dtensor.wrap_like(local, template, shape)

        # A rank that holds nothing of a Partial DTensor has stored no piece, and needs none.
        if template is not None and dtensor.is_partial(template) and 0 in shape_of(region):
            empty = dtensor.local_tensor(template).to(record["dtype"], copy=True)
            return dtensor.wrap_like(empty, template, shape)
        return None

    def _read_parts(self, parts: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {name: self.read(part) for name, part in parts.items()}

    def _put_together(self, parts: dict[str, torch.Tensor]) -> Any:
        """Returns the wrapper, or the plain tensor, that a piece's parts make up."""
        if wrappers.RECIPE in parts:
            return wrappers.put_together(parts, self.weights_only)
        return parts[_PLAIN]

    def _assemble(self, record: dict[str, Any], shards: list[Shard]) -> bool:
        """Fills the shards from the pieces that overlap them. Returns False if a piece cannot be decoded."""

        def empty_shards() -> list[Shard]:
            return [Shard(shard.offset, torch.empty_like(shard.values)) for shard in shards]

        # Each term of a Partial DTensor is assembled by itself, and they are reduced at the end. Any other tensor has
        # one term with no name, which goes straight into the shards.
        is_partial = "reduction" in record
        shards_by_term: dict[str, list[Shard]] = defaultdict(empty_shards)
        if not is_partial:
            shards_by_term[""] = shards

        filled_count = 0
        for label, parts in record["pieces"].items():
            region, term, kind = _parse_label(label)
            boxes = [shard.box for shard in cut(region, torch.empty(shape_of(region), device="meta"))]
            if not any(overlap(box, shard.box) for box in boxes for shard in shards):
                continue
            values = self._values_of_piece(kind, self._read_parts(parts), region)
            if values is None:
                return False
            for source in cut(region, values):
                filled_count += source.copy_to(shards_by_term[term])
        expected_count = max(1, len(shards_by_term)) * sum(shard.values.numel() for shard in shards)
        if filled_count != expected_count:
            raise damaged(self.path, f"the pieces of {key_of(record['address'])!r} do not cover it exactly once")

        if is_partial:
            for position, shard in enumerate(shards):
                reduce: Any = _REDUCTIONS[record["reduction"]]
                # Sorted, so that every rank reduces in the same order and rounds alike.
                terms = [shards_by_term[term][position].values for term in sorted(shards_by_term)]
                shard.values.copy_(reduce(torch.stack(terms), 0))
        return True

    def _values_of_piece(self, kind: str, parts: dict[str, torch.Tensor], region: Region) -> torch.Tensor | None:
        """Returns a piece's plain values, or None if its class cannot be rebuilt or cannot give them."""
        decoded = torchao.decode(kind, parts, shape_of(region))
        if decoded is not None:
            return decoded
        try:
            local = self._put_together(parts)
        except (pickle.UnpicklingError, ImportError):
            return None
        if kind and not wrappers.is_quantized(local):
            return None
        return wrappers.values_of(local)

    def _give_up(self, key: str, record: dict[str, Any], refusal: Exception | None) -> dict[str, Any]:
        """Raises for a tensor that cannot be put together. A lenient load warns and returns its pieces instead."""
        kind = max(map(kind_of, record["pieces"]))  # `max` prefers any class name to the empty name of a plain piece.
        remedy = (
            "Import its class, and allow that with torch.serialization.add_safe_globals or weights_only=False."
            if refusal
            else "Load it sharded as it was saved, or tell lightning_ckpt.register_adapter how to get its values."
        )
        problem = f"{display_name(key)!r} in {self.path} is a {kind} that cannot be put together here. {remedy}"
        if not self.lenient or (refusal and self.weights_only):
            raise CheckpointError(problem) from refusal
        warnings.warn(f"{problem} For now it is a dict of its pieces.", stacklevel=1)
        return {label: self._read_parts(parts) for label, parts in record["pieces"].items()}
