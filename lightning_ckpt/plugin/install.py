"""Which SafeCheckpointIO serves a strategy."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from lightning.fabric.plugins import TorchCheckpointIO

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin.compat import own
from lightning_ckpt.plugin.io import SafeCheckpointIO

_IO, _IS_DEFAULT = "_lightning_ckpt_io", "_lightning_ckpt_io_is_default"


def refuse_own_methods(strategy: object, stock: type, methods: Iterable[str]) -> None:
    for name in methods:
        if getattr(type(strategy), name) is not getattr(own(strategy, stock), name):
            raise CheckpointError(
                f"lightning_ckpt cannot serve {type(strategy).__name__}, which has a {name} of its own. Use a "
                "single-device, DDP, FSDP or ModelParallel strategy or NeMo's MegatronStrategy, or remove the plugin."
            )


def choose_io(strategy: Any, present: object, wanted: SafeCheckpointIO | None) -> SafeCheckpointIO:
    """`present` is what the strategy has as its plugin. A default IO gives way to one that is asked for."""
    notes = vars(strategy)
    if present is None or type(present) is own(present, TorchCheckpointIO):
        present = notes.get(_IO)
    if present is not None and not isinstance(present, SafeCheckpointIO):
        raise CheckpointError(f"lightning_ckpt cannot work beside {type(present).__name__}. Keep only one of them.")
    is_default = present is None or (present is notes.get(_IO) and notes[_IS_DEFAULT])
    if wanted is not None and wanted is not present and not is_default:
        raise CheckpointError("Two SafeCheckpointIOs were given. Keep only one, in plugins or as the callback's io.")
    io: SafeCheckpointIO = wanted or present or SafeCheckpointIO()
    notes.update({_IO: io, _IS_DEFAULT: is_default and wanted is None})
    return io


def install_io(strategy: Any, wanted: SafeCheckpointIO | None) -> SafeCheckpointIO:
    io = choose_io(strategy, strategy._checkpoint_io, wanted)
    with suppress(NotImplementedError):  # Fabric's sharding strategies take none
        strategy.checkpoint_io = io
    return io


def io_of(strategy: object) -> SafeCheckpointIO | None:
    """None if set-up has refused."""
    return vars(strategy).get(_IO)
