"""Puts the manager into a recipe. Nothing here communicates, since a recipe is often edited before any rank exists.

Bridge gives a manager nothing but its `CheckpointConfig`, and writes only that class's own fields to YAML. So the
options travel in the one field that is ours, as in "lightning_ckpt.bridge.CheckpointManager(mode=sync,timeout=600s)".
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from lightning_ckpt.bridge import library, refusals
from lightning_ckpt.checkpointer import Checkpointer
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.options import parse_duration, parse_size

_PREFIX = "lightning_ckpt.bridge."
_MANAGER = f"{_PREFIX}CheckpointManager"
_NAME = re.compile(rf"{re.escape(_MANAGER)}(?:\((\w+=\w+(?:,\w+=\w+)*)\))?")


def install(recipe: Any, options: Mapping[str, Any]) -> None:
    """Makes a `ConfigContainer` save and load through our manager. If it raises, the recipe is as it was."""
    config = recipe.checkpoint
    if config.custom_manager_class is not None and not config.custom_manager_class.startswith(_MANAGER):
        raise CheckpointError(
            f"The recipe has checkpoint.custom_manager_class={config.custom_manager_class!r} already, and Bridge takes "
            "only one manager. Set it to None first."
        )
    name = _name_with(options)
    refusals.check_recipe(recipe)
    config.custom_manager_class = name
    # Our saves run in the background anyway. With this on, Bridge would fork writers that get nothing to write.
    config.async_save = False
    config.lightning_ckpt_allowance = _Allowance()


def options_in(name: str) -> dict[str, Any]:
    """Returns the options of `Checkpointer` that the manager's name carries."""
    if (match := _NAME.fullmatch(name)) is None:
        raise ValueError(f"checkpoint.custom_manager_class={name!r} is not valid. Let add_to_recipe set it.")
    pairs = (option.split("=") for option in match[1].split(",")) if match[1] else ()
    return _checked({option: int(value) if value.isdigit() else value for option, value in pairs})


def _name_with(options: Mapping[str, Any]) -> str:
    """Spells every value without a dot, since Bridge takes all that precedes the last dot for the module."""
    values = {option: value for option, value in _checked(options).items() if value is not None}
    if seconds := parse_duration(values.get("timeout")):
        values["timeout"] = f"{int(seconds)}s" if seconds.is_integer() else f"{math.ceil(seconds * 1000)}ms"
    if "max_host_memory" in values:
        values["max_host_memory"] = parse_size(values["max_host_memory"])
    listed = ",".join(f"{option}={value}" for option, value in sorted(values.items()))
    return f"{_MANAGER}({listed})" if listed else _MANAGER


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    Checkpointer(**options)  # It refuses a wrong option, and starts nothing.
    if options.get("layout") == "file":
        raise ValueError("layout='file' is not valid for Megatron-Bridge, whose checkpoints are directories.")
    return dict(options)


class _Allowance:
    """Tells Bridge that it may import our manager, here and in any process that unpickles the recipe.

    Bridge imports only from packages that the program has registered, so that a YAML file cannot run other code. YAML
    leaves this object out, as it should, and a program that reads its recipe from there registers the package itself.
    """

    def __init__(self) -> None:
        library.bridge("utils.instantiate_utils").register_allowed_target_prefix(_PREFIX)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Allowance, ()
