"""Installs and undoes the rows of `patches`. No other module replaces a method of another library.

A patch is an attribute of one instance, so it affects no Trainer that does not use the plugin. It is a `partial` of a
named function, because a closure would not pickle, and spawned ranks get their Trainer as a pickle. Only
`install_on_class` and `Original.call_with_base` touch a class.
"""

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

from lightning_ckpt.formats.skeleton import is_pickling_a_checkpoint
from lightning_ckpt.plugin.compat import PACKAGES, defining_class
from lightning_ckpt.plugin.patches import Feature, Patch

_CLASS_MARK = "lightning_ckpt_patch"
_REDIRECT_MARK = "lightning_ckpt_redirects"
_redirecting = threading.RLock()


@dataclass(frozen=True, eq=False)
class Original:
    """Calls what a patch has replaced. Every replacement gets one as its first argument.

    Attributes:
        shadowed: The attribute of this name that the instance had before the patch, such as another library's wrapper.
    """

    patch: Patch
    owner: Any
    shadowed: Callable[..., Any] | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the replaced method. It is looked up on the class at each call, so that later changes take effect."""
        if self.shadowed is not None:
            return self.shadowed(*args, **kwargs)
        method = inspect.getattr_static(type(self.owner), self.patch.name)
        bound = method.__get__(self.owner, type(self.owner)) if hasattr(method, "__get__") else method
        return bound(*args, **kwargs)

    @property
    def is_overridden(self) -> bool:
        """Whether a subclass, a wrapper on the class or an attribute of the instance hides Lightning's own method."""
        return self.shadowed is not None or _is_overridden_by_class(type(self.owner), self.patch.name)

    @property
    def is_wrapped_on_class(self) -> bool:
        """Whether another library has put a wrapper in the method's place on Lightning's own class."""
        return _is_foreign(_method_of_lightnings_class(type(self.owner), self.patch.name))

    @property
    def stock(self) -> Callable[..., Any]:
        """The method of Lightning's own class, bound to the owner, whatever overrides it."""
        method = _method_of_lightnings_class(type(self.owner), self.patch.name)
        return method.__get__(self.owner, type(self.owner)) if hasattr(method, "__get__") else method  # type: ignore[no-any-return]

    def call_with_base(self, base_method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the method's overrides, such that their `super()` call leads to `base_method` and not to Lightning.

        With no override, it calls `base_method` directly. Otherwise it must replace the method on Lightning's class for
        as long as the call lasts. Other instances of that class still get Lightning's method.
        """
        if not self.is_overridden:
            return base_method(*args, **kwargs)
        name, base = self.patch.name, defining_class(type(self.owner), self.patch.name)
        with _redirecting:
            stock = vars(base)[name]

            @functools.wraps(stock)
            def redirect(instance: object, *args: Any, **kwargs: Any) -> Any:
                return base_method(*args, **kwargs) if instance is self.owner else stock(instance, *args, **kwargs)

            setattr(redirect, _REDIRECT_MARK, stock)
            setattr(base, name, redirect)
            try:
                return self(*args, **kwargs)
            finally:
                setattr(base, name, stock)


class _Replacement(functools.partial[Any]):
    """An installed patch.

    In a checkpoint it pickles as the method that it replaced, so that no checkpoint depends on our private names.
    """

    def __reduce__(self) -> Any:
        original: Original = self.args[0]
        if not (original.patch.owner.may_be_saved or is_pickling_a_checkpoint()):
            return super().__reduce__()  # A spawned rank, or a copy of the Trainer, needs the patch itself.
        if original.shadowed is not None:
            return operator.getitem, ([original.shadowed], 0)
        # Unpickling calls `getattr` before it restores the owner's attributes, and so finds the class's method.
        return getattr, (original.owner, original.patch.name)


def install(patch: Patch, owner: object, replacement: Callable[..., Any], *arguments: object) -> None:
    """Replaces a method on one instance. If this patch is installed there already, it is undone first.

    `replacement` is called with the `Original`, then `arguments`, and then the arguments of the call.
    """
    undo(patch, owner)
    original = Original(patch, owner, _instance_attribute(owner, patch.name))
    vars(owner)[patch.name] = _Replacement(replacement, original, *arguments)


def undo(patch: Patch, owner: object) -> None:
    """Restores the method that a patch replaced, unless the patch is not installed or has been wrapped since."""
    original = original_of(owner, patch.name)
    if original is None or original.patch != patch:
        return
    del vars(owner)[patch.name]
    if original.shadowed is not None:
        vars(owner)[patch.name] = original.shadowed


def undo_feature(feature: Feature, owner: object) -> None:
    """Undoes all patches of a feature on one instance."""
    for name in list(vars(owner)):
        while (original := original_of(owner, name)) is not None and original.patch.feature is feature:
            undo(original.patch, owner)


@contextmanager
def installed(patch: Patch, owner: object, replacement: Callable[..., Any], *arguments: object) -> Iterator[None]:
    """Installs a patch for the duration of a block."""
    install(patch, owner, replacement, *arguments)
    try:
        yield
    finally:
        undo(patch, owner)


def install_on_class(patch: Patch, kind: type | None, replacement: Callable[..., Any]) -> None:
    """Replaces a method on a class, once and for good. It does nothing if the class or the method is missing.

    `replacement` is called with the original bound method, then the instance, and then the arguments of the call.
    """
    stock = getattr(kind, patch.name, None)
    if stock is None or hasattr(stock, _CLASS_MARK):
        return

    @functools.wraps(stock)
    def method(instance: object, *args: Any, **kwargs: Any) -> Any:
        return replacement(MethodType(stock, instance), instance, *args, **kwargs)

    setattr(method, _CLASS_MARK, patch)
    setattr(kind, patch.name, method)


def original_of(owner: object, name: str) -> Original | None:
    """Returns the `Original` of the patch that is installed under this name, or None if there is no such patch."""
    attribute = vars(owner).get(name)
    is_ours = isinstance(attribute, functools.partial) and attribute.args and isinstance(attribute.args[0], Original)
    return attribute.args[0] if is_ours else None  # type: ignore[union-attr]


def is_overridden(owner: object, name: str) -> bool:
    """Returns whether anything except the plugin overrides Lightning's method on this instance."""
    if (original := original_of(owner, name)) is not None:
        return original.is_overridden
    return _instance_attribute(owner, name) is not None or _is_overridden_by_class(type(owner), name)


def do_nothing(original: Original, *args: object, **kwargs: object) -> None:
    """A replacement that skips the method."""


def _instance_attribute(owner: object, name: str) -> Any:
    """Returns the attribute in the instance's `__dict__`, or None.

    An attribute that is just the class's method counts as None, since that is what an unpickled patch leaves behind.
    """
    attribute = vars(owner).get(name)
    of_class = getattr(type(owner), name, None)
    is_of_class = attribute is of_class or (callable(of_class) and attribute == MethodType(of_class, owner))
    return None if is_of_class else attribute


def _is_overridden_by_class(kind: type, name: str) -> bool:
    is_defined_by_subclass = inspect.getattr_static(kind, name) is not vars(defining_class(kind, name))[name]
    return is_defined_by_subclass or _is_foreign(_method_of_lightnings_class(kind, name))


def _method_of_lightnings_class(kind: type, name: str) -> Any:
    """Returns the method that Lightning's class defines, ignoring the redirect of a running `call_with_base`."""
    method = vars(defining_class(kind, name))[name]
    while inspect.isfunction(method) and _REDIRECT_MARK in vars(method):
        method = vars(method)[_REDIRECT_MARK]
    return method


def _is_foreign(method: Any) -> bool:
    """Returns whether a method's code is from outside Lightning.

    It looks at the function's globals, since `functools.wraps` copies `__module__` from the wrapped function.
    """
    home = getattr(getattr(method, "__func__", method), "__globals__", {}).get("__name__", "")
    return not home.startswith((*PACKAGES, "lightning_utilities."))
