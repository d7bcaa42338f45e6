"""Turns wrapper tensors and Partial DTensors into plain tensors, so that a checkpoint opens without their classes.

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
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, wrappers
from lightning_ckpt.engine.split import FoundTensors, find_tensors, key_of, unused_key, unusual, whole_tensor
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import WRAPPED, display_name
from lightning_ckpt.shard import (
    Address,
    Region,
    ScatteredTensor,
    cut,
    shape_of,
)

PLAIN = "values"  # The name of the only part of a piece that is not a wrapper.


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

    region: Region | None = whole_region(shape)  # It is None on a rank that is outside the tensor's mesh.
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
    label = label_of(region, tensor if scatter else None)
    parts: dict[str, Any]
    if wrappers.adapter_of(local) is not None:
        parts = wrappers.take_apart(local)
        label += f"={type(local).__name__}"
    else:
        parts = {PLAIN: local.detach()}
    if scatter:  # Other ranks have other labels, so each part is a tensor that only some ranks hold.
        parts = {part_name: adapters.scattered(part, name) for part_name, part in parts.items()}
    if parts:
        record["pieces"][label] = parts
    return record


def whole_region(shape: tuple[int, ...]) -> Region:
    """Returns the region that covers all of a tensor."""
    return [[range(size)] for size in shape]


def label_of(region: Region, tensor: torch.Tensor | None) -> str:
    """Returns a piece's label without its class, such as "[0:64,0:128]", or "[0:3]@1of2" for a Partial DTensor."""
    dimensions = ["+".join(f"{run.start}:{run.stop}" for run in runs) for runs in region]
    term = dtensor.term_of(tensor) if tensor is not None else ""
    return f"[{','.join(dimensions)}]{term}"


class ParsedLabel(NamedTuple):
    """What a piece's label says.

    Attributes:
        region: The indices of the whole tensor that the piece holds.
        term: Which term of a Partial DTensor the piece is, such as "@1of2". It is empty for other tensors.
        kind: The name of the piece's class. It is empty for plain values.
    """

    region: Region
    term: str
    kind: str


def parse_label(label: str) -> ParsedLabel:
    """Takes apart a label that `label_of` has made."""
    dimensions, term, kind = re.findall(r"^\[(.*)\]([^=]*)=?(.*)$", label)[0]
    region = []
    if dimensions:  # A scalar has none.
        for dimension in dimensions.split(","):
            runs = re.findall(r"(\d+):(\d+)", dimension)
            region.append([range(int(start), int(stop)) for start, stop in runs])
    return ParsedLabel(region, term, kind)


def kind_of(label: str) -> str:
    """Returns the name of the class in a piece's label, or an empty string if the piece is plain values."""
    return parse_label(label).kind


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
