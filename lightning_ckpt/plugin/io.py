"""The CheckpointIO."""

import os
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, NoReturn, get_args

from lightning.fabric.plugins import CheckpointIO
from lightning.fabric.utilities import rank_zero_info
from typing_extensions import override

from lightning_ckpt.engine.buffer import CAN_SHARE
from lightning_ckpt.engine.checks import choose_layout, choose_mode
from lightning_ckpt.engine.coordinator import LOCAL, Coordinator, all_ranks
from lightning_ckpt.engine.loader import restore
from lightning_ckpt.engine.save import Request, Saver
from lightning_ckpt.engine.split import FoundTensors, collector_paused, distributed_tensors, find_tensors
from lightning_ckpt.engine.staging import LateCopy
from lightning_ckpt.engine.wrapped import LoadTarget
from lightning_ckpt.options import parse_duration, parse_size, refuse_unknown
from lightning_ckpt.plugin.cli import teach_lightning_cli
from lightning_ckpt.plugin.compat import adopt
from lightning_ckpt.plugin.late_copy import LateOptimizers
from lightning_ckpt.shard import Address
from lightning_ckpt.storage import locate

Mode = Literal["auto", "thread", "spawn", "sync"]
Layout = Literal["auto", "file", "shards"]


@dataclass
class _Runtime:
    """What belongs to one process, and therefore stays behind when the IO is pickled or forked."""

    saver: Saver
    process: int
    coordinator: Coordinator | None = None
    mode: str | None = None  # with the layout, what was last announced
    layout: str | None = None
    callers: Coordinator | None = None  # set while these ranks are known to be making the same call
    replicated: Callable[[], Set[int]] = frozenset
    weights: Address = ("state_dict",)  # the keys that hold them
    late: LateOptimizers | None = None
    saves_last_too: str | None = None  # the state key of a ModelCheckpoint whose save is also to serve as its last
    blank: tuple[str, str] | None = None  # what stands for its last_model_path in that save, and that path
    frozen: Set[str] = frozenset()  # the keys of Megatron's weights that some rank does not train
    meant_by_last: list[Any] = field(default_factory=list)  # the path that ckpt_path="last" has led to, if it was given
    run: tuple[Any, bool | None] = (None, None)  # the ckpt_path and weights_only that fit or test was given
    place: LoadTarget | None = None  # set during a Trainer's restore
    first_step: int | None = None  # of this fit, until the buffer has been prepared
    own: Callable[[], bytes | None] | None = None  # set during a Trainer's save of a whole checkpoint
    is_runs_own: bool = False  # the checkpoint being restored is that ckpt_path, and not the Tuner's
    is_alone: bool = False  # an exception has struck this rank, and not all the others
    undo_alone: ExitStack = field(default_factory=ExitStack)


