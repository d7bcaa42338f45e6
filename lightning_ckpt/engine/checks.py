"""Chooses the layout and the mode, and reports early what would otherwise make a later save or resume fail."""

import logging
from typing import Any, get_args

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import wrappers
from lightning_ckpt.engine.buffer import CAN_SHARE
from lightning_ckpt.engine.split import FoundTensors, distributed_tensors, find_tensors, key_of, whole_tensor
from lightning_ckpt.engine.wrapped import pack
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import display_name
from lightning_ckpt.formats.skeleton import Skeleton, refused_by_default
from lightning_ckpt.options import EngineOptions, Layout, Mode, parse_duration, parse_size
from lightning_ckpt.shard import LazyTensor, ScatteredTensor
from lightning_ckpt.storage import StoragePath

# With this many tensors or more, a writer thread holds the GIL long enough to slow training down. docs/benchmarks.md
# has the measurement.
_MANY_TENSORS = 16_000
_log = logging.getLogger("lightning_ckpt")


def checked_options(
    kind: type, *, mode: str, layout: str, timeout: object, max_host_memory: object, write_threads: int
) -> EngineOptions:
    """Parses the options that a user gave to the class `kind`, or raises a ValueError that says what is valid."""
    owner = kind.__name__
    for name, value, valid in (("mode", mode, get_args(Mode)), ("layout", layout, get_args(Layout))):
        if value not in valid:
            raise ValueError(f"{owner}({name}={value!r}) is not valid. Choose one of {valid}.")
    if (seconds := parse_duration(timeout)) is None:
        raise ValueError(
            f"{owner}(timeout={timeout!r}) is not valid. "
            "Give a positive number of seconds, or a duration such as '90s', '10m' or '1h30m'."
        )
    if mode == "spawn" and not CAN_SHARE:
        raise ValueError(f"{owner}(mode='spawn') needs Linux and a Python executable. Use mode='thread'.")
    if type(write_threads) is not int or not 1 <= write_threads <= 256:
        raise ValueError(f"{owner}(write_threads={write_threads!r}) is not valid. Give 1 to 256.")
    if (size := parse_size(max_host_memory)) is None and max_host_memory is not None:
        raise ValueError(
            f"{owner}(max_host_memory={max_host_memory!r}) is not valid. "
            "Give a number of bytes, or a size such as '8GB' or '1.5 GiB'."
        )
    return EngineOptions(mode=mode, layout=layout, timeout=seconds, max_host_memory=size, write_threads=write_threads)


def choose_layout(wanted: str, found: FoundTensors) -> tuple[str, str]:
    """Resolves the `layout` option for a state with these tensors. Returns the layout, and a reason to log."""
    if wanted != "auto":
        return wanted, "as requested"
    first_distributed = next(distributed_tensors(found), None)
    if first_distributed is not None:
        key, _ = first_distributed
        return "shards", f"{key!r} is sharded"
    return "file", "no tensor is sharded"


def choose_mode(wanted: str, tensors: int) -> tuple[str, str]:
    """Resolves the `mode` option for a state with about this many tensors. Returns the mode, and a reason to log."""
    if wanted != "auto":
        return wanted, "as requested"
    if not CAN_SHARE:
        return "thread", "spawn needs Linux"
    if tensors >= _MANY_TENSORS:
        return "spawn", f"about {tensors} tensors would keep a thread on the GIL"
    return "thread", "few tensors"


def check_savable(layout: str, weights: dict[str, Any]) -> list[str]:
    """Raises any error that a later save of these weights would raise. Returns the names of the quantized classes.

    Each rank runs it on the training thread when a fit starts. It does not communicate, so it may raise on some ranks
    only, and the caller must tell the others.
    """
    state = {"state_dict": weights}
    _, found = pack(state, find_tensors(state), layout)
    for key, tensor in distributed_tensors(found):
        # These are called only for the errors that they raise.
        if layout == "file":
            whole_tensor(tensor, key)
        else:
            adapters.shards_of(tensor, key)

    # Dequantizing is costly, so it is tried on only one weight of each class.
    samples: dict[str, tuple[str, LazyTensor]] = {}  # The (key, values) of that weight, by class name.
    for address, tensor in found.values():
        local_parts = [shard.values for shard in tensor.shards] if isinstance(tensor, ScatteredTensor) else [tensor]
        for values in local_parts:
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
    """Logs a warning if the checkpoint names classes or functions that a load with default options would refuse.

    Only rank 0 calls this, after it has written its files. In a background save, it runs on a writer thread.

    Args:
        skeleton: The pickled state.
        recipes: Samples of the pickles from which a load rebuilds wrapper tensors.
        target: The checkpoint's path, for the warning.
    """
    refused = set(refused_by_default(skeleton))
    for recipe in recipes:
        refused.update(wrappers.refused_in(recipe))
    if refused:
        _log.warning(
            "lightning_ckpt: %s holds %s, which a load refuses by default. To resume, pass weights_only=False, or "
            "allow them with torch.serialization.add_safe_globals.",
            target,
            ", ".join(sorted(refused)),
        )
