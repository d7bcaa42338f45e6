"""The IO that NeMo calls: on every rank, with Megatron's sharded state dicts, and with NeMo's paths."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import CheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_ckpt.adapters.megatron.sharded_reading import ShardedStateReader
from lightning_ckpt.adapters.megatron.sharding import collect, is_kind, leaves
from lightning_ckpt.engine.contents import open_contents
from lightning_ckpt.engine.handle import SaveHandle
from lightning_ckpt.engine.requests import LoadRequest, SaveRequest
from lightning_ckpt.engine.verification import reading
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.opening import NEMO_WEIGHTS, shards_in
from lightning_ckpt.plugin.binding import PendingSave, TrainerBinding
from lightning_ckpt.plugin.io import SafeCheckpointIO, has_override
from lightning_ckpt.plugin.model_checkpoint import last_path_address
from lightning_ckpt.plugin.nemo.finalizers import Pending
from lightning_ckpt.plugin.saving import live_tensors_of
from lightning_ckpt.shard import ScatteredTensor, StoredTensor
from lightning_ckpt.state.megatron import read_scattered_lazily
from lightning_ckpt.state.megatron_loading import LazyCheckpoint, refuse_unused
from lightning_ckpt.storage import StoragePath, locate, storage_for
from lightning_ckpt.storage.local.files import make_directories

OPTIMIZER, _METADATA = "optimizer", "content_metadata"
_LENIENT = (False, "log_unexpected", "log_all", "return_unexpected", "return_all", "ignore_all")


@dataclass
class WantedOptimizer:
    """A placeholder for the optimizer in the state that NeMo asks to load.

    `describe` returns the sharded state dict that is needed if the checkpoint is in Megatron's format.
    """

    describe: Callable[[], Any]


class SavedOptimizers(list[Any]):
    """The optimizers' states in a checkpoint of ours at `path`. Their tensors are still on disk."""

    path: StoragePath


def directory_of(path: StoragePath) -> Path:
    """Returns the directory that NeMo means by a checkpoint's path."""
    if not isinstance(path, Path):
        raise CheckpointError(f"{path} is a URL, and NeMo's checkpoints need a mounted filesystem. Use a path on one.")
    return path.with_name(path.name.removesuffix(".ckpt"))


