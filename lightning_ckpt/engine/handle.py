"""`SaveHandle`, which a save returns so that its caller can wait for it and learn how it went."""

from collections.abc import Callable

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import StoragePath

Repeat = Callable[[StoragePath, str], "SaveHandle"]


class SaveHandle:
    """One save, which may still be in flight. Only the training thread calls its methods.

    Args:
        wait: Blocks until the engine is idle, and calls this handle's `settle` before it returns.
        repeat: Carries out `save_also`.

    Attributes:
        path: Where the checkpoint appears.
        size: The bytes of all ranks' tensors. Only rank 0 knows it.
        stall_seconds: How long the caller was held up.
        write_seconds: How long it took until the checkpoint was durable, counted from the end of the stall, or for a
            blocking save from the start of the copy. It is 0 until the checkpoint is durable.
    """

    def __init__(self, *, path: StoragePath, size: int, wait: Callable[[], None], repeat: Repeat | None = None) -> None:
        self.path, self.size = path, size
        self.stall_seconds = self.write_seconds = 0.0
        self._wait, self._repeat = wait, repeat
        self._succeeded: bool | None = None
        self._listeners: list[Callable[[bool], None]] = []

    def wait(self) -> None:
        """Blocks until the checkpoint is durable, and raises if it never will be."""
        if self._succeeded is None:
            self._wait()
        if self._succeeded is False:
            raise CheckpointError(f"The save of {self.path} has failed. An earlier error says why.")

    def on_done(self, listener: Callable[[bool], None]) -> None:
        """Calls the listener with True if the save has succeeded, and with False if it has failed.

        The call comes at once if the outcome is known, and otherwise from the thread that next waits for the engine or
        polls it. So the listener need not be thread-safe.
        """
        if self._succeeded is None:
            self._listeners.append(listener)
        else:
            listener(self._succeeded)

    @property
    def can_save_also(self) -> bool:
        """Whether `save_also` is possible: the request had a `varying_text`, and the snapshot is still held."""
        return self._repeat is not None

    def save_also(self, path: StoragePath, text: str) -> "SaveHandle":
        """Saves the same snapshot at a second path, with `text` in place of the request's `varying_text`.

        It takes no new snapshot, and queues behind this save. All ranks of this save call it.
        """
        if self._repeat is None:
            raise CheckpointError(f"The snapshot of {self.path} is no longer at hand. Save {path} from the state.")
        return self._repeat(path, text)

    def settle(self, succeeded: bool) -> None:
        """Records the outcome, and tells the listeners. Only the engine calls it."""
        self._succeeded = succeeded
        while self._listeners:
            self._listeners.pop(0)(succeeded)

    def forget_snapshot(self) -> None:
        """Lets go of the buffer, which is about to be reused or given back. Only the engine calls it."""
        self._repeat = None
