"""Fast, checksummed background checkpoints for PyTorch Lightning.

The public API is the names in `__all__` and the `nemo` module. All other modules are private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError
from lightning_ckpt.errors import check_platform as _check_platform

if TYPE_CHECKING:
    from lightning_ckpt import nemo as nemo
    from lightning_ckpt.adapters.wrappers import register_adapter
    from lightning_ckpt.checkpointer import Checkpointer
    from lightning_ckpt.engine.listing import list_checkpoints
    from lightning_ckpt.engine.loader import load
    from lightning_ckpt.engine.verification import verify
    from lightning_ckpt.plugin.attach import attach
    from lightning_ckpt.plugin.callback import SafeCheckpointCallback
    from lightning_ckpt.plugin.io import SafeCheckpointIO
    from lightning_ckpt.plugin.loading import load_from_checkpoint
    from lightning_ckpt.state.weights.loading import load_weights

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "CorruptCheckpointError",
    "SafeCheckpointCallback",
    "SafeCheckpointIO",
    "attach",
    "list_checkpoints",
    "load",
    "load_from_checkpoint",
    "load_weights",
    "register_adapter",
    "verify",
]

# The module that defines each name. They are imported on first use, since every Trainer imports this package for its
# entry point, and `load` must work without Lightning.
_HOMES = {
    "Checkpointer": "checkpointer",
    "SafeCheckpointCallback": "plugin.callback",
    "SafeCheckpointIO": "plugin.io",
    "attach": "plugin.attach",
    "list_checkpoints": "engine.listing",
    "load": "engine.loader",
    "load_from_checkpoint": "plugin.loading",
    "load_weights": "state.weights.loading",
    "register_adapter": "adapters.wrappers",
    "verify": "engine.verification",
}


def __getattr__(name: str) -> object:
    if name == "nemo" or name in _HOMES:  # Importing the package must succeed, since every Trainer does that.
        _check_platform()
    if name == "nemo":  # It is not in __all__, where it would hide NeMo's own package.
        return _import_module(f"{__name__}.nemo")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name].startswith("plugin."):
        _import_module(f"{__name__}.plugin.compat")  # It must run before anything imports Lightning.
    home = _import_module(f"{__name__}.{_HOMES[name]}")
    value = getattr(home, name)
    # LightningCLI looks a class up and checks it before it makes an instance, so the constructor would be too late.
    if isinstance(value, type) and _HOMES[name].startswith("plugin."):
        home.register_with_lightning()
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, "nemo"])
