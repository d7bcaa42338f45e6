"""What is chosen, refused or warned of ahead of time, so that neither a save nor a resume springs a surprise."""

import logging
from typing import Any

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import wrappers
from lightning_ckpt.engine.buffer import CAN_SHARE
from lightning_ckpt.engine.split import FoundTensors, distributed_tensors, find_tensors, key_of, whole_tensor
from lightning_ckpt.engine.wrapped import pack
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import display_name
from lightning_ckpt.formats.skeleton import Skeleton, refused_by_default
from lightning_ckpt.shard import LazyTensor, ScatteredTensor
from lightning_ckpt.storage import StoragePath

_MANY_TENSORS = 16_000
_log = logging.getLogger("lightning_ckpt")


def choose_layout(wanted: str, found: FoundTensors) -> tuple[str, str]:
    """The layout, and the reason for it."""
    if wanted != "auto":
        return wanted, "as requested"
    for key, _ in distributed_tensors(found):
        return "shards", f"{key!r} is sharded"
    return "file", "no tensor is sharded"


def choose_mode(wanted: str, tensors: int) -> tuple[str, str]:
    """The mode, and the reason for it. docs/benchmarks.md has the measurement behind the rule."""
    if wanted != "auto":
        return wanted, "as requested"
    if tensors >= _MANY_TENSORS and CAN_SHARE:
        return "spawn", f"about {tensors} tensors would keep a thread on the GIL"
    return "thread", "few tensors" if CAN_SHARE else "spawn needs Linux"


def check_savable(layout: str, weights: dict[str, Any]) -> list[str]:
    """Raise now what a save of these weights would raise later. Returns the classes of those that are quantized."""
    _, found = pack({"state_dict": weights}, find_tensors({"state_dict": weights}), layout)
    for key, tensor in distributed_tensors(found):
        (whole_tensor if layout == "file" else adapters.shards_of)(tensor, key)
    samples: dict[str, tuple[str, LazyTensor]] = {}
    for address, tensor in found.values():
        for values in [shard.values for shard in tensor.shards] if isinstance(tensor, ScatteredTensor) else [tensor]:
            if isinstance(values, LazyTensor):
                samples.setdefault(values.kind, (display_name(key_of(address)), values))
    for kind, (key, values) in samples.items():
        try:
            values.compute()
        except Exception as error:
            raise CheckpointError(
                f"{key!r} is a {kind} that cannot be dequantized here ({error!r}). "
                "Tell lightning_ckpt.register_adapter how to get its values."
            ) from error
    return list(samples)


def warn_if_refused(skeleton: Skeleton, recipes: list[torch.Tensor], target: StoragePath) -> None:
    refused = {*refused_by_default(skeleton), *(name for recipe in recipes for name in wrappers.refused_in(recipe))}
    if refused:
        _log.warning(
            "lightning_ckpt: %s holds %s, which a load refuses by default. To resume, pass weights_only=False, or "
            "allow them with torch.serialization.add_safe_globals.",
            target,
            ", ".join(sorted(refused)),
        )
