"""Tells Bridge's loggers and callbacks of a save or a load, as its own manager does.

All ranks call these together, in the training thread, since a user's callback may run collectives.
"""

from pathlib import Path
from typing import Any

from lightning_ckpt.bridge import library


def say(message: str) -> None:
    """Prints a line on rank 0, among Bridge's own."""
    library.bridge("utils.common_utils").print_rank_0(f"lightning_ckpt: {message}")


def report_save(context: Any, callback_manager: Any, checkpoint: Path, step: int) -> None:
    """Reports a checkpoint that is durable, and that the trackers name. The loop may be some steps further by now."""
    state, config = context.state, context.state.cfg
    say(f"saved iteration {step} to {checkpoint}.")
    if config.logger.log_progress and config.checkpoint.async_save:  # Bridge has then logged only that it began.
        line = f"Saved async checkpoint\tIteration: {step}"
        library.bridge("training.utils.log_utils").append_to_progress_log(config.checkpoint.save, line, barrier=False)
    for hooks, logger in _loggers(state, with_mlflow=config.logger.mlflow_log_artifacts):
        hooks.on_save_checkpoint_success(str(checkpoint), str(checkpoint.parent), step, logger)
    callbacks = library.bridge("training.callbacks")
    if callbacks.should_fire(callback_manager, "on_checkpoint_save"):
        seen = callbacks.CallbackContext(
            state=state,
            model=library.core("utils").unwrap_model(context.model),
            user_state=callback_manager.user_state,
            optimizer=context.optimizer,
        )
        callback_manager.fire("on_checkpoint_save", seen)


def report_load(state: Any, checkpoint: Path) -> None:
    """Reports a checkpoint that has been loaded into this `GlobalState`."""
    say(f"loaded {checkpoint}, and the run goes on from iteration {state.train_state.step}.")
    for hooks, logger in _loggers(state, with_mlflow=True):
        hooks.on_load_checkpoint_success(str(checkpoint), str(checkpoint.parent), logger)
    if state.train_state.step > 0:
        library.bridge("training.fault_tolerance").on_checkpoint_loaded(is_local_chkpt=False, global_state=state)


def _loggers(state: Any, *, with_mlflow: bool) -> list[tuple[Any, Any]]:
    """Returns each experiment logger, or None for it, after the module with its hooks. Only the last rank has any."""
    if not library.bridge("utils.common_utils").is_last_rank():
        return []
    names = ["wandb", "mlflow", "comet"] if with_mlflow else ["wandb", "comet"]
    return [(library.bridge(f"training.utils.{name}_utils"), getattr(state, f"{name}_logger")) for name in names]
