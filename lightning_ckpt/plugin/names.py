"""Load weights that were saved with other parts of the model compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_ckpt.formats.keys import plain_name


@contextmanager
def accepting_compiled_names(module: nn.Module) -> Iterator[None]:
    """Within it, the module's `load_state_dict` takes weights that were saved with other parts compiled."""
    with module.register_load_state_dict_pre_hook(rename_to_live_names):
        yield


def rename_to_live_names(module: nn.Module, state: dict[str, Any], *_: object) -> None:
    paths = [f"{path}." for path, _ in module.named_modules(remove_duplicate=False) if path]
    if not any("_orig_mod." in name for name in (*paths, *state)):
        return
    # Of a wrapper and the module inside it, the inner comes last. Only torch.compile's shows in a state_dict.
    live = {plain_name(path): path.replace("_checkpoint_wrapped_module.", "") for path in ["", *paths]}
    for name in list(state):
        path, dot, own = plain_name(name).rpartition(".")
        state[live.get(path + dot, path + dot) + own] = state.pop(name)
    versions = getattr(state, "_metadata", {})
    for path in list(versions):
        versions[live.get(plain_name(f"{path}."), f"{path}.")[:-1]] = versions[path]