class NemoIO(CheckpointIO):
    """Saves and loads for NeMo. All ranks call its methods together, in the training thread.

    Args:
        stock: The IO that this one replaces. It still loads the checkpoints that NeMo wrote, such as an imported base
            model.
        is_queued: Whether NeMo finalizes saves later, so that they may run in the background.
        shares_directory: Whether another IO in the chain, such as PEFT's, adds files to each checkpoint.
    """

    def __init__(self, binding: TrainerBinding, stock: Any, *, is_queued: bool, shares_directory: bool) -> None:
        self.binding = binding
        self._stock, self._is_queued, self._shares_directory = stock, is_queued, shares_directory

    @property
    def io(self) -> SafeCheckpointIO:
        """The IO that the user gave."""
        return self.binding.io

    @property
    def async_save(self) -> bool:
        """Whether saves run in the background. NeMo reads it."""
        return self._is_queued

    @property
    def save_sharded_strategy(self) -> object:
        """The save strategy of NeMo's IO. ModelOpt uses it to save its state beside our checkpoint."""
        return self._stock.save_sharded_strategy

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> Pending:  # type: ignore[override]
        directory, engine, shared = directory_of(locate(path)), self.binding.engine, self.binding.shared_snapshot
        if self._shares_directory and self.binding.strategy.is_global_zero:  # PEFT adds a file while we write.
            make_directories(directory / NEMO_WEIGHTS)
        # PEFT's adapters are small, so they are simply saved again.
        can_reuse = shared is not None and shared.is_taken and shared.is_for_last and not self._shares_directory
        save: SaveHandle | None
        if can_reuse and engine.latest_save is not None and engine.latest_save.can_save_also:
            save, took_snapshot = engine.latest_save.save_also(directory / NEMO_WEIGHTS, str(path)), False
        else:
            save, took_snapshot = (
                self._save(_in_our_format(checkpoint, storage_options), directory / NEMO_WEIGHTS),
                True,
            )
        if (pending_save := self.binding.take_pending_save(path)) is not None:
            pending_save.handle = save
        pending = Pending(directory, took_snapshot=took_snapshot)
        if save is None:  # An override of the IO has saved it some other way.
            pending.settle(True)
        else:
            save.on_done(pending.settle)
        return pending

    def _save(self, state: dict[str, Any], path: Path) -> SaveHandle | None:
        engine, shared = self.binding.engine, self.binding.shared_snapshot
        if has_override(self.io, "save_checkpoint"):
            self.io.save_checkpoint(state, path, {"background": self._is_queued})
            return engine.unreported_save
        top_k = shared if shared is not None and not shared.is_for_last else None
        request = SaveRequest(
            state=state,
            path=path,
            coordinator=self.binding.coordinator(),
            background=self._is_queued,
            live=live_tensors_of(self.binding, self.binding.pending_save or PendingSave(stage="taken")),
            varying_text=last_path_address(top_k.state_key) if top_k else None,
        )
        save = engine.save(request)
        if top_k is not None:
            top_k.is_taken = True
        return save

    def load_content_metadata(self, path: Any = None, preloaded_state_dict: Any = None) -> Any:
        """Returns what NeMo must know of a checkpoint to describe the tensors that it wants from it."""
        if path is None or (ours := self._our_directory(path)) is None:
            return self._stock.load_content_metadata(path, preloaded_state_dict)

        def read() -> Any:
            with open_contents(ours) as contents:
                return contents.get(_METADATA)

        with reading(ours, self.binding.coordinator()) as channel:
            return channel.all_ok("load", read) or self.binding.strategy.sharded_state_dict_metadata

    @override
    def load_checkpoint(  # type: ignore[override]
        self, path: Any, sharded_state_dict: Any = None, map_location: Any = None, strict: Any = None
    ) -> dict[str, Any]:
        wanted = dict(sharded_state_dict or {})
        if (ours := self._our_directory(path)) is None:
            if OPTIMIZER in wanted:
                wanted[OPTIMIZER] = [
                    item.describe() if isinstance(item, WantedOptimizer) else item for item in wanted[OPTIMIZER]
                ]
            return dict(self._stock.load_checkpoint(path, wanted, map_location, strict))
        coordinator, strictness = self.binding.coordinator(), getattr(strict, "value", strict)
        role = self.binding.backend().role(resumes_training=OPTIMIZER in wanted)
        request = LoadRequest(
            path=ours, coordinator=coordinator, role=role, weights_only=False, target=read_scattered_lazily
        )
        state = LazyCheckpoint(self.binding.engine.load(request).state, path=ours, weights_only=False)
        state_reader = ShardedStateReader(
            {key: StoredTensor.of(value) for key, value in state["state_dict"].items()}, weights_only=False
        )
        result = {**state, "state_dict": {}}

        def read_and_list_unused() -> list[str]:
            with state.being_read(into="the model"):
                result["state_dict"] = state_reader.rebuild(wanted.get("state_dict", {}), "")
                if state_reader.missing and strictness not in _LENIENT:
                    raise CheckpointError(f"it lacks {sorted(state_reader.missing)[:8]}")
            return state_reader.unused() if strictness == "raise_all" else []

        with reading(ours, coordinator) as channel:
            channel.agree("load", read_and_list_unused, partial(refuse_unused, ours))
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

    def _our_directory(self, path: Any) -> StoragePath | None:
        """Returns our shard directory at this path, or None if NeMo wrote the checkpoint.

        A shard directory that has lost its manifest counts as ours too, so that it is reported as damaged.
        """
        self.io.wait()
        place = locate(path)
        place = place if place.exists() else directory_of(place)
        is_nemos = any((directory / "metadata.json").exists() for directory in (place, place / NEMO_WEIGHTS))
        return None if is_nemos else shards_in(place)


def _in_our_format(checkpoint: dict[str, Any], storage_options: Any) -> dict[str, Any]:
    """Returns NeMo's checkpoint with a Trainer's keys, and with `ScatteredTensor`s for Megatron's sharded tensors."""
    state = {**checkpoint, _METADATA: (storage_options or {}).get(_METADATA)}
    state["state_dict"] = _scattered(state.pop("sharded_state_dict", state.get("state_dict", {})))
    for key, value in state.items():  # A callback may add sharded state, which pickling would take from rank 0 alone.
        if any(is_kind(leaf, "ShardedBase") for _, leaf in leaves(value)):
            state[key] = _scattered(value)
    if OPTIMIZER in state:
        state["optimizer_states"] = state.pop(OPTIMIZER)
    return state


def _scattered(tree: object) -> dict[str, ScatteredTensor]:
    state: dict[str, ScatteredTensor] = {}
    collect(tree, "", state)
    return state
