"""Get a save's tensors out of the live state: all at once into one reused buffer, or else piece by piece."""

import ctypes
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lightning_ckpt.engine.background import Task
from lightning_ckpt.engine.buffer import Buffer
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.file_layout import FileLayout
from lightning_ckpt.shard import computed
from lightning_ckpt.storage.local.files import ALIGNMENT

_HUGE_PAGE = 2 << 20
_PARALLEL_COPY_SIZE = 1 << 20
_PIECE_SIZE = 16 << 20


class File(NamedTuple):
    name: str
    file_layout: FileLayout
    tensors: Sequence[torch.Tensor]
    addresses: Sequence[int] = ()  # of each, with 0 for those that are not raw, where they are known already


class Taken(NamedTuple):
    """A file that lies in the buffer, from a page-aligned start."""

    name: str
    file_layout: FileLayout
    start: int


def size_of(files: Sequence[File]) -> int:
    return sum(file.file_layout.size + -file.file_layout.size % ALIGNMENT for file in files)


class LateCopy:
    """The part of a snapshot that is copied while training goes on.

    `sizes` names that memory by its addresses. It takes no reference to it: whoever offers it must keep it alive, in
    `owners`, and unchanged until `fence` has returned.
    """

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self.sizes = sizes
        self.owners: list[object] = []
        self.moves: deque[tuple[int, int, int]] = deque()  # on the host
        self.events: list[tuple[torch.device, Any]] = []  # on side streams
        self._moving = threading.Lock()

    def fence(self) -> None:
        """In the training thread. A GPU waits without holding up the host."""
        self._move()
        for device, event in self.events:
            torch.cuda.current_stream(device).wait_event(event)

    def complete(self, buffer: Buffer | None) -> None:
        """In the writer's thread, while it holds on to the buffer."""
        self._move()
        for _, event in self.events:
            event.synchronize()

    def _move(self) -> None:
        """A move stays listed until it is done, so neither thread can go on while the other is in the middle of one."""
        with self._moving:
            while self.moves:
                ctypes.memmove(*self.moves[0])
                self.moves.popleft()


class Stager:
    """The buffer is laid out as the files will be, so that writing is a checksum and a few large writes."""

    def __init__(self) -> None:
        self.buffer: Buffer | None = None
        self._warming: Task[None] | None = None
        self._streams: dict[torch.device, Any] = {}

    def holds(self, size: int, shared: bool) -> bool:
        if self.buffer is None:
            return not size
        return len(self.buffer.view) >= size and (self.buffer.shared or not shared)

    def reserve(self, size: int, shared: bool) -> None:
        """Costs no memory until it is warmed or taken."""
        self.release()
        # The slack absorbs the few bytes by which checkpoints grow, such as a longer list of best scores.
        self.buffer = Buffer((size // _HUGE_PAGE + 2) * _HUGE_PAGE, shared)

    def warm(self, gpu: torch.device | None) -> None:
        """Fault the pages in, in the background. That costs several times as much as copying into them."""
        if (buffer := self.buffer) is not None:
            self._warming = Task(lambda: buffer.populate() if gpu is None else buffer.pin(gpu))

    def take(self, files: Sequence[File], late: LateCopy) -> list[Taken]:
        if not size_of(files):
            return [Taken(name, file_layout, 0) for name, file_layout, *_ in files]
        assert self.buffer is not None
        self._let_warm()
        memory, taken = torch.frombuffer(self.buffer.view, dtype=torch.uint8), []
        others: list[tuple[torch.Tensor, int]] = []
        limit = _PARALLEL_COPY_SIZE if torch.get_num_threads() > 1 else len(memory)
        for position, (name, file_layout, tensors, known) in enumerate(files):
            taken.append(Taken(name, file_layout, start := size_of(files[:position])))
            base = memory.data_ptr() + start
            addresses = known or raw_addresses(tensors)
            for offset, size, tensor, address in zip(
                file_layout.offsets, file_layout.sizes, tensors, addresses, strict=True
            ):
                if address in late.sizes and late.sizes[address] == size:
                    late.moves.append((base + offset, address, size))
                elif address and size < limit:
                    ctypes.memmove(base + offset, address, size)
                else:
                    others.append((tensor, start + offset))
        self._copy(others, memory, late)
        return taken

    def _copy(self, tensors: list[tuple[torch.Tensor, int]], memory: torch.Tensor, late: LateCopy) -> None:
        def copy(tensor: torch.Tensor, offset: int) -> None:
            into = memory[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            into.copy_(tensor.detach(), non_blocking=tensor.is_cuda)

        later: dict[torch.device, list[tuple[torch.Tensor, int]]] = {t.device: [] for t, _ in tensors if t.is_cuda}
        if later and self.buffer is not None:
            self.buffer.pin(next(iter(later)))
        for tensor, offset in tensors:
            if tensor.is_cuda and tensor.is_contiguous() and late.sizes.get(tensor.data_ptr()) == tensor.nbytes:
                later[tensor.device].append((tensor, offset))
            else:
                copy(computed(tensor), offset)
        for gpu, own in later.items():
            side = self._streams[gpu] = self._streams.get(gpu) or torch.cuda.Stream(gpu)
            copied = torch.cuda.current_stream(gpu).record_event()
            side.wait_event(copied)
            with torch.cuda.stream(side):
                for tensor, offset in own:
                    copy(tensor, offset)
            late.events.append((gpu, side.record_event(torch.cuda.Event(blocking=True))))
            copied.synchronize()  # other streams, such as FSDP's, may be about to change the weights

    def release(self) -> None:
        self._let_warm()
        buffer, self.buffer = self.buffer, None
        if buffer is not None:
            buffer.unpin()  # here, in the thread that has chosen a device

    def _let_warm(self) -> None:
        if self._warming is not None:
            self._warming.finished.wait()  # if it has failed, the snapshot meets the same error


def pieces_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order. Each piece lasts until the next, and costs at most its own size."""
    tensor = computed(tensor).detach()
    if tensor.nbytes <= _PIECE_SIZE:
        piece = tensor if _is_raw(tensor) else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        yield from [bytes_of(piece)] if piece.nbytes else ()
        return
    rows = _PIECE_SIZE // (tensor.nbytes // len(tensor))
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from pieces_of(part)


def raw_addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor.data_ptr() if _is_raw(tensor) else 0 for tensor in tensors]


def _is_raw(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
