"""Joins the state that ranks held under different keys, as pipeline stages do, for a load on another layout."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_ckpt.engine.rank_local.overlay import SHARD, is_shard_record
from lightning_ckpt.engine.rank_local.sections import MISSING, NESTED, edited, value_at
from lightning_ckpt.formats.keys import OVERLAYS
from lightning_ckpt.shard import Address, Box, Region, Shard, StoredTensor, cut, shape_of, tiles_exactly


@dataclass(eq=False)
class _JoinedShards:
    """The `Source` of a tensor whose parts lie in several overlays.

    Attributes:
        parts: Each part's region and values, by the text of its region.
    """

    parts: dict[str, tuple[Region, StoredTensor]] = field(default_factory=dict)

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills the shards from the parts."""
        for region, values in self.parts.values():
            for shard in cut(region, values.whole()):
                shard.copy_to(shards)

    def close(self) -> None:
        """Does nothing, since the overlays' readers hold the files."""

    def boxes(self) -> list[Box]:
        """Returns the boxes that the parts cover."""
        regions = [region for region, _ in self.parts.values()]
        return [shard.box for region in regions for shard in cut(region, torch.empty(shape_of(region), device="meta"))]


class StageJoiner:
    """Adds to rank 0's state the weights that only other ranks held, and their optimizer state if it is keyed by name.

    Call `add` for each overlay, and then `finish`. It involves no other rank.

    Attributes:
        has_stages: Whether the ranks' weights had different keys.
    """

    def __init__(self, state: dict[Any, Any]) -> None:
        self.has_stages = False
        self._state = state
        self._unplaced: dict[Address, None] = {}  # This dict serves as an ordered set.
        self._fingerprints: dict[tuple[Address, str], set[int]] = defaultdict(set)
        self._joined: dict[Address, StoredTensor] = {}
        self._added: set[Address] = set()  # The weights, and the parameters' optimizer states, that rank 0 lacked.

    def add(self, header: dict[str, Any], read_overlay: Callable[[], dict[Any, Any]]) -> None:
        """Adds an overlay. `read_overlay` is called only if the overlay has a tensor that rank 0 lacks."""
        self.has_stages |= any(header["lacks"].values())
        self._unplaced.update((address, None) for address, _, is_extra in header["own"] if not is_extra)
        extras = [(address, fingerprint) for address, fingerprint, is_extra in header["own"] if is_extra]
        overlay = read_overlay() if extras else {}
        for address, fingerprint in extras:
            value = value_at(overlay, address)
            if not self._make_room(overlay, address) or (is_shard_record(value) and value["is_partial"]):
                self._unplaced[address] = None
                continue
            self.has_stages = True
            self._fingerprints[address, str(value["region"]) if is_shard_record(value) else ""].add(fingerprint)
            if is_shard_record(value):
                self._add_part(address, value)

    def finish(self, load: Callable[[StoredTensor], object]) -> list[Address]:
        """Loads the joined tensors into the state with `load`, and returns the addresses that differ by rank."""
        self._unplaced.update((address, None) for (address, _), seen in self._fingerprints.items() if len(seen) > 1)
        for address, tensor in self._joined.items():
            holder, source = value_at(self._state, address[:-1]), tensor.source
            assert isinstance(source, _JoinedShards)
            if tiles_exactly(tensor.shape, source.boxes()):
                holder[address[-1]] = load(tensor)
            else:  # Several meshes have cut tensors of this name in different ways.
                self._unplaced[address] = None
        for address in self._added:
            holder = value_at(self._state, address[:-1])
            value = edited(holder[address[-1]], address, lambda _, value: MISSING if is_shard_record(value) else value)
            holder[address[-1]] = value
            if value is MISSING:
                del holder[address[-1]]
        return list(self._unplaced)

    def _make_room(self, overlay: dict[Any, Any], address: Address) -> bool:
        """Copies the entry that holds this tensor into the state, if needed. Returns False if it has no place there."""
        if any(address[:length] in self._added for length in range(1, len(address) + 1)):
            return True
        match address:
            case (root, *_) if root not in self._state and root not in NESTED:
                entry = address[:1]
            case (root, _) if root in overlay[OVERLAYS]["lacks"]:  # It is a weight.
                entry = address
            case ("optimizer_states", int(), "state", str(), *_) if self._add_to_its_group(overlay, address[:4]):
                entry = address[:4]
            case (_, "state", str(), *_) if self._add_to_its_group(overlay, address[:3]):  # It is a Fabric's optimizer.
                entry = address[:3]
            case _:
                return False
        value_at(self._state, entry[:-1])[entry[-1]] = value_at(overlay, entry)
        self._added.add(entry)
        return True

    def _add_to_its_group(self, overlay: dict[Any, Any], entry: Address) -> bool:
        """Adds the parameter whose state is at `entry` to rank 0's group with the same index as in the overlay."""
        *optimizer, _, name = entry
        groups, own_groups = (value_at(tree, (*optimizer, "param_groups")) for tree in (self._state, overlay))
        if not (isinstance(groups, list) and isinstance(own_groups, list) and len(groups) == len(own_groups)):
            return False
        if any(name in group["params"] for group in groups):
            return False
        for group, own_group in zip(groups, own_groups, strict=True):
            if name in own_group["params"]:
                group["params"] = [*group["params"], name]
                if _settings_of(group) != _settings_of(own_group):
                    self._unplaced[(*optimizer, "param_groups")] = None
        return True

    def _add_part(self, address: Address, record: dict[str, Any]) -> None:
        values = StoredTensor.of(record[SHARD])
        empty = StoredTensor(_JoinedShards(), key="", dtype=values.dtype, shape=tuple(record["shape"]))
        source = self._joined.setdefault(address, empty).source
        assert isinstance(source, _JoinedShards)
        region = [[range(*run) for run in runs] for runs in record["region"]]
        source.parts.setdefault(str(record["region"]), (region, values))


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Returns an optimizer group's plain numbers, such as its learning rate."""
    return {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
