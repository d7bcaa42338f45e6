"""Reads only some rows of the tensors in a single file, and still checks every byte of them.

A record has one CRC-32 for all of its bytes, but the CRC-32s of adjoining spans can be combined into the CRC-32 of the
whole. So each rank notes the checksums of the spans that it has read, and the caller gathers and combines the spans of
all ranks.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from typing_extensions import override

from lightning_ckpt.formats.checksum import bytes_of, combined, joined
from lightning_ckpt.formats.reader import RowSource, Span
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.transfers import SLAB_SIZE
from lightning_ckpt.shard import Shape, Shard, flat_boxes, overlap


class RecordRows(RowSource):
    """Fills shards from records that each start with a row-major tensor. A row is an index of its first dimension."""

    def __init__(self, archive: CheckedZip, shapes: Mapping[str, Shape]) -> None:
        self._archive, self._shapes = archive, shapes
        self._checksums: dict[str, dict[tuple[int, int], int]] = defaultdict(dict)  # By record, and (start, end).

    @override
    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return self._archive.blocks.empty(shape, dtype)

    @override
    def start_checking(self, key: str, shards: Sequence[Shard]) -> None:
        for shard in shards:
            self._check_padding(key, shard)
            for first, stop in self._runs_of(key, shard):
                self._start(key, first * shard.values.itemsize, stop * shard.values.itemsize, None)

    @override
    def start_reading(self, key: str, shards: Sequence[Shard]) -> None:
        shape, transfers = self._shapes[key], self._archive.blocks.transfers
        for shard in shards:
            self._check_padding(key, shard)
            values, runs = shard.values, self._runs_of(key, shard)
            if values.is_cpu and values.is_contiguous() and values.shape[1:] == shape[1:]:
                for (first, stop), into in zip(runs, values.view(-1).split(SLAB_SIZE // values.itemsize), strict=True):
                    self._start(key, first * values.itemsize, stop * values.itemsize, into)
                continue
            for first, stop in runs:
                scratch = transfers.reserve((stop - first) * values.itemsize, for_gpu=values.is_cuda).view(values.dtype)
                wait = self._start(key, first * values.itemsize, stop * values.itemsize, scratch)
                boxes = flat_boxes(shape, first, stop)
                for box, part in zip(boxes, scratch.split([math.prod(box.shape) for box in boxes]), strict=True):
                    if common := overlap(box, shard.box):
                        transfers.add(
                            wait, Shard(box.offset, part.view(box.shape)).within(common), shard.within(common)
                        )

    @override
    def finish_reading(self) -> None:
        self._archive.finish_checks()

    @override
    def spans(self) -> list[Span]:
        return [
            Span(key, *span, checksum) for key, spans in self._checksums.items() for span, checksum in spans.items()
        ]

    @override
    def unproven(self, spans: Iterable[Span]) -> list[str]:
        by_record: dict[str, set[tuple[int, int, int]]] = defaultdict(set)  # Replicas have read the same spans.
        for key, start, end, checksum in spans:
            by_record[key].add((start, end, checksum))
        return [key for key, found in by_record.items() if not self._add_up(key, found)]

    @override
    def check_alone(self, keys: Iterable[str]) -> None:
        for key in keys:
            # Overlapping spans cannot be combined. So each round picks spans that do not overlap, reads the gaps
            # between them, and checks the result, until every span has been part of a round.
            unchecked = sorted(self._checksums.get(key, ()))
            while unchecked:
                series = self._complete_series(key, unchecked)
                self.finish_reading()
                if not self._add_up(key, [(*span, self._checksums[key][span]) for span in series]):
                    raise self._archive.mismatch_in(key)
                unchecked = sorted(set(unchecked).difference(series))

    def _check_padding(self, key: str, shard: Shard) -> None:
        """Starts checking what follows the tensor in its record, if this shard has the last row."""
        shape, record_size = self._shapes[key], self._archive.storages[key].size
        size = math.prod(shape) * shard.values.itemsize
        if shard.offset[0] + len(shard.values) == shape[0] and size < record_size:
            self._start(key, size, record_size, None)

    def _complete_series(self, key: str, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Picks non-overlapping spans from a sorted list, starts checking the gaps, and returns the spans and gaps."""
        size, position, series = self._archive.storages[key].size, 0, []
        for start, end in (*spans, (size, size)):
            if start > position:
                self._start(key, position, start, None)
                series.append((position, start))
            if start >= position:
                series += [(start, end)] * (end > start)
                position = end
        return series

    def _add_up(self, key: str, spans: Iterable[tuple[int, int, int]]) -> bool:
        """Returns whether these (start, end, checksum) spans cover the record exactly once, and match its checksum."""
        position, total, record = 0, 0, self._archive.storages[key]
        for start, end, checksum in sorted(spans):
            if start != position:
                return False
            position, total = end, combined(total, checksum, end - start)
        return (position, total) == (record.size, record.checksum)

    def _runs_of(self, key: str, shard: Shard) -> list[tuple[int, int]]:
        """Returns the rows that a shard touches, as ranges of the flattened tensor that each fit a slab."""
        row_size, step = math.prod(self._shapes[key][1:]), SLAB_SIZE // shard.values.itemsize
        first = shard.offset[0] * row_size
        stop = first + len(shard.values) * row_size
        return [(start, min(start + step, stop)) for start in range(first, stop, step)]

    def _start(self, key: str, start: int, end: int, into: torch.Tensor | None) -> Callable[[], None]:
        # The reader threads write to `into` by its address. The default argument keeps it alive until they are done.
        def note(checksums: list[int], kept_alive: object = into) -> None:
            checksum = joined(checksums, end - start)
            # An earlier check has read the same span, and its bytes have changed since then.
            if self._checksums[key].setdefault((start, end), checksum) != checksum:
                raise self._archive.mismatch_in(key)

        return self._archive.start_span(key, start, end, None if into is None else bytes_of(into), note)
