"""Turns a checkpoint's hyperparameters into plain values, without the classes that hold them."""

import math
from typing import Any

from lightning_ckpt.engine.contents import Contents
from lightning_ckpt.formats import inert
from lightning_ckpt.shard import StoredTensor

_MAX_DEPTH = 12
_MAX_VALUES = 10_000  # A program may have kept its whole dataset among its hyperparameters.


def hyperparameters_of(contents: Contents) -> dict[str, Any]:
    """Returns the module's hyperparameters, and the data module's under "datamodule", as values that JSON can hold."""
    converter = _Converter()
    module_values = converter.plain(contents.get("hyper_parameters", {}))
    data_values = converter.plain(contents.get("datamodule_hyper_parameters", {}))
    found = module_values if isinstance(module_values, dict) else {"value": module_values}
    return found | ({"datamodule": data_values} if data_values and "datamodule" not in found else {})


class _Converter:
    """Converts values for JSON, and writes "..." for containers that are nested too deeply or hold too many values."""

    def __init__(self) -> None:
        self._room = _MAX_VALUES

    def plain(self, value: Any, depth: int = 0) -> Any:
        """Returns a value that JSON can hold. An object that is not a container becomes the name of its class."""
        self._room -= 1
        value = _content_of(value)
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if isinstance(value, int):
            return value if value.bit_length() < 1000 else "..."
        if isinstance(value, StoredTensor):
            return f"a tensor of the shape {list(value.shape)}"
        if not isinstance(value, dict | list | tuple | set):
            return f"{value.module}.{value.name}" if inert.is_foreign_class(value) else str(value)[:200]
        if depth > _MAX_DEPTH or len(value) > self._room:
            return "..."
        if isinstance(value, dict):
            return {str(key): self.plain(child, depth + 1) for key, child in value.items()}
        return [self.plain(child, depth + 1) for child in value]


def _content_of(value: Any) -> Any:
    """Returns the content of a dict subclass, a Namespace, an OmegaConf node or a path, or else the value itself."""
    if not isinstance(value, inert.Foreign):
        return value
    state = value.state if isinstance(value.state, dict) else {}
    if value.module.startswith("omegaconf."):
        return state.get("_content", state.get("_val"))
    if value.name in ("Namespace", "SimpleNamespace"):
        return state
    if value.module.startswith("pathlib") and all(isinstance(part, str) for part in value.arguments):
        return "/".join(value.arguments).replace("//", "/")
    return {} if value.name == "AttributeDict" and not value.pairs else inert.as_dict(value)
