"""Decides whether a Trainer's load may write straight into the live weights.

After such a load, the checkpoint's dict holds the live weights themselves. So the load must not do that if any code of
the user's is given the dict. That code may keep a weight, change it, or drop it and expect the model to keep its
present value. These functions run in the training thread.
"""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from lightning_ckpt.engine.requests import LiveWeight
from lightning_ckpt.plugin.binding import TrainerBinding
from lightning_ckpt.plugin.compat import is_lightnings
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import is_overridden

_HOOK = "on_load_checkpoint"


def is_hidden_from_hooks(binding: TrainerBinding) -> bool:
    """Returns whether no hook of the user's will be given the loaded checkpoint. Otherwise it logs the hook's name."""
    if binding.trainer.lightning_module is None:
        return False
    if method := next(_methods_that_see_the_weights(binding.trainer), None):
        rank_zero_info(f"lightning_ckpt: this load holds a second copy of the weights, for {method} to see.")
    return method is None


def weights_to_fill(binding: TrainerBinding) -> list[LiveWeight]:
    """Returns the live weights that a load may overwrite, provided that no code of the user's sees the checkpoint."""
    may_fill = not binding.run.is_trying_fallback and binding.supports(Feature.FILL_IN_PLACE)
    return binding.backend().fillable_weights() if may_fill else []


def _methods_that_see_the_weights(trainer: Any) -> Iterator[str]:
    module = trainer.lightning_module
    for owner in (module, trainer.precision_plugin, *trainer.callbacks):
        if _has_load_hook(owner):
            yield f"{type(owner).__name__}.{_HOOK}"
    if getattr(module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        yield f"{type(module).__name__}.load_state_dict"
    if is_overridden(trainer.strategy, "load_model_state_dict"):
        yield f"{type(trainer.strategy).__name__}.load_model_state_dict"


def _has_load_hook(owner: object) -> bool:
    """Returns whether the owner has an `on_load_checkpoint` other than the empty hook of Lightning's base classes."""
    home = next((kind for kind in type(owner).__mro__ if _HOOK in vars(kind)), type(owner))
    is_base = is_lightnings(home) and home.__name__ in ("CheckpointHooks", "Callback")
    return not is_base or is_overridden(owner, _HOOK)
