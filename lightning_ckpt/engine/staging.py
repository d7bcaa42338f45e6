"""Copies a save's tensors out of the live state: into one reused buffer, or piece by piece if the save streams."""

import ctypes
import logging
import operator
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from lightning_ckpt.engine.buffer import HUGE_PAGE, Buffer, Scratch
from lightning_ckpt.engine.gpu_copies import BATCH_SIZE, GpuBatch, GpuQueue
from lightning_ckpt.engine.graph_capture import beside_captures, can_call_beside_captures
from lightning_ckpt.engine.task import Task
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.file_layout import FileLayout
from lightning_ckpt.shard import computed
from lightning_ckpt.storage.local.page_cache import ALIGNMENT

_PARALLEL_COPY_SIZE = 1 << 20  # From this size on, torch's threads copy faster than one memmove.
_PIECE_SIZE = 16 << 20
_BY_ADDRESS = operator.attrgetter("address")


class PlannedFile(NamedTuple):
    """A file to write, and the live tensors that go into it, in the layout's order."""

    name: str
    file_layout: FileLayout
    tensors: Sequence[torch.Tensor]
    addresses: Sequence[int] = ()  # What `raw_addresses` gives for the tensors, if that is known already.


class StagedFile(NamedTuple):
    """A file whose tensors lie in the buffer, from a page-aligned start."""

    name: str
    file_layout: FileLayout
    start: int


def buffer_size_for(files: Sequence[PlannedFile]) -> int:
    """Returns how many bytes of buffer these files take."""
    return sum(file.file_layout.size + -file.file_layout.size % ALIGNMENT for file in files)


def staged_files(files: Sequence[PlannedFile]) -> list[StagedFile]:
    """Returns where in the buffer each of these files goes."""
    return [StagedFile(file.name, file.file_layout, buffer_size_for(files[:at])) for at, file in enumerate(files)]


class LateCopy:
    """The part of a snapshot that is copied while training goes on.

    The caller offers blocks of memory that will not change for a while, such as optimizer state. This class takes no
    reference to them. The caller must keep them alive, through `owners`, and unchanged until `fence` has returned.

    Attributes:
        sizes: The size of each block of memory on offer, by its address.
        owners: Whatever keeps that memory alive.
        moves: The copies on the host that remain to be made, as the arguments of `memmove`, in the buffer's order.
        events: The batches of copies on the GPUs' side streams, in the buffer's order.
    """

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self.sizes = sizes
        self.owners: list[object] = []
        self.moves: deque[tuple[int, int, int]] = deque()
        self.events: list[GpuBatch] = []
        self._moving = threading.Lock()

    def fence(self) -> None:
        """Makes it safe to change the offered memory. The training thread calls it before it does so.

        It finishes the copies on the host. For those on a GPU, it makes the current stream wait, and does not block.
        """
        while self._move_next() is not None:
            pass
        for gpu, last_event in {batch.gpu: batch.event for batch in self.events}.items():
            with beside_captures(gpu):
                # A CUDA graph may not depend on work outside itself, so the host waits instead.
                if torch.cuda.is_current_stream_capturing():
                    last_event.synchronize()
                else:
                    torch.cuda.current_stream(gpu).wait_event(last_event)

    def complete(self, report: Callable[[int], None]) -> None:
        """Makes the copies, or waits for them. A background thread calls it while it holds the buffer.

        Args:
            report: Is called with rising addresses, below each of which the late copy is complete.
        """
        first_from_gpu = self.events[0].address if self.events else sys.maxsize
        reported = 0
        while (address := self._move_next()) is not None:
            if address - reported >= BATCH_SIZE:
                report(min(reported := address, first_from_gpu))
        for batch in self.events:
            report(batch.address)
            with beside_captures(batch.gpu):
                batch.event.synchronize()

    def cancel(self) -> None:
        """Drops the copies on the host that have not begun, since the snapshot has failed."""
        with self._moving:
            self.moves.clear()

    def _move_next(self) -> int | None:
        """Makes one move, and returns the address at which it ends. It returns None if all have been made."""
        # A move stays listed until it is done, so neither thread can go on while the other is in the middle of one.
        with self._moving:
            if not self.moves:
                return None
            ctypes.memmove(*self.moves[0])
            target, _, size = self.moves.popleft()
            return target + size


