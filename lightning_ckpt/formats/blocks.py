"""Reads and checksums many ranges of files at once."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

import torch

from lightning_ckpt.formats.arena import Arena
from lightning_ckpt.formats.checksum import BLOCK_SIZE, crc32
from lightning_ckpt.formats.small_reads import Check, SmallReads
from lightning_ckpt.formats.transfers import TransferRing
from lightning_ckpt.shard import Shape
from lightning_ckpt.storage import Reader
from lightning_ckpt.storage.remote.parallel import REQUESTS
from lightning_ckpt.storage.remote.shared_downloads import SharedDownloads

_TASK_SIZE = 8 * BLOCK_SIZE  # How many bytes a reader thread takes at a time.
_SMALL = 256 << 10  # A range of fewer bytes is not handed to a thread, and is read together with its neighbours.
_MAX_WARM_THREADS = 8
# For bytes that the page cache lacks. A fast disk needs eight reads in flight, and a thread spends half its time on
# page faults and checksums.
_COLD_THREADS = 16

# A callback that receives the number of bytes read since its last call. The reader threads call it too.
Progress = Callable[[int], object]


def tensor_over(storage: torch.UntypedStorage, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Returns a row-major tensor that starts at the first byte of a CPU storage."""
    # Torch's annotations lack this form of `set_`, which works out the strides.
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)  # type: ignore[call-overload, no-any-return]


@dataclass(eq=False)
class _PendingRead:
    """A range that the reader threads are working on. Each future gives the block checksums of one part, in order."""

    futures: list[Future[list[int]]]
    check: Check | None

    def finish(self) -> None:
        """Waits for the range and checks it, unless it has passed its check already."""
        if self.check is not None:
            self.check([checksum for future in self.futures for checksum in future.result()])
            self.futures, self.check = [], None


