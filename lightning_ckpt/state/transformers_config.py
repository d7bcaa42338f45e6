"""Keeps the config of each transformers model in the checkpoint, so that an export needs none of the model's code."""

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from lightning_ckpt.formats.keys import CONFIGS, plain_name


def add_configs(checkpoint: dict[str, Any], modules: Mapping[Any, nn.Module]) -> None:
    """Adds the configs to a checkpoint. `modules` are given by the keys under which it holds their weights."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    configs = {
        plain_name(prefix): _files(model)
        for key, module in modules.items()
        if base is not None and key in checkpoint
        for prefix, model in _outermost(module, f"{key}.", base)
    }
    if configs := {prefix: files for prefix, files in configs.items() if files}:
        checkpoint[CONFIGS] = configs


def _outermost(module: nn.Module, prefix: str, base: type) -> Iterator[tuple[str, Any]]:
    if isinstance(module, base):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost(child, f"{prefix}{name}.", base)


def _files(model: Any) -> dict[str, str]:
    # FSDP2 gives a model a subclass of its own.
    kind = next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))
    try:
        config = json.loads(model.config.to_json_string()) | {"architectures": [kind.__name__]}
        files = {"config.json": json.dumps(config, indent=2)}
        if getattr(model, "generation_config", None) is not None:
            files["generation_config.json"] = model.generation_config.to_json_string()
    except (TypeError, ValueError):  # A config that holds other objects must not cost the checkpoint.
        return {}
    return files
