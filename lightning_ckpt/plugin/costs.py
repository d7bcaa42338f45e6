"""Reports what each save has cost."""

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities import rank_zero_info

from lightning_ckpt.engine.handle import SaveHandle


def report(trainer: Trainer, save: SaveHandle, step: int, succeeded: bool) -> None:
    """Logs a finished save on rank 0, and gives its figures to the loggers. It is a listener for `save.on_done`."""
    if not (succeeded and trainer.is_global_zero):
        return
    rank_zero_info(
        f"lightning_ckpt: saved {save.path}: {save.size / 1e9:.3g} GB. "
        f"The write took {save.write_seconds:.2f} s, and training waited {save.stall_seconds:.3f} s."
    )
    if trainer.state.status != TrainerStatus.RUNNING:
        return  # The loggers have been finalized.
    metrics = {"stall_seconds": save.stall_seconds, "write_seconds": save.write_seconds, "bytes": save.size}
    for logger in trainer.loggers:
        logger.log_metrics({f"checkpoint/{name}": value for name, value in metrics.items()}, step=step)
