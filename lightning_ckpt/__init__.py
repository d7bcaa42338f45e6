"""Fast, checksummed background checkpoints for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING

from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError

if TYPE_CHECKING:
    from lightning_ckpt.adapters.wrappers import register_adapter
    from lightning_ckpt.engine.restore import load, verify
    from lightning_ckpt.plugin.attach import attach
    from lightning_ckpt.plugin.callback import SafeCheckpointCallback
    from lightning_ckpt.plugin.io import SafeCheckpointIO
    from lightning_ckpt.plugin.loading import load_from_checkpoint

__all__ = [
    "CheckpointError",
    "CorruptCheckpointError",
    "SafeCheckpointCallback",
    "SafeCheckpointIO",
    "attach",
    "load",
    "load_from_checkpoint",
    "register_adapter",
    "verify",
]

# Imported on first use: every Trainer loads our entry point, and `load` must not need Lightning.
_HOMES = {
    "SafeCheckpointCallback": "plugin.callback",
    "SafeCheckpointIO": "plugin.io",
    "attach": "plugin.attach",
    "load": "engine.restore",
    "load_from_checkpoint": "plugin.loading",
    "register_adapter": "adapters.wrappers",
    "verify": "engine.restore",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
