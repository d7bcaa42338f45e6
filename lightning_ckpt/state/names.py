"""Converts the names of weights, which torch.compile and activation checkpointing change by wrapping modules."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from lightning_ckpt.formats.keys import plain_name


def with_plain_names(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a state dict whose names show no wrappers."""
    result = OrderedDict((plain_name(name), value) for name, value in weights.items())
    vars(result).update(getattr(weights, "__dict__", {}))  # `_metadata` holds the modules' versions.
    return result


def without_ddp_prefix(weights: dict[str, Any]) -> dict[str, Any]:
    """Removes the "module." that DDP puts before every name. Returns any other state dict unchanged."""
    if not all(isinstance(name, str) and plain_name(name).startswith("module.") for name in weights):
        return weights
    renamed = with_plain_names(weights)
    consume_prefix_in_state_dict_if_present(renamed, "module.")
    return renamed


@contextmanager
def accepting_compiled_names(module: nn.Module) -> Iterator[None]:
    """Makes the module's `load_state_dict` accept weights that were saved with different submodules compiled."""
    with module.register_load_state_dict_pre_hook(rename_to_live_names):
        yield


def rename_to_live_names(module: nn.Module, state: dict[str, Any], *_: object) -> None:
    """Renames a state dict's keys in place, to match the submodules that are compiled in the live module."""
    paths = [f"{path}." for path, _ in module.named_modules(remove_duplicate=False) if path]
    if not any("_orig_mod." in name for name in (*paths, *state)):
        return
    # A wrapped module comes after its wrapper, so its path wins. Only torch.compile's wrapper appears in a state dict.
    live_paths = {plain_name(path): path.replace("_checkpoint_wrapped_module.", "") for path in ["", *paths]}
    for name in list(state):
        path, dot, attribute = plain_name(name).rpartition(".")
        state[live_paths.get(path + dot, path + dot) + attribute] = state.pop(name)
    versions = getattr(state, "_metadata", {})
    for path in list(versions):
        versions[live_paths.get(plain_name(f"{path}."), f"{path}.").removesuffix(".")] = versions[path]
