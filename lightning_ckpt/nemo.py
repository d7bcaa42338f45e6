"""Equip NeMo's recipes. Nothing here imports NeMo, nemo-run or fiddle."""

import sys
from typing import Any, TypeVar

import lightning_ckpt

__all__ = ["add_to_recipe"]

_Recipe = TypeVar("_Recipe")


def add_to_recipe(recipe: _Recipe, **options: Any) -> _Recipe:
    """Make a nemo-run or fiddle recipe, or the config of its trainer, save through a `SafeCheckpointIO(**options)`.

    The recipe is changed in place, and returned. Calling this again replaces the options.
    """
    callback_class, io_class = lightning_ckpt.SafeCheckpointCallback, lightning_ckpt.SafeCheckpointIO
    io = io_class(**options)  # a wrong option is refused here, and not on the cluster
    fiddle = sys.modules.get("fiddle")
    trainer: Any = getattr(recipe, "trainer", recipe)
    if fiddle is None or not isinstance(trainer, fiddle.Buildable):
        if not hasattr(trainer, "strategy"):
            raise TypeError(f"add_to_recipe needs a recipe with a trainer, and a {type(recipe).__name__} has none.")
        lightning_ckpt.attach(trainer, io=io)
        return recipe
    run = sys.modules.get("nemo_run")
    config = run.Config if run is not None and isinstance(trainer, run.Config | run.Partial) else fiddle.Config
    try:
        given = trainer.callbacks or []
    except (AttributeError, ValueError) as error:
        if "callbacks" not in fiddle.ordered_arguments(trainer) and "strategy" not in dir(trainer):
            raise TypeError(f"add_to_recipe needs a recipe with a trainer, and this one has none: {error}") from None
        given = []

    def is_ours(callback: object) -> bool:
        return isinstance(callback, fiddle.Buildable) and fiddle.get_callable(callback) is callback_class

    # Not in `plugins`, which is one config that recipes and their users go on to change.
    others = [callback for callback in (given if isinstance(given, list | tuple) else [given]) if not is_ours(callback)]
    trainer.callbacks = [*others, config(callback_class, io=config(io_class, **options))]
    return recipe
