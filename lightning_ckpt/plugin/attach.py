"""The ways in which a Trainer or a Fabric gets the plugin: by `attach`, or as it is being built."""

import inspect
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import Callback, Trainer

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin import patches, patching
from lightning_ckpt.plugin.callback import SafeCheckpointCallback, equip, register_with_lightning, wanted_io
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.plugin.fabric import bind_fabric
from lightning_ckpt.plugin.io import SafeCheckpointIO, checked_io
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.trainer import bind_trainer


def attach(fabric_or_trainer: Fabric | Trainer, *, io: SafeCheckpointIO | None = None) -> SafeCheckpointIO:
    """Turns the plugin on for a Trainer or a Fabric that already exists, and returns its IO.

    Calling it again changes nothing. Every rank must call it in the training thread, but it waits for no other rank.

    `io` is used in place of a default IO. Fabric's sharding strategies need this, since they accept no plugin.
    """
    if is_a(fabric_or_trainer, Fabric):
        return bind_fabric(fabric_or_trainer, checked_io(io)).io
    if is_a(fabric_or_trainer, Trainer):
        return equip(fabric_or_trainer, checked_io(io)).io
    raise TypeError(f"attach takes a Trainer or a Fabric, not a {type(fabric_or_trainer).__name__}.")


def equip_trainer_on_stack() -> list[object]:
    """Equips the Trainer that is calling its callback factories, if it names the plugin. Returns callbacks to add.

    Equipping it in the callback's `setup` would be too late to see `ckpt_path="last"`. It waits for no other rank.
    """
    # Factories get no arguments, and an IO is never told of its Trainer, but `Trainer.__init__` is on the stack.
    frame = inspect.currentframe()
    while frame is not None and not is_a(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        return []
    register_with_lightning()
    trainer = frame.f_locals["self"]
    has_callback = any(isinstance(callback, SafeCheckpointCallback) for callback in trainer.callbacks)
    if not (_has_our_io(trainer.strategy) or has_callback):
        return []
    if not bind_trainer(trainer, wanted_io(trainer.callbacks)).supports(Feature.CALLBACK_ORDER):
        return [] if has_callback else [SafeCheckpointCallback()]
    # The Trainer is equipped later, by these patches. Lightning is in the middle of extending `trainer.callbacks`, so
    # replacing that list now would lose what other packages add. Nor can we return our callback, since Lightning would
    # append it to a list that may be the user's.
    patching.install(patches.REORDER_CALLBACKS, trainer._callback_connector, _equip_and_reorder, trainer)
    patching.install(patches.CONNECT, trainer.strategy, _equip_and_connect, trainer)
    return []


def _has_our_io(strategy: Any) -> bool:
    # The public property would replace a wrapped IO with Lightning's default IO.
    io = strategy._checkpoint_io if hasattr(strategy, "_checkpoint_io") else strategy.checkpoint_io
    if isinstance(getattr(io, "checkpoint_io", None), SafeCheckpointIO):
        raise CheckpointError(f"Pass SafeCheckpointIO by itself, not inside {type(io).__name__}, which bypasses it.")
    return isinstance(io, SafeCheckpointIO)


def _equip_and_reorder(original: patching.Original, trainer: Any, callbacks: list[Callback]) -> Any:
    trainer.callbacks = callbacks
    _equip_once(trainer)
    return original(trainer.callbacks)


def _equip_and_connect(original: patching.Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _equip_once(trainer)
    return original(*args, **kwargs)


def _equip_once(trainer: Any) -> None:
    patching.undo(patches.REORDER_CALLBACKS, trainer._callback_connector)
    patching.undo(patches.CONNECT, trainer.strategy)
    equip(trainer, wanted=None)
