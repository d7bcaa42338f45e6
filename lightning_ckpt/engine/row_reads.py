"""Lets each rank read only its rows of a single file's tensors, and still have them checked.

A record has one checksum for all its bytes. Rank 0 combines the checksums of the ranks' rows, and compares the result
with it. All of this runs in the training thread.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.formats.reader import CheckpointReader, RowSource
from lightning_ckpt.shard import Shape, Shard, StoredTensor


def check_rows_together(rows: RowSource, channel: Channel) -> None:
    """Raises on all ranks if the rows that any has read are damaged. All ranks call this together."""
    unproven = channel.agree("check", rows.spans, lambda spans: rows.unproven(itertools.chain(*spans)), usual=[])
    channel.all_ok("check", lambda: rows.check_alone(unproven))


class RowReads:
    """A `Source` that reads only this rank's rows from a single file.

    Other checkpoints' tensors are left as they are.
    """

    def __init__(self, reader: CheckpointReader) -> None:
        self._file = reader.read_partly()
        self._shapes: dict[str, Shape] = {}  # By the record's name.
        self._rows = self._file.rows(self._shapes) if self._file else None

    def through(self, tensor: StoredTensor) -> StoredTensor:
        """Returns a copy of a stored tensor that reads through this source, or the tensor itself if it cannot.

        What is read from the copy is unchecked until `check` has returned.
        """
        record, starts_record = self._file.record_of(tensor) if self._file else ("", False)
        if not (starts_record and tensor.shape and self._file and record in self._file.sizes):
            return tensor
        is_as_before = self._shapes.setdefault(record, tensor.shape) == tensor.shape
        return replace(tensor, source=self, key=record) if is_as_before else tensor

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills shards that have the stored dtype."""
        assert self._rows is not None
        try:
            self._rows.start_reading(key, shards)
        finally:
            self._rows.finish_reading()

    def check(self, channel: Channel) -> None:
        """Raises if the rows that any rank has read are damaged. All ranks call this together."""
        if self._rows is not None:
            check_rows_together(self._rows, channel)

    def close(self) -> None:
        """Does nothing, since whoever opened the checkpoint closes it."""
