"""The IO that NeMo calls: on every rank, with Megatron's sharded state dicts, and with NeMo's paths."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import CheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_ckpt.adapters.megatron.sharding import ShardedStateReader, collect, is_kind, leaves
from lightning_ckpt.engine.contents import open_contents
from lightning_ckpt.engine.loader import restore
from lightning_ckpt.engine.opening import NEMO_WEIGHTS, on_every_rank, shards_in
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin import megatron
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.model_checkpoint import leave_blank
from lightning_ckpt.plugin.nemo.finalizers import Pending
from lightning_ckpt.plugin.shadows import shadowed
from lightning_ckpt.shard import ScatteredTensor, StoredTensor
from lightning_ckpt.storage import StoragePath, locate, storage_for
from lightning_ckpt.storage.local.files import make_directories

OPTIMIZER, _METADATA = "optimizer", "content_metadata"
_LENIENT = (False, "log_unexpected", "log_all", "return_unexpected", "return_all", "ignore_all")


@dataclass
class WantedOptimizer:
    describe: Callable[[], Any]  # in Megatron's own format


class SavedOptimizers(list[Any]):
    """Their tensors are still on disk."""

    path: StoragePath


def directory_of(path: StoragePath) -> Path:
    if not isinstance(path, Path):
        raise CheckpointError(f"{path} is a URL, and NeMo's checkpoints need a mounted filesystem. Use a path on one.")
    return path.with_name(path.name.removesuffix(".ckpt"))


class NemoIO(CheckpointIO):
    """What NeMo wrote by itself, such as an imported base model, is loaded by the `stock` IO."""

    strategy: Any
    io: SafeCheckpointIO
    saves_again: bool = False  # this save is the last checkpoint that follows a top-k one, of the same state

    def __init__(self, stock: Any, is_queued: bool, is_shared: bool) -> None:
        self._stock, self._is_queued, self._is_shared = stock, is_queued, is_shared

    @property
    def async_save(self) -> bool:
        return self._is_queued

    @property
    def save_sharded_strategy(self) -> object:
        """ModelOpt saves its own state with it, beside ours."""
        return self._stock.save_sharded_strategy

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> Pending:  # type: ignore[override]
        state = {**checkpoint, _METADATA: (storage_options or {}).get(_METADATA)}
        state["state_dict"] = _scattered(state.pop("sharded_state_dict", state.get("state_dict", {})))
        for key, value in state.items():  # a callback's, which pickling would take from rank 0 alone
            if any(is_kind(leaf, "ShardedBase") for _, leaf in leaves(value)):
                state[key] = _scattered(value)
        if OPTIMIZER in state:
            state["optimizer_states"] = state.pop(OPTIMIZER)
        again = self.io._saver.save_again if self.saves_again and not self._is_shared else None  # adapters are small
        pending = Pending(directory_of(locate(path)), is_fresh=again is None)
        if self._is_shared and self.strategy.is_global_zero:  # PEFT adds a file while we write
            make_directories(pending.directory / NEMO_WEIGHTS)
        if again is not None:
            again(pending.directory / NEMO_WEIGHTS, str(path))
        else:
            with self.io._called_by(self.io._team(self.strategy.world_size)), shadowed(self.io._runtime, "blank", None):
                leave_blank(state, self.io)
                self.io.save_checkpoint(state, pending.directory / NEMO_WEIGHTS, {"background": self._is_queued})
        self.io._saver.background.when_over(pending.settle)
        return pending

    def load_content_metadata(self, path: Any = None, preloaded_state_dict: Any = None) -> Any:
        if path is None or (ours := self._ours(path)) is None:
            return self._stock.load_content_metadata(path, preloaded_state_dict)
        found: list[Any] = []

        def read() -> None:
            with open_contents(ours) as contents:
                found.append(contents.get(_METADATA))

        on_every_rank(self.io._team(self.strategy.world_size), ours, read)
        return found[0] or self.strategy.sharded_state_dict_metadata

    @override
    def load_checkpoint(  # type: ignore[override]
        self, path: Any, sharded_state_dict: Any = None, map_location: Any = None, strict: Any = None
    ) -> dict[str, Any]:
        wanted = dict(sharded_state_dict or {})
        if (ours := self._ours(path)) is None:
            if OPTIMIZER in wanted:
                wanted[OPTIMIZER] = [o.describe() if isinstance(o, WantedOptimizer) else o for o in wanted[OPTIMIZER]]
            return dict(self._stock.load_checkpoint(path, wanted, map_location, strict))
        coordinator = self.io._team(self.strategy.world_size)
        state = megatron.Deferred(
            restore(ours, map_location="cpu", weights_only=False, coordinator=coordinator, defer_scattered=True)
        )
        state.path, strictness = ours, getattr(strict, "value", strict)
        state_reader = ShardedStateReader(
            {key: StoredTensor.of(value) for key, value in state["state_dict"].items()}, False
        )
        result = {**state, "state_dict": {}}

        def read() -> list[str]:
            with megatron.reading(state, "the model"):
                result["state_dict"] = state_reader.rebuild(wanted.get("state_dict", {}), "")
                if state_reader.missing and strictness not in _LENIENT:
                    raise CheckpointError(f"it lacks {sorted(state_reader.missing)[:8]}")
            return state_reader.unused() if strictness == "raise_all" else []

        on_every_rank(coordinator, ours, read, lambda unused: megatron.refuse_unused(ours, unused))
        if state_reader.missing and strictness != "ignore_all":
            rank_zero_warn(f"{ours} lacks {sorted(state_reader.missing)[:8]}, which stay as they are.")
        if "optimizer_states" in state:
            result["optimizer_states"] = {}
        if OPTIMIZER in wanted:
            if not state.get("optimizer_states"):
                raise CheckpointError(
                    f"{ours} holds no optimizer state. NeMo leaves it out at the last step unless "
                    "save_optim_on_train_end is on. To go on from its weights alone, name it in a RestoreConfig."
                )
            result[OPTIMIZER] = saved = SavedOptimizers(state["optimizer_states"])
            saved.path = ours
        return result

    @override
    def remove_checkpoint(self, path: Any) -> None:
        storage_for(target := locate(path)).remove(target)

    @override
    def teardown(self) -> None:
        self.io.teardown()

    def _ours(self, path: Any) -> StoragePath | None:
        """One of ours that has lost its manifest counts too, so that it is reported as damaged."""
        self.io.wait()
        place = locate(path)
        place = place if place.exists() else directory_of(place)
        is_nemos = any((each / "metadata.json").exists() for each in (place, place / NEMO_WEIGHTS))
        return None if is_nemos else shards_in(place)


def _scattered(tree: object) -> dict[str, ScatteredTensor]:
    state: dict[str, ScatteredTensor] = {}
    collect(tree, "", state)
    return state
