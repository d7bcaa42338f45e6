"""Read and checksum many ranges at once, into memory that is cheap to fault in."""

import ctypes
import mmap
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from lightning_ckpt.formats.checksum import BLOCK_SIZE, crc32
from lightning_ckpt.storage import Reader
from lightning_ckpt.storage.remote.url import REQUESTS

_RUN = 8 * BLOCK_SIZE  # what a thread takes at a time
_SMALL = 128 << 10  # not worth a thread, nor a place in an arena
_HUGE_PAGE, _ARENA = 2 << 20, 64 << 20

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


Progress = Callable[[int], object]  # hears how many more bytes have been read


class BlockReader:
    def __init__(self, progress: Progress | None = None) -> None:
        self._progress = progress
        self._pool: ThreadPoolExecutor | None = None
        self._pending: list[tuple[list[Future[list[int]]], Callable[[list[int]], None]]] = []
        self._arena, self._used = torch.UntypedStorage(0), 0

    def start(
        self, file: Reader, offset: int, size: int, into: memoryview | None, check: Callable[[list[int]], None]
    ) -> None:
        """`check` gets the checksum of each block by the next `finish`. The bytes are kept only if `into` is given."""

        def read(first: int) -> list[int]:
            # A block is checked while it is in the processor's cache, but a store is asked for the whole run.
            step, end = _RUN if file.is_remote else BLOCK_SIZE, min(size, first + _RUN)
            scratch = memoryview(bytearray(min(size, step) if into is None else 0))
            checksums = []
            for start in range(first, end, step):
                piece = scratch[: size - start] if into is None else into[start : start + step]
                found = piece[: file.read_into(offset + start, piece)]
                checksums += [crc32(found[at : at + BLOCK_SIZE]) for at in range(0, len(piece), BLOCK_SIZE)]
            if self._progress is not None:
                self._progress(end - first)
            return checksums

        if size < _SMALL and not file.is_remote:
            check(read(0))
            return
        threads = REQUESTS if file.is_remote else min(8, os.cpu_count() or 1)
        self._pool = self._pool or ThreadPoolExecutor(threads, "lightning_ckpt-read")
        self._pending.append(([self._pool.submit(read, first) for first in range(0, size, _RUN)], check))

    def finish(self) -> None:
        # All must have let go of their memory before an error lets the caller free it.
        wait([future for futures, _ in self._pending for future in futures])
        pending, self._pending = self._pending, []
        for futures, check in pending:
            check([checksum for future in futures for checksum in future.result()])

    def allocate(self, size: int) -> torch.UntypedStorage:
        """Large tensors share huge pages: faulting memory in 4 KiB at a time costs more than reading it."""
        if size < _SMALL or not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.UntypedStorage(size, device="cpu")
        if self._used + size > self._arena.nbytes():
            self._arena = torch.UntypedStorage(max(size, _ARENA) + _HUGE_PAGE, device="cpu")
            self._used = -self._arena.data_ptr() % _HUGE_PAGE
            _madvise(self._arena.data_ptr() + self._used, max(size, _ARENA), mmap.MADV_HUGEPAGE)
        start, self._used = self._used, self._used + size + -size % 64
        storage: torch.UntypedStorage = self._arena[start : start + size]
        return storage

    def close(self) -> None:
        """End the threads, until the next read."""
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._pending, self._arena, self._used = None, [], torch.UntypedStorage(0), 0
