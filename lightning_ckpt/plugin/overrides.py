"""Checks strategies that override `save_checkpoint` or `load_checkpoint`.

An override that passes the call on, usually through `super()`, is supported. A strategy that does all its saving by
itself is refused by name, since the plugin would otherwise silently do nothing.
"""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin.compat import defining_class

_SERVED_CLASSES = ("Strategy", "ModelParallelStrategy", "FSDPStrategy")
_NAMES_THAT_MAY_REACH_THE_BASE = {"super", "checkpoint_io", "_checkpoint_io", "getattr"}


def refuse_self_saving(kind: type, *, is_sharding: bool) -> None:
    """Raises if the saves of this strategy class can never reach the plugin. One rank may call it alone.

    If its loads can never reach the plugin, that is an error for a sharding strategy, and otherwise a warning.
    """
    for name in ("save_checkpoint", "load_checkpoint"):
        base = defining_class(kind, name)
        overrides = [
            vars(subclass)[name] for subclass in kind.__mro__[: kind.__mro__.index(base)] if name in vars(subclass)
        ]
        if base.__name__ in _SERVED_CLASSES and all(_may_call_base(method, name, kind, set()) for method in overrides):
            continue
        if name == "load_checkpoint" and not is_sharding:  # It can open our single files, as stock Lightning can.
            rank_zero_warn(
                f"lightning_ckpt: {kind.__name__} loads checkpoints by itself, so their checksums are not checked, and "
                "it cannot open a shard directory. Let its load_checkpoint call super()."
            )
            continue
        raise CheckpointError(
            f"lightning_ckpt cannot serve {kind.__name__}, which has a {name} of its own that never calls the {name} "
            "of a single-device, DDP, FSDP or ModelParallel strategy. Let it call super(), or remove the plugin."
        )


def _may_call_base(function: Any, name: str, kind: type, seen: set[object]) -> bool:
    """Returns whether an override may call the method that it overrides, judging by the names in its code.

    The functions that it names are searched too. In doubt the answer is True. A wrong True costs little, since the
    first save that does not reach the plugin brings a warning.
    """
    if not inspect.isfunction(function):
        return True
    if function in seen:
        return False
    seen.add(function)
    names = set(_names_in(function.__code__))
    if name in names or not names.isdisjoint(_NAMES_THAT_MAY_REACH_THE_BASE) or function.__closure__:
        return True
    helpers = [function.__globals__.get(used) for used in names] + [getattr(kind, used, None) for used in names]
    return any(_may_call_base(helper, name, kind, seen) for helper in helpers if inspect.isfunction(helper))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
