"""The table of every method of another library that the plugin replaces.

`patching` installs and undoes these rows, `contract` checks them at start-up, and a test keeps the table in
docs/architecture.md equal to them. To replace another method, add a row here. Prefer a public hook wherever one serves.
"""

import enum
from dataclasses import dataclass


class Feature(enum.Enum):
    """A feature that depends on patches or private names. If any of those has moved, the feature is turned off."""

    CHECKPOINTS = "saving and loading"  # Without it a checkpoint would be wrong, so the Trainer refuses to start.
    BACKGROUND = "saving in the background"
    LATE_COPY = "copying optimizer state late"
    FILL_IN_PLACE = "loading straight into the live weights"
    EXACT_RESUME = "exact resume"
    LAST = 'the fallback of ckpt_path="last"'
    LINK = "relinking in one step (and with it, saving in the background)"
    STORE_RETENTION = "sparing the resumed checkpoint in a store"
    EXCEPTION_SAVE = "saving on one rank's exception"
    TERMINATE = "stopping all ranks together on SIGTERM"
    WORKER_SHIELD = "keeping DataLoader workers alive through SIGTERM"
    REQUEUE = "putting off SLURM's requeue"
    CALLBACK_ORDER = "running before the other callbacks' setup"
    NEMO_LAST = "sharing one snapshot between NeMo's top-k and last checkpoints"
    CLI = "help for LightningCLI"


class Owner(enum.Enum):
    """The object, class or module that has a replaced method or a private name."""

    TRAINER = "Trainer"
    CHECKPOINT_CONNECTOR = "Trainer._checkpoint_connector"
    CALLBACK_CONNECTOR = "Trainer._callback_connector"
    SIGNAL_CONNECTOR = "Trainer._signal_connector"
    FIT_LOOP = "Trainer.fit_loop"
    EPOCH_LOOP = "Trainer.fit_loop.epoch_loop"
    RESULTS = "Trainer.fit_loop.epoch_loop._results"
    STRATEGY = "Trainer.strategy"
    MODEL_CHECKPOINT = "ModelCheckpoint"
    HOOK_OWNER = "LightningModule, Callback"
    DATA_LOADER = "DataLoader"
    FABRIC = "Fabric"
    FABRIC_STRATEGY = "Fabric.strategy"
    NEMO_STRATEGY = "MegatronStrategy"
    NEMO_MODEL_CHECKPOINT = "nemo.ModelCheckpoint"
    CLI = "LightningCLI"
    CLI_PARSER = "LightningArgumentParser"
    # We use private names of the owners below, but replace none of their methods.
    MODEL_PARALLEL_STRATEGY = "ModelParallelStrategy"
    FSDP_STRATEGY = "FSDPStrategy"
    FSDP_MODULE = "strategies.fsdp"
    DATA_MODULE = "fabric.utilities.data"
    RESULTS_MODULE = "logger_connector.result"
    MODULE = "LightningModule"
    METRIC = "Metric"
    SWA = "StochasticWeightAveraging"
    MODEL_PRUNING = "ModelPruning"
    TORCH = "torch"

    @property
    def may_be_saved(self) -> bool:
        """Whether users may keep this owner among their hyperparameters, so that checkpoints hold a pickle of it."""
        return self in (Owner.MODEL_CHECKPOINT, Owner.NEMO_MODEL_CHECKPOINT, Owner.HOOK_OWNER, Owner.DATA_LOADER)


@dataclass(frozen=True)
class Patch:
    """One replaced method.

    Attributes:
        signature: The method's name, and the leading parameters that the replacement relies on. A final "..." means
            that the replacement passes any further arguments on unchanged.
        purpose: Why it is replaced, in the manual's words.
    """

    owner: Owner
    signature: str
    feature: Feature
    purpose: str

    @property
    def name(self) -> str:
        """The method's name."""
        return self.signature.partition("(")[0]

    @property
    def parameters(self) -> list[str]:
        """The parameters in the signature, including any final "..."."""
        return self.signature.partition("(")[2].removesuffix(")").replace(",", " ").split()


