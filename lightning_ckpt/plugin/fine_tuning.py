"""`initial_weights` and `skip_frozen` in a Trainer. It all runs in the training thread, on all ranks.

The "base" is the set of frozen weights that `skip_frozen` leaves out of checkpoints.

Lightning loads a checkpoint before `strategy.setup`, or under a sharding strategy after it. The initial weights are
loaded before both steps. The base is recorded and checked only after `setup`, which casts the weights, moves them, and
under DDP overwrites them with rank 0's.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any, Literal

from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_ckpt.engine.contents import open_contents
from lightning_ckpt.engine.coordinator import LOCAL
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import FROZEN, WEIGHTS
from lightning_ckpt.plugin import last, megatron
from lightning_ckpt.plugin.binding import TrainerBinding
from lightning_ckpt.state import frozen
from lightning_ckpt.state.model_records import prepare_records
from lightning_ckpt.state.weights import unset
from lightning_ckpt.state.weights.loading import load_weights_together
from lightning_ckpt.storage import locate

Resumed = Literal["nothing", "all weights", "changed weights"]  # What the run's checkpoint holds.

# The Tuner restores these files into the model that its trials have changed. That model may no longer hold the base, so
# the files must have all weights.
_TUNERS_FILES = (".lr_find_", ".scale_batch_size_")


@contextmanager
def around_resume(binding: TrainerBinding) -> Iterator[None]:
    """Surrounds `resume_start`, which Lightning calls even if the run has no checkpoint.

    It loads the initial weights, and fingerprints the weights so that `around_setup` can tell which the resume
    replaced.
    """
    run = binding.run
    _load_initial_weights_once(binding)
    if _skips_frozen(binding) and not run.is_set_up and (run.ckpt_path or binding.last_path):
        if binding.trainer.precision == "64-true":  # The resume converts the module, which must not count as a change.
            binding.trainer.precision_plugin.convert_module(binding.trainer.lightning_module)
        run.before_resume = frozen.Fingerprints(binding.backend().live_weights())
    yield
    if not binding.trainer._checkpoint_connector._loaded_checkpoint:  # "last" may have passed over all that it found.
        _load_initial_weights(binding, "nothing", has_meta=False)


@contextmanager
def around_setup(binding: TrainerBinding) -> Iterator[None]:
    """Surrounds `strategy.setup`. It loads the initial weights first, and checks and records the base afterwards."""
    run, tuning, module = binding.run, binding.fine_tuning, binding.trainer.lightning_module
    _load_initial_weights_once(binding)
    replaced = run.before_resume.changed_among(binding.backend().live_weights()) if run.before_resume else set()
    yield
    run.is_set_up, run.before_resume = True, None
    _check_base(binding)
    if _skips_frozen(binding) and (tuning.base is None or tuning.base_of is not module):
        backend, channel = binding.backend(), binding.coordinator().open("base", "the frozen weights")
        collected = backend.collect_weights(default=module.state_dict)
        binding.engine.wait()
        live = backend.live_weights()
        excluded = replaced | frozen.names_not_pretrained(module, live)
        tuning.base, tuning.base_of = frozen.Base(live, collected, excluded, channel), module


def _skips_frozen(binding: TrainerBinding) -> bool:
    is_fitting = binding.trainer.state.fn == TrainerFn.FITTING
    return binding.fine_tuning.options.skip_frozen and is_fitting and not megatron.has_models(binding)


def _load_initial_weights_once(binding: TrainerBinding) -> None:
    if binding.fine_tuning.options.initial_weights is None or binding.run.has_handled_initial_weights:
        return
    binding.run.has_handled_initial_weights = True
    binding.engine.wait()
    channel = binding.coordinator().open("initial weights", binding.fine_tuning.options.initial_weights)
    tensors = unset.tensors_of(binding.trainer.lightning_module).values()
    has_meta = channel.agree("meta", lambda: any(map(unset.is_meta, tensors)), any)
    _load_initial_weights(binding, channel.broadcast("look", lambda: _look_at_checkpoint(binding)), has_meta=has_meta)


def _look_at_checkpoint(binding: TrainerBinding) -> Resumed:
    """Returns which weights the run's checkpoint holds, without reading any tensor."""
    if not (paths := last.candidates(binding) if binding.last_path else [*filter(None, [binding.run.ckpt_path])]):
        return "nothing"
    for path in paths:
        # If the checkpoint cannot be opened, the resume reports that.
        with suppress(CheckpointError, OSError), open_contents(locate(path)) as contents:
            return "changed weights" if contents.get(FROZEN) else "all weights"
    return "all weights"


