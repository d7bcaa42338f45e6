"""Routes a Trainer's saves and loads through the engine. `saving` and `restoring` hold the replacements."""

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from lightning_ckpt.plugin import contract, last, nemo, patches, restoring, saving
from lightning_ckpt.plugin.binding import TrainerBinding, binding_of
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.overrides import refuse_self_saving
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import install


def bind_trainer(trainer: Trainer, wanted: SafeCheckpointIO | None) -> TrainerBinding:
    """Checks the Trainer, chooses its IO and installs the patches. Calling it again changes nothing.

    Every rank calls it in the training thread, but it waits for no other rank.
    """
    binding: TrainerBinding | None = binding_of(trainer.strategy)
    if binding is None or binding.trainer is not trainer:
        binding = TrainerBinding(trainer)
    binding.note_moves(contract.moves_in_trainer(trainer))
    if nemo.serves(trainer.strategy):
        nemo.bind_strategy(binding, wanted)
    else:
        _bind_strategy(binding, wanted)
    connector = trainer._checkpoint_connector
    install(patches.TRAINER_SAVE, trainer, saving.save_on_all_ranks, binding)
    install(patches.DUMP_CHECKPOINT, connector, saving.dump_checkpoint, binding)
    install(patches.RESUME_START, connector, restoring.resume_start, binding)
    if binding.supports(Feature.LAST):
        install(patches.PARSE_CKPT_PATH, connector, last.parse_ckpt_path, binding)
    return binding


def _bind_strategy(binding: TrainerBinding, wanted: SafeCheckpointIO | None) -> None:
    strategy = binding.strategy
    is_sharding = is_a(strategy, ModelParallelStrategy) or is_a(strategy, FSDPStrategy)
    refuse_self_saving(type(strategy), is_sharding=is_sharding)
    binding.bind(present=strategy._checkpoint_io, wanted=wanted)
    strategy.checkpoint_io = binding.io
    install(patches.STRATEGY_SAVE, strategy, saving.save_checkpoint, binding)
    install(patches.COLLECT_WEIGHTS, strategy, saving.collect_weights, binding)
    install(patches.COLLECT_OPTIMIZER, strategy, saving.collect_optimizer, binding)
    install(patches.STRATEGY_LOAD, strategy, restoring.load_checkpoint, binding)
    install(patches.LOAD_WEIGHTS, strategy, restoring.load_weights, binding)
    install(patches.STRATEGY_SETUP, strategy, restoring.set_up_strategy, binding)
    if not is_sharding:  # A sharding strategy loads its optimizers along with the weights.
        install(patches.LOAD_OPTIMIZERS, strategy, restoring.load_optimizers, binding)