# A Trainer's saves.
TRAINER_SAVE = Patch(
    Owner.TRAINER,
    "save_checkpoint(filepath, weights_only, storage_options, ...)",
    Feature.CHECKPOINTS,
    "All ranks call it, so they can save together.",
)
DUMP_CHECKPOINT = Patch(
    Owner.CHECKPOINT_CONNECTOR,
    "dump_checkpoint(...)",
    Feature.CHECKPOINTS,
    "It runs users' hooks, and a save that a hook makes must be kept apart from the Trainer's save.",
)
STRATEGY_SAVE = Patch(
    Owner.STRATEGY,
    "save_checkpoint(checkpoint, filepath, storage_options)",
    Feature.CHECKPOINTS,
    "Lightning calls an IO on rank 0 only, or never.",
)
COLLECT_WEIGHTS = Patch(
    Owner.STRATEGY,
    "lightning_module_state_dict(...)",
    Feature.CHECKPOINTS,
    "Sharded weights are collected without a gather or a copy.",
)
COLLECT_OPTIMIZER = Patch(
    Owner.STRATEGY, "optimizer_state(optimizer, ...)", Feature.CHECKPOINTS, "Sharded state is keyed by parameter name."
)

# A Trainer's loads.
RESUME_START = Patch(
    Owner.CHECKPOINT_CONNECTOR,
    "resume_start(checkpoint_path, ...)",
    Feature.CHECKPOINTS,
    "All ranks call it, so they can load together.",
)
STRATEGY_LOAD = Patch(
    Owner.STRATEGY,
    "load_checkpoint(checkpoint_path)",
    Feature.CHECKPOINTS,
    "Each rank reads and checks the part that it needs.",
)
LOAD_WEIGHTS = Patch(
    Owner.STRATEGY,
    "load_model_state_dict(checkpoint, strict, ...)",
    Feature.CHECKPOINTS,
    "Sharded and quantized weights go in bit for bit.",
)
LOAD_OPTIMIZERS = Patch(
    Owner.STRATEGY,
    "load_optimizer_state_dict(checkpoint, ...)",
    Feature.CHECKPOINTS,
    "Torch's casts are undone, and Megatron's state is resharded.",
)
STRATEGY_SETUP = Patch(
    Owner.STRATEGY,
    "setup(...)",
    Feature.CHECKPOINTS,
    "Initial weights are loaded before it, and frozen weights are recorded after it. "
    "DDP must not overwrite loaded weights that differ by rank.",
)
PARSE_CKPT_PATH = Patch(
    Owner.CHECKPOINT_CONNECTOR,
    "_parse_ckpt_path(state_fn, ckpt_path, ...)",
    Feature.LAST,
    'It shows that a path stands for `"last"`.',
)
REORDER_CALLBACKS = Patch(
    Owner.CALLBACK_CONNECTOR,
    "_reorder_callbacks(callbacks)",
    Feature.CALLBACK_ORDER,
    "Our callback is added once every package has added its own.",
)
CONNECT = Patch(
    Owner.STRATEGY,
    "connect(...)",
    Feature.CALLBACK_ORDER,
    "It adds our callback if `_reorder_callbacks` was never called.",
)

# ModelCheckpoint, during training.
_ROUTINE = "The saves that these hooks make are routine, and may run in the background."
ROUTINE_HOOKS = (
    Patch(Owner.MODEL_CHECKPOINT, "on_train_batch_end(...)", Feature.BACKGROUND, _ROUTINE),
    Patch(Owner.MODEL_CHECKPOINT, "on_train_epoch_end(...)", Feature.BACKGROUND, _ROUTINE),
    Patch(Owner.MODEL_CHECKPOINT, "on_validation_end(...)", Feature.BACKGROUND, _ROUTINE),
)
CALLBACK_SAVE = Patch(
    Owner.MODEL_CHECKPOINT,
    "_save_checkpoint(trainer, filepath)",
    Feature.BACKGROUND,
    "Loggers are told of a checkpoint once it is durable, and the callback forgets a failed checkpoint.",
)
CALLBACK_LINK = Patch(
    Owner.MODEL_CHECKPOINT,
    "_link_checkpoint(trainer, filepath, linkpath)",
    Feature.LINK,
    "The link is replaced atomically after the save. Where there are no links, so is the copy.",
)
CALLBACK_FILE_EXISTS = Patch(
    Owner.MODEL_CHECKPOINT,
    "file_exists(filepath, trainer)",
    Feature.BACKGROUND,
    "Queued saves and deletions count as done.",
)
CALLBACK_SHOULD_REMOVE = Patch(
    Owner.MODEL_CHECKPOINT,
    "_should_remove_checkpoint(trainer, previous, current)",
    Feature.STORE_RETENTION,
    "Lightning keeps other runs' checkpoints on a filesystem, but would delete them in a store.",
)

