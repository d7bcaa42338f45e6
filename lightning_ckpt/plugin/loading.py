"""Builds a module from a checkpoint of either layout."""

import os
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.migration import pl_legacy_patch
from torch import nn

from lightning_ckpt.adapters.wrappers import ExactCopies
from lightning_ckpt.engine.coordinator import LOCAL
from lightning_ckpt.engine.loader import load_checkpoint
from lightning_ckpt.engine.requests import LoadRequest
from lightning_ckpt.formats.keys import FROZEN
from lightning_ckpt.formats.skeleton import as_stream
from lightning_ckpt.state import frozen
from lightning_ckpt.state.names import accepting_compiled_names
from lightning_ckpt.storage import locate

Module = TypeVar("Module", bound=LightningModule | LightningDataModule)


def load_from_checkpoint(cls: type[Module], path: str | os.PathLike[str], **kwargs: Any) -> Module:
    """Does what `cls.load_from_checkpoint(path, **kwargs)` does, with checksums, and for shard directories too.

    It runs in the calling process alone.
    """
    location = kwargs.get("map_location", None if torch.cuda.is_available() else "cpu")
    request = LoadRequest(
        path=locate(path),
        map_location=location,
        weights_only=kwargs.get("weights_only"),
        lenient=True,
        defers_optimizers=True,
    )
    with pl_legacy_patch():
        state = load_checkpoint(request).state
    with ExitStack() as stack:
        seen: set[int] = set()
        left_out = state.pop(FROZEN, None)

        def supply_base(module: nn.Module, weights: dict[str, Any], *_: object) -> None:
            frozen.check_base(path, left_out, module.state_dict(), LOCAL.open("base", path))
            frozen.supply(weights, left_out, module.state_dict())

        def equip(parent: nn.Module, *_: object) -> None:
            # Lightning builds the module and loads it in one call. Torch's global registration hooks are the only way
            # to reach the module in between.
            if cls in type(parent).__mro__ and id(parent) not in seen:
                seen.add(id(parent))
                stack.enter_context(accepting_compiled_names(parent))
                if left_out:
                    stack.enter_context(parent.register_load_state_dict_pre_hook(supply_base))

        stack.enter_context(nn.modules.module.register_module_module_registration_hook(equip))
        stack.enter_context(ExactCopies())
        module: Any = cls.load_from_checkpoint(stack.enter_context(as_stream(state)), **kwargs)
    return module  # type: ignore[no-any-return]
