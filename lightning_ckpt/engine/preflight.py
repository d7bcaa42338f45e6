"""Tests a directory before training starts, so that a problem with it does not first show in a save hours later.

The test runs the code of a real save, with a tiny file for each rank in place of the tensors. It saves, saves again
under the same name, and deletes.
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
    error_prefix = f"Cannot save into {directory}"
    with ExitStack() as clean_up:

        def claim_test_directory() -> tuple[str, Abilities]:
            nearest = storage.nearest_directory(directory)
            transaction = new_transaction(nearest / _NAME)
            # In a mounted bucket, a directory disappears with its last file. It is made again afterwards, since a
            # logger may have created it empty and may need it.
            clean_up.callback(_recreate_directory, nearest)
            clean_up.callback(close_in_time, transaction)
            transaction.claim(is_directory=True)
            return str(transaction.data / _NAME), storage.abilities(nearest)

        def claim_in_time() -> tuple[str, Abilities]:
            with saving(directory, error_prefix):
                return within(timeout, "making a directory", claim_test_directory)

        text, abilities = channel.broadcast("start", claim_in_time)
        path = locate(text)
        save = partial(_save, channel, path, layout=layout, timeout=timeout)
        save(error_prefix=error_prefix)
        if will_overwrite:
            save(error_prefix=f"Cannot overwrite a checkpoint in {directory}, as save_last needs to")

        def remove() -> bool:
            try:
                within(timeout, f"Deleting in {directory}", partial(storage.remove, path))
            except StalledError:
                raise
            except (CheckpointError, OSError) as error:
                # If not, the user has already been told that this mount cannot delete.
                if Abilities(*abilities).deletes:
                    _log.warning(
                        "lightning_ckpt: old checkpoints will stay in %s, which refuses a deletion: %s",
                        directory,
                        error,
                    )
                return False
            return True

        can_delete: bool = channel.broadcast("start", remove)
    return can_delete


def _recreate_directory(directory: StoragePath) -> None:
    """Makes the directory again, as a side effect of probing its abilities.

    It waits only a few seconds and never raises, since the disk may be what hangs, and the original error must get out.
    """
    Task(partial(storage_for(directory).abilities, directory), may_hang=True).finished.wait(CLEAN_UP_SECONDS)


def _save(channel: Channel, path: StoragePath, *, layout: str, timeout: float, error_prefix: str) -> None:
    def write_tiny_file(plan: SavePlan, path_of: PathOf) -> dict[str, WrittenFile]:
        if layout == "file" and channel.rank:
            return {}
        write_file(path_of(name := str(channel.rank)), b"\n")
        return {name: WrittenFile(size=1, checksums=())}

    plan = SavePlan(layout=layout)
    commit = Commit(
        channel, path, global_step=None, world_size=channel.size, timeout=timeout, error_prefix=error_prefix
    )
    with commit.abandoned_on_failure():
        commit.begin(layout, usual_layout=layout)
    commit.finish(plan, lambda: within(timeout, "the write", partial(commit.write, plan, write_tiny_file)))