class BlockReader:
    """Reads ranges of files on a pool of reader threads, and takes a checksum of every block.

    A caller starts any number of reads and then calls `finish`. Only one thread may call the methods.

    Args:
        progress: A callback that receives the number of bytes of each read.
        bypasses_cache: Whether large reads bypass the page cache if it does not hold their bytes. That is faster,
            unless another process on the host needs the same bytes. A read that only checks always fills the page
            cache, for the benefit of the real read that follows.
        shared: Shares downloads between the ranks of this host. Pass it only if they all read the same ranges.

    Attributes:
        transfers: Copies bytes that have been read to tensors that cannot be read into directly, such as GPU tensors.
    """

    def __init__(
        self, progress: Progress | None = None, *, bypasses_cache: bool = False, shared: SharedDownloads | None = None
    ) -> None:
        self._progress, self._bypasses_cache, self._shared = progress, bypasses_cache, shared
        self._pools: dict[int, ThreadPoolExecutor] = {}  # By their number of threads.
        self._pending: list[_PendingRead] = []
        self._small, self._arena = SmallReads(self._start_fetch), Arena()
        self.transfers = TransferRing()

    def start(self, file: Reader, offset: int, size: int, into: memoryview | None, check: Check) -> Callable[[], None]:
        """Starts reading `size` bytes of a file from `offset`. It may raise the error of an earlier range.

        Args:
            file: The file, which must stay open until `finish` has returned.
            offset: Where the range starts. Its blocks are counted from here.
            size: The length of the range in bytes.
            into: The memory to fill, which must stay alive until `finish` has returned. With None, the bytes are only
                checksummed.
            check: A callback that receives the checksum of each block. It is called on the calling thread, at the
                latest during the next `finish`.

        Returns:
            A function that waits for this range, and checks it.
        """
        if size < _SMALL:
            self._small.add(file, offset, size, into, check)
            return self._small.finish
        is_cold = self._bypasses_cache and into is not None and file.is_cold(offset, size)
        pool, futures = self._pool_for(file, is_cold), []
        for start in range(0, size, _TASK_SIZE):
            part_size = min(_TASK_SIZE, size - start)
            part = None if into is None else into[start : start + part_size]
            futures.append(pool.submit(self._read_part, file, offset + start, part_size, part, is_cold))
        self._pending.append(_PendingRead(futures, check))
        return self._pending[-1].finish

    def start_into_new_memory(
        self, file: Reader, ranges: Sequence[tuple[int, int]], check: Callable[[list[list[int]]], None]
    ) -> list[torch.UntypedStorage]:
        """Starts reading many (offset, size) ranges into new CPU storages, and returns those storages.

        Unlike in `start`, `check` is called only once, with a list of block checksums for each range. This keeps the
        cost low when there are thousands of ranges.
        """
        storages: list[torch.UntypedStorage] = []
        found: list[list[int]] = [[]] * len(ranges)
        allocate, note = self._arena.allocate, found.__setitem__

        # The reader threads write to the storages by their addresses. The default argument keeps them alive.
        def check_all(_: object, kept_alive: object = storages) -> None:
            check(found)

        try:
            for position, (offset, size) in enumerate(ranges):
                storage, memory = allocate(size, offset)
                storages.append(storage)
                (self._small.add if size < _SMALL else self.start)(file, offset, size, memory, partial(note, position))
        finally:
            self._pending.append(_PendingRead([], check_all))
        return storages

    def finish(self) -> None:
        """Waits for all reads that have been started, their checks and their transfers. It raises the first error."""
        pending, self._pending = self._pending, []
        try:
            self._small.finish()
            self.transfers.finish()
            for read in pending:
                read.finish()
        except BaseException:
            # The caller may free the target memory once it sees the error, so every thread must have stopped writing to
            # it.
            wait([future for read in pending for future in read.futures])
            self._small = SmallReads(self._start_fetch)
            self.transfers.drop_unstarted()
            raise

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """Returns an uninitialized row-major CPU tensor that is fast to read into."""
        storage, _ = self._arena.allocate(math.prod(shape) * dtype.itemsize, file_offset=0)
        return tensor_over(storage, shape, dtype)

    def report(self, size: int) -> None:
        """Reports to the progress callback that `size` more bytes have been read. Any thread may call it."""
        if self._progress is not None:
            self._progress(size)

    def close(self) -> None:
        """Ends the threads, and drops any unfinished reads unchecked. A later read starts new threads."""
        while self._pools:
            self._pools.popitem()[1].shutdown(cancel_futures=True)
        self._pending = []
        self._small, self._arena = SmallReads(self._start_fetch), Arena()
        self.transfers.drop_unstarted()
        self.transfers = TransferRing()

    def _pool_for(self, file: Reader, is_cold: bool) -> ThreadPoolExecutor:
        # A read from the page cache keeps a core busy. Reads from a disk or a store mostly wait, so they get more
        # threads.
        local_threads = _COLD_THREADS if is_cold else min(_MAX_WARM_THREADS, os.cpu_count() or 1)
        if (threads := REQUESTS if file.is_remote else local_threads) not in self._pools:
            self._pools[threads] = ThreadPoolExecutor(threads, "lightning_ckpt-read")
        return self._pools[threads]

    def _start_fetch(self, file: Reader, offset: int, into: memoryview) -> Callable[[], int]:
        is_cold = self._bypasses_cache and file.is_cold(offset, len(into))
        # Only a small read from the page cache is done in this thread. A read from the disk would wait behind all the
        # reads in flight, and this thread could not start further reads meanwhile.
        if len(into) < _SMALL and not (file.is_remote or is_cold):
            count = self._fetch(file, offset, into, is_cold=False)
            return lambda: count
        return self._pool_for(file, is_cold).submit(self._fetch, file, offset, into, is_cold).result

    def _read_part(self, file: Reader, offset: int, size: int, into: memoryview | None, is_cold: bool) -> list[int]:
        """Runs on a reader thread, and returns the checksums of the part's blocks."""
        # The page cache is read one block at a time, so that each block is checksummed while it is still in the CPU's
        # cache. A disk or a store is asked for the whole part at once.
        read_size = size if is_cold or file.is_remote else BLOCK_SIZE
        scratch = memoryview(bytearray(min(size, read_size) if into is None else 0))
        checksums = []
        for start in range(0, size, read_size):
            piece = scratch[: size - start] if into is None else into[start : start + read_size]
            received = piece[: self._fetch(file, offset + start, piece, is_cold)]
            # Blocks past the end of a file that is cut short get a checksum too, so that the check fails.
            checksums += [crc32(received[block : block + BLOCK_SIZE]) for block in range(0, len(piece), BLOCK_SIZE)]
        return checksums

    def _fetch(self, file: Reader, offset: int, into: memoryview, is_cold: bool) -> int:
        """Fills the memory unless the file ends first, and returns the number of bytes. Any thread may call it."""
        if is_cold and file.read_past_cache(offset, into):
            count = len(into)
        elif file.is_remote and self._shared is not None:
            count = self._shared.read_into(file, offset, into)
        else:
            count = file.read_into(offset, into)
        self.report(len(into))
        return count