# Exact resume: noting where the run stands.
_RECORDS = "The recorder notes where the run stands."
SETUP_DATA = Patch(Owner.FIT_LOOP, "setup_data()", Feature.EXACT_RESUME, _RECORDS)
LOAD_LOADER_STATES = Patch(Owner.FIT_LOOP, "_load_combined_loader_states()", Feature.EXACT_RESUME, _RECORDS)
EPOCH_START = Patch(Owner.EPOCH_LOOP, "on_run_start(data_fetcher)", Feature.EXACT_RESUME, _RECORDS)
BATCH = Patch(Owner.EPOCH_LOOP, "advance(data_fetcher)", Feature.EXACT_RESUME, _RECORDS)
BATCH_END = Patch(Owner.EPOCH_LOOP, "on_advance_end(data_fetcher)", Feature.EXACT_RESUME, _RECORDS)
LOADER_ITERATOR = Patch(
    Owner.DATA_LOADER, "_get_iterator()", Feature.EXACT_RESUME, "It shows when the sampler draws, and skips indices."
)

# Exact resume: returning to the recorded position. Each of these patches is undone once it has done its work.
RESTORE_LOOPS = Patch(
    Owner.CHECKPOINT_CONNECTOR, "restore_loops()", Feature.EXACT_RESUME, "Each rank is handed its record."
)
TUNER_RESTORE = Patch(
    Owner.CHECKPOINT_CONNECTOR,
    "restore(...)",
    Feature.EXACT_RESUME,
    "The trials of a learning rate or batch size finder must not cancel the resume.",
)
_REPLAYS = "A resumed epoch is entered where it was left."
REPLAY_RUN = Patch(Owner.FIT_LOOP, "run()", Feature.EXACT_RESUME, _REPLAYS)
REPLAY_ADVANCE_START = Patch(Owner.FIT_LOOP, "on_advance_start()", Feature.EXACT_RESUME, _REPLAYS)
REPLAY_RESET = Patch(Owner.EPOCH_LOOP, "reset()", Feature.EXACT_RESUME, _REPLAYS)
REPLAY_EPOCH_START = Patch(Owner.EPOCH_LOOP, "on_run_start(data_fetcher)", Feature.EXACT_RESUME, _REPLAYS)
REPLAY_SHOULD_VALIDATE = Patch(Owner.EPOCH_LOOP, "_should_check_val_fx(...)", Feature.EXACT_RESUME, _REPLAYS)
REPLAY_EPOCH_END = Patch(
    Owner.HOOK_OWNER,
    "on_train_epoch_end(...)",
    Feature.EXACT_RESUME,
    "It may fail for an epoch whose batches all ran before the checkpoint.",
)
REPLAY_BATCH_END = Patch(
    Owner.HOOK_OWNER,
    "on_train_batch_end(...)",
    Feature.EXACT_RESUME,
    "A checkpoint may have been saved before this hook ran. The patch shows whether that makes a difference.",
)
REPLAY_LOG = Patch(
    Owner.RESULTS, "log(fx, name, ...)", Feature.EXACT_RESUME, "A restored metric may be logged with other options."
)

# Interruptions.
REQUEUE_HANDLER = Patch(
    Owner.SIGNAL_CONNECTOR,
    "_slurm_sigusr_handler_fn(...)",
    Feature.REQUEUE,
    "The save waits for a batch end that all ranks agree on.",
)
SIGTERM_HANDLER = Patch(
    Owner.SIGNAL_CONNECTOR,
    "_sigterm_notifier_fn(...)",
    Feature.TERMINATE,
    "Lightning's handler runs a collective, which blocks unless all ranks get the signal at once.",
)
REGISTER_HANDLERS = Patch(
    Owner.SIGNAL_CONNECTOR,
    "register_signal_handlers()",
    Feature.TERMINATE,
    "Our handler takes SIGTERM until Lightning registers its handlers.",
)
PROCESS_LOADER = Patch(
    Owner.STRATEGY,
    "process_dataloader(...)",
    Feature.WORKER_SHIELD,
    "Each loader's workers are made to survive SIGTERM.",
)
STRATEGY_TEARDOWN = Patch(
    Owner.STRATEGY,
    "teardown(...)",
    Feature.WORKER_SHIELD,
    "SIGTERM may end the workers again once any saves on an exception are done.",
)
_ALONE = "After an exception on only some ranks, a save waits for no other rank."
ALONE_BARRIER = Patch(Owner.STRATEGY, "barrier(...)", Feature.EXCEPTION_SAVE, _ALONE)
ALONE_BROADCAST = Patch(Owner.STRATEGY, "broadcast(obj, ...)", Feature.EXCEPTION_SAVE, _ALONE)
ALONE_DECISION = Patch(Owner.STRATEGY, "reduce_boolean_decision(decision, ...)", Feature.EXCEPTION_SAVE, _ALONE)
ALONE_SAVER = Patch(
    Owner.HOOK_OWNER,
    "on_exception(...)",
    Feature.EXCEPTION_SAVE,
    "A save that turns out to need all ranks is skipped.",
)
ALONE_END = Patch(Owner.STRATEGY, "on_exception(exception)", Feature.EXCEPTION_SAVE, _ALONE)

