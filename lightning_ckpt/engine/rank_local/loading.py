"""Gets the overlays out of a checkpoint that is being loaded. Nothing here talks to other ranks."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_ckpt.engine.rank_local.overlay import apply_overlay, edited_since, has_meshes_for, some_names
from lightning_ckpt.engine.rank_local.stages import StageJoiner
from lightning_ckpt.engine.requests import LoadRequest, RankRole
from lightning_ckpt.errors import damaged
from lightning_ckpt.formats import parsing
from lightning_ckpt.formats.keys import OVERLAYS, OWN_TENSORS
from lightning_ckpt.formats.opening import open_bytes
from lightning_ckpt.formats.reader import CheckpointReader
from lightning_ckpt.shard import Address, StoredTensor
from lightning_ckpt.storage import StoragePath


@dataclass(frozen=True, kw_only=True)
class StoredOverlays:
    """The overlays of an open checkpoint.

    Attributes:
        world_size: How many ranks saved.
        layout: Their parallel layout, if the save knew it.
        weight_keys: The keys at the state's root that hold a model's weights.
        encoded: The serialized overlays, indexed by rank. It is None if the overlays are files in a shard directory.
    """

    path: StoragePath
    reader: CheckpointReader
    world_size: int
    layout: str | None
    weight_keys: list[Any]
    encoded: list[bytes | None] | None

    @staticmethod
    def take_from(state: Any, reader: CheckpointReader, path: StoragePath) -> "StoredOverlays | None":
        """Removes the overlays' header from a loaded state and parses it. Returns None if the state has no header."""
        header = state.get(OVERLAYS) if isinstance(state, dict) else None
        if header is None or "own" in header:  # A header with "own" belongs to an overlay itself.
            return None
        del state[OVERLAYS]
        with parsing(damaged(path, "its list of overlays cannot be parsed")):
            return StoredOverlays(
                path=path,
                reader=reader,
                world_size=header["world_size"],
                layout=header["layout"],
                weight_keys=header["weights"],
                encoded=header.get("overlays"),
            )

    def ranks(self) -> Iterator[int]:
        """Yields the ranks that have stored an overlay."""
        return filter(self.has, range(self.world_size))

    def has(self, rank: int) -> bool:
        """Returns whether this rank has stored an overlay."""
        return rank > 0 and (self.encoded is None or bool(self.encoded[rank]))

    def open(self, rank: int) -> AbstractContextManager[CheckpointReader]:
        """Opens a rank's overlay."""
        if self.encoded is None:
            return self.reader.open_overlay(rank)
        return open_bytes(self.path, self.encoded[rank] or b"")

    def match_layout_of(self, role: RankRole) -> bool:
        """Returns whether the checkpoint was saved with the same world size and parallel layout as `role` has."""
        return role.world_size == self.world_size and (role.layout == self.layout or None in (role.layout, self.layout))

    def weights_among(self, addresses: list[Address]) -> list[Address]:
        """Returns the addresses that belong to weights, which matter even if training is not resumed."""
        return [address for address in addresses if address[0] in self.weight_keys]

    def explain(self, unplaced: list[Address]) -> str:
        """Returns a message that names the tensors that differed between ranks, and says whose values are loaded."""
        layout = "" if self.layout in (None, str(self.world_size)) else f" with the layout {self.layout}"
        return (
            f"{self.path} holds state that differs by rank: {some_names(unplaced)}. Only the lowest rank's is taken "
            f"here. To give each rank its own, load it on {self.world_size} ranks{layout}."
        )


def place_overlays(
    state: dict[Any, Any],
    overlays: StoredOverlays,
    request: LoadRequest,
    *,
    read: Callable[[CheckpointReader], dict[Any, Any]],
    load_whole: Callable[[StoredTensor], object],
) -> bool:
    """Restores this rank's rank-local tensors in a loaded state.

    On another parallel layout, it joins the ranks' tensors instead, and warns about those that it cannot join.

    Args:
        read: Loads an open overlay, with its header.
        load_whole: Reads a tensor that has been joined from several ranks' shards.

    Returns:
        Whether the state now has the weights of several pipeline stages, of which the caller may want only some.
    """

    def read_overlay(rank: int) -> dict[Any, Any]:
        with overlays.open(rank) as reader:
            return read(reader)

    role = request.role
    if role is not None and overlays.match_layout_of(role):
        if not overlays.has(role.rank):
            state[OWN_TENSORS] = []
            return False
        overlay, meshes = read_overlay(role.rank), role.meshes()
        if not overlays.reader.written_by_us and (changed := edited_since(overlay, state)):
            warnings.warn(
                f"lightning_ckpt: {overlays.path} has been edited at {some_names(changed)}, so rank {role.rank} takes "
                "rank 0's state, and not what was its own.",
                stacklevel=1,
            )
            state[OWN_TENSORS] = []
            return False
        if has_meshes_for(overlay, meshes):
            apply_overlay(state, overlay, meshes)
            state[OWN_TENSORS] = [address for address, _, _ in overlay[OVERLAYS]["own"]]
            return False

    joiner = StageJoiner(state)
    for rank in overlays.ranks():
        with overlays.open(rank) as reader:
            header = reader.inert_skeleton({})[OVERLAYS]
        joiner.add(header, partial(read_overlay, rank))
    unplaced = joiner.finish(load_whole)
    if role is None or not role.resumes_training:
        unplaced = overlays.weights_among(unplaced)
    if unplaced and (role is None or role.rank == 0 or overlays.match_layout_of(role)):
        warnings.warn(f"lightning_ckpt: {overlays.explain(unplaced)}", stacklevel=1)
    return joiner.has_stages
