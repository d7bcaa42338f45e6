"""Megatron-Core. This package holds all our uses of its names, and looks them up only if it is imported already."""

import sys
from typing import Any


def loaded(module: str) -> Any:
    """A module of megatron.core, or None."""
    return sys.modules.get(f"megatron.core.{module}")


def is_a(value: object, module: str, name: str) -> bool:
    kind = getattr(loaded(module), name, None)
    return kind is not None and isinstance(value, kind)
