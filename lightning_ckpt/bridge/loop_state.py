"""What a checkpoint of Bridge's loop holds, as the dict that `Checkpointer` saves and loads.

Everything here is rank-local, and runs in the training thread.
"""

import io
import random
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist

from lightning_ckpt.adapters.megatron import rng
from lightning_ckpt.bridge import library
from lightning_ckpt.engine.contents import open_contents
from lightning_ckpt.errors import CheckpointError

# These are the keys of the state, and so are on disk.
MODEL, OPTIMIZER, SCHEDULER = "model", "optimizer", "opt_param_scheduler"
TRAIN_STATE, RANDOM_STATE, RERUN_STATE = "train_state", "random_state", "rerun_state"
_STEP, _LAYOUT = "global_step", "parallel_layout"


def state_to_save(context: Any) -> dict[str, Any]:
    """Returns the state for one of Bridge's `CheckpointSaveContext`s."""
    config, train_state = context.state.cfg.checkpoint, context.state.train_state
    state = {MODEL: context.model, TRAIN_STATE: _Counters(train_state)}
    state |= {_STEP: train_state.step, _LAYOUT: _layout(context)}
    if config.save_optim:
        state |= _optimizer_and_scheduler(context)
    if config.save_rng:
        state[RANDOM_STATE] = random_state()
    if _is_rerunning_on():
        state[RERUN_STATE] = _RerunState(context.train_data_iterator)
    return state


@dataclass(frozen=True)
class Summary:
    """What a load must know of a checkpoint before it asks for anything. Rank 0 reads it, and sends it as JSON.

    Attributes:
        keys: The keys of its state.
        layout: The parallel layout that saved it. It is None if Bridge's loop has not.
    """

    path: str
    keys: list[str]
    layout: str | None

    @staticmethod
    def of(path: Path) -> "Summary":
        """Reads it, without any tensor."""
        with open_contents(path) as contents:
            return Summary(str(path), list(map(str, contents.state)), contents.get(_LAYOUT))


def state_to_load(context: Any, saved: Summary) -> dict[str, Any]:
    """Returns the state for one of Bridge's `CheckpointLoadContext`s, with what its settings take from a checkpoint."""
    config = context.state.cfg.checkpoint
    state = {MODEL: context.model}
    if config.finetune:
        return state
    if TRAIN_STATE not in saved.keys:
        raise CheckpointError(f"{saved.path} is not from Bridge's loop. Set checkpoint.finetune=True for its weights.")
    state[TRAIN_STATE] = _Counters(context.state.train_state)
    if config.load_optim and context.optimizer is not None:
        if OPTIMIZER not in saved.keys:
            raise CheckpointError(
                f"{saved.path} holds no optimizer, as under checkpoint.save_optim=False. Set "
                "checkpoint.load_optim=False to go on with a new one, or checkpoint.finetune=True."
            )
        state |= _optimizer_and_scheduler(context)
    if saved.layout != _layout(context):  # The rest belongs to a rank in its old role.
        return state
    if config.load_rng and RANDOM_STATE in saved.keys:
        state[RANDOM_STATE] = None  # It is a plain value, which the load replaces.
    if _is_rerunning_on() and RERUN_STATE in saved.keys:
        state[RERUN_STATE] = _RerunState(None)
    return state


def random_state() -> dict[str, Any]:
    """Returns this rank's random streams. They are bytes, since new tensors would need a new plan for each save."""
    version, words, gaussian = random.getstate()
    kind, keys, *position = numpy.random.get_state()
    return {
        "python": (version, array("I", words).tobytes(), gaussian),
        "numpy": (kind, numpy.asarray(keys).tobytes(), *position),
        "torch": {name: stream.numpy().tobytes() for name, stream in rng.current_streams().items()},
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Sets this rank's random streams to what `random_state` has returned."""
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(array("I", words)), gaussian))
    kind, keys, position, has_gaussian, gaussian = state["numpy"]
    numpy.random.set_state((kind, numpy.frombuffer(keys, dtype=numpy.uint32), position, has_gaussian, gaussian))
    streams = state["torch"].items()
    rng.restore_rng({name: torch.frombuffer(bytearray(stream), dtype=torch.uint8) for name, stream in streams})


def _layout(context: Any) -> str:
    """Returns a text that is the same on all ranks, and for two runs whose ranks have the same roles."""
    order = "-pp-before-dp" if context.state.cfg.dist.use_tp_pp_dp_mapping else ""
    return f"{dist.get_world_size()} ranks{rng.parallel_layout()}{order}"


def _optimizer_and_scheduler(context: Any) -> dict[str, Any]:
    both = {OPTIMIZER: context.optimizer, SCHEDULER: context.opt_param_scheduler}
    return {key: value for key, value in both.items() if value is not None}


def _is_rerunning_on() -> bool:
    rerun = library.core("rerun_state_machine")
    return bool(rerun.get_rerun_state_machine().get_mode() != rerun.RerunMode.DISABLED)


class _Counters:
    """Saves Bridge's `TrainState` as plain numbers, and restores it in place."""

    def __init__(self, train_state: Any) -> None:
        self._train_state = train_state

    def state_dict(self) -> dict[str, Any]:
        return {name: value.item() for name, value in self._train_state.state_dict().items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        live = self._train_state.state_dict()
        loaded = {name: torch.tensor(saved[name], dtype=value.dtype) for name, value in live.items() if name in saved}
        self._train_state.load_state_dict(live | loaded)


class _RerunState:
    """Saves this rank's `RerunStateMachine`, with which Megatron repeats a suspect step after a restart.

    It may hold that step's microbatches, and on some ranks only. So it is saved as one pickle, and not as tensors.
    """

    def __init__(self, data_iterator: Any) -> None:
        self._machine = library.core("rerun_state_machine").get_rerun_state_machine()
        self._data_iterator = data_iterator

    def state_dict(self) -> dict[str, bytes]:
        state = self._machine.state_dict(data_iterator=self._data_iterator, ckpt_format="torch_dist")
        torch.save({**state, "sharded": state["sharded"].data}, stream := io.BytesIO())
        return {"pickle": stream.getvalue()}

    def load_state_dict(self, saved: dict[str, bytes]) -> None:
        rerun = library.core("rerun_state_machine")
        # Leaving torch's context would also take back the classes that Megatron has allowed for good.
        classes = {getattr(rerun, name) for name in library.RERUN_CLASSES} - {*torch.serialization.get_safe_globals()}
        with torch.serialization.safe_globals(list(classes)):
            self._machine.load_state_dict(torch.load(io.BytesIO(saved["pickle"]), weights_only=True))
