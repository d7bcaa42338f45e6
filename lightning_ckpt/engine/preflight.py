"""Tries a directory before training starts, so that a save hours later springs no surprise.

It takes the path of a real save, with a tiny file for each rank in place of the tensors: it saves, saves again under
the same name, and deletes.
"""

import logging
from contextlib import ExitStack
from functools import partial

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.commit import CLEAN_UP_SECONDS, Commit, PathOf, close_in_time, saving
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.plan import SavePlan
from lightning_ckpt.engine.task import Task, within
from lightning_ckpt.errors import CheckpointError, StalledError
from lightning_ckpt.formats.file_layout import WrittenFile
from lightning_ckpt.storage import Abilities, StoragePath, locate, new_transaction, storage_for, write_file

_NAME = ".preflight"
_log = logging.getLogger("lightning_ckpt")


def preflight_check(
    coordinator: Coordinator, directory: StoragePath, *, layout: str, timeout: float, will_overwrite: bool
) -> bool:
    """Raises now what a save into this directory would raise later, and returns whether checkpoints can be deleted.

    All ranks call this together, in the training thread, while no save is in flight. It leaves nothing behind, not even
    the directory, unless nothing can be deleted there.

    Args:
        will_overwrite: Whether the run is going to save twice under one name. If not, it need not be able to.
    """
    storage, channel = storage_for(directory), coordinator.open("preflight", directory)
    verdict = f"Cannot save into {directory}"
    with ExitStack() as clean_up:

        def claim_a_place() -> tuple[str, Abilities]:
            nearest = storage.nearest_directory(directory)
            transaction = new_transaction(nearest / _NAME)
            # A bucket's directory goes with its last file. If it was empty, a logger may have made it and need it.
            clean_up.callback(_make_again, nearest)
            clean_up.callback(close_in_time, transaction)
            transaction.claim(is_directory=True)
            return str(transaction.data / _NAME), storage.abilities(nearest)

        def claim_in_time() -> tuple[str, Abilities]:
            with saving(directory, verdict):
                return within(timeout, "making a directory", claim_a_place)

        text, abilities = channel.broadcast("start", claim_in_time)
        path = locate(text)
        save = partial(_save, channel, path, layout=layout, timeout=timeout)
        save(verdict=verdict)
        if will_overwrite:
            save(verdict=f"Cannot overwrite a checkpoint in {directory}, as save_last needs to")

        def remove() -> bool:
            try:
                within(timeout, f"Deleting in {directory}", partial(storage.remove, path))
            except StalledError:
                raise
            except (CheckpointError, OSError) as error:
                if Abilities(*abilities).deletes:  # Otherwise that has been said already.
                    _log.warning(
                        "lightning_ckpt: old checkpoints will stay in %s, which refuses a deletion: %s",
                        directory,
                        error,
                    )
                return False
            return True

        can_delete: bool = channel.broadcast("start", remove)
    return can_delete


def _make_again(directory: StoragePath) -> None:
    """Waits only a few seconds, and never raises: the disk may be what hangs, and an error must get out."""
    Task(partial(storage_for(directory).abilities, directory), may_hang=True).finished.wait(CLEAN_UP_SECONDS)


def _save(channel: Channel, path: StoragePath, *, layout: str, timeout: float, verdict: str) -> None:
    def write_tiny_file(plan: SavePlan, path_of: PathOf) -> dict[str, WrittenFile]:
        if layout == "file" and channel.rank:
            return {}
        write_file(path_of(name := str(channel.rank)), b"\n")
        return {name: WrittenFile(size=1, checksums=())}

    plan = SavePlan(layout=layout)
    commit = Commit(channel, path, global_step=None, world_size=channel.size, timeout=timeout, verdict=verdict)
    with commit.abandoned_on_failure():
        commit.begin(layout, usual_layout=layout)
    commit.finish(plan, lambda: within(timeout, "the write", partial(commit.write, plan, write_tiny_file)))