# Fabric.
_FABRIC_BARRIER = "All ranks call it, so they can save or load together."
FABRIC_SAVE = Patch(Owner.FABRIC, "save(path, ...)", Feature.CHECKPOINTS, _FABRIC_BARRIER)
FABRIC_LOAD = Patch(Owner.FABRIC, "load(path, ...)", Feature.CHECKPOINTS, _FABRIC_BARRIER)
_FABRIC_STATE = "The state's live objects go through the same backends as a Trainer's."
FABRIC_STRATEGY_SAVE = Patch(
    Owner.FABRIC_STRATEGY, "save_checkpoint(path, state, storage_options, filter)", Feature.CHECKPOINTS, _FABRIC_STATE
)
FABRIC_STRATEGY_LOAD = Patch(
    Owner.FABRIC_STRATEGY, "load_checkpoint(path, state, strict)", Feature.CHECKPOINTS, _FABRIC_STATE
)

# NeMo. Its strategy gets these patches in place of the patches that save and load in other strategies.
_CHAIN = "Our IO replaces the innermost IO of NeMo's chain."
NEMO_CHAIN_USERS = (
    Patch(Owner.NEMO_STRATEGY, "setup(...)", Feature.CHECKPOINTS, _CHAIN),
    Patch(Owner.NEMO_STRATEGY, "save_checkpoint(...)", Feature.CHECKPOINTS, _CHAIN),
    Patch(Owner.NEMO_STRATEGY, "load_checkpoint(...)", Feature.CHECKPOINTS, _CHAIN),
)
_OPTIMIZER = "Our optimizer format takes the place of Megatron's."
NEMO_OPTIMIZER_STATE = Patch(Owner.NEMO_STRATEGY, "optimizer_state(...)", Feature.CHECKPOINTS, _OPTIMIZER)
NEMO_SHARDED_OPTIMIZER = Patch(
    Owner.NEMO_STRATEGY, "optimizer_sharded_state_dict(is_loading, ...)", Feature.CHECKPOINTS, _OPTIMIZER
)
NEMO_LOAD_OPTIMIZERS = Patch(
    Owner.NEMO_STRATEGY, "load_optimizer_state_dict(checkpoint, ...)", Feature.CHECKPOINTS, _OPTIMIZER
)
NEMO_LOAD_WEIGHTS = Patch(
    Owner.NEMO_STRATEGY, "load_model_state_dict(...)", Feature.CHECKPOINTS, "Quantized weights go in bit for bit."
)
NEMO_REMOVE = Patch(
    Owner.NEMO_STRATEGY, "remove_checkpoint(filepath)", Feature.CHECKPOINTS, "A checkpoint is deleted atomically."
)
_SHARED = "The last checkpoint reuses the snapshot of the top-k checkpoint."
NEMO_SAVE_TOP_K = Patch(Owner.NEMO_MODEL_CHECKPOINT, "_save_topk_checkpoint(...)", Feature.NEMO_LAST, _SHARED)
NEMO_SAVE_LAST = Patch(Owner.NEMO_MODEL_CHECKPOINT, "_save_last_checkpoint(...)", Feature.NEMO_LAST, _SHARED)

# LightningCLI. These go on the classes, since it runs them before any plugin exists.
CLI_PARSE_CKPT_PATH = Patch(
    Owner.CLI, "_parse_ckpt_path(...)", Feature.CLI, "It reads hyperparameters from directories and URLs too."
)
CLI_ERROR = Patch(Owner.CLI_PARSER, "error(message, ...)", Feature.CLI, "An error lists our classes' options.")

TABLE: tuple[Patch, ...] = tuple(
    row
    for value in list(globals().values())
    for row in (value if isinstance(value, tuple) else [value])
    if isinstance(row, Patch)
)
