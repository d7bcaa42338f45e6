"""What makes `plugins=[SafeCheckpointIO()]` enough. Every Trainer calls this, so it imports nothing up front."""

import inspect
import sys

from lightning_ckpt.errors import CheckpointError


def equip_new_trainer() -> list[object]:
    """Lightning's callback factory. It equips a Trainer that has our IO or our callback, and touches no other."""
    if "lightning_ckpt.plugin.io" not in sys.modules:
        return []
    from lightning.pytorch import Trainer

    from lightning_ckpt.plugin.callback import SafeCheckpointCallback, equip
    from lightning_ckpt.plugin.compat import is_a
    from lightning_ckpt.plugin.io import SafeCheckpointIO

    # Factories get no arguments, and an IO is never told of its Trainer, but Trainer.__init__ is on the stack.
    frame = inspect.currentframe()
    while frame is not None and not is_a(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        return []
    SafeCheckpointCallback._meet_lightning()
    trainer = frame.f_locals["self"]
    # The public property would replace a wrapped IO by Lightning's own.
    io = (
        trainer.strategy._checkpoint_io
        if hasattr(trainer.strategy, "_checkpoint_io")
        else trainer.strategy.checkpoint_io
    )
    if isinstance(getattr(io, "checkpoint_io", None), SafeCheckpointIO):
        raise CheckpointError(f"Pass SafeCheckpointIO by itself, not inside {type(io).__name__}, which bypasses it.")
    # The callback's own set-up would come too late to see ckpt_path="last".
    if isinstance(io, SafeCheckpointIO) or any(isinstance(each, SafeCheckpointCallback) for each in trainer.callbacks):
        equip(trainer, None)
    return []
