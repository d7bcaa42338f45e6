"""Finds out which tensors of a rank's state are rank-local, by comparing their fingerprints with rank 0's.

Rank 0 sends all ranks one fingerprint per section. Once a section has differed on any rank, rank 0 also sends a
fingerprint per tensor in that section, at this save and at every later save. A rank reports only the findings that rank
0 does not know yet. So from the second save on, the comparison takes two steps, in which rank 0 receives nothing and
sends a single answer to all ranks.

A DTensor on a submesh is compared shard by shard. The ranks of rank 0's mesh post the fingerprints of their shards, and
a rank of another mesh compares its shard with the post of the rank at the same position (its *seat*).
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.commit import saving
from lightning_ckpt.engine.rank_local.differences import Differences, describe, text_of
from lightning_ckpt.engine.rank_local.sections import sections_of
from lightning_ckpt.engine.rank_local.survey import Leaf, Survey
from lightning_ckpt.engine.requests import LiveState
from lightning_ckpt.shard import Address
from lightning_ckpt.storage import StoragePath

# Lightning restores no hyperparameters on a resume, and the ranks' resume records already hold their positions in the
# data.
_NEVER_COMPARED = {("hyper_parameters",), ("datamodule_hyper_parameters",), ("loops",)}
_LARGE = 256 << 20  # Gathering more bytes than this on rank 0 would stall training for seconds.

# These are the findings that a rank can report. `_SECTION_DIFFERS` is followed by the section's address.
_SECTION_DIFFERS, _HAS_OVERLAY, _IS_LARGE = "section ", "overlay", "large"


def has_found_own_state(known: set[str]) -> bool:
    """Returns whether these findings say that some rank has had rank-local state."""
    return _HAS_OVERLAY in known


class Outcome(NamedTuple):
    """The result of a comparison. All fields except `differences` are the same on every rank.

    Attributes:
        differences: How this rank's state differs from rank 0's.
        has_overlays: Whether some rank has had rank-local state, at this save or at an earlier save.
        is_large: Whether the rank-local state has been too large to gather on rank 0.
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
        known: The findings of earlier saves. The comparison adds its new findings to this set.
        is_sharded: Whether the state that this rank was given to save has a distributed tensor.
    """

    def __init__(
        self, state: dict[Any, Any], live: LiveState, known: set[str], channel: Channel, *, is_sharded: bool
    ) -> None:
        self._all_sections = sections_of(state)
        sections = self._all_sections.items()
        self._sections = {at: value for at, value in sections if at not in _NEVER_COMPARED and live.is_compared(at)}
        self._live, self._known, self._channel, self._is_sharded = live, known, channel, is_sharded
        optimizers = state.get("optimizer_states")
        self._optimizer_count = len(optimizers) if isinstance(optimizers, list) else None
        self._surveys: dict[tuple[Address, bool], Survey] = {}
        self._peers: dict[str, dict[str, int]] = {}  # The fingerprints that rank 0's mesh has posted, by seat.
        self._differences = Differences()

    def run(self, path: StoragePath, wait_until_idle: Callable[[], None]) -> Outcome:
        """Compares until no rank finds anything new. All ranks call this together."""

        def survey_all() -> None:
            wait_until_idle()
            with saving(path):
                for seat, numbers in self._shards_of_rank_zeros_mesh().items():
                    channel.post(seat, numbers)

        def find() -> list[str]:
            with saving(path):
                return self._new_findings(table) if channel.rank else []

        channel = self._channel
        while True:
            table = channel.agree("compare", survey_all, lambda _: self._table())
            # Every rank adopts rank 0's findings, because an exception may have left the ranks with different findings.
            self._known.clear()
            self._known.update(table["known"])
            findings = channel.agree("findings", find, lambda reports: list(set().union(*reports)), usual=[])
            channel.withdraw_posts()
            self._known.update(findings)
            if set(findings) <= {_HAS_OVERLAY, _IS_LARGE}:
                return Outcome(
                    differences=self._differences,
                    has_overlays=has_found_own_state(self._known),
                    is_large=_IS_LARGE in self._known,
                    rank_zero_is_sharded=table["is_sharded"],
                )

    def _survey(self, address: Address) -> Survey:
        # Where the weights differ, DDP has not kept their optimizer state equal either.
        is_thorough = any(self._has_differed(at) for at in self._sections if at == address or len(at) == 1)
        if (address, is_thorough) not in self._surveys:
            survey = Survey(address, self._sections[address], self._live, is_thorough=is_thorough)
            self._surveys[address, is_thorough] = survey
        return self._surveys[address, is_thorough]

    def _has_differed(self, address: Address) -> bool:
        return _SECTION_DIFFERS + text_of(address) in self._known

    def _shards_of_rank_zeros_mesh(self) -> dict[str, dict[str, int | None]]:
        by_seat: dict[str, dict[str, int | None]] = defaultdict(dict)
        for address in self._sections:
            for at, leaf in self._survey(address).seated.items():
                if leaf.mesh and leaf.mesh.has_rank_zero:
                    by_seat[str(leaf.mesh.seat)][text_of(at)] = leaf.fingerprint
        return by_seat

    def _table(self) -> dict[str, Any]:
        """Returns what rank 0 tells the others about its state."""
        summaries, details = {}, {}
        for address in self._sections:
            survey = self._survey(address)
            if survey.leaves or survey.parameters is not None:
                summaries[text_of(address)] = survey.summary
            if self._has_differed(address):
                details[text_of(address)] = describe(address, survey, self._live)
        return {
            "known": list(self._known),
            "is_sharded": self._is_sharded,
            "optimizer_count": self._optimizer_count,
            "summaries": summaries,
            "details": details,
            "dropped": [text_of(at) for at in self._live.sections_before_hooks if at not in self._all_sections],
            "outside": [text_of(at) for at in self._tensors_without_rank_zero()],
        }

    def _tensors_without_rank_zero(self) -> list[Address]:
        """Returns the DTensors in rank 0's state whose mesh excludes rank 0. All ranks then refer to the same mesh."""
        leaves = (item for address in self._sections for item in self._survey(address).leaves.items())
        return [at for at, leaf in leaves if leaf.mesh and not leaf.mesh.has_rank_zero]

    def _new_findings(self, table: dict[str, Any]) -> list[str]:
        """Compares this rank's state with rank 0's table, and returns what rank 0 does not know yet."""
        outside = set(table["outside"])

        def is_like_its_peer(at: Address, leaf: Leaf) -> bool:
            assert leaf.mesh is not None
            if leaf.mesh.has_rank_zero or text_of(at) in outside:
                return True
            if (seat := str(leaf.mesh.seat)) not in self._peers:
                self._peers[seat] = self._channel.read_post(seat) or {}
            return self._peers[seat].get(text_of(at), -1) == leaf.fingerprint

        self._differences = differences = Differences()
        findings = set()
        for address, section in self._sections.items():
            survey, expected = self._survey(address), table["summaries"].get(text_of(address))
            is_empty = not survey.leaves and survey.parameters is None
            # An empty section means that its state was gathered on rank 0, as under ZeRO. The exception is a pipeline
            # stage without weights.
            if is_empty and (expected is None or not (section or self._live.weight_names(address) is not None)):
                continue
            has_lost_optimizers = address[0] == "optimizer_states" and table["optimizer_count"] is None
            if has_lost_optimizers or text_of(address) in table["dropped"]:
                differences.overruled.update(survey.leaves)
            elif self._has_differed(address):
                details = table["details"].get(text_of(address))
                differences.add_section(
                    address, section, survey, live=self._live, details=details, is_like_its_peer=is_like_its_peer
                )
            elif survey.summary != expected or not all(is_like_its_peer(*item) for item in survey.seated.items()):
                findings.add(_SECTION_DIFFERS + text_of(address))
        if self._optimizer_count is not None and self._optimizer_count < (table["optimizer_count"] or 0):
            differences.optimizer_count = self._optimizer_count

        if differences.needs_overlay:
            findings.add(_HAS_OVERLAY)
        size = sum(part.nbytes for leaf in differences.own.values() for part in leaf.parts)
        if size * (self._channel.size - 1) > _LARGE:
            findings.add(_IS_LARGE)
        return list(findings - self._known)
