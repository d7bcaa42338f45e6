"""Differences between Lightning's packages and releases.

`pytorch_lightning` is a standalone copy of `lightning.pytorch`, with separate classes. It is never imported here.
"""

import importlib
import inspect
import sys
from abc import ABCMeta
from collections.abc import Iterable
from typing import Any, TypeGuard, TypeVar

from lightning_utilities.core import rank_zero

Kind = TypeVar("Kind")

_STANDALONE_PACKAGES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}
PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")

if "lightning" not in sys.modules and "lightning_fabric" in sys.modules:
    # The package that is imported last takes over the logger that both share. The user may have configured that logger,
    # so it is put back.
    _users_log = rank_zero.log
    importlib.import_module("lightning")
    rank_zero.log = _users_log


def standalone_class(kind: type) -> Any:
    """Returns the standalone package's copy of a class of `lightning`, or None if the program has not imported it."""
    package, subpackage, *rest = kind.__module__.split(".")
    module = ".".join([_STANDALONE_PACKAGES[f"{package}.{subpackage}"], *rest])
    return getattr(sys.modules.get(module), kind.__name__, None)


def class_for(value: object, kind: type) -> Any:
    """Returns this class of `lightning`, or its standalone copy if the value is an instance of that."""
    standalone = standalone_class(kind)
    return standalone if standalone is not None and isinstance(value, standalone) else kind


def same_package_as(value: object, kind: type) -> Any:
    """Returns this class of `lightning`, or its standalone copy if the value's class comes from that package."""
    is_standalone = any(base.__module__.startswith(PACKAGES[1:]) for base in type(value).__mro__)
    return standalone_class(kind) if is_standalone else kind


def is_a(value: object, kind: type[Kind]) -> TypeGuard[Kind]:
    """Returns whether the value is an instance of this class of `lightning`, or of its standalone copy."""
    return isinstance(value, class_for(value, kind))


def instances_of(kind: type[Kind], values: Iterable[object]) -> list[Kind]:
    """Returns the values whose real type derives from this class of `lightning`, or from its standalone copy.

    A mock that merely passes `isinstance` is left out, since it lacks the private attributes that we use.
    """
    return [value for value in values if is_a(value, kind) and issubclass(type(value), class_for(value, kind))]


def adopt(ours: type, base: type) -> None:
    """Makes our class a subclass of the standalone copy of `base` too, since that package checks plugins' types."""
    if isinstance(standalone := standalone_class(base), ABCMeta):
        standalone.register(ours)
    elif standalone is not None and not issubclass(ours, standalone):
        ours.__bases__ += (standalone,)


def is_lightnings(kind: type) -> bool:
    """Returns whether one of Lightning's packages defines this class."""
    return kind.__module__.startswith(PACKAGES)


def defining_class(kind: type, name: str) -> type:
    """Returns the first of Lightning's classes in the MRO of `kind` that defines this method, or else `kind`."""
    return next((base for base in kind.__mro__ if is_lightnings(base) and name in vars(base)), kind)


def takes_weights_only(strategy: object) -> bool:
    """Returns whether this release's loads have a `weights_only` option. It came with Lightning 2.6."""
    stock = getattr(defining_class(type(strategy), "load_checkpoint"), "load_checkpoint")  # noqa: B009
    return "weights_only" in inspect.signature(stock).parameters


def weights_only_or_default(strategy: object, given: bool | None) -> bool | None:
    """Returns the `weights_only` that this release would load with. Before 2.6, that is always False."""
    return False if given is None and not takes_weights_only(strategy) else given
