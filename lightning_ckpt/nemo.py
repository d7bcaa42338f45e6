"""Turns the plugin on in NeMo's recipes, and in those of Megatron-Bridge, which has taken over from them.

Nothing here imports NeMo, nemo-run, fiddle or Bridge, and nothing communicates: a recipe is usually edited before any
rank has been launched.
"""

import sys
from typing import Any, TypeVar

import lightning_ckpt
from lightning_ckpt.bridge import recipe as bridge_recipe
from lightning_ckpt.bridge.library import is_recipe as is_bridge_recipe

__all__ = ["add_to_recipe"]

_Recipe = TypeVar("_Recipe")


def add_to_recipe(recipe: _Recipe, **options: Any) -> _Recipe:
    """Makes a recipe save and load through this package. Calling this again replaces the options.

    A nemo-run or fiddle recipe gets a `SafeCheckpointIO(**options)`. A `ConfigContainer` of Megatron-Bridge gets a
    checkpoint manager with the same options, and needs no Lightning.

    Args:
        recipe: The recipe, or its trainer's config. A trainer that is already built is passed to `attach`.
        **options: The options of `SafeCheckpointIO`.

    Returns:
        The same recipe, which has been changed in place.

    Raises:
        TypeError: The recipe has no trainer, and is not Bridge's.
        CheckpointError: Bridge's recipe has a setting that the manager does not serve.
    """
    if is_bridge_recipe(recipe):
        bridge_recipe.install(recipe, options)
        return recipe
    callback_class, io_class = lightning_ckpt.SafeCheckpointCallback, lightning_ckpt.SafeCheckpointIO
    # Building the IO here refuses a wrong option before the job is sent to the cluster.
    io = io_class(**options)
    fiddle = sys.modules.get("fiddle")
    trainer: Any = getattr(recipe, "trainer", recipe)
    if fiddle is None or not isinstance(trainer, fiddle.Buildable):
        if not hasattr(trainer, "strategy"):
            raise TypeError(f"add_to_recipe needs a recipe with a trainer, and a {type(recipe).__name__} has none.")
        lightning_ckpt.attach(trainer, io=io)
        return recipe
    nemo_run = sys.modules.get("nemo_run")
    if nemo_run is not None and isinstance(trainer, nemo_run.Config | nemo_run.Partial):
        config_class = nemo_run.Config
    else:
        config_class = fiddle.Config
    try:
        callbacks = trainer.callbacks or []
    except (AttributeError, ValueError) as error:
        # Fiddle also raises for an argument that is merely unset, so the config may still be a trainer's.
        if "callbacks" not in fiddle.ordered_arguments(trainer) and "strategy" not in dir(trainer):
            raise TypeError(f"add_to_recipe needs a recipe with a trainer, and this one has none: {error}") from None
        callbacks = []
    if not isinstance(callbacks, list | tuple):
        callbacks = [callbacks]

    def is_ours(callback: object) -> bool:
        return isinstance(callback, fiddle.Buildable) and fiddle.get_callable(callback) is callback_class

    # The IO travels in a callback, because `trainer.plugins` is one config that recipes and users go on to change.
    other_callbacks = [callback for callback in callbacks if not is_ours(callback)]
    trainer.callbacks = [*other_callbacks, config_class(callback_class, io=config_class(io_class, **options))]
    return recipe
