"""Runs the finalizers that NeMo's ModelCheckpoint attaches to a save.

They remove the checkpoint's `-unfinished` marker, relink, and delete older checkpoints.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Pending:
    """Stands in for Megatron's AsyncRequest.

    Attributes:
        took_snapshot: Whether this save took a snapshot, and so has waited for the saves before it.
    """

    directory: Path
    took_snapshot: bool
    is_durable: bool = False
    finalizers: list[Callable[[], None]] = field(default_factory=list)

    def add_finalize_fn(self, finalizer: Callable[[], None]) -> None:
        """Adds a function to run once the save is durable."""
        self.finalizers.append(finalizer)

    def settle(self, succeeded: bool) -> None:
        """Records whether the save has succeeded."""
        self.is_durable = succeeded


class Finalizers:
    """Stands in for Megatron's AsyncCallsQueue. Finalizers call barriers, so all ranks run them at the same step."""

    def __init__(self, nemo_io: Any) -> None:
        self._nemo_io = nemo_io
        self._queue: list[tuple[int, Pending]] = []
        self._count = 0

    def schedule_async_request(self, pending: Pending) -> int:
        """Queues a save's finalizers, and returns its number."""
        if not pending.finalizers:  # No marker guards this checkpoint, so the caller may use it at once.
            self._nemo_io.io.wait()
        else:
            self._queue.append((self._count, pending))
        self._count += 1
        return self._count - 1

    def get_num_unfinalized_calls(self) -> int:
        """Returns how many saves are queued."""
        return len(self._queue)

    def maybe_finalize_async_calls(self, blocking: bool = False) -> list[int]:
        """Finalizes the saves that have ended on all ranks, and returns their numbers. All ranks call this together."""
        binding = self._nemo_io.binding
        is_over = blocking or binding.strategy.reduce_boolean_decision(not binding.engine.is_busy, all=True)
        if is_over:
            binding.io.wait()
        # A save that took a snapshot has waited for all earlier saves, so those have ended in any case.
        snapshots = [position for position, (_, pending) in enumerate(self._queue) if pending.took_snapshot]
        count = len(self._queue) if is_over else max(snapshots, default=0)
        ready, self._queue = self._queue[:count], self._queue[count:]
        for _, pending in ready:
            for finalizer in pending.finalizers if pending.is_durable else ():
                finalizer()
        return [number for number, _ in ready]

    def unmark_durable(self) -> None:
        """Drops the marker of each durable checkpoint, which NeMo's next start would otherwise delete."""
        for _, pending in self._queue:
            if pending.is_durable and self._nemo_io.binding.strategy.is_global_zero:
                Path(f"{pending.directory}-unfinished").unlink(missing_ok=True)
