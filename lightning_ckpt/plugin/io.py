"""`SafeCheckpointIO`, the public plugin, and the functions through which the other modules use it."""

import operator
import os
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist
from lightning.fabric.plugins import CheckpointIO
from lightning.fabric.utilities import rank_zero_info
from typing_extensions import override

from lightning_ckpt.engine.checks import checked_options
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.requests import LoadRequest, RankRole, SaveRequest
from lightning_ckpt.options import EngineOptions, Layout, Mode, refuse_unknown
from lightning_ckpt.plugin.cli import teach_lightning_cli
from lightning_ckpt.plugin.compat import adopt
from lightning_ckpt.storage import locate

ShardedRead = Callable[[Any, bool | None], dict[str, Any]]  # It takes the path and `weights_only`.

# While a subclass's `load_checkpoint` runs for a sharded model, this holds that IO and the function that its
# `super().load_checkpoint` must call.
_sharded_read: ContextVar[tuple[object, ShardedRead] | None] = ContextVar("sharded_read", default=None)


class SafeCheckpointIO(CheckpointIO):
    """Saves checksummed checkpoints atomically. ModelCheckpoint's routine saves run in the background.

    Call its methods from the training thread.

    Args:
        mode: "thread" writes routine saves from a background thread, "spawn" from a separate process, and "sync"
            makes every save block. "auto" picks "spawn" for a state of very many tensors, and "thread" otherwise.
        layout: "file" writes an ordinary .ckpt, and "shards" a directory of safetensors files that all ranks write.
            "auto" picks "file" unless some tensor is sharded. Loading finds the layout by itself.
        timeout: How long each part of a background save may take, and how long rank 0 waits for the other ranks at
            any step of a save or a load, in seconds or as in "10m".
        max_host_memory: How much the snapshots of one host's ranks may take together, in bytes or as in "8GB".
            By default, most of what the host and its cgroup have free. A save that needs more streams, and blocks.
        write_threads: How many writes a rank keeps in flight. More may help on a parallel filesystem. To an
            object store, it keeps at least eight.
    """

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
        register_with_lightning()
        super().__init__()
        refuse_unknown(SafeCheckpointIO, unknown)
        options = checked_options(
            SafeCheckpointIO,
            mode=mode,
            layout=layout,
            timeout=timeout,
            max_host_memory=max_host_memory,
            write_threads=write_threads,
        )
        # Checkpoints may hold a pickle of this object, so these names must not change.
        self._mode, self._layout, self._timeout = mode, layout, options.timeout
        self._max_host_memory, self._write_threads = options.max_host_memory, write_threads
        self._current_runtime: tuple[int, Engine] | None = None  # The engine, and the id of the process that made it.

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any | None = None
    ) -> None:
        """Saves a state, and blocks until it is durable unless `storage_options={"background": True}`.

        A state with DTensors must be saved by all ranks together. Any other is saved by the calling process alone.
        """
        background = wants_background(storage_options)
        self._engine.save(SaveRequest(state=checkpoint, path=locate(path), background=background))

    @override
    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any | None = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Waits for pending saves, then loads a checkpoint of either layout with whole tensors, on this rank alone.

        If the world size is the same as at the save, a tensor that differed between the ranks gets this rank's value.
        """
        if (sharded := _sharded_read.get()) is not None and sharded[0] is self:
            return sharded[1](path, weights_only)
        is_a_rank = dist.is_available() and dist.is_initialized()
        role = RankRole(rank=dist.get_rank(), world_size=dist.get_world_size()) if is_a_rank else None
        request = LoadRequest(path=locate(path), role=role, map_location=map_location, weights_only=weights_only)
        return self._engine.load(request).state

    @override
    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Deletes a checkpoint. One rank may call it alone.

        If a save is pending, the deletion happens once that save is durable, and is dropped if that save fails.
        """
        self._engine.remove(locate(path))

    def wait(self) -> None:
        """Blocks until every pending save is durable, and raises if a save has failed. One rank may call it alone."""
        self._engine.wait()

    @override
    def teardown(self) -> None:
        """Waits for pending saves, frees the snapshot buffer and ends the writer process. The IO stays usable."""
        self.wait()
        self._engine.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_current_runtime": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        register_with_lightning()
        vars(self).update(state)

    @property
    def _engine(self) -> Engine:
        """This process's engine.

        A pickled or forked IO makes a new engine, since threads and buffers do not carry over to another process.
        """
        if self._current_runtime is None or self._current_runtime[0] != os.getpid():
            options = EngineOptions(
                mode=self._mode,
                layout=self._layout,
                timeout=self._timeout,
                max_host_memory=self._max_host_memory,
                write_threads=self._write_threads,
            )
            self._current_runtime = os.getpid(), Engine(options, announce=rank_zero_info)
        return self._current_runtime[1]


# Returns an IO's engine, and is the only way for other modules to reach it. As an attribute of the IO, the engine would
# be public API.
engine_of: Callable[[SafeCheckpointIO], Engine] = operator.attrgetter("_engine")

_OUR_METHODS = dict(vars(SafeCheckpointIO))


def has_override(io: SafeCheckpointIO, name: str) -> bool:
    """Returns whether a subclass or a wrapper overrides this method of the IO. The plugin must then call it."""
    return getattr(getattr(io, name), "__func__", None) is not _OUR_METHODS[name]


def load_through_override(
    io: SafeCheckpointIO, read: ShardedRead, path: Any, weights_only: bool | None
) -> dict[str, Any]:
    """Loads a sharded model's checkpoint with `read`. All ranks call this together, in the training thread.

    If the IO's `load_checkpoint` is overridden, the override is called, and its `super()` call leads to `read`.
    """
    if not has_override(io, "load_checkpoint"):
        return read(path, weights_only)
    token = _sharded_read.set((io, read))
    try:
        return io.load_checkpoint(path, weights_only=weights_only)
    finally:
        _sharded_read.reset(token)


def register_with_lightning() -> None:
    """Registers the IO with `pytorch_lightning` and patches LightningCLI, if the program has imported them by now."""
    adopt(SafeCheckpointIO, CheckpointIO)
    teach_lightning_cli()


def checked_io(io: object) -> SafeCheckpointIO | None:
    """Returns the value of an `io` option, or raises if it is not valid."""
    if io is not None and not isinstance(io, SafeCheckpointIO):
        raise TypeError(f"io={io!r} is not valid. Give a SafeCheckpointIO.")
    return io


def wants_background(storage_options: object) -> bool:
    """Returns whether these `storage_options` ask for a background save, or raises if they are not valid."""
    if storage_options is None:
        return False
    if not isinstance(storage_options, dict) or set(storage_options) - {"background"}:
        raise TypeError(f"storage_options={storage_options!r} is not valid. The only option is {{'background': True}}.")
    return bool(storage_options.get("background"))
