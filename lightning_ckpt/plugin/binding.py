"""The state that the plugin keeps for one Trainer or Fabric between calls. Only the training thread uses it."""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, SupportsIndex

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from lightning_ckpt.engine.coordinator import LOCAL, Coordinator
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.handle import SaveHandle
from lightning_ckpt.errors import CheckpointError, moved, version_of
from lightning_ckpt.export.mirror import Mirror
from lightning_ckpt.formats.skeleton import is_pickling_a_checkpoint
from lightning_ckpt.plugin import backends
from lightning_ckpt.plugin.collectives import CollectivesInASave
from lightning_ckpt.plugin.compat import class_for, defining_class
from lightning_ckpt.plugin.contract import Move
from lightning_ckpt.plugin.io import SafeCheckpointIO, engine_of
from lightning_ckpt.plugin.loader_workers import WorkerShield
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import Original
from lightning_ckpt.plugin.resume.recorder import Recorder
from lightning_ckpt.state import frozen
from lightning_ckpt.state.backend import StateBackend
from lightning_ckpt.state.late_copy import LateOptimizers
from lightning_ckpt.state.model import DDPSettings
from lightning_ckpt.storage import StoragePath

_ATTRIBUTE = "_lightning_ckpt"  # The strategy holds the binding, since the Tuner removes a Trainer's callbacks.


@dataclass(kw_only=True)
class PendingSave:
    """A save that all ranks are making, on its way from the Trainer or the Fabric to the strategy.

    Lightning's code runs in between, so this cannot be passed as an argument. Only one call of the strategy's
    `save_checkpoint` takes it.

    Attributes:
        stage: How far the save has come. The strategy may take the save only once it is "ready". Before that, users'
            hooks run, and they may make separate saves on one rank.
        path: The path that a user's override was given, if an override runs in between. A call of the strategy for
            another path is then a separate save by that override, and may come from one rank.
        is_resumable: Whether the caller asked for more than the weights. The checkpoint's contents cannot show this,
            since a hook may have changed them on one rank.
        collectives: Detects the collectives that the user's code calls while the checkpoint is collected.
        storage_options: The options that `fabric.save` was given. Fabric cannot pass them on to the strategy.
        handle: The save's handle, once the engine has accepted the save.
    """

    stage: Literal["announced", "collecting", "ready", "taken"]
    path: object = None
    is_resumable: bool = True
    collectives: CollectivesInASave = field(default_factory=CollectivesInASave)
    storage_options: Any = None
    handle: SaveHandle | None = None


@dataclass(frozen=True)
class _PendingLoad:
    """A load that all ranks are making. `path` is as for `PendingSave`."""

    path: object


