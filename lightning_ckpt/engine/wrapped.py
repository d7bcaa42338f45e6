"""Wrapper tensors and Partial DTensors, to and from plain tensors, so that a checkpoint opens without their classes.

Each rank's part of one is a piece. Pieces lie in a table at the state's root; docs/format.md has its fields.
"""

import copy
import pickle
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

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

# Says how to load a tensor: sharded like the one returned, whole for None, and not at all for a meta tensor.
LoadTarget = Callable[[TensorInfo], torch.Tensor | None]

_PLAIN = "values"  # the only part of a piece that is no wrapper
_REDUCTIONS = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}


def pack(
    state: object, found: FoundTensors, layout: str, weights: Address = ("state_dict",)
) -> tuple[object, FoundTensors]:
    """The state with plain tensors only. The caller's is left as it is. `weights` are the keys that hold those."""
    roots = [(key,) for key in weights]
    wrapped = [(address, tensor) for address, tensor in unusual(found) if _needs_packing(tensor, address[:1] in roots)]
    if not wrapped or not isinstance(state, dict):
        return state, found
    table: dict[str, Any] = {}
    stand_ins = {}
    for address, tensor in wrapped:
        key = unused_key(key_of(address), table)
        try:
            scatter = layout == "shards" and adapters.is_distributed(tensor)
            table[key] = _record(key, address, tensor, scatter, address[:1] in roots)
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
    adapter = wrappers.adapter_of(wrappers.local_of(tensor))
    if adapter is None:
        return dtensor.is_partial(tensor) or adapters.is_piecewise(tensor)
    return adapter.flatten is not None or is_weight


def _record(key: str, address: Address, tensor: Any, scatter: bool, is_weight: bool) -> dict[str, Any]:
    name, local, (shape, dtype) = display_name(key), wrappers.local_of(tensor), wrappers.shape_and_dtype(tensor)
    region: Region | None = [[range(size)] for size in shape]
    record: dict[str, Any] = {"address": address, "shape": shape, "dtype": dtype, "pieces": {}}
    record |= {"stand_in": {"see": (WRAPPED, key)}, "requires_grad": getattr(tensor, "requires_grad", False)}
    if scatter:
        region, record["sharding"] = dtensor.region_of(tensor, name), dtensor.sharding_of(tensor)
        if dtensor.is_partial(tensor):
            record["reduction"] = dtensor.reduction_of(tensor, name)
    elif adapters.is_distributed(tensor) and tensor.device_mesh.size() > 1:
        whole_tensor(ScatteredTensor(dtype, shape, []), key)
    holds_some = region is not None and 0 not in shape_of(region)
    if is_weight and wrappers.is_quantized(local) and "reduction" not in record:
        values = wrappers.lazy_values(local)
        shards = cut(region, values) if region is not None and holds_some else []
        record["stand_in"] = ScatteredTensor(torch.float32, shape, shards, values.kind) if scatter else values
    if region is not None and (holds_some or not scatter):
        is_wrapper = wrappers.adapter_of(local) is not None
        parts = wrappers.take_apart(local) if is_wrapper else {_PLAIN: local.detach()}
        label = _label(region, tensor if scatter else None) + (f"={type(local).__name__}" if is_wrapper else "")
        if parts:
            record["pieces"][label] = {n: adapters.scattered(p, name) if scatter else p for n, p in parts.items()}
    return record


def _label(region: Region, tensor: torch.Tensor | None) -> str:
    spans = ",".join("+".join(f"{run.start}:{run.stop}" for run in runs) for runs in region)
    return f"[{spans}]" + (dtensor.term_of(tensor) if tensor is not None else "")


def _parse(label: str) -> tuple[Region, str, str]:
    """The region, which term of a Partial DTensor it is, and the name of its class."""
    spans, term, kind = re.findall(r"^\[(.*)\]([^=]*)=?(.*)$", label)[0]
    runs = [re.findall(r"(\d+):(\d+)", span) for span in spans.split(",") if spans]
    return [[range(int(start), int(stop)) for start, stop in own] for own in runs], term, kind


def kind_of(label: str) -> str:
    """The class of a piece, or nothing for plain values."""
    return _parse(label)[2]


def replaced(tree: Any, by_id: Mapping[int, Any], seen: dict[int, Any] | None = None) -> Any:
    """Copies only the dicts, lists and tuples that lead to something that is replaced."""
    seen = {} if seen is None else seen
    if id(tree) in by_id or not isinstance(tree, dict | list | tuple):
        return by_id.get(id(tree), tree)
    if id(tree) not in seen:
        seen[id(tree)] = tree
        steps = tree.items() if isinstance(tree, dict) else enumerate(tree)
        changes = {step: new for step, old in steps if (new := replaced(old, by_id, seen)) is not old}
        if changes and isinstance(tree, tuple):
            seen[id(tree)] = tuple.__new__(type(tree), [changes.get(step, old) for step, old in enumerate(tree)])
        elif changes:
            seen[id(tree)] = copy.copy(tree)
            for step, new in changes.items():
                seen[id(tree)][step] = new
    return seen[id(tree)]


