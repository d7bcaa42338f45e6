"""Describes one section of a rank's state, for the comparison with rank 0's. Nothing here talks to other ranks."""

from array import array
from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor
from lightning_ckpt.engine.rank_local.fingerprints import fingerprints, plain_parts
from lightning_ckpt.engine.rank_local.sections import leaves_of
from lightning_ckpt.engine.requests import LiveState
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.shard import Address, ScatteredTensor


class MeshFacts(NamedTuple):
    """Describes whether and where this rank and rank 0 appear in a DTensor's mesh.

    Attributes:
        has_this_rank: Whether this rank is in the mesh.
        has_rank_zero: Whether rank 0 is in the mesh.
        seat: The mesh's shape and this rank's position in it, as text. It is None unless the mesh includes this rank
            and excludes some others. Another mesh may have a tensor under the same key, and its rank in the same seat
            then holds the same part of that tensor.
    """

    has_this_rank: bool
    has_rank_zero: bool
    seat: str | None


@dataclass(slots=True)
class Leaf:
    """A tensor of a section, or another object that holds tensors.

    Attributes:
        value: The tensor or the object.
        parts: The plain tensors that are compared for it.
        mesh: The facts about a DTensor's mesh. It is None for any other value.
        fingerprint: The checksum of the parts' values. It is None if there are no parts.
    """

    value: Any
    parts: list[torch.Tensor]
    mesh: MeshFacts | None = None
    fingerprint: int | None = None


class Survey:
    """The leaves of one section, with their fingerprints.

    Args:
        is_thorough: Whether even the optimizer state that DDP keeps equal is read in full. Otherwise a sample will do.

    Attributes:
        leaves: The leaves by address. Megatron's tensors are left out, since their keys are meant to differ between the
            ranks.
        parameters: For an optimizer's state, a fingerprint of the parameters that its groups list. It is None for other
            sections.
    """

    def __init__(self, address: Address, section: Any, live: LiveState, *, is_thorough: bool) -> None:
        self.leaves: dict[Address, Leaf] = {}
        self.parameters = _fingerprint_of_parameters(section)
        facts_by_mesh: dict[int, MeshFacts] = {}
        for leaf_address, value in leaves_of(section, address).items():
            if type(value) is not torch.Tensor and dtensor.is_dtensor(value):
                mesh = value.device_mesh
                facts = facts_by_mesh[id(mesh)] = facts_by_mesh.get(id(mesh)) or _facts_of(mesh)
                parts = plain_parts(dtensor.local_tensor(value)) if facts.seat else []
                self.leaves[leaf_address] = Leaf(value, parts, facts)
            elif type(value) is not torch.Tensor and adapters.is_distributed(value):
                if not isinstance(value, ScatteredTensor):
                    self.leaves[leaf_address] = Leaf(value, [])
            elif parts := plain_parts(value):
                if live.broadcast:
                    parts = [part for part in parts if part.data_ptr() not in live.broadcast]
                self.leaves[leaf_address] = Leaf(value, parts)
        take_fingerprints(self.leaves.values(), sampled=frozenset() if is_thorough else live.averaged_state)

    @cached_property
    def summary(self) -> int:
        """A single fingerprint of the section's keys, its plain tensors and an optimizer's list of parameters."""
        plain = [leaf.fingerprint or 0 for leaf in self.leaves.values() if leaf.mesh is None]
        return _combined([_fingerprint_of_keys(tuple(self.leaves)), self.parameters or 0, *plain])

    @cached_property
    def seated(self) -> dict[Address, Leaf]:
        """The DTensors of which another mesh may hold a copy."""
        return {address: leaf for address, leaf in self.leaves.items() if leaf.mesh and leaf.mesh.seat}


def take_fingerprints(leaves: Iterable[Leaf], sampled: Set[int] = frozenset(), *, as_on_gpu: bool = False) -> None:
    """Sets each leaf's fingerprint. A part whose data pointer is in `sampled` is read only at its ends."""
    leaves = [leaf for leaf in leaves if leaf.parts]
    parts = [part for leaf in leaves for part in leaf.parts]
    numbers = iter(fingerprints(parts, [part.data_ptr() in sampled for part in parts], as_on_gpu=as_on_gpu))
    for leaf in leaves:
        leaf.fingerprint = next(numbers) if len(leaf.parts) == 1 else _combined([next(numbers) for _ in leaf.parts])


def _facts_of(mesh: Any) -> MeshFacts:
    ranks, rank = mesh.mesh.flatten().tolist(), torch.distributed.get_rank()
    has_seat = rank in ranks and len(ranks) < torch.distributed.get_world_size()
    seat = f"{ranks.index(rank)} of {list(mesh.shape)} {mesh.mesh_dim_names}" if has_seat else None
    return MeshFacts(has_this_rank=rank in ranks, has_rank_zero=0 in ranks, seat=seat)


def _fingerprint_of_parameters(section: Any) -> int | None:
    groups = section.get("param_groups") if isinstance(section, dict) else None
    if not (isinstance(groups, list) and all(isinstance(group, dict) and "params" in group for group in groups)):
        return None
    return crc32(ascii([group["params"] for group in groups]).encode())


def _combined(numbers: list[int]) -> int:
    return crc32(array("Q", numbers).tobytes())


@lru_cache(maxsize=16)  # The keys seldom change, and there may be tens of thousands.
def _fingerprint_of_keys(addresses: tuple[Address, ...]) -> int:
    return crc32(ascii(addresses).encode())
