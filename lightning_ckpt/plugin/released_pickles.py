"""Names in `plugin.model_checkpoint` that released checkpoints may refer to.

A checkpoint holds a pickle of the live ModelCheckpoint if a library keeps its Trainer's arguments as hyperparameters.
In those that the first release wrote, that pickle includes our patches. Here each of them unpickles as a call of the
callback's own method. Today's patches are left out of pickles.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any


class _Hold(SimpleNamespace):
    """The first argument of those patches. Its `callback` is the ModelCheckpoint."""


def _call(name: str, hold: _Hold, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(hold.callback), name)(hold.callback, *args, **kwargs)


def _call_hook(hold: _Hold, name: str, *args: Any, **kwargs: Any) -> Any:
    return _call(name, hold, *args, **kwargs)


def _link(hold: _Hold, *args: Any, **kwargs: Any) -> None:
    type(hold.callback)._link_checkpoint(*args, **kwargs)


def _may_remove(stock: Callable[..., bool], callback: object, *args: Any, **kwargs: Any) -> bool:
    return stock(*args, **kwargs)


_BY_RELEASED_NAME: dict[str, object] = {
    "_Hold": _Hold,
    "_routine": _call_hook,
    "_save": partial(_call, "_save_checkpoint"),
    "_save_blocking": partial(_call, "_save_checkpoint"),
    "_link": _link,
    "_will_exist": partial(_call, "file_exists"),
    "_may_remove": _may_remove,
}


def look_up(name: str) -> object:
    """Returns what stands for a released name. It is the `__getattr__` of `plugin.model_checkpoint`."""
    if name not in _BY_RELEASED_NAME:
        raise AttributeError(f"module 'lightning_ckpt.plugin.model_checkpoint' has no attribute {name!r}")
    return _BY_RELEASED_NAME[name]
