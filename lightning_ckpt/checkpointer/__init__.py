"""`Checkpointer`, which saves and loads a dict of live objects without Lightning. Fabric's glue shares its code.

- `calls.py` has one save and one load of such a dict
- `live_objects.py` gives each module and optimizer in it a backend
- `conventions.py` has what differs between a plain loop and Fabric
- `nesting.py` finds the live objects inside a plain loop's dicts and lists
- `megatron.py` saves and loads Megatron's models together with their optimizers
- `own_values.py` keeps each rank's own values, such as its data loader's position
"""

import logging
import os
from collections.abc import Mapping, MutableMapping
from datetime import timedelta
from types import TracebackType
from typing import Any, NoReturn, Self

import torch.distributed as dist

from lightning_ckpt.checkpointer.calls import load_objects, save_objects
from lightning_ckpt.checkpointer.conventions import Conventions
from lightning_ckpt.checkpointer.live_objects import LiveObjects
from lightning_ckpt.checkpointer.nesting import FlatState
from lightning_ckpt.engine.checks import checked_options
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.handle import SaveHandle
from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.options import Layout, Mode, refuse_unknown
from lightning_ckpt.state.model import Source
from lightning_ckpt.storage import locate

_log = logging.getLogger("lightning_ckpt")


class Checkpointer:
    """Saves and loads a training loop's state, with checksums, atomically, and in the background.

    A state is a dict of modules, optimizers, objects with `state_dict` and `load_state_dict`, torch's generators, bare
    parameters, and plain values. It may hold those in dicts and lists of its own. If the program has a process group,
    all ranks must call `save` and `load` together. Call every method from the training thread.

    As a context manager, it waits for the last save when the block ends. A program that exits without waiting still
    finishes that save, and exits with code 1 if it fails.

    The options are those of `SafeCheckpointIO`, which documents them.
    """

    _reloads_masters = False  # See `Source.caller_reloads_masters`.

    def __init__(
        self,
        *,
        mode: Mode = "auto",
        layout: Layout = "auto",
        timeout: float | str | timedelta = 1800.0,
        max_host_memory: int | float | str | None = None,
        write_threads: int = 1,
        **unknown: NoReturn,
    ) -> None:
        refuse_unknown(Checkpointer, unknown)
        options = checked_options(
            Checkpointer,
            mode=mode,
            layout=layout,
            timeout=timeout,
            max_host_memory=max_host_memory,
            write_threads=write_threads,
        )
        self._engine = Engine(options, announce=_announce)
        self._has_last_save_failed = False

    def save(self, path: str | os.PathLike[str], state: Mapping[Any, Any]) -> SaveHandle:
        """Takes a snapshot of the state, and returns while that is being written. Training may go on at once.

        It first waits for the save before it. If that has failed, its error is raised here, on all ranks.

        Returns:
            A handle, whose `wait()` blocks until the checkpoint is durable, and raises if it never will be.
        """
        try:
            flat, coordinator = FlatState(state), self._engine.all_ranks()
            with handlers_deferred():
                objects = LiveObjects(flat, self._engine, Conventions.of_plain_loop(flat))
                handle = save_objects(objects, locate(path), coordinator, background=True)
                self._has_last_save_failed = False  # While it is in flight, the engine holds deletions back.
                handle.on_done(self._note_outcome)
        except Exception:
            self._note_outcome(succeeded=False)
            raise
        return handle

    def load(
        self,
        path: str | os.PathLike[str],
        state: MutableMapping[Any, Any],
        *,
        strict: bool = True,
        weights_only: bool | None = None,
    ) -> dict[Any, Any]:
        """Waits for the save in flight, and loads a checkpoint into the state's objects. It replaces the plain values.

        Args:
            path: A checkpoint of any format. Its ranks may have had another layout.
            state: What to load into, under the keys that it was saved with.
            strict: Whether a key that only the state has is an error, and so is a weight that only one side has.
            weights_only: As for `torch.load`.

        Returns:
            The checkpoint's entries that the state does not ask for.
        """
        flat, coordinator = FlatState(state), self._engine.all_ranks()
        flat.warn_of_state_dicts()
        place = locate(path)
        coordinator.open("objects", place).all_ok("wait", self._engine.wait)  # A failed deletion is rank 0's alone.
        objects = LiveObjects(flat, self._engine, Conventions.of_plain_loop(flat))
        source = Source(
            path=path, weights_only=weights_only, strict=strict, caller_reloads_masters=self._reloads_masters
        )
        rest = load_objects(objects, place, source, coordinator, flatten=flat.flatten_alike)
        flat.write_back()
        return rest

    def remove(self, path: str | os.PathLike[str]) -> None:
        """Deletes a checkpoint once the last save is durable, and never if that save fails or has failed.

        Only rank 0 acts, so the other ranks may call it or not. A checkpoint that does not exist is no error. A
        directory that is no checkpoint is one, and stays as it is.
        """
        if not _is_rank_zero():
            return
        if self._has_last_save_failed:  # The loop has caught the error, and this may be its only good checkpoint.
            _log.warning(
                "lightning_ckpt: %s is not deleted, because the last save failed. To make room, delete it yourself.",
                path,
            )
        else:
            self._engine.remove(locate(path), spares_other_directories=True)

    def wait(self) -> None:
        """Blocks until every save and deletion so far is done, and raises what failed. One rank may call it alone."""
        self._engine.wait()

    def close(self) -> None:
        """Waits, then gives back the snapshot buffer and ends the writer process. The checkpointer stays usable."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        is_ending_normally = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            self.close()
        except Exception:
            if is_ending_normally:  # Otherwise the block's own error goes on, and this one has been logged.
                raise
        finally:
            if error is not None:  # It may have struck each rank at another step.
                self._engine.disconnect()

    def _note_outcome(self, succeeded: bool) -> None:
        self._has_last_save_failed = not succeeded


def _is_rank_zero() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def _announce(message: str) -> None:
    if _is_rank_zero():
        _log.info("%s", message)
