"""Lets ranks read parts of a single file's tensors, without each reading all of a tensor to check its one checksum."""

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
    """The `Source` through which one rank reads. For any checkpoint but a single file, it changes nothing."""

    def __init__(self, reader: CheckpointReader) -> None:
        self._file = reader.read_partly()
        self._shapes: dict[str, Shape] = {}  # By the record's name.
        self._rows = self._file.rows(self._shapes) if self._file else None

    def through(self, tensor: StoredTensor) -> StoredTensor:
        """Returns the same tensor of the inert state. What is read from it is checked only by `check`."""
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
        """Checks all that the ranks have read. They call this together."""
        if self._rows is not None:
            check_rows_together(self._rows, channel)

    def close(self) -> None:
        """Does nothing, since whoever opened the checkpoint closes it."""
