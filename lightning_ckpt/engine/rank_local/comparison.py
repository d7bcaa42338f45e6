"""Finds out which tensors of a rank's state are its own, by comparing fingerprints with rank 0's.

Rank 0 sends all ranks one number for each section. Once a section has differed on any rank, it also sends a number for
each tensor in it, at this save and at every later one. A rank reports only what rank 0 does not know yet. So from the
second save on, the comparison is two steps in which rank 0 receives nothing and sends one answer for all.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_ckpt.adapters import dtensor
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.commit import saving
from lightning_ckpt.engine.rank_local.fingerprints import plain_parts
from lightning_ckpt.engine.rank_local.sections import sections_of
from lightning_ckpt.engine.rank_local.survey import Leaf, Survey, take_fingerprints
from lightning_ckpt.engine.requests import LiveState
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.shard import Address
from lightning_ckpt.storage import StoragePath

# Lightning restores no hyperparameters on a resume, and the ranks' records hold their places in the data.
_NEVER_COMPARED = {("hyper_parameters",), ("datamodule_hyper_parameters",), ("loops",)}
_LARGE = 256 << 20  # Gathering more bytes than this on rank 0 would stall training for seconds.

# These are the findings. The first two are followed by an address.
_SECTION_DIFFERS, _MESHES_DIFFER = "section ", "meshes "
_HAS_OVERLAY, _IS_LARGE = "overlay", "large"


@dataclass
class Differences:
    """How one rank's state differs from rank 0's.

    Attributes:
        compared: The addresses of the leaves that were compared one by one.
        own: The leaves that this rank must store, by address.
        extra: Those of their addresses that rank 0 lacks.
        overruled: The leaves that a hook has dropped or replaced on rank 0 alone, whose word counts.
        sections: The sections that this rank must store. For a model's weights, each has the keys of rank 0's that are
            not this rank's, and any other key of rank 0's is a hook's addition. For any other section it has None.
        findings: What all ranks must know.
    """

    compared: set[Address] = field(default_factory=set)
    own: dict[Address, Leaf] = field(default_factory=dict)
    extra: set[Address] = field(default_factory=set)
    overruled: set[Address] = field(default_factory=set)
    sections: dict[Address, list[str] | None] = field(default_factory=dict)
    findings: set[str] = field(default_factory=set)


class Outcome(NamedTuple):
    """The result of a comparison. All but `differences` is the same on every rank.

    Attributes:
        differences: This rank's.
        has_overlays: Whether some rank has had state of its own, at this save or at an earlier one.
        is_large: Whether that has been too much to gather on rank 0.
        rank_zero_is_sharded: Whether rank 0's state has a distributed tensor.
    """

    differences: Differences
    has_overlays: bool
    is_large: bool
    rank_zero_is_sharded: bool


class Comparison:
    """Compares the ranks' states for one save, in the training thread.

    Args:
        state: This rank's state, with the weights and optimizers as it holds them, and not as they were gathered.
        known: The findings of earlier saves, to which it adds.
        is_sharded: Whether the state that this rank was given to save has a distributed tensor.
    """

    def __init__(self, state: dict[Any, Any], live: LiveState, known: set[str], *, is_sharded: bool) -> None:
        skipped = {*_NEVER_COMPARED, *live.from_rank_zero}
        self._sections = {address: value for address, value in sections_of(state).items() if address not in skipped}
        self._live, self._known, self._is_sharded = live, known, is_sharded
        self._has_optimizers = "optimizer_states" in state
        self._surveys: dict[tuple[Address, bool], Survey] = {}
        self._differences = Differences()

    def run(self, channel: Channel, path: StoragePath, wait_until_idle: Callable[[], None]) -> Outcome:
        """Compares until no rank finds anything new. All ranks call this together."""

        def survey_all() -> None:
            wait_until_idle()
            with saving(path):
                for address in self._sections:
                    self._survey(address)

        def find() -> list[str]:
            with saving(path):
                return self._new_findings(table, channel.size) if channel.rank else []

        while True:
            table = channel.agree("compare", survey_all, lambda _: self._table())
            self._known.clear()  # Rank 0's counts, in case an exception has left the ranks with different ones.
            self._known.update(table["known"])
            findings = channel.agree("findings", find, lambda reports: list(set().union(*reports)), usual=[])
            self._known.update(findings)
            if set(findings) <= {_HAS_OVERLAY, _IS_LARGE}:
                return Outcome(
                    differences=self._differences,
                    has_overlays=_HAS_OVERLAY in self._known,
                    is_large=_IS_LARGE in self._known,
                    rank_zero_is_sharded=table["is_sharded"],
                )

    def _survey(self, address: Address) -> Survey:
        key = address, self._has_differed(address)
        if key not in self._surveys:
            self._surveys[key] = Survey(address, self._sections[address], self._live, is_thorough=key[1])
        return self._surveys[key]

    def _has_differed(self, address: Address) -> bool:
        return _SECTION_DIFFERS + _text(address) in self._known

    def _table(self) -> dict[str, Any]:
        """Returns what rank 0 tells the others about its state."""
        summaries, details = {}, {}
        for address in self._sections:
            survey = self._survey(address)
            if survey.leaves:
                summaries[_text(address)] = survey.summary
            if self._has_differed(address):
                names = self._live.weight_names(address)
                details[_text(address)] = {
                    "leaves": {
                        _text(at): (leaf.fingerprint, self._is_live(leaf)) for at, leaf in survey.leaves.items()
                    },
                    "weight_names": None if names is None else sorted(names),
                }
        return {
            "known": list(self._known),
            "is_sharded": self._is_sharded,
            "has_optimizers": self._has_optimizers,
            "summaries": summaries,
            "details": details,
        }

    def _new_findings(self, table: dict[str, Any], world_size: int) -> list[str]:
        """Compares this rank's state with rank 0's table, and returns what rank 0 does not know yet."""
        self._differences = differences = Differences()
        for address, section in self._sections.items():
            survey, expected = self._survey(address), table["summaries"].get(_text(address), {})
            # A section without tensors was gathered on rank 0, as ZeRO's is, unless it is a stage without weights.
            if not survey.leaves and not (expected and self._live.weight_names(address) is not None):
                continue
            if address[0] == "optimizer_states" and not table["has_optimizers"]:
                differences.overruled.update(survey.leaves)
            elif self._has_differed(address):
                self._compare_leaves(address, section, table["details"].get(_text(address)))
            elif not expected or any(expected.get(group, number) != number for group, number in survey.summary.items()):
                differences.findings.add(_SECTION_DIFFERS + _text(address))

        if differences.sections:
            differences.findings.add(_HAS_OVERLAY)
        size = sum(part.nbytes for leaf in differences.own.values() for part in leaf.parts)
        if size * (world_size - 1) > _LARGE:
            differences.findings.add(_IS_LARGE)
        return list(differences.findings - self._known)

    def _compare_leaves(self, address: Address, section: Any, details: dict[str, Any] | None) -> None:
        differences, own_before = self._differences, len(self._differences.own)
        entries = details["leaves"] if details else {}
        rank_zero_names = set(details["weight_names"] or ()) if details else set()
        for at, leaf in self._survey(address).leaves.items():
            differences.compared.add(at)
            entry = entries.get(_text(at))
            is_rank_zeros_weight = len(at) == 2 and plain_name(str(at[1])) in rank_zero_names
            if entry is None and (is_rank_zeros_weight or self._is_kept_equal(leaf)):
                differences.overruled.add(at)
            elif leaf.mesh is not None:
                self._compare_shard(at, leaf, entry)
            elif not leaf.parts or (entry is not None and entry[0] == leaf.fingerprint):
                continue
            elif entry is not None and not entry[1] and self._is_live(leaf):
                differences.overruled.add(at)
            else:
                self._add_own(at, leaf, is_extra=entry is None)

        lacks, names = None, self._live.weight_names(address)
        if names is not None and isinstance(section, dict):
            others = rank_zero_names - names
            keys = [at[1] for at in map(json.loads, entries) if len(at) > 1] if others else []
            lacks = sorted({key for key in keys if plain_name(str(key)) in others and key not in section})
        if lacks or len(differences.own) > own_before:
            differences.sections[address] = lacks

    def _compare_shard(self, at: Address, leaf: Leaf, entry: Any) -> None:
        """Takes a DTensor's shard for this rank's own if its mesh has a tensor that rank 0's mesh does not."""
        assert leaf.mesh is not None
        if leaf.mesh.has_rank_zero:
            return
        finding = _MESHES_DIFFER + _text(at)
        if entry is not None and None not in (entry[0], leaf.fingerprint) and entry[0] != leaf.fingerprint:
            self._differences.findings.add(finding)  # Only the mesh's first rank can tell.
        if entry is None and not leaf.mesh.has_this_rank:
            self._differences.overruled.add(at)
        elif leaf.mesh.has_this_rank and (entry is None or finding in self._known):
            shard = Leaf(leaf.value, plain_parts(dtensor.local_tensor(leaf.value)), leaf.mesh)
            take_fingerprints([shard], sampled=frozenset())
            self._add_own(at, shard, is_extra=entry is None)

    def _add_own(self, at: Address, leaf: Leaf, *, is_extra: bool) -> None:
        self._differences.own[at] = leaf
        if is_extra:
            self._differences.extra.add(at)

    def _is_live(self, leaf: Leaf) -> bool:
        """Returns whether it is the model's or an optimizer's very memory, and not something that a hook has made."""
        return leaf.mesh is None and any(part.data_ptr() in self._live.addresses for part in leaf.parts)

    def _is_kept_equal(self, leaf: Leaf) -> bool:
        return bool(leaf.parts) and all(part.data_ptr() in self._live.reduced for part in leaf.parts)


def _text(address: Address) -> str:
    return json.dumps(address)
