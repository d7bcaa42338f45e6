"""Gets a save's tensors out of the live state: all at once into one reused buffer, or else piece by piece."""

import ctypes
import logging
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lightning_ckpt.engine.buffer import Buffer, Scratch
from lightning_ckpt.engine.graph_capture import beside_captures, can_call_beside_captures
from lightning_ckpt.engine.task import Task
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.file_layout import FileLayout
from lightning_ckpt.shard import computed
from lightning_ckpt.storage.local.page_cache import ALIGNMENT

_HUGE_PAGE = 2 << 20
_PARALLEL_COPY_SIZE = 1 << 20  # From this size on, torch's threads copy faster than one memmove.
_PIECE_SIZE = 16 << 20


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


class LateCopy:
    """The part of a snapshot that is copied while training goes on.

    It takes no reference to that memory. Whoever offers the memory must keep it alive and unchanged, through `owners`,
    until `fence` has returned.

    Attributes:
        sizes: The size of each block of memory on offer, by its address.
        owners: Whatever keeps that memory alive.
        moves: The copies on the host that remain to be made, as the arguments of `memmove`.
        events: For each GPU, the event that ends the copies on its side stream.
    """

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self.sizes = sizes
        self.owners: list[object] = []
        self.moves: deque[tuple[int, int, int]] = deque()
        self.events: list[tuple[torch.device, Any]] = []
        self._moving = threading.Lock()

    def fence(self) -> None:
        """Makes it safe for the training thread, which calls it, to change the memory. A GPU waits in its place."""
        self._move()
        for gpu, event in self.events:
            with beside_captures(gpu):
                if torch.cuda.is_current_stream_capturing():  # A graph may not depend on work outside itself.
                    event.synchronize()
                else:
                    torch.cuda.current_stream(gpu).wait_event(event)

    def complete(self) -> None:
        """Makes it safe for the background thread, which calls it while it holds the buffer, to read the snapshot."""
        self._move()
        for gpu, event in self.events:
            with beside_captures(gpu):
                event.synchronize()

    def _move(self) -> None:
        # A move stays listed until it is done, so neither thread can go on while the other is in the middle of one.
        with self._moving:
            while self.moves:
                ctypes.memmove(*self.moves[0])
                self.moves.popleft()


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
        """Returns whether the present buffer has this size, and can be shared with another process if it must."""
        if self.buffer is None:
            return not size
        return len(self.buffer.view) >= size and (self.buffer.shared or not shared)

    def reserve(self, size: int, shared: bool) -> None:
        """Replaces the buffer by one of at least this size, which costs no memory until it is warmed or filled."""
        self.release()
        # The slack absorbs the few bytes by which checkpoints grow, such as a longer list of best scores.
        self.buffer = Buffer((size // _HUGE_PAGE + 2) * _HUGE_PAGE, shared)

    def warm(self) -> None:
        """Faults the pages in, in another thread. That costs several times as much as a copy, and calls no CUDA."""
        if self.buffer is not None:
            self._warming = Task(self.buffer.populate)

    def wait_until_warm(self) -> None:
        """Waits for `warm`. If that has failed, staging meets the same error."""
        if self._warming is not None:
            self._warming.finished.wait()

    def stage(self, files: Sequence[PlannedFile], late: LateCopy) -> list[StagedFile]:
        """Copies the files' tensors into the buffer, except those that `late` offers, which are left to it."""
        if not buffer_size_for(files):
            return [StagedFile(file.name, file.file_layout, 0) for file in files]
        assert self.buffer is not None
        self.wait_until_warm()
        memory = torch.frombuffer(self.buffer.view, dtype=torch.uint8)
        memmove_limit = _PARALLEL_COPY_SIZE if torch.get_num_threads() > 1 else len(memory)
        staged: list[StagedFile] = []
        left_to_torch: list[tuple[torch.Tensor, int]] = []
        for position, (name, file_layout, tensors, known_addresses) in enumerate(files):
            start = buffer_size_for(files[:position])
            staged.append(StagedFile(name, file_layout, start))
            base = memory.data_ptr() + start
            addresses = known_addresses or raw_addresses(tensors)
            for offset, size, tensor, address in zip(
                file_layout.offsets, file_layout.sizes, tensors, addresses, strict=True
            ):
                if address in late.sizes and late.sizes[address] == size:
                    late.moves.append((base + offset, address, size))
                elif address and size < memmove_limit:
                    ctypes.memmove(base + offset, address, size)
                else:
                    left_to_torch.append((tensor, start + offset))
        self._copy_with_torch(left_to_torch, memory, late)
        return staged

    def release(self) -> None:
        """Gives the buffer back."""
        self.wait_until_warm()
        buffer, self.buffer = self.buffer, None
        if buffer is not None:
            buffer.unpin()

    def abandon(self) -> None:
        """Leaves the buffer to a write that hangs, and that may wake up yet. The background thread calls it."""
        self.buffer = None

    def _copy_with_torch(self, tensors: list[tuple[torch.Tensor, int]], memory: torch.Tensor, late: LateCopy) -> None:
        """Copies tensors to these offsets. Those on a GPU that `late` offers go on a side stream."""
        late_by_gpu: dict[torch.device, list[tuple[torch.Tensor, int]]] = {}

        def copy(tensor: torch.Tensor, offset: int) -> None:
            into = memory[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            into.copy_(tensor.detach(), non_blocking=tensor.is_cuda)

        for tensor, offset in tensors:
            tensor = computed(tensor)  # Only now does a quantized weight show on which device its values lie.
            if tensor.is_cuda and tensor.device not in late_by_gpu:
                assert self.buffer is not None
                self.buffer.pin(tensor.device)
                late_by_gpu[tensor.device] = []
            is_late = tensor.is_cuda and tensor.is_contiguous() and late.sizes.get(tensor.data_ptr()) == tensor.nbytes
            if is_late and self._side_stream(tensor.device) is not None:
                late_by_gpu[tensor.device].append((tensor, offset))
            else:
                copy(tensor, offset)
        for gpu, late_tensors in late_by_gpu.items():
            early_copies_done = torch.cuda.current_stream(gpu).record_event()
            if late_tensors:
                side_stream = self._side_stream(gpu)
                side_stream.wait_event(early_copies_done)
                with torch.cuda.stream(side_stream):
                    for tensor, offset in late_tensors:
                        copy(tensor, offset)
                late.events.append((gpu, side_stream.record_event(torch.cuda.Event(blocking=True))))
            early_copies_done.synchronize()  # Other streams, such as FSDP's, may be about to change the weights.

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


def pieces_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yields a tensor's bytes in row-major order. Each piece lasts until the next, and costs at most its own size."""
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
