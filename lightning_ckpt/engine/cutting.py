"""Lets each rank of a sharded model read only its part of a single file.

The state is unpickled with blanks (`formats/blanks.py`) in place of the tensors that the model holds sharded. Each
blank is then replaced by a distributed tensor, as a load from a shard directory would give, and each rank reads its
rows. To *cut* a record of the file means to read it in this way. All of it runs in the training thread.
"""

from typing import Any

import torch

from lightning_ckpt import adapters
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.file_contents import Use, leaf_holders, uses_by_record
from lightning_ckpt.engine.requests import LoadRequest, Read
from lightning_ckpt.engine.row_reads import check_rows_together
from lightning_ckpt.engine.sparing import Fills, Unpickled, put_in_live_weights
from lightning_ckpt.formats.blanks import Blanks
from lightning_ckpt.formats.reader import CheckpointReader, PartlyReadFile, RowSource
from lightning_ckpt.shard import Address, Shape
from lightning_ckpt.storage import storage_for

_MIN_CUT_SIZE_IN_STORE = 64 << 10  # From an object store, smaller records are read whole, many in one request.


def unpickle_cut(reader: CheckpointReader, request: LoadRequest, channel: Channel) -> Unpickled | None:
    """Reads and checks this rank's part of a single file. All ranks call this together.

    It returns None on all ranks if any of them needs whole tensors, and then has changed nothing.
    """
    cut = _Cut(reader, request)
    # The target may call collectives, so it is asked only once every rank has succeeded in the first step.
    if not all(channel.agree("load", step, all, usual=True) for step in (cut.survey, cut.read)):
        return None
    check_rows_together(cut.rows, channel)
    return cut.unpickled


class _Cut:
    """Reads one rank's part of a single file, in the two steps `survey` and `read`.

    Each step returns whether the file can still be read in this way, and sets the attributes that the next one needs.
    """

    _file: PartlyReadFile
    _uses: dict[str, list[Use]]
    _targets: dict[Address, torch.Tensor | Read]
    rows: RowSource
    unpickled: Unpickled

    def __init__(self, reader: CheckpointReader, request: LoadRequest) -> None:
        self._reader, self._request = reader, request
        self._is_mounted = storage_for(request.path).is_mounted

    def survey(self) -> bool:
        """Finds out which tensors the state holds."""
        # The ranks may differ in this, as when only one of them has a hook that sees the weights.
        file = self._reader.read_partly() if self._request.cuts_file else None
        if file is None or (uses := uses_by_record(self._reader, file, self._request)) is None:
            return False
        self._file, self._uses = file, uses
        return True

    def read(self) -> bool:
        """Reads this rank's part of the tensors that can be cut, and all of the others."""
        request, file = self._request, self._file
        self._targets = {use.info.address: request.target(use.info) for uses in self._uses.values() for use in uses}
        shapes, skipped, uncut_size = self._sort_records()
        if self._is_mounted and uncut_size * request.coordinator.size > sum(file.sizes.values()):
            return False  # Mapping the file then takes less memory.
        file.read_all_except(shapes.keys() | skipped)
        blanks = Blanks(max(file.sizes.values(), default=0))
        try:
            state = file.skeleton(blanks, map_location=request.map_location, weights_only=request.weights_only)
        except Exception:  # If the blanks did not cause the error, the ordinary load raises it again.
            return False
        request.name_parameters(state, self._reader.written_by_us)
        self.rows = file.rows(shapes)
        fills = Fills(self.rows)
        if isinstance(state.get(request.weights_key), dict):
            put_in_live_weights(state[request.weights_key], request.live_weights, blanks, fills, among=shapes.keys())
        reads = self._replace_blanks(state, blanks)
        if not blanks.are_unused():
            return False
        try:
            for record, tensor in reads:
                self.rows.start_reading(record, adapters.shards_of(tensor, record))
        finally:
            self.rows.finish_reading()
        fills.check()
        self.unpickled = Unpickled(state, fills)
        return True

    def _sort_records(self) -> tuple[dict[str, Shape], set[str], int]:
        """Sorts the file's records by how to read them.

        It returns the shapes of the records to cut, the records to skip, and the total size of the records that the
        model holds sharded but that cannot be cut.
        """
        shapes, skipped, uncut_size = {}, set(), 0
        for record, uses in self._uses.items():
            needed = [use for use in uses if self._targets[use.info.address] is not Read.SKIP]
            size = self._file.sizes[record]
            if not needed:
                skipped.add(record)
            elif all(isinstance(self._targets[use.info.address], torch.Tensor) for use in needed):
                shape = needed[0].info.shape
                if not (shape and all(use.starts_record and use.info.shape == shape for use in needed)) or 0 in shape:
                    uncut_size += size
                elif self._is_mounted or size >= _MIN_CUT_SIZE_IN_STORE:
                    shapes[record] = shape
        return shapes, skipped, uncut_size

    def _replace_blanks(self, state: Any, blanks: Blanks) -> list[tuple[str, torch.Tensor]]:
        """Replaces blanks by empty distributed tensors, and returns the (record, tensor) pairs that must be read."""
        reads = []
        for address, holder in list(leaf_holders(state)):
            target, blank = self._targets.get(address), holder[address[-1]]
            if target is None or not adapters.is_plain(blank) or (record := blanks.source_of(blank)) is None:
                continue
            if isinstance(target, torch.Tensor):
                holder[address[-1]] = adapters.empty_like(target, blank.dtype, tuple(blank.shape), self.rows.empty)
                reads.append((record, holder[address[-1]]))
            elif target is Read.SKIP:
                holder[address[-1]] = blank.to("meta")
        return reads
