"""Puts wrapper tensors and Partial DTensors together again from the plain tensors that `wrapped.pack` made of them.

`wrapped.py` explains the terms. Nothing here communicates with other ranks.
"""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, torchao, wrappers
from lightning_ckpt.engine.split import key_of
from lightning_ckpt.engine.wrapped import PLAIN, kind_of, label_of, parse_label, replaced, whole_region
from lightning_ckpt.errors import CheckpointError, damaged
from lightning_ckpt.formats.keys import WRAPPED, display_name
from lightning_ckpt.shard import (
    Region,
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

_REDUCTIONS = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}


def _has_wrapper_piece(record: dict[str, Any]) -> bool:
    return any(kind_of(label) for label in record["pieces"])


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
            region = whole_region(shape)
        elif dtensor.is_dtensor(template) and template.shape == shape:
            region = dtensor.region_of(template, key)
        if region is None:
            return None

        wanted_label = label_of(region, template)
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
        return parts[PLAIN]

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
            region, term, kind = parse_label(label)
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
