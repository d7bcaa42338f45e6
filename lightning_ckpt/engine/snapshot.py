"""One save's snapshot while it is being taken: which thread copies, and how the writer learns of the progress."""

from collections.abc import Generator, Sequence

from typing_extensions import override

from lightning_ckpt.engine.head_start import HeadStart
from lightning_ckpt.engine.staging import LateCopy, PlannedFile, Stager, staged_files
from lightning_ckpt.engine.task import Task
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.watermark import WHOLE, Watermark


class Snapshot:
    """The copy of a save's tensors in the buffer. It holds the live tensors until `take` or `close` has returned.

    In a background save, the training thread calls `take` while the writer follows the watermark. A blocking save has
    only one thread. There, whenever the writer waits for the watermark, that wait makes the copies that it needs.

    Attributes:
        files: Where each file lies in the buffer.
        buffer: The buffer, which this keeps alive.
        watermark: How far the copy has come.
        late_copying: The task that makes the late copy, if `take` has left any tensors to it.
    """

    def __init__(self, stager: Stager, files: Sequence[PlannedFile], late: LateCopy, *, background: bool) -> None:
        self.files, self.buffer = staged_files(files), stager.buffer
        self.late_copying: Task[None] | None = None
        self._late, self._steps = late, stager.stage(files, late)
        self.watermark = Watermark(is_stalling=True) if background else _OnDemand(self._steps)

    def take(self, head_start: HeadStart) -> None:
        """Copies all that training must wait for, and starts the late copy. The training thread calls it.

        An error is not raised here, but by the writer. The other ranks go on to the commit step, and learn of it there.
        """
        try:
            position = 0
            for position in self._steps:
                limit = head_start.limit(is_copy_from_gpu=self.buffer is not None and self.buffer.is_pinned)
                self.watermark.advance(min(position, limit), is_stalling=True)
            if self._late.moves or self._late.events:
                self.watermark.advance(position, is_stalling=False)
                self.late_copying = Task(self._copy_late, may_hang=True)
            else:
                self.watermark.advance(WHOLE, is_stalling=False)
        except Exception as error:
            self._fail(error)

    def interrupt(self) -> None:
        """Makes the writer give up, since the training thread is not going to finish the snapshot."""
        self._fail(CheckpointError("the snapshot was interrupted."))
        self.close()

    def close(self) -> None:
        """Lets go of the live tensors, even if not all have been copied. The training thread calls it."""
        self._steps.close()

    def _fail(self, error: Exception) -> None:
        self.watermark.fail(error)
        self._late.cancel()

    def _copy_late(self) -> None:
        assert self.buffer is not None
        start = self.buffer.address
        try:
            self._late.complete(lambda address: self.watermark.advance(address - start, is_stalling=False))
            self.watermark.advance(WHOLE, is_stalling=False)
        except Exception as error:
            self._fail(error)


class _OnDemand(Watermark):
    """The watermark of a blocking save, which advances only when the writer waits for it."""

    def __init__(self, steps: Generator[int, None, None]) -> None:
        super().__init__(is_stalling=False)  # Training waits for the checksums too, so putting them off gains nothing.
        self._steps, self._reached = steps, 0

    @override
    def wait_for(self, position: int) -> None:
        while self._reached < position:
            self._reached = next(self._steps, WHOLE)
