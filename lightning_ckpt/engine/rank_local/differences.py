"""Decides which tensors of a section are rank-local. Nothing here talks to other ranks."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning_ckpt.engine.rank_local.fingerprints import plain_parts
from lightning_ckpt.engine.rank_local.sections import MISSING, value_at
from lightning_ckpt.engine.rank_local.survey import Leaf, Survey, take_fingerprints
from lightning_ckpt.engine.requests import LiveState
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.shard import Address

Details = dict[str, Any]  # What `describe` returns, after its trip through JSON.
_NO_SECTION: Details = {"leaves": {}, "weight_names": None, "live_weights": {}, "parameters": None}


@dataclass
class Differences:
    """How one rank's state differs from rank 0's.

    Attributes:
        compared: The addresses of the leaves that were compared individually.
        own: The rank-local leaves, which this rank must store, by address.
        on_rank_zero: The fingerprint of rank 0's tensor at the address of every plain leaf in `own`, where rank 0 has
            such a tensor.
        extra: The addresses of the leaves in `own` that rank 0 lacks.
        overruled: The leaves that a hook has dropped or replaced on rank 0 alone. Rank 0's version is used.
        sections: The sections that this rank must store. A section of model weights maps to the keys that rank 0's
            model has and this rank's model lacks. Any other key that only rank 0 has was added by a hook. All other
            sections map to None.
        optimizer_count: How many optimizers this rank has, if that is fewer than rank 0.
    """

    compared: set[Address] = field(default_factory=set)
    own: dict[Address, Leaf] = field(default_factory=dict)
    on_rank_zero: dict[Address, int] = field(default_factory=dict)
    extra: set[Address] = field(default_factory=set)
    overruled: set[Address] = field(default_factory=set)
    sections: dict[Address, list[str] | None] = field(default_factory=dict)
    optimizer_count: int | None = None

    @property
    def needs_overlay(self) -> bool:
        """Whether this rank must store an overlay, because it cannot be restored from rank 0's state alone."""
        return bool(self.sections) or self.optimizer_count is not None

    def add_section(
        self,
        address: Address,
        section: Any,
        survey: Survey,
        *,
        live: LiveState,
        details: Details | None,
        is_like_its_peer: Callable[[Address, Leaf], bool],
    ) -> None:
        """Compares one section with rank 0's.

        Args:
            details: Describes rank 0's section. It is None if rank 0 has no such section.
            is_like_its_peer: Says whether a DTensor's shard equals the one that rank 0's mesh has in the same seat.
        """
        details, own_before = details or _NO_SECTION, len(self.own)
        entries, rank_zero_names = details["leaves"], set(details["weight_names"] or ())
        # Optimizers with different parameters still number them alike. In that case, an entry that rank 0 lacks is no
        # sign that a hook has dropped it.
        has_other_parameters = survey.parameters not in (None, details["parameters"])
        for at, leaf in survey.leaves.items():
            self.compared.add(at)
            fingerprint, is_averaged_there = entries.get(text_of(at), (MISSING, False))
            is_extra, name = fingerprint is MISSING, _weight_name(at)
            if is_extra and name in rank_zero_names:
                self.overruled.add(at)
            elif leaf.mesh is not None:
                self._add_shard(at, leaf, is_extra=is_extra, is_like_its_peer=is_like_its_peer)
            elif not leaf.parts or fingerprint == leaf.fingerprint:
                continue
            # A hook has replaced this weight on rank 0, so compare with the live weight of rank 0's model instead.
            elif name in details["live_weights"]:
                if details["live_weights"][name] == leaf.fingerprint:
                    self.overruled.add(at)
                else:
                    self._add_own(at, leaf, is_extra=False)
            elif _is_averaged(leaf, live) and not is_averaged_there and not has_other_parameters:
                self.overruled.add(at)
            else:
                self._add_own(at, leaf, is_extra=is_extra)
            if at in self.own and leaf.mesh is None and isinstance(fingerprint, int):
                self.on_rank_zero[at] = fingerprint

        has_own, names = len(self.own) > own_before, live.weight_names(address)
        missing = [tuple(json.loads(text)) for text in entries.keys() - map(text_of, survey.leaves)]
        if names is not None and isinstance(section, dict):
            elsewhere = rank_zero_names - names
            lacks = sorted({at[1] for at in missing if plain_name(str(at[1])) in elsewhere and at[1] not in section})
            # If a hook has renamed the weights, those of rank 0's stage cannot be told from those that a hook added.
            is_renamed = any(at[:1] == address and plain_name(str(at[1])) not in names for at in self.extra)
            if lacks or has_own:
                self.sections[address] = None if is_renamed else lacks
        elif has_own or has_other_parameters or any(_is_left_out(section, at[len(address) :]) for at in missing):
            self.sections[address] = None

    def _add_shard(
        self, at: Address, leaf: Leaf, *, is_extra: bool, is_like_its_peer: Callable[[Address, Leaf], bool]
    ) -> None:
        """Marks a DTensor's shard as rank-local if rank 0's mesh lacks the tensor or holds different values."""
        assert leaf.mesh is not None
        if leaf.mesh.has_rank_zero:
            return
        if leaf.mesh.has_this_rank and (is_extra or not is_like_its_peer(at, leaf)):
            self._add_own(at, leaf, is_extra=is_extra)
        elif is_extra:
            self.overruled.add(at)

    def _add_own(self, at: Address, leaf: Leaf, *, is_extra: bool) -> None:
        self.own[at] = leaf
        if is_extra:
            self.extra.add(at)


def describe(address: Address, survey: Survey, live: LiveState) -> Details:
    """Describes a section of rank 0's state, so that the other ranks can compare their sections tensor by tensor."""
    names, live_weights = live.weight_names(address), live.plain_weights(address)
    replaced = {}
    for at, leaf in survey.leaves.items():
        if leaf.parts and (name := _weight_name(at)) in live_weights:
            parts = plain_parts(live_weights[name])
            if [part.data_ptr() for part in parts] != [part.data_ptr() for part in leaf.parts]:
                replaced[name] = Leaf(live_weights[name], parts)
    take_fingerprints(replaced.values())
    return {
        "leaves": {text_of(at): (leaf.fingerprint, _is_averaged(leaf, live)) for at, leaf in survey.leaves.items()},
        "weight_names": None if names is None else sorted(names),
        "live_weights": {name: leaf.fingerprint for name, leaf in replaced.items()},
        "parameters": survey.parameters,
    }


def text_of(address: Address) -> str:
    """Returns an address as a key for JSON."""
    return json.dumps(address)


def _weight_name(address: Address) -> str:
    return plain_name(str(address[1])) if len(address) == 2 else ""


def _is_averaged(leaf: Leaf, live: LiveState) -> bool:
    return bool(leaf.parts) and all(part.data_ptr() in live.averaged_state for part in leaf.parts)


def _is_left_out(section: Any, path: Address) -> bool:
    """Returns whether this rank has a nested container of rank 0's but lacks the entry at `path`.

    A shorter queue is an example.

    A key that is missing from the section itself does not count, and neither does a None in place of a container.
    Programs use both to leave some state to rank 0.
    """
    for length in range(len(path) - 1, 0, -1):
        if (holder := value_at(section, path[:length])) is not MISSING:
            return isinstance(holder, dict | list | tuple) and value_at(holder, path[length : length + 1]) is MISSING
    return False
