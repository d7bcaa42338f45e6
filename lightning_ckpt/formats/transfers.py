"""Gets bytes from a file into tensors that cannot be read into directly, such as those on a GPU.

They pass through a ring of a few slabs of host memory, which is pinned for a GPU. While the reader threads fill and
checksum some slabs, the GPU copies from another. So a load neither waits for each tensor in turn, nor takes host memory
in proportion to its size. Only one thread may use a ring.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

SLAB_SIZE = 32 << 20  # It is a power of two, since torch's pinned allocator rounds up to one.
_SLABS = 4  # Two are being read into, one is being copied from, and one is being handed out.
_ALIGNMENT = 64


class _Transfer(NamedTuple):
    wait_for_read: Callable[[], None]
    source: torch.Tensor
    target: torch.Tensor


@dataclass
class _Slab:
    """One block of host memory, with its pending copies, and the CUDA events of the copies that have started."""

    memory: torch.Tensor
    is_for_gpu: bool
    used: int = 0
    transfers: list[_Transfer] = field(default_factory=list)
    events: list[Any] = field(default_factory=list)

    def start_copies(self) -> None:
        """Waits for each read, and copies its values out once they have passed their check."""
        transfers, self.transfers, gpus = self.transfers, [], set()
        try:
            for wait_for_read, source, target in transfers:
                wait_for_read()
                target.copy_(source, non_blocking=target.is_cuda)
                gpus.update([target.device] if target.is_cuda else [])
        finally:
            self.events += [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def wait_for_copies(self) -> None:
        """Waits for the copies that have started, after which the memory may be overwritten."""
        while self.events:
            self.events.pop().synchronize()
        self.used = 0


class TransferRing:
    """Hands out host memory to read into, and copies from it to the targets."""

    def __init__(self) -> None:
        self._slabs: deque[_Slab] = deque()  # The oldest comes first, and the last is being handed out.

    def reserve(self, size: int, for_gpu: bool) -> torch.Tensor:
        """Returns `size` bytes of host memory for the next `add`. It may first have to finish earlier transfers.

        `size` must be at most `SLAB_SIZE`.
        """
        slabs = self._slabs
        if not slabs or slabs[-1].used + size > SLAB_SIZE or (for_gpu and not slabs[-1].is_for_gpu):
            self._advance(for_gpu)
        start = slabs[-1].used
        slabs[-1].used += size + -size % _ALIGNMENT
        return slabs[-1].memory[start : start + size]

    def add(self, wait_for_read: Callable[[], None], source: torch.Tensor, target: torch.Tensor) -> None:
        """Queues a copy from `source` to `target`, which is made once `wait_for_read` has returned.

        `source` must be a view of what `reserve` has just returned. `wait_for_read` must raise if the bytes are
        damaged, so that they never reach the target.
        """
        self._slabs[-1].transfers.append(_Transfer(wait_for_read, source, target))

    def finish(self) -> None:
        """Makes all copies, and waits for them, so that any stream may use the targets."""
        for slab in self._slabs:
            slab.start_copies()
        self.drop_unstarted()

    def drop_unstarted(self) -> None:
        """Forgets the copies that have not started, and waits for the others. No read may be under way."""
        for slab in self._slabs:
            slab.transfers.clear()
            slab.wait_for_copies()

    def _advance(self, for_gpu: bool) -> None:
        slabs, free = self._slabs, None
        if len(slabs) == _SLABS:
            slabs[0].start_copies()
            slabs[1].start_copies()  # These run while the first slab is filled again.
            slabs[0].wait_for_copies()
            free = slabs.popleft()
        slabs.append(free if free is not None and (free.is_for_gpu or not for_gpu) else _new_slab(for_gpu))


def _new_slab(for_gpu: bool) -> _Slab:
    if for_gpu:
        with suppress(RuntimeError):  # If nothing more can be pinned, the copies are only slower.
            return _Slab(torch.empty(SLAB_SIZE, dtype=torch.uint8, device="cpu", pin_memory=True), is_for_gpu=True)
    return _Slab(torch.empty(SLAB_SIZE, dtype=torch.uint8, device="cpu"), is_for_gpu=for_gpu)
