"""What NeMo's ModelCheckpoint does after a save: drop its `-unfinished` marker, relink, and delete older ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Pending:
    """Stands in for Megatron's AsyncRequest."""

    directory: Path
    is_fresh: bool  # it took a snapshot, and so has waited for the saves before it
    is_durable: bool = False
    finalizers: list[Callable[[], None]] = field(default_factory=list)

    def add_finalize_fn(self, finalizer: Callable[[], None]) -> None:
        self.finalizers.append(finalizer)

    def settle(self, succeeded: bool) -> None:
        self.is_durable = succeeded


class Finalizers:
    """Stands in for Megatron's AsyncCallsQueue. Finalizers hold barriers, so all ranks run them at the same step."""

    def __init__(self, nemo_io: Any) -> None:
        self._owner = nemo_io
        self._queue: list[tuple[int, Pending]] = []
        self._count = 0

    def schedule_async_request(self, pending: Pending) -> int:
        if not pending.finalizers:  # so no marker guards it, and the caller may use it at once
            self._owner.io.wait()
        else:
            self._queue.append((self._count, pending))
        self._count += 1
        return self._count - 1

    def get_num_unfinalized_calls(self) -> int:
        return len(self._queue)

    def maybe_finalize_async_calls(self, blocking: bool = False) -> list[int]:
        io, strategy = self._owner.io, self._owner.strategy
        is_over = blocking or strategy.reduce_boolean_decision(not io._saver.background.is_busy, all=True)
        if is_over:
            io.wait()
        fresh = [position for position, (_, pending) in enumerate(self._queue) if pending.is_fresh]
        count = len(self._queue) if is_over else max(fresh, default=0)
        ready, self._queue = self._queue[:count], self._queue[count:]
        for _, pending in ready:
            for finalizer in pending.finalizers if pending.is_durable else ():
                finalizer()
        return [number for number, _ in ready]

    def unmark_durable(self) -> None:
        """NeMo's next start would delete a checkpoint that still has its marker."""
        for _, pending in self._queue:
            if pending.is_durable and self._owner.strategy.is_global_zero:
                Path(f"{pending.directory}-unfinished").unlink(missing_ok=True)
