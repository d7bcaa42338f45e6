"""Finds out whether collecting a checkpoint takes all ranks, whatever code does the collecting."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ckpt.errors import CheckpointError

_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional")


class NeedsAllRanksError(CheckpointError):
    """A rank that is saving by itself has met a collective."""


def count_so_far() -> int:
    """Returns a number that grows with every collective that this rank starts, in any process group."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    return sum(map(_count_in, dist.distributed_c10d._world.pg_map))


def _count_in(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # Not every backend counts.
        return 0


class RefuseCollectives(TorchDispatchMode):
    """Within it, a collective raises, where it would wait for ranks that never come."""

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "namespace", None) in _NAMESPACES:
            raise NeedsAllRanksError(f"collecting its state calls {func}, which needs all ranks")
        return func(*args, **(kwargs or {}))
