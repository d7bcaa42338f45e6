"""The few steps that Bridge's loop needs beyond a plain one's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lightning_ckpt.checkpointer import Checkpointer


class BridgeCheckpointer(Checkpointer):
    """A `Checkpointer` that also keeps the ranks together while rank 0 looks after the run's directory.

    Only the training thread calls its methods. All ranks call them together, except `after_save` and
    `remove_iteration`, which are rank 0's.
    """

    _reloads_masters = True  # The manager does so after any load that leaves the optimizer out.

    def on_rank_zero(self, subject: object, work: Callable[[], Any]) -> Any:
        """Runs `work` on rank 0, and returns its JSON result or raises its error on all. No save may be in flight."""
        return self._engine.all_ranks().open("run directory", subject).broadcast("start", work)

    def on_all_ranks(self, subject: object, work: Callable[[], object]) -> None:
        """Runs `work` on each rank, and raises on all what any has raised. It may wait for the save in flight."""
        self._engine.all_ranks().open("run directory", subject).all_ok("commit", work)

    def try_directory(self, directory: Path) -> None:
        """Raises now what a save into this directory would raise later."""
        coordinator = self._engine.all_ranks()
        self._engine.try_directory(directory, layout="shards", coordinator=coordinator, will_overwrite=False)

    def after_save(self, what: str, change: Callable[[], None], path: Path) -> None:
        """Makes a change at a path as soon as the save in flight is durable, and never if that fails."""
        self._engine.then(what, change, path)

    def remove_iteration(self, directory: Path) -> None:
        """Deletes an iteration's directory on the same terms, whatever it holds, as Bridge does."""
        self._engine.remove(directory)

    def is_idle_everywhere(self) -> bool:
        """Returns whether no rank has any work in flight. It never waits for a write."""
        # The save's thread may be using our own channels, so this takes the process group, as Bridge's own saves do.
        is_busy = torch.tensor([int(self._engine.is_busy)], device="cuda" if "nccl" in dist.get_backend() else "cpu")
        dist.all_reduce(is_busy, op=dist.ReduceOp.MAX)
        return not is_busy.item()
