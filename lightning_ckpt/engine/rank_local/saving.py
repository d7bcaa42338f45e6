"""Adds the ranks' overlays to a save, as separate files in a shard directory or else as bytes in rank 0's state."""

import io
from collections.abc import Callable
from typing import Any

import torch

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.commit import saving
from lightning_ckpt.engine.rank_local.comparison import Comparison, Outcome
from lightning_ckpt.engine.rank_local.overlay import build_overlay
from lightning_ckpt.engine.rank_local.sections import edited
from lightning_ckpt.engine.rank_state import gather_rank_states
from lightning_ckpt.engine.requests import SaveRequest
from lightning_ckpt.engine.split import FoundTensors, distributed_tensors, file_pickler, find_tensors
from lightning_ckpt.engine.staging import PlannedFile
from lightning_ckpt.engine.wrapped import pack, replaced
from lightning_ckpt.formats.keys import OVERLAYS
from lightning_ckpt.formats.sharded.directory import overlay_file
from lightning_ckpt.formats.torch_zip.layout import ZipLayout
from lightning_ckpt.shard import LazyTensor


class RankLocalSave:
    """Compares the ranks' states, and sets aside this rank's rank-local tensors. All ranks construct it together.

    Only the training thread uses it. The request's state must be a dict.

    Args:
        known: The findings of earlier saves. The comparison adds its new findings to this set.
        wait_until_idle: Waits for the save in flight, whose channel shares the connection.

    Attributes:
        state: The request's state, with None in place of what this rank has set aside or must not write.
        found: The tensors of that state.
        outcome: The result of the comparison.
    """

    def __init__(
        self,
        request: SaveRequest,
        found: FoundTensors,
        channel: Channel,
        *,
        known: set[str],
        wait_until_idle: Callable[[], None],
    ) -> None:
        assert isinstance(request.state, dict)
        self._request, self._channel = request, channel
        self.state: dict[Any, Any] = request.state
        self.found = found
        ungathered = {key: value for key, value in request.live.ungathered.items() if key in self.state}
        self._compared_state = {**self.state, **ungathered}
        is_sharded = any(distributed_tensors(found))
        comparison = Comparison(self._compared_state, request.live, known, channel, is_sharded=is_sharded)
        self.outcome: Outcome = comparison.run(request.path, wait_until_idle)
        differences = self.outcome.differences
        if set_aside := differences.overruled | differences.own.keys():
            self.state = edited(self.state, (), lambda address, value: None if address in set_aside else value)
            self.found = find_tensors(self.state)

    def gather_into_state(self) -> None:
        """Adds all overlays to rank 0's state, for a checkpoint that it writes alone. All ranks call this together."""
        if self.outcome.has_overlays:
            overlays = gather_rank_states(self._channel, self._encode)
            if any(overlays):
                self.state = {**self.state, OVERLAYS: {**self._header(), "overlays": overlays}}

    def announce_files(self) -> None:
        """Notes in the state that every rank except rank 0 writes its overlay as a file, which `plan_file` plans."""
        self.state = {**self.state, OVERLAYS: self._header()}

    def plan_file(self) -> PlannedFile:
        """Lays out this rank's overlay as a `torch.save` file, whose tensors are staged like any others."""
        overlay, found = self._packed_overlay()
        pickler = file_pickler(found)
        skeleton = pickler.skeleton(overlay)
        file_layout = ZipLayout([(key, storage.nbytes) for key, storage in pickler.storages.items()])
        name, tensors = overlay_file(self._channel.rank), list(pickler.storages.values())
        return PlannedFile(name, file_layout.with_records(skeleton.records()), tensors)

    def _header(self) -> dict[str, Any]:
        request = self._request
        return {
            "world_size": self._channel.size,
            "layout": request.live.parallel_layout,
            "weights": [*request.weight_keys],
        }

    def _packed_overlay(self) -> tuple[Any, FoundTensors]:
        overlay = build_overlay(self._compared_state, self.outcome.differences)
        return pack(overlay, find_tensors(overlay), "file", self._request.weight_keys)

    def _encode(self) -> bytes | None:
        if not self.outcome.differences.needs_overlay:
            return None
        with saving(self._request.path):
            overlay, found = self._packed_overlay()
            values = {key: tensor.compute() for key, (_, tensor) in found.items() if isinstance(tensor, LazyTensor)}
            torch.save(replaced(overlay, values), stream := io.BytesIO())
            return stream.getvalue()
