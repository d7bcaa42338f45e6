"""Strategies that have a `save_checkpoint` or a `load_checkpoint` of their own.

One that hands the call on, usually through `super()`, is served. One that does all its own saving is refused by name,
since the plugin would otherwise silently do nothing.
"""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin.compat import defining_class

_SERVED_CLASSES = ("Strategy", "ModelParallelStrategy", "FSDPStrategy")
_WAYS_ON = {"super", "checkpoint_io", "_checkpoint_io", "getattr"}


def refuse_self_saving(kind: type, *, is_sharding: bool) -> None:
    """Raises if a strategy of this class can never reach the plugin with its saves, or with a sharded model's loads."""
    for name in ("save_checkpoint", "load_checkpoint"):
        base = defining_class(kind, name)
        overrides = [
            vars(subclass)[name] for subclass in kind.__mro__[: kind.__mro__.index(base)] if name in vars(subclass)
        ]
        if base.__name__ in _SERVED_CLASSES and all(_may_hand_on(method, name, kind, set()) for method in overrides):
            continue
        if name == "load_checkpoint" and not is_sharding:  # It can open our single files, as stock Lightning can.
            rank_zero_warn(
                f"lightning_ckpt: {kind.__name__} loads checkpoints by itself, so their checksums are not checked, and "
                "it cannot open a shard directory. Let its load_checkpoint call super()."
            )
            continue
        raise CheckpointError(
            f"lightning_ckpt cannot serve {kind.__name__}, which has a {name} of its own that never calls that of a "
            "single-device, DDP, FSDP or ModelParallel strategy. Let it call super(), or remove the plugin."
        )


def _may_hand_on(function: Any, name: str, kind: type, seen: set[object]) -> bool:
    """Returns False only if neither the function nor any that it names mentions a way to the overridden method.

    A wrong True costs little, since the first save that does not reach the plugin brings a warning.
    """
    if not inspect.isfunction(function):
        return True
    if function in seen:
        return False
    seen.add(function)
    names = set(_names_in(function.__code__))
    if name in names or not names.isdisjoint(_WAYS_ON) or function.__closure__:
        return True
    helpers = [function.__globals__.get(used) for used in names] + [getattr(kind, used, None) for used in names]
    return any(_may_hand_on(helper, name, kind, seen) for helper in helpers if inspect.isfunction(helper))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
