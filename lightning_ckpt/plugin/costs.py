"""Reports each save's size, write time and stall. One rank may call these functions alone, in the training thread."""

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities import rank_zero_info

from lightning_ckpt.engine.handle import SaveHandle
from lightning_ckpt.plugin.binding import TrainerBinding


def logger_step(trainer: Trainer) -> int:
    """Returns the step at which Lightning logs the next batch. With several optimizers, `global_step` runs ahead."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def report(binding: TrainerBinding, save: SaveHandle, succeeded: bool) -> None:
    """Logs a finished save on rank 0, and gives its figures to the loggers. It is a listener for `save.on_done`."""
    trainer = binding.trainer
    if not (succeeded and trainer.is_global_zero):
        return
    rank_zero_info(
        f"lightning_ckpt: saved {save.path}: {save.size / 1e9:.3g} GB. "
        f"The write took {save.write_seconds:.2f} s, and training waited {save.stall_seconds:.3f} s."
    )
    if not binding.log_costs or trainer.state.status != TrainerStatus.RUNNING:  # After a run, loggers are finalized.
        return
    # Log at the present step, and not at the save's step, since some loggers drop a row whose step is lower than the
    # previous row's.
    step = logger_step(trainer) if binding.logger_step is None else binding.logger_step
    step = int(trainer.logged_metrics.get("step", step))  # A module may set its loggers' step by logging "step".
    metrics = {"stall_seconds": save.stall_seconds, "write_seconds": save.write_seconds, "bytes": save.size}
    for logger in trainer.loggers:
        logger.log_metrics({f"checkpoint/{name}": value for name, value in metrics.items()}, step=step)
