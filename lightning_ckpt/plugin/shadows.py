"""Shadow a method on one instance. Replacements are partials of named functions, since closures do not pickle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any], *arguments: object) -> None:
    """`wrapper` gets what was there, and then these arguments. Doing it again replaces it."""
    current = getattr(owner, name)
    inner = current.args[0] if isinstance(current, partial) and current.func is wrapper else current
    setattr(owner, name, partial(wrapper, inner, *arguments))


def unwrap(owner: object, name: str) -> None:
    inner = vars(owner).pop(name).args[0]
    if inner != getattr(owner, name):  # another library's, on the same instance
        setattr(owner, name, inner)


@contextmanager
def shadowed(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)
