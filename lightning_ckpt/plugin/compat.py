"""`pytorch_lightning` is a second copy of `lightning.pytorch`, with classes of its own. It is never imported here."""

import importlib
import sys
from abc import ABCMeta
from typing import Any, TypeGuard, TypeVar

from lightning_utilities.core import rank_zero

Kind = TypeVar("Kind")

_TWINS = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}
PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")

if "lightning" not in sys.modules and "lightning_fabric" in sys.modules:
    # Whichever is imported last takes over the logger of both, which the user may have set up.
    _users_log = rank_zero.log
    importlib.import_module("lightning")
    rank_zero.log = _users_log


def twin_of(kind: type) -> Any:
    """The same class in the other package, if the program has imported that."""
    package, room, *rest = kind.__module__.split(".")
    return getattr(sys.modules.get(".".join([_TWINS[f"{package}.{room}"], *rest])), kind.__name__, None)


def own(value: object, kind: type) -> Any:
    """This class of `lightning`, or its twin if the value is one of those."""
    twin = twin_of(kind)
    return twin if twin is not None and isinstance(value, twin) else kind


def is_a(value: object, kind: type[Kind]) -> TypeGuard[Kind]:
    return isinstance(value, own(value, kind))


def adopt(ours: type, base: type) -> None:
    """Each package takes only plugins that derive from its own classes."""
    if isinstance(twin := twin_of(base), ABCMeta):
        twin.register(ours)
    elif twin is not None and not issubclass(ours, twin):
        ours.__bases__ += (twin,)
