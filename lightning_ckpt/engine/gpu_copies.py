"""Copies from GPUs into the staging buffer, in batches whose ends can be waited for one by one."""

from typing import Any, NamedTuple

import torch

BATCH_SIZE = 32 << 20  # Progress is reported about once for this many bytes, and larger tensors are copied in pieces.


class GpuBatch(NamedTuple):
    """Copies that have been queued on one stream. Only once `event` has been waited for are their bytes in the buffer.

    Attributes:
        address: The lowest address in the buffer that these copies write to.
    """

    address: int
    gpu: torch.device
    event: Any


class GpuQueue:
    """Queues copies on the current stream of one GPU, in the order of their targets. Only the training thread uses it.

    Args:
        sleeps: Whether a thread that waits for a batch sleeps. Otherwise it spins, which ends the wait sooner.
    """

    def __init__(self, gpu: torch.device, *, sleeps: bool) -> None:
        self._gpu, self._sleeps = gpu, sleeps
        self._batches: list[GpuBatch] = []
        self._open_batch_address: int | None = None

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queues one copy."""
        if self._open_batch_address is None:
            self._open_batch_address = target.data_ptr()
        target.copy_(source, non_blocking=True)
        if target.data_ptr() + target.nbytes - self._open_batch_address >= BATCH_SIZE:
            self._end_batch()

    def batches(self) -> list[GpuBatch]:
        """Returns the batches that hold all copies so far."""
        self._end_batch()
        return self._batches

    def _end_batch(self) -> None:
        if self._open_batch_address is not None:
            event = torch.cuda.current_stream(self._gpu).record_event(torch.cuda.Event(blocking=self._sleeps))
            self._batches.append(GpuBatch(self._open_batch_address, self._gpu, event))
            self._open_batch_address = None
