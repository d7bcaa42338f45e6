"""Reads and checksums many ranges of files at once, into memory that is cheap to fault in."""

import ctypes
import mmap
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch

from lightning_ckpt.formats.checksum import BLOCK_SIZE, crc32
from lightning_ckpt.formats.transfers import TransferRing
from lightning_ckpt.storage import Reader
from lightning_ckpt.storage.remote.parallel import REQUESTS

_TASK_SIZE = 8 * BLOCK_SIZE  # How many bytes a reader thread takes at a time.
_SMALL = 128 << 10  # Fewer bytes than this are worth neither a thread nor a place in an arena.
_MAX_LOCAL_THREADS = 8  # A fast disk needs this many reads in flight.
_HUGE_PAGE = 2 << 20
_ARENA_SIZE = 64 << 20
_TENSOR_ALIGNMENT = 64  # As in torch's own allocator.

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)

# Is told how many more bytes have been read. The reader threads call it too.
Progress = Callable[[int], object]


def _copied(source: memoryview, target: memoryview) -> memoryview:
    """Fills the target from the start of the source, and returns it. Unlike an assignment, it releases the GIL."""
    to, start = (ctypes.addressof(ctypes.c_char.from_buffer(view)) for view in (target, source))
    ctypes.memmove(to, start, len(target))
    return target


@dataclass(eq=False)
class _PendingRead:
    """A range that the reader threads are working on. Each future gives the block checksums of one part, in order."""

    futures: list[Future[list[int]]]
    check: Callable[[list[int]], None] | None

    def finish(self) -> None:
        """Waits for the range and checks it, unless it has passed its check already."""
        if self.check is not None:
            self.check([checksum for future in self.futures for checksum in future.result()])
            self.futures, self.check = [], None


class BlockReader:
    """Reads ranges of files on a pool of reader threads, and takes a checksum of every block.

    A caller starts any number of reads and then calls `finish`. Only one thread may call the methods.

    Args:
        progress: Is told of the bytes that have been read.
        bypasses_cache: Whether large reads leave out the page cache where it lacks their bytes. That is faster, unless
            another process on the host wants the same bytes. A mere check always fills it, for the read that follows.

    Attributes:
        transfers: Takes what has been read on to tensors that cannot be read into directly.
    """

    def __init__(self, progress: Progress | None = None, *, bypasses_cache: bool = False) -> None:
        self._progress, self._bypasses_cache = progress, bypasses_cache
        self.transfers = TransferRing()
        self._pools: dict[int, ThreadPoolExecutor] = {}  # By their number of threads.
        self._pending: list[_PendingRead] = []
        self._arena = torch.UntypedStorage(0)
        self._arena_used = 0

    def start(
        self, file: Reader, offset: int, size: int, into: memoryview | None, check: Callable[[list[int]], None]
    ) -> Callable[[], None]:
        """Starts reading `size` bytes of a file from `offset`. A small local range is read and checked at once.

        Args:
            file: The file, which must stay open until `finish` has returned.
            offset: Where the range starts. Its blocks are counted from here.
            size: The length of the range in bytes.
            into: The memory to fill, which must stay alive until `finish` has returned. With None, the bytes are only
                checksummed.
            check: Is given the checksum of each block, on the calling thread, by the end of the next `finish`.

        Returns:
            A function that waits for this range alone, and checks it.
        """

        is_cold = self._bypasses_cache and into is not None and size >= _SMALL and file.is_cold(offset, size)

        def read_part(part_start: int) -> list[int]:
            part_end = min(size, part_start + _TASK_SIZE)
            # A local block is checksummed while it is still in the processor's cache. A store is asked for the whole
            # part instead, since each read is a request.
            read_size = _TASK_SIZE if file.is_remote else BLOCK_SIZE
            scratch = memoryview(bytearray(min(size, read_size) if into is None else 0))
            from_disk = file.read_past_cache(offset + part_start, part_end - part_start) if is_cold else None
            checksums = []
            for start in range(part_start, part_end, read_size):
                piece = scratch[: size - start] if into is None else into[start : start + read_size]
                if from_disk is None:
                    received = piece[: file.read_into(offset + start, piece)]
                else:
                    received = _copied(from_disk[start - part_start :], piece)
                # Blocks past the end of a file that is cut short get a checksum too, so that the check fails.
                checksums += [crc32(received[block : block + BLOCK_SIZE]) for block in range(0, len(piece), BLOCK_SIZE)]
            if self._progress is not None:
                self._progress(part_end - part_start)
            return checksums

        if size < _SMALL and not file.is_remote:
            check(read_part(0))
            return lambda: None
        # Reads from the page cache keep a core busy each. The others mostly wait.
        local_threads = _MAX_LOCAL_THREADS if is_cold else min(_MAX_LOCAL_THREADS, os.cpu_count() or 1)
        if (threads := REQUESTS if file.is_remote else local_threads) not in self._pools:
            self._pools[threads] = ThreadPoolExecutor(threads, "lightning_ckpt-read")
        futures = [self._pools[threads].submit(read_part, part_start) for part_start in range(0, size, _TASK_SIZE)]
        self._pending.append(_PendingRead(futures, check))
        return self._pending[-1].finish

    def finish(self) -> None:
        """Waits for all reads that have been started, their checks and their transfers. It raises the first error."""
        pending, self._pending = self._pending, []
        try:
            self.transfers.finish()
            for read in pending:
                read.finish()
        except BaseException:
            # Every thread must have let go of its memory before an error lets the caller free it.
            wait([future for read in pending for future in read.futures])
            self.transfers.drop_unstarted()
            raise

    def allocate(self, size: int) -> torch.UntypedStorage:
        """Returns `size` bytes of uninitialized CPU memory to read into.

        Faulting memory in 4 KiB at a time costs more than reading it. Large storages are therefore cut from an arena
        of huge pages, which lives for as long as any of them does.
        """
        if size < _SMALL or not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.UntypedStorage(size, device="cpu")
        if self._arena_used + size > self._arena.nbytes():
            usable_size = max(size, _ARENA_SIZE)
            self._arena = torch.UntypedStorage(usable_size + _HUGE_PAGE, device="cpu")
            self._arena_used = -self._arena.data_ptr() % _HUGE_PAGE  # Skips to where a huge page starts.
            _madvise(self._arena.data_ptr() + self._arena_used, usable_size, mmap.MADV_HUGEPAGE)
        start = self._arena_used
        padding = -size % _TENSOR_ALIGNMENT
        self._arena_used += size + padding
        storage: torch.UntypedStorage = self._arena[start : start + size]
        return storage

    def close(self) -> None:
        """Ends the threads, and drops any unfinished reads unchecked. A later read starts new threads."""
        while self._pools:
            self._pools.popitem()[1].shutdown(cancel_futures=True)
        self._pending = []
        self.transfers.drop_unstarted()
        self.transfers = TransferRing()
        self._arena = torch.UntypedStorage(0)
        self._arena_used = 0
