"""Equip a Trainer or a Fabric that already exists."""

from lightning.fabric import Fabric
from lightning.fabric.strategies import Strategy
from lightning.pytorch import Trainer

from lightning_ckpt.plugin.callback import put_callback_first
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.strategy import install_io, route_through_io


def attach(fabric_or_trainer: Fabric | Trainer) -> SafeCheckpointIO:
    """Do what naming the plugin at construction does, and return the IO. Calling it again changes nothing."""
    if isinstance(fabric_or_trainer, Fabric):
        return install_io(fabric_or_trainer.strategy, Strategy, ["save_checkpoint", "load_checkpoint"])
    io = route_through_io(fabric_or_trainer)
    put_callback_first(fabric_or_trainer)
    return io