class Binding:
    """Ties a strategy to its IO. A Fabric uses this class, and a Trainer uses the subclass `TrainerBinding`.

    Attributes:
        io_is_default: Whether the plugin has made the IO, because the user gave none.
        pending_save: The save that all ranks are in the middle of.
    """

    def __init__(self, strategy: Any) -> None:
        self.strategy = strategy
        previous = binding_of(strategy)  # A strategy may be handed to a second Trainer.
        self._io: SafeCheckpointIO | None = previous.io if previous else None
        self.io_is_default: bool = previous.io_is_default if previous else False
        self.pending_save: PendingSave | None = None
        self._pending_load: _PendingLoad | None = None
        self._moves: dict[Feature, Move] = {}
        self._topics_covered: set[object] = set()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A checkpoint may hold a pickle of the strategy. Through the binding, that pickle would also hold the Trainer,
        # its data and references to our private classes.
        return (dict, ()) if is_pickling_a_checkpoint() else super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "pending_save": None, "_pending_load": None}

    @property
    def io(self) -> SafeCheckpointIO:
        """The IO that `bind` has chosen."""
        assert self._io is not None
        return self._io

    @property
    def engine(self) -> Engine:
        """The engine of the chosen IO."""
        return engine_of(self.io)

    def bind(self, *, present: object, wanted: SafeCheckpointIO | None) -> None:
        """Chooses the IO, and puts the binding on the strategy. An IO that the user gives replaces a default IO.

        Args:
            present: The CheckpointIO that the strategy has now.
            wanted: The IO that was given to the callback, or to `attach`.
        """
        if present is None or type(present) is class_for(present, TorchCheckpointIO):
            present = self._io
        if present is not None and not isinstance(present, SafeCheckpointIO):
            raise CheckpointError(f"lightning_ckpt cannot work beside {type(present).__name__}. Keep only one of them.")
        is_default = present is None or (present is self._io and self.io_is_default)
        if wanted is not None and wanted is not present and not is_default:
            raise CheckpointError(
                "Two SafeCheckpointIOs were given. Keep only one, in plugins or as the callback's io."
            )
        self._io = wanted or present or SafeCheckpointIO()
        self.io_is_default = is_default and wanted is None
        vars(self.strategy)[_ATTRIBUTE] = self

    def coordinator(self) -> Coordinator:
        """Returns the coordinator of the strategy's ranks. All ranks must make the first call together.

        A strategy with one device gets the local coordinator, even in a process that belongs to a process group.
        """
        return LOCAL if self.strategy.world_size == 1 else self.engine.all_ranks()

    def note_moves(self, moves: Mapping[Feature, Move]) -> None:
        """Records the result of the check at start-up, and raises if checkpoints cannot be saved and loaded right."""
        if move := moves.get(Feature.CHECKPOINTS):
            raise moved(move.library, move.detail)
        self._moves.update(moves)

    def supports(self, feature: Feature) -> bool:
        """Returns whether a feature can work with the installed libraries, and warns once if it cannot."""
        if move := self._moves.get(feature):
            self._warn_once(
                feature,
                f"{feature.value} is off, since {move.detail} in {move.library} {version_of(move.library)}. "
                "Upgrade lightning-ckpt to get it back.",
            )
        return move is None

    def warn_of_bypass(self) -> None:
        """Warns once that a save has not reached the engine."""
        self._warn_once(
            "bypass",
            f"a save under {type(self.strategy).__name__} has not reached the plugin, so none of its guarantees hold "
            "for it. Unless an override of save_checkpoint has skipped it on purpose, let the override call super() "
            "before it returns.",
        )

    def say_once(self, topic: object, message: str, say: Callable[[str], object] = rank_zero_info) -> None:
        """Logs a line on rank 0, unless a line on this topic has been logged already."""
        if topic not in self._topics_covered:
            self._topics_covered.add(topic)
            say(f"lightning_ckpt: {message}")

    def _warn_once(self, topic: object, message: str) -> None:
        self.say_once(topic, message, rank_zero_warn)

    @contextmanager
    def saving_on_all_ranks(self, pending: PendingSave) -> Iterator[None]:
        """Marks a block in which all ranks call the strategy's `save_checkpoint`."""
        outer, self.pending_save = self.pending_save, pending
        try:
            yield
        finally:
            self.pending_save = outer

    def take_pending_save(self, path: object) -> PendingSave | None:
        """Returns the pending save and marks it as taken, if it is ready and is meant for this path."""
        pending = self.pending_save
        if pending is None or pending.stage != "ready" or not _is_expected_path(pending.path, path):
            return None
        pending.stage = "taken"
        return pending

    @contextmanager
    def loading_on_all_ranks(self, path: object = None) -> Iterator[None]:
        """Marks a block in which all ranks load together.

        That applies only to the block's first call of the strategy's `load_checkpoint`, for `path` if that is given.
        """
        self._pending_load = _PendingLoad(path)
        try:
            yield
        finally:
            self._pending_load = None

    def take_pending_load(self, path: object) -> bool:
        """Returns whether this call of the strategy's `load_checkpoint` is the one that all ranks make together."""
        if self._pending_load is None or not _is_expected_path(self._pending_load.path, path):
            return False
        self._pending_load = None
        return True

    def call_strategy(self, original: Original, ours: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the strategy through any overrides, with `ours` in the place of Lightning's method.

        If another library has wrapped the method on Lightning's class, its wrapper holds Lightning's method and cannot
        be redirected to `ours`. For an unsharded model, Lightning's method goes on to the IO, so the wrapper is called.
        For a sharded model, the wrapper is skipped with a warning.
        """
        if original.is_wrapped_on_class:
            if not self._needs_all_ranks():
                return original(*args, **kwargs)
            self._warn_once(
                original.patch,
                f"another library has wrapped {original.patch.name} on Lightning's strategy class, and the plugin "
                "cannot call that wrapper for a sharded model. Override the method in a subclass instead.",
            )
        return original.call_with_base(ours, *args, **kwargs)

    def _needs_all_ranks(self) -> bool:
        return defining_class(type(self.strategy), "save_checkpoint").__name__ != "Strategy"


@dataclass(kw_only=True)
class Run:
    """One call of `fit`, `validate`, `test` or `predict`.

    Attributes:
        ckpt_path: The checkpoint that the run starts from.
        weights_only: The `weights_only` option for loading that checkpoint.
        is_restoring_ckpt_path: Whether the checkpoint being restored is `ckpt_path`, and not a checkpoint of the
            Tuner's.
        is_trying_fallback: Whether the checkpoint being read is a fallback for "last". A fallback may still be rejected
            after it has been read, for example because it holds only weights.
        has_handled_initial_weights: Whether the initial weights have been loaded, or found to be unnecessary.
        is_set_up: Whether `strategy.setup` has returned.
        before_resume: Fingerprints of the weights from before the checkpoint was loaded. They are kept until
            `strategy.setup` returns.
        unchecked_base: The checkpoint's path and the frozen weights that it leaves out. They are kept until the model
            has been checked to have those weights.
    """

    ckpt_path: Any = None
    weights_only: bool | None = None
    is_restoring_ckpt_path: bool = False
    is_trying_fallback: bool = False
    has_handled_initial_weights: bool = False
    is_set_up: bool = False
    before_resume: frozen.Fingerprints | None = None
    unchecked_base: tuple[object, frozen.LeftOut] | None = None


@dataclass(frozen=True, kw_only=True)
class FineTuningOptions:
    """Three options of `SafeCheckpointCallback`, which documents them."""

    skip_frozen: bool = False
    initial_weights: str | None = None
    export_to: str | None = None


@dataclass(kw_only=True)
class Exporting:
    """The state that `export_to` keeps during one fit.

    Attributes:
        mirror: Writes the exports. It is None except on rank 0.
        base: The path of a hidden checkpoint with the frozen weights, if the run's checkpoints leave those out.
        requested: The path and the step of the last checkpoint whose export was requested.
    """

    mirror: Mirror | None
    base: StoragePath | None
    requested: tuple[str, int] | None = None


@dataclass(kw_only=True)
class FineTuning:
    """The state that the `FineTuningOptions` need from one call of the Trainer to the next.

    Attributes:
        initialized: The module that has been given its initial weights, or has been resumed from a checkpoint.
        base: The frozen weights that checkpoints leave out.
        base_of: The module that `base` belongs to.
        exporting: Is set while a fit keeps `export_to` up to date.
    """

    options: FineTuningOptions = field(default_factory=FineTuningOptions)
    initialized: object = None
    base: frozen.Base | None = None
    base_of: object = None
    exporting: Exporting | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "exporting": None}


@dataclass(frozen=True)
class LastPath:
    """The path that Lightning has resolved `ckpt_path="last"` to. It is None if Lightning has found nothing."""

    path: Any


@dataclass(kw_only=True)
class SharedSnapshot:
    """Tracks NeMo's top-k save, so that the last checkpoint can be written from the same snapshot.

    Attributes:
        state_key: The ModelCheckpoint's key in a checkpoint.
        is_taken: Whether the top-k save has been made.
        is_for_last: Whether the save now under way is the last checkpoint's.
    """

    state_key: str
    is_taken: bool = False
    is_for_last: bool = False


class TrainerBinding(Binding):
    """Adds what a Trainer's saves and loads need.

    Attributes:
        run: The call of the Trainer that is under way, or else the last one.
        fine_tuning: Serves `skip_frozen`, `initial_weights` and `export_to`.
        last_path: Is set from the moment Lightning resolves "last" until that checkpoint is restored.
        recorder: Follows the fit loop, if resumes are to be exact.
        layout: The layout that this fit's saves will have.
        first_step: The step at which this fit began. It becomes None once the snapshot buffer has been prepared.
        late_optimizers: The optimizers whose state the last save may still be copying.
        log_costs: Whether each save's cost goes to the Trainer's loggers.
        logger_step: The step at which Lightning logs the batch or epoch that began last. It is None outside training.
        last_ddp: The settings of the last fit's DDP wrapper, if that fit used DDP.
        frozen_keys: The keys of Megatron's weights that some rank does not train.
        shared_snapshot: Is set while NeMo's ModelCheckpoint makes a top-k or a last save.
        collects_together: Whether collecting a checkpoint has been seen to call a collective, as a user's hook may.
        is_stopping_together: Whether all ranks have agreed to end this run, on a signal.
        worker_shield: Keeps the workers of this run's loaders alive through SIGTERM.
        alone: Is set while this rank handles an exception that not all ranks have raised. It holds the patches that
            keep this rank from waiting for the others, and closing it undoes them.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.strategy)
        self.trainer = trainer
        self.run = Run()
        self.fine_tuning = FineTuning()
        self.last_path: LastPath | None = None
        self.recorder: Recorder | None = None
        self.layout = "file"
        self.first_step: int | None = None
        self.late_optimizers: LateOptimizers | None = None
        self.log_costs = True
        self.logger_step: int | None = None
        self.last_ddp: DDPSettings | None = None
        self.frozen_keys: Set[str] = frozenset()
        self.collects_together = self.is_stopping_together = False
        self.worker_shield: WorkerShield | None = None
        self.alone: ExitStack | None = None
        self.shared_snapshot: SharedSnapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "late_optimizers": None}

    def finish_late_copy(self) -> None:
        """Waits until the last save has copied the optimizers' state, which can then change without copy-on-write."""
        late, self.late_optimizers = self.late_optimizers, None
        if late is not None:
            late.finish()

    def backend(self) -> StateBackend:
        """Returns the backend for the Trainer's present model and optimizers."""
        return backends.for_trainer(self.trainer, self.engine, self.frozen_keys, self.last_ddp)

    @override
    def _needs_all_ranks(self) -> bool:
        return self.backend().is_sharded


def binding_of(strategy: object) -> Any:
    """Returns the strategy's binding, or None if it has none, as after a refusal at start-up."""
    # A strategy that was unpickled from a checkpoint has an empty dict here.
    return vars(strategy).get(_ATTRIBUTE) or None


def _is_expected_path(expected: object, given: object) -> bool:
    return expected is None or str(expected) == str(given)
