"""Stand-ins for the private names of the first release that its checkpoints may refer to.

Some libraries keep their Trainer's arguments as hyperparameters. A checkpoint then holds a pickle of the live
callbacks, loaders or strategy, and in the first release that included our patches on them. Here each of those unpickles
as a call of the method that it had replaced. Today's patches are left out of checkpoints.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

_PACKAGE = "lightning_ckpt.plugin"


class _Attributes(SimpleNamespace):
    """Stands in for an object of which only the attributes are needed."""


class _Journal(_Attributes):
    """Stands in for the class whose methods were the patches of the fit loop and the epoch loop."""

    def _pass_on(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return inner(*args, **kwargs)

    _set_up_data = _on_new_loaders = _on_epoch = _on_batch = _after_batch = _run = _start_epoch = _pass_on


class _Requeue(_Attributes):
    """Stands in for the callback that handled SLURM's requeue signal."""

    def on_signal(self, *args: Any) -> None:
        """Does nothing, since the run that it served is over."""


class _Mark(tuple[Any, ...]):
    """Stands in for a named tuple. Its pickle passes the fields as separate arguments."""

    def __new__(cls, *fields: object) -> "_Mark":
        return super().__new__(cls, fields)


class _Indexed(_Attributes):
    """Stands in for the class that made a DataLoader's iterators."""

    def _get_iterator(self) -> Any:
        return type(self.loader)._get_iterator(self.loader)


def _call(name: str, owner: object, *args: Any, **kwargs: Any) -> Any:
    """Calls a method of the owner's class, bypassing any patch on the instance."""
    return getattr(type(owner), name)(owner, *args, **kwargs)


def _callbacks_own(name: str, hold: _Attributes, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a patch of one ModelCheckpoint method. `hold` is the object that held the callback."""
    return _call(name, hold.callback, *args, **kwargs)


def _callbacks_hook(hold: _Attributes, name: str, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the patch of ModelCheckpoint's hooks, which took the hook's name as an argument."""
    return _call(name, hold.callback, *args, **kwargs)


def _link(hold: _Attributes, *args: Any, **kwargs: Any) -> None:
    type(hold.callback)._link_checkpoint(*args, **kwargs)


def _strategys_own(name: str, trainer_or_strategy: Any, io: object, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a patch of a strategy's method, which took the Trainer or the strategy, and then the IO."""
    return _call(name, getattr(trainer_or_strategy, "strategy", trainer_or_strategy), *args, **kwargs)


def _sharding_strategys_own(name: str, kind: object, *args: Any, **kwargs: Any) -> Any:
    """Does the same as `_strategys_own`, for a patch that took one more leading argument."""
    return _strategys_own(name, *args, **kwargs)


def _inner(skipped: int, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for a wrapper that took the wrapped method, followed by `skipped` arguments that are now ignored."""
    return inner(*args[skipped:], **kwargs)


def _epoch_end(owner: object, hook: Callable[..., Any], *args: Any) -> None:
    hook(*args)


def _for_strategy(**method_by_name: str) -> dict[str, object]:
    return {name: partial(_strategys_own, method) for name, method in method_by_name.items()}


def _wrappers(*names: str) -> dict[str, object]:
    return dict.fromkeys(names, partial(_inner, 2))


_SAVE_AND_LOAD = _for_strategy(_save="save_checkpoint", _load="load_checkpoint")
_IN_MODULES_THAT_ARE_GONE: dict[str, dict[str, object]] = {
    "strategy": _SAVE_AND_LOAD | _wrappers("_around_save", "_around_restore", "_around_loops", "_around_run"),
    "in_place": {
        "_load": partial(_sharding_strategys_own, "load_checkpoint"),
        "_apply": partial(_sharding_strategys_own, "load_model_state_dict"),
    },
    "model_parallel": {
        "Live": _Attributes,
        **_for_strategy(_optimizer_state="optimizer_state", _weights="lightning_module_state_dict"),
    },
    "fsdp": {"Live": _Attributes, **_for_strategy(_optimizer_state="optimizer_state")},
    "requeue": {"_Requeue": _Requeue},
    "resume.journal": {"Journal": _Journal, "Mark": _Mark},
}
_IN_MODULES_THAT_REMAIN: dict[str, dict[str, object]] = {
    "fabric": _SAVE_AND_LOAD | _wrappers("_around_save", "_around_load"),
    "last": _wrappers("around_parse"),
    "megatron": _for_strategy(
        _set_up="setup",
        weights="lightning_module_state_dict",
        optimizer_state="optimizer_state",
        _load_weights="load_model_state_dict",
        load_optimizers="load_optimizer_state_dict",
    ),
    "model_checkpoint": {
        "_Hold": _Attributes,
        "_routine": _callbacks_hook,
        "_save": partial(_callbacks_own, "_save_checkpoint"),
        "_save_blocking": partial(_callbacks_own, "_save_checkpoint"),
        "_link": _link,
        "_will_exist": partial(_callbacks_own, "file_exists"),
        "_may_remove": partial(_inner, 1),
    },
    "resume.loaders": {"Indexed": _Indexed, "Stateful": _Attributes, "Tracked": _Attributes},
    "resume.replay": {"_end_empty_epoch": _epoch_end},
}


def stand_ins_for(module: str) -> Callable[[str], object]:
    """Returns the `__getattr__` for a module that has lost some released names."""
    stand_ins = _IN_MODULES_THAT_REMAIN[module.removeprefix(f"{_PACKAGE}.")]

    def look_up(name: str) -> object:
        if name not in stand_ins:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return stand_ins[name]

    return look_up


def register_modules_that_are_gone() -> None:
    """Lets pickle import the modules that no longer exist. Importing their package calls this first."""
    for name, stand_ins in _IN_MODULES_THAT_ARE_GONE.items():
        module = sys.modules[f"{_PACKAGE}.{name}"] = ModuleType(f"{_PACKAGE}.{name}")
        vars(module).update(stand_ins)