class Stager:
    """Owns the snapshot buffer, and copies tensors into it. The training thread calls it while no save is in flight.

    The buffer is laid out as the files will be, so that writing is a checksum and a few large writes.
    """

    def __init__(self) -> None:
        self.buffer: Buffer | None = None
        self.scratch = Scratch()
        self._warming: Task[None] | None = None
        self._streams: dict[torch.device, Any] = {}

    def holds(self, size: int, shared: bool) -> bool:
        """Returns whether the present buffer has at least this size, and is shared memory if `shared` asks for that."""
        if self.buffer is None:
            return not size
        return len(self.buffer.view) >= size and (self.buffer.shared or not shared)

    def reserve(self, size: int, shared: bool) -> None:
        """Replaces the buffer by one of at least this size, which costs no memory until it is warmed or filled."""
        self.release()
        # The slack absorbs the few bytes by which checkpoints grow, such as a longer list of best scores.
        self.buffer = Buffer((size // HUGE_PAGE + 2) * HUGE_PAGE, shared)

    def warm(self) -> None:
        """Faults the buffer's pages in, which takes several times as long as a copy, in a thread that calls no CUDA."""
        if self.buffer is not None:
            self._warming = Task(self.buffer.populate)

    def wait_until_warm(self) -> None:
        """Waits for `warm`. If that has failed, staging meets the same error."""
        if self._warming is not None:
            self._warming.finished.wait()

    def stage(self, files: Sequence[PlannedFile], late: LateCopy) -> Generator[int, None, None]:
        """Copies the files' tensors into the buffer, except those that `late` offers, which are added to `late`.

        It copies as it is iterated, and yields rising offsets in the buffer. All tensors' bytes before such an offset
        are in place. Once it has ended, only the late copy is missing.
        """
        if buffer_size_for(files):
            assert self.buffer is not None
            self.wait_until_warm()
            if self.buffer.shared:  # Page faults during the copy would give shared memory small pages.
                self.buffer.populate()
            yield from _Staging(self.buffer, late, self._side_stream).copy(files)

    def release(self) -> None:
        """Gives the buffer back."""
        self.wait_until_warm()
        buffer, self.buffer = self.buffer, None
        if buffer is not None:
            buffer.unpin()

    def abandon(self) -> None:
        """Drops the buffer without freeing it, since a write that hangs may still use it. Any thread may call it."""
        self.buffer = None

    def _side_stream(self, gpu: torch.device) -> Any:
        """Returns the stream for late copies from a GPU, or None if the background thread could not wait for it."""
        if gpu not in self._streams:
            self._streams[gpu] = torch.cuda.Stream(gpu) if can_call_beside_captures(gpu) else None
            if self._streams[gpu] is None:
                logging.getLogger("lightning_ckpt").info(
                    "lightning_ckpt: optimizer state is copied before a save returns, since with this GPU's driver, "
                    "waiting for it in the background could break the capture of a CUDA graph."
                )
        return self._streams[gpu]


class _Staging:
    """Copies one snapshot, in the buffer's order. Its generators yield offsets as `Stager.stage` does."""

    def __init__(self, buffer: Buffer, late: LateCopy, side_stream: Callable[[torch.device], Any]) -> None:
        self._buffer, self._late, self._side_stream = buffer, late, side_stream
        self._memory = torch.frombuffer(buffer.view, dtype=torch.uint8)
        self._memory_as: dict[torch.dtype, torch.Tensor] = {}
        self._gpu_queues: dict[torch.device, GpuQueue] = {}
        self._late_by_gpu: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}  # Targets and sources.
        # No offset is reported beyond a copy that is left for later, or that a GPU has not been seen to finish.
        self._first_late = self._first_queued = len(buffer.view)

    def copy(self, files: Sequence[PlannedFile]) -> Iterator[int]:
        """Copies all files."""
        try:
            for file, staged in zip(files, staged_files(files), strict=True):
                yield from self._copy_file(file, staged.start)
            self._queue_late_copies()
            # Training must wait for these too, since other streams, such as FSDP's, may be about to change the weights.
            for batch in self._early_batches():
                yield min(batch.address - self._buffer.address, self._first_late)
                batch.event.synchronize()
        except BaseException:
            with suppress(RuntimeError):  # A copy that is still on its way could land in the next snapshot.
                for batch in (*self._early_batches(), *self._late.events):
                    batch.event.synchronize()
            raise
        yield self._first_late

    def _copy_file(self, file: PlannedFile, start: int) -> Iterator[int]:
        memmove, base, late_sizes = ctypes.memmove, self._buffer.address + start, self._late.sizes
        has_threads = torch.get_num_threads() > 1
        small = _PARALLEL_COPY_SIZE if has_threads else BATCH_SIZE
        layout, addresses, next_report = file.file_layout, file.addresses or raw_addresses(file.tensors), BATCH_SIZE
        for offset, size, tensor, address in zip(layout.offsets, layout.sizes, file.tensors, addresses, strict=True):
            if offset >= next_report:
                next_report = offset + BATCH_SIZE
                yield self._complete_up_to(start + offset)
            if address in late_sizes and late_sizes[address] == size:
                self._first_late = min(self._first_late, start + offset)
                self._late.moves += _moves(base + offset, address, size)
            elif address and size < small:
                memmove(base + offset, address, size)
            elif address and not has_threads:
                for target, source, piece_size in _moves(base + offset, address, size):
                    memmove(target, source, piece_size)
                    yield self._complete_up_to(target + piece_size - self._buffer.address)
            else:
                # Only now does a quantized weight show on which device its values lie.
                yield from self._copy_with_torch(computed(tensor), start + offset)

    def _copy_with_torch(self, tensor: torch.Tensor, offset: int) -> Iterator[int]:
        """Copies a tensor, or queues its copy. If it is on a GPU and on offer, it is left for the side stream."""
        pieces = self._pieces(tensor.detach() if tensor.requires_grad else tensor, offset)
        if not tensor.is_cuda:
            for target, source in pieces:
                target.copy_(source)
                offset += target.nbytes
                if len(pieces) > 1:
                    yield self._complete_up_to(offset)
            return
        gpu = tensor.device
        if gpu not in self._gpu_queues:
            self._buffer.pin(gpu)
            self._gpu_queues[gpu] = GpuQueue(gpu, sleeps=False)
        is_on_offer = self._late.sizes.get(tensor.data_ptr()) == tensor.nbytes and tensor.is_contiguous()
        if is_on_offer and self._side_stream(gpu) is not None:
            self._first_late = min(self._first_late, offset)
            self._late_by_gpu.setdefault(gpu, []).extend(pieces)
            return
        self._first_queued = min(self._first_queued, offset)
        for target, source in pieces:
            self._gpu_queues[gpu].copy(target, source)

    def _pieces(self, tensor: torch.Tensor, offset: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns the target and the source of each copy that it takes to put a tensor at this offset."""
        size, dtype = tensor.nbytes, tensor.dtype
        if not size:
            return []
        if dtype not in self._memory_as:
            self._memory_as[dtype] = self._memory.view(dtype)
        memory, first = self._memory_as[dtype], offset // dtype.itemsize
        is_contiguous = tensor.is_contiguous()
        # A single view is made here, since making one costs as much as queuing a copy.
        if is_contiguous and size <= BATCH_SIZE:
            return [(memory.as_strided(tensor.shape, tensor.stride(), first), tensor)]
        target, count = memory[first : first + tensor.numel()], BATCH_SIZE // dtype.itemsize
        if is_contiguous:
            return list(zip(target.split(count), tensor.view(-1).split(count), strict=True))
        return [(target.view(tensor.shape), tensor)]

    def _queue_late_copies(self) -> None:
        """Queues the late copies on each GPU's side stream, behind all work that is on its current stream."""
        for gpu, pieces in self._late_by_gpu.items():
            side_stream, queue = self._side_stream(gpu), GpuQueue(gpu, sleeps=True)
            side_stream.wait_event(torch.cuda.current_stream(gpu).record_event())
            with torch.cuda.stream(side_stream):
                try:
                    for target, source in pieces:
                        queue.copy(target, source)
                finally:
                    self._late.events += queue.batches()
        self._late.events.sort(key=_BY_ADDRESS)

    def _early_batches(self) -> list[GpuBatch]:
        return sorted((batch for queue in self._gpu_queues.values() for batch in queue.batches()), key=_BY_ADDRESS)

    def _complete_up_to(self, offset: int) -> int:
        """Returns how far the buffer is known to be filled, once every copy before this offset is made or queued."""
        return min(offset, self._first_late, self._first_queued)


def _moves(target: int, source: int, size: int) -> list[tuple[int, int, int]]:
    """Cuts one copy into pieces, each given as the arguments of `memmove`."""
    return [(target + done, source + done, min(BATCH_SIZE, size - done)) for done in range(0, size, BATCH_SIZE)]


def pieces_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yields a tensor's bytes in row-major order, for a save that streams. The training thread calls it.

    Each piece is valid only until the next one is requested, and takes no more extra memory than its size.
    """
    tensor = computed(tensor).detach()
    if tensor.nbytes <= _PIECE_SIZE:
        piece = tensor if _is_raw(tensor) else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        if piece.nbytes:
            yield bytes_of(piece)
        return
    rows = _PIECE_SIZE // (tensor.nbytes // len(tensor))
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from pieces_of(part)


def raw_addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Returns the address of each tensor whose bytes can be copied as they lie in host memory, and 0 for any other."""
    return [tensor.data_ptr() if _is_raw(tensor) else 0 for tensor in tensors]


def _is_raw(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
