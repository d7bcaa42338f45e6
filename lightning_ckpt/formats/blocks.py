"""Read and checksum many ranges at once, into memory that is cheap to fault in."""

import ctypes
import mmap
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from lightning_ckpt.formats.checksum import BLOCK_SIZE, crc32
from lightning_ckpt.storage.local import Reader

_RUN = 8 * BLOCK_SIZE  # what a thread takes at a time
_SMALL = 128 << 10  # not worth a thread, nor a place in an arena
_HUGE_PAGE, _ARENA = 2 << 20, 64 << 20

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class BlockReader:
    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._pending: list[tuple[list[Future[list[int]]], Callable[[list[int]], None]]] = []
        self._arena, self._used = torch.UntypedStorage(0), 0

    def start(
        self, file: Reader, offset: int, size: int, into: memoryview | None, check: Callable[[list[int]], None]
    ) -> None:
        """`check` gets the checksum of each block by the next `finish`. The bytes are kept only if `into` is given."""

        def read(first: int) -> list[int]:
            scratch = memoryview(bytearray(min(size, BLOCK_SIZE) if into is None else 0))
            checksums = []
            for start in range(first, min(size, first + _RUN), BLOCK_SIZE):  # each while it is in the processor's cache
                block = scratch[: size - start] if into is None else into[start : start + BLOCK_SIZE]
                checksums.append(crc32(block[: file.read_into(offset + start, block)]))
            return checksums

        if size < _SMALL:
            check(read(0))
            return
        self._pool = self._pool or ThreadPoolExecutor(min(8, os.cpu_count() or 1), "lightning_ckpt-read")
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
