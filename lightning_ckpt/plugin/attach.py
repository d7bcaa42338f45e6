"""Equip a Trainer or a Fabric that already exists."""

from lightning.fabric import Fabric
from lightning.pytorch import Trainer

from lightning_ckpt.plugin import fabric
from lightning_ckpt.plugin.callback import equip
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.plugin.io import SafeCheckpointIO, checked_io


def attach(fabric_or_trainer: Fabric | Trainer, *, io: SafeCheckpointIO | None = None) -> SafeCheckpointIO:
    """Do what naming the plugin at construction does, and return the IO. Calling it again changes nothing.

    `io` takes the place of a default one, for Fabric's sharding strategies, which accept no plugin.
    """
    if is_a(fabric_or_trainer, Fabric):
        return fabric.route_through_io(fabric_or_trainer, checked_io(io))
    if is_a(fabric_or_trainer, Trainer):
        return equip(fabric_or_trainer, checked_io(io))
    raise TypeError(f"attach takes a Trainer or a Fabric, not a {type(fabric_or_trainer).__name__}.")
