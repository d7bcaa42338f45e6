"""The plan of a save, which says which bytes go where, and the cache that lets the next save reuse it."""

import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_ckpt.adapters import dtensor, wrappers
from lightning_ckpt.engine.assignment import Assignment
from lightning_ckpt.engine.split import FoundTensors
from lightning_ckpt.engine.staging import PlannedFile
from lightning_ckpt.engine.traits import Traits
from lightning_ckpt.formats.file_layout import FileLayout
from lightning_ckpt.formats.keys import WRAPPED
from lightning_ckpt.formats.skeleton import Skeleton, is_tiny
from lightning_ckpt.shard import Address, ScatteredTensor

_SHARD_TRAITS = operator.attrgetter("dtype", "shape")
_FIRST, _SECOND = operator.itemgetter(0), operator.itemgetter(1)


@dataclass(frozen=True, kw_only=True)
class SavePlan:
    """What a save writes beside its tensors. It holds no tensor, so the background thread may keep it.

    Attributes:
        layout: "file" or "shards".
        skeleton: The pickled state without its tensors' bytes. Only rank 0's is written.
        index: The encoded index of a shard directory. Only rank 0's is written.
        size: The bytes of all ranks' tensors. Only rank 0 knows it.
        rank_state: What this rank keeps apart from the others, in a shard directory.
        has_overlays: Whether every rank except rank 0 writes an overlay into the shard directory.
    """

    layout: str
    skeleton: Skeleton = field(default_factory=Skeleton)
    index: bytes = b""
    size: int = 0
    rank_state: bytes | None = None
    has_overlays: bool = False


class CachedFile(NamedTuple):
    """A planned file without its tensors, each of which is given by its position in the `Signature`."""

    name: str
    file_layout: FileLayout
    positions: list[int]
    addresses: list[int]

    def filled(self, tensors: list[torch.Tensor]) -> PlannedFile:
        """Returns the planned file for the local tensors of a state that has the same signature."""
        return PlannedFile(self.name, self.file_layout, [tensors[at] for at in self.positions], self.addresses)


@dataclass(frozen=True, kw_only=True)
class CachedPlan:
    """A plan that is valid for every state with this signature. Only the skeleton's body must be pickled again."""

    signature: object
    traits: Traits | None
    skeleton_head: bytes
    files: list[CachedFile]
    index: bytes
    size: int


@dataclass
class PlanCache:
    """What one save leaves for the next. It holds no tensor.

    Attributes:
        assignment: Which shards this rank writes. It is valid while their keys and boxes stay the same.
        plan: The rest of the plan. It is valid while, in addition, no tensor moves in memory.
        layout: The layout of the last save, which the next one most likely has too.
    """

    assignment: Assignment | None = None
    plan: CachedPlan | None = None
    layout: str = ""


@dataclass(frozen=True)
class Signature:
    """A state's tensors, and everything about them that a plan depends on.

    Attributes:
        value: It is equal for two states that can use the same plan. It is None if some tensor is too unusual to
            compare, and the plan is then not cached.
        tensors: The tensors that the value covers, as the state holds them.
        local_tensors: The same, with each DTensor's local tensor in its place. Scattered tensors' shards come last.
        covers_addresses: Whether the value includes the memory address of every local tensor.
        traits: The part of the value that the next signature can reuse, if its tensors have the same traits.
    """

    value: object = None
    tensors: list[Any] = field(default_factory=list)
    local_tensors: list[torch.Tensor] = field(default_factory=list)
    covers_addresses: bool = True
    traits: Traits | None = None


def signature_of(
    state: object, found: FoundTensors, layout: str, coordinator: object, known_traits: Traits | None
) -> Signature:
    """Returns a state's signature. It runs during every save's stall, so it makes few Python calls for each tensor.

    Two signatures can be equal only if the later one was given the earlier one's traits.
    """
    if type(state) is not dict or type(next(iter(state), None)) is not str:
        return Signature()
    listed: Collection[tuple[Address, Any]] = found.values()
    if "callbacks" in state:  # ModelCheckpoint's scores come and go with every save, so they stay in the skeleton.
        listed = [item for item in listed if item[0][0] != "callbacks" or not is_tiny(item[1])]
    addresses, everything = list(map(_FIRST, listed)), list(map(_SECOND, listed))
    tensors, scattered, kinds = everything, [], set(map(type, everything))
    # The scattered tensors that `pack` makes may be tied, which only their addresses show.
    if ScatteredTensor in kinds and WRAPPED not in state:
        scattered = [tensor for tensor in everything if type(tensor) is ScatteredTensor]
        tensors = [tensor for tensor in everything if type(tensor) is not ScatteredTensor]
        kinds.remove(ScatteredTensor)
    details: list[object] = []
    local_tensors = tensors
    if not kinds <= {torch.Tensor}:
        local_tensors = list(map(wrappers.local_of, tensors))
        if not set(map(type, local_tensors)) <= {torch.Tensor, torch.nn.Parameter}:
            return Signature()
        details.append([(t.requires_grad, type(t), dtensor.is_dtensor(t) and dtensor.spec_of(t)) for t in tensors])
    if any(map(vars, local_tensors)):
        return Signature()
    try:
        details.append(list(map(torch.Tensor.data_ptr, local_tensors)))
        if layout == "file":
            details.append(list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, local_tensors))))
        if known_traits is not None and known_traits.fit(local_tensors):
            traits = known_traits
        elif any(map(operator.attrgetter("is_quantized"), local_tensors)):  # Scales would be in the skeleton's head.
            return Signature()
        else:
            traits = Traits(local_tensors)
    except RuntimeError:  # Some tensor is sparse or nested.
        return Signature()
    shards = [shard for tensor in scattered for shard in tensor.shards]
    shard_values = list(map(_SECOND, shards))
    if scattered:  # Their addresses do not count, since some, such as a pickled object's, are new in every save.
        details.append([(t.dtype, t.shape, len(t.shards)) if type(t) is ScatteredTensor else None for t in everything])
        details += [list(map(_FIRST, shards)), list(map(_SHARD_TRAITS, shard_values))]
    return Signature(
        value=(layout, coordinator, traits, addresses, details),
        tensors=everything,
        local_tensors=local_tensors + shard_values,
        covers_addresses=not scattered,
        traits=traits,
    )
