"""Tries a directory before training starts, so that a save hours later springs no surprise."""

from contextlib import ExitStack

from lightning_ckpt.engine.commit import close_in_time, not_visible, saving
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.storage import StoragePath, locate, storage_for, write_file
from lightning_ckpt.storage.names import new_id

_VERDICT = "Cannot save into"


def preflight_check(coordinator: Coordinator, directory: StoragePath, *, all_ranks_write: bool) -> None:
    """Raises now what a save into this directory would raise later. It leaves nothing behind, not even the directory.

    All ranks call this together, in the training thread, while no save is in flight.
    """
    storage, channel = storage_for(directory), coordinator.open("preflight", directory)
    with ExitStack() as clean_up:

        def write_on_rank_zero() -> str:
            with saving(directory, _VERDICT):
                transaction = storage.transaction(storage.nearest_directory(directory) / ".preflight", new_id())
                clean_up.callback(close_in_time, transaction)
                transaction.claim()
                write_file(transaction.data / "0", b"\n")
            return str(transaction.data)

        def write_on_other_ranks() -> None:
            if all_ranks_write and channel.rank:
                with saving(directory, _VERDICT):
                    if not (data / "0").exists():
                        raise not_visible(channel.rank, data)
                    write_file(data / str(channel.rank), b"\n")

        data = locate(channel.broadcast("start", write_on_rank_zero))
        channel.all_ok("start", write_on_other_ranks)
