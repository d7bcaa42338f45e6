"""Decides how much of a snapshot the disk may take while training still waits for the copy."""

from lightning_ckpt.formats.watermark import WHOLE

_SHORT_HEAD_START = 48 << 20  # This is enough for the writer's first batch.
_FAST_WRITE = 3  # A disk counts as fast if it ends a write within this many times the stall.


class HeadStart:
    """Learns from each background save of an engine whether an early write is worth its cost.

    Submitting a write takes CPU time. If the CPU also makes the copy, an early write therefore adds about as much to
    the stall as it takes off the time until durable. On a fast disk that is a large part of that time. On a slow one it
    is next to none, so a slow disk gets only the first bytes. A copy from a GPU needs no core, and holds no disk back.
    """

    def __init__(self) -> None:
        self._is_disk_fast = False

    def limit(self, *, is_copy_from_gpu: bool) -> int:
        """Returns the offset in the buffer up to which the writer may go during the stall."""
        return WHOLE if is_copy_from_gpu or self._is_disk_fast else _SHORT_HEAD_START

    def learn(self, *, stall_seconds: float, write_seconds: float) -> None:
        """Notes how long a save's copy has kept training waiting, and how long it then took until its commit."""
        self._is_disk_fast = write_seconds < _FAST_WRITE * stall_seconds