def _load_initial_weights(binding: TrainerBinding, resumed: Resumed, *, has_meta: bool) -> None:
    """Loads the initial weights if the run needs them.

    A model on the meta device always needs them, since nothing else sets the buffers that no checkpoint holds.
    """
    tuning, module = binding.fine_tuning, binding.trainer.lightning_module
    if tuning.options.initial_weights is None:
        return
    if resumed == "nothing" and binding.trainer.state.fn == TrainerFn.FITTING:
        is_needed = tuning.initialized is not module  # A second fit of the same module keeps the trained weights.
    # Outside a fit, another Trainer may have trained the module. Fill it only if it has no values yet.
    elif resumed == "nothing":
        is_needed = has_meta
        if not is_needed and tuning.initialized is not module:
            message = (
                "initial_weights is loaded as a fit starts, so this call uses the module as it is. To evaluate "
                "those weights, call lightning_ckpt.load_weights first."
            )
            binding.say_once("initial weights", message, rank_zero_warn)
    else:
        is_wrapped_already = tuning.initialized is module and FullyShardedDataParallel.fsdp_modules(module)
        is_needed = has_meta or (resumed == "changed weights" and not is_wrapped_already)
    if is_needed:
        load_weights_together(module, locate(tuning.options.initial_weights), binding.coordinator())
        binding.engine.announce(f"lightning_ckpt: the initial weights come from {tuning.options.initial_weights}.")
    if is_needed or resumed != "nothing":
        tuning.initialized = module


def supply_base(binding: TrainerBinding, checkpoint: Any, path: object, *, is_on_all_ranks: bool) -> None:
    """Fills in the frozen weights that a loaded checkpoint leaves out, with the model's live weights.

    It raises if the live weights are not those that were left out. If all ranks are loading and `strategy.setup` has
    not run yet, that check is put off until after `setup`.
    """
    if not isinstance(checkpoint, dict) or not (left_out := checkpoint.pop(FROZEN, None)):
        return
    if binding.trainer.lightning_module is None:
        checkpoint[FROZEN] = left_out
        return
    live = binding.backend().live_weights()
    frozen.supply(checkpoint[WEIGHTS], left_out, live)
    if not is_on_all_ranks:
        frozen.check_base(path, left_out, live, LOCAL.open("base", path))
        return
    binding.run.unchecked_base = path, left_out
    if binding.run.is_set_up:
        _check_base(binding)


def _check_base(binding: TrainerBinding) -> None:
    unchecked, binding.run.unchecked_base = binding.run.unchecked_base, None
    if unchecked is not None:
        path, left_out = unchecked
        frozen.check_base(path, left_out, binding.backend().live_weights(), binding.coordinator().open("base", path))


def leave_out_frozen(binding: TrainerBinding, checkpoint: dict[str, Any], path: object) -> None:
    """Takes the base out of a checkpoint that all ranks are saving."""
    if not will_leave_out(binding, path):
        return
    trainer, base = binding.trainer, binding.fine_tuning.base
    assert base is not None
    # A hook may have dropped the weights on one rank. That rank must still join the other ranks below.
    weights = checkpoint.get(WEIGHTS)
    trained = frozen.trained_names(trainer.lightning_module, trainer.optimizers)
    channel = binding.coordinator().open("frozen", path)
    kept, left_out = base.leave_out(weights if isinstance(weights, dict) else {}, trained, channel, binding.engine.wait)
    if left_out:
        checkpoint.update({WEIGHTS: kept, FROZEN: left_out})


def will_leave_out(binding: TrainerBinding, path: object = "") -> bool:
    """Returns whether a save to this path leaves out the weights that have not changed."""
    tuning = binding.fine_tuning
    has_base = tuning.base is not None and tuning.base_of is binding.trainer.lightning_module
    return has_base and not PurePath(str(path)).name.startswith(_TUNERS_FILES)


def names_left_out(binding: TrainerBinding) -> set[str]:
    """Returns the plain names of the weights that the next save will probably leave out."""
    trainer, base = binding.trainer, binding.fine_tuning.base
    if base is None or not will_leave_out(binding):
        return set()
    return base.weights.keys() - frozen.trained_names(trainer.lightning_module, trainer.optimizers)


def check_served(binding: TrainerBinding) -> None:
    """Raises if `initial_weights` has had no effect, and logs a line if `skip_frozen` has had none."""
    options = binding.fine_tuning.options
    if options.initial_weights and binding.fine_tuning.initialized is None:
        raise CheckpointError(
            "initial_weights does not serve NeMo's strategy. Leave it out, and use NeMo's AutoResume."
        )
    if options.skip_frozen and binding.fine_tuning.base is None:
        binding.say_once("frozen", "skip_frozen is off, since it does not serve Megatron's models.")


def on_train_start(binding: TrainerBinding) -> None:
    """Suggests `skip_frozen` if most weights are frozen, and prepares the model records ahead of the first save."""
    module = binding.trainer.lightning_module
    prepare_records(module, needs_base=will_leave_out(binding))
    sizes = [(value.numel() * value.itemsize, value.requires_grad) for value in module.parameters()]
    total, frozen_size = sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if not is_trained)
    if 2 * frozen_size > total and not (binding.fine_tuning.options.skip_frozen or megatron.has_models(binding)):
        binding.say_once(
            "frozen",
            f"{frozen_size / total:.0%} of the weights' bytes are frozen. SafeCheckpointCallback(skip_frozen=True) "
            "would leave them out of the checkpoints.",
        )