class SafeCheckpointIO(CheckpointIO):
    """Saves checksummed checkpoints atomically, ModelCheckpoint's routine ones in the background.

    Args:
        mode: "thread" writes routine saves from a background thread, "spawn" from a process of its own, and "sync"
            makes every save block. "auto" picks "spawn" for a state of very many tensors, and "thread" otherwise.
        layout: "file" writes an ordinary .ckpt, and "shards" a directory of safetensors files that all ranks write.
            "auto" picks "file" unless some tensor is sharded. Loading finds the layout by itself.
        timeout: How long a background write may take, and how long rank 0 waits for the other ranks at any step of a
            save or a load, in seconds or as in "10m".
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
        self._meet_lightning()
        super().__init__()
        refuse_unknown(SafeCheckpointIO, unknown)
        for name, value, valid in (("mode", mode, get_args(Mode)), ("layout", layout, get_args(Layout))):
            if value not in valid:
                raise ValueError(f"SafeCheckpointIO({name}={value!r}) is not valid. Choose one of {valid}.")
        if (seconds := parse_duration(timeout)) is None:
            raise ValueError(
                f"SafeCheckpointIO(timeout={timeout!r}) is not valid. "
                "Give a positive number of seconds, or a duration such as '90s', '10m' or '1h30m'."
            )
        if mode == "spawn" and not CAN_SHARE:
            raise ValueError("SafeCheckpointIO(mode='spawn') needs Linux and a Python executable. Use mode='thread'.")
        if type(write_threads) is not int or not 1 <= write_threads <= 256:
            raise ValueError(f"SafeCheckpointIO(write_threads={write_threads!r}) is not valid. Give 1 to 256.")
        self._write_threads = write_threads
        self._max_host_memory = parse_size(max_host_memory)
        if self._max_host_memory is None and max_host_memory is not None:
            raise ValueError(
                f"SafeCheckpointIO(max_host_memory={max_host_memory!r}) is not valid. "
                "Give a number of bytes, or a size such as '8GB' or '1.5 GiB'."
            )
        self._mode, self._layout, self._timeout = mode, layout, seconds
        self._current_runtime: _Runtime | None = None

    @override
    @collector_paused()
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any | None = None
    ) -> None:
        """Save, and block until it is durable unless `storage_options={"background": True}`.

        A state with DTensors must be saved by all ranks together. Any other is saved by the calling process alone.
        """
        background = _wants_background(storage_options) and self._mode != "sync"
        found = find_tensors(checkpoint)
        coordinator, layout, runtime = self._savers(found), self._choose_layout(found), self._runtime
        spawn, late = runtime.mode == "spawn", runtime.late.copy if runtime.late and runtime.callers else LateCopy({})
        extras = runtime.replicated, late, runtime.own, runtime.blank, runtime.weights
        self._saver.save(Request(checkpoint, found, locate(path), layout, background, spawn, coordinator, *extras))

    @override
    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any | None = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Wait for pending saves, then load a checkpoint of either layout with whole tensors."""
        self.wait()
        coordinator, place = self._runtime.callers or LOCAL, self._runtime.place
        return restore(
            locate(path), map_location=map_location, weights_only=weights_only, coordinator=coordinator, place=place
        )

    @override
    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Delete a checkpoint. Behind a pending save, that happens once the save is durable, and not if it fails."""
        self._saver.remove(locate(path))

    def wait(self) -> None:
        """Block until every pending save is durable, and raise what failed."""
        self._saver.background.wait()

    @override
    def teardown(self) -> None:
        """Wait, then give back the snapshot buffer and end the writer process. The IO stays usable."""
        self.wait()
        self._saver.release()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_current_runtime": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._meet_lightning()
        vars(self).update(state)

    # The rest is for the other modules of this room.

    @staticmethod
    def _meet_lightning() -> None:
        """Catch up with the parts of Lightning that the program has imported by now."""
        adopt(SafeCheckpointIO, CheckpointIO)
        teach_lightning_cli()

    @property
    def _runtime(self) -> _Runtime:
        if self._current_runtime is None or self._current_runtime.process != os.getpid():
            self._current_runtime = _Runtime(
                Saver(self._timeout, self._max_host_memory, self._write_threads), os.getpid()
            )
        return self._current_runtime

    @property
    def _saver(self) -> Saver:
        return self._runtime.saver

    def _team(self, world_size: int | None = None) -> Coordinator:
        """A one-device Trainer is on its own, even in a process that belongs to a group."""
        if world_size == 1 or self._runtime.is_alone:
            return LOCAL
        self._runtime.coordinator = all_ranks(self._timeout, self._runtime.coordinator)
        return self._runtime.coordinator

    def _savers(self, found: FoundTensors) -> Coordinator:
        return self._runtime.callers or (self._team() if any(distributed_tensors(found)) else LOCAL)

    @contextmanager
    def _called_by(self, coordinator: Coordinator, replicated: Callable[[], Set[int]] = frozenset) -> Iterator[None]:
        """The whole team makes the calls in this block, and so shares the work and any failure."""
        runtime = self._runtime
        before, runtime.callers, runtime.replicated = (runtime.callers, runtime.replicated), coordinator, replicated
        try:
            yield
        finally:
            runtime.callers, runtime.replicated = before

    def _choose_layout(self, found: FoundTensors, tensors_each: int = 1) -> str:
        """The mode is settled along with it, and stays for as long as the layout does."""
        runtime, (layout, reason) = self._runtime, choose_layout(self._layout, found)
        if layout != runtime.layout:
            runtime.layout, (runtime.mode, why) = layout, choose_mode(self._mode, len(found) * tensors_each)
            effect = "Every save blocks." if self._mode == "sync" else "Routine saves run in the background."
            rank_zero_info(f"lightning_ckpt: mode={runtime.mode} ({why}), layout={layout} ({reason}). {effect}")
        return layout


def checked_io(io: object) -> SafeCheckpointIO | None:
    if io is not None and not isinstance(io, SafeCheckpointIO):
        raise TypeError(f"io={io!r} is not valid. Give a SafeCheckpointIO.")
    return io


def _wants_background(options: object) -> bool:
    if options is None:
        return False
    if not isinstance(options, dict) or set(options) - {"background"}:
        raise TypeError(f"storage_options={options!r} is not valid. The only option is {{'background': True}}.")
    return bool(options.get("background"))