@dataclass
class Unpacker:
    path: StoragePath
    place: LoadTarget | None
    read: Callable[[StoredTensor | torch.Tensor], torch.Tensor]
    weights_only: bool | None
    dequantize: bool = False  # leave quantized weights in high precision
    lenient: bool = False  # what cannot be put together becomes a dict of its pieces, with a warning

    def unpack(self, state: Any) -> Any:
        table = state.pop(WRAPPED, None) if isinstance(state, dict) else None
        if table is None:
            return state
        tensors = {id(record["stand_in"]): self._tensor(key, record) for key, record in table.items()}
        return replaced(state, tensors)

    def values(self, key: str, record: dict[str, Any]) -> torch.Tensor:
        """Of a record whose pieces are all plain, or can be decoded."""
        dtype = torch.float32 if any(map(kind_of, record["pieces"])) else record["dtype"]
        self._assemble(record, adapters.shards_of(result := torch.empty(record["shape"], dtype=dtype), key))
        return result

    def _tensor(self, key: str, record: dict[str, Any]) -> Any:
        shape, sharding, stand_in = record["shape"], record.get("sharding"), record["stand_in"]
        info = TensorInfo(key, record["address"], record["dtype"], shape, distributed=bool(sharding), sharding=sharding)
        template = self.place(info) if self.place else None
        if template is not None and not adapters.is_distributed(template):
            return template
        has_values, refusal = not isinstance(stand_in, dict), None
        try:
            if not (has_values and self.dequantize) and (exact := self._exactly(key, record, template)) is not None:
                return exact.requires_grad_() if record["requires_grad"] else exact
        except (pickle.UnpicklingError, ImportError) as error:
            refusal = error
        if has_values and template is None:
            return self.read(stand_in)
        dtype = torch.float32 if has_values or any(map(kind_of, record["pieces"])) else record["dtype"]
        result = torch.empty(shape, dtype=dtype) if template is None else adapters.empty_like(template, dtype, shape)
        if has_values:
            StoredTensor.of(stand_in).read(adapters.shards_of(result, key))
        elif not self._assemble(record, adapters.shards_of(result, key)):
            return self._cannot(key, record, refusal)
        return self.read(result) if template is None else result

    def _exactly(self, key: str, record: dict[str, Any], template: torch.Tensor | None) -> Any:
        """From the one piece that is just what this rank is to hold, if there is one."""
        shape, region = record["shape"], None
        if template is None:
            region = [[range(size)] for size in shape]
        elif dtensor.is_dtensor(template) and template.shape == shape:
            region = dtensor.region_of(template, key)
        if region is None:
            return None
        wanted = _label(region, template)
        for label, parts in record["pieces"].items():
            if label.partition("=")[0] == wanted:
                if template is None:
                    return self._put_together({name: self.read(part) for name, part in parts.items()})
                device = dtensor.local_tensor(template).device
                local = self._put_together({name: self.read(part).to(device) for name, part in parts.items()})
                return dtensor.wrap_like(local, template, shape)
        if template is not None and dtensor.is_partial(template) and 0 in shape_of(region):
            return dtensor.wrap_like(dtensor.local_tensor(template).to(record["dtype"], copy=True), template, shape)
        return None

    def _put_together(self, parts: dict[str, torch.Tensor]) -> Any:
        return wrappers.put_together(parts, self.weights_only) if wrappers.RECIPE in parts else parts[_PLAIN]

    def _assemble(self, record: dict[str, Any], shards: list[Shard]) -> bool:
        """Fill the shards from the values of the pieces that overlap them. False if some piece hides its values."""
        terms: dict[str, list[Shard]] = defaultdict(lambda: [Shard(at, torch.empty_like(v)) for at, v in shards])
        terms.update({} if "reduction" in record else {"": shards})
        filled = 0
        for label, stored in record["pieces"].items():
            region, term, kind = _parse(label)
            boxes = [piece.box for piece in cut(region, torch.empty(shape_of(region), device="meta"))]
            if any(overlap(box, shard.box) for box in boxes for shard in shards):
                values = self._values(kind, {name: self.read(part) for name, part in stored.items()}, region)
                if values is None:
                    return False
                filled += sum(piece.copy_to(terms[term]) for piece in cut(region, values))
        if filled != max(1, len(terms)) * sum(shard.values.numel() for shard in shards):
            raise damaged(self.path, f"the pieces of {key_of(record['address'])!r} do not cover it exactly once")
        for nth, shard in enumerate(shards if "reduction" in record else ()):
            reduce: Any = _REDUCTIONS[record["reduction"]]
            shard.values.copy_(reduce(torch.stack([terms[term][nth].values for term in sorted(terms)]), 0))
        return True

    def _values(self, kind: str, parts: dict[str, torch.Tensor], region: Region) -> torch.Tensor | None:
        if (decoded := torchao.decode(kind, parts, shape_of(region))) is not None:
            return decoded
        try:
            local = self._put_together(parts)
        except (pickle.UnpicklingError, ImportError):
            return None
        return wrappers.values_of(local) if not kind or wrappers.is_quantized(local) else None

    def _cannot(self, key: str, record: dict[str, Any], refusal: Exception | None) -> dict[str, Any]:
        kind = max(map(kind_of, record["pieces"]))
        remedy = (
            "Import its class, and allow that with torch.serialization.add_safe_globals or weights_only=False."
            if refusal
            else "Load it sharded as it was saved, or tell lightning_ckpt.register_adapter how to get its values."
        )
        problem = f"{display_name(key)!r} in {self.path} is a {kind} that cannot be put together here. {remedy}"
        if not self.lenient or (refusal and self.weights_only):
            raise CheckpointError(problem) from refusal
        warnings.warn(f"{problem} For now it is a dict of its pieces.", stacklevel=1)
        return {label: {n: self.read(part) for n, part in parts.items()} for label, parts in record["pieces"].items()}
