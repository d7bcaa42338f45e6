"""Detects whether any code calls a collective while a checkpoint is collected. It runs in the training thread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ckpt.engine.rank_local.sections import sections_of
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import Address

_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional")


class NeedsAllRanksError(CheckpointError):
    """Is raised when a rank that is saving by itself calls a collective."""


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
    """Makes every collective raise, since it would wait for ranks that never come."""

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "namespace", None) in _NAMESPACES:
            raise NeedsAllRanksError(f"collecting its state calls {func}, which needs all ranks")
        return func(*args, **(kwargs or {}))


class CollectivesInASave:
    """Tells whether the user's code has called a collective while a checkpoint was being collected.

    Such code handles the ranks by itself, as when it gathers on rank 0 and leaves the other ranks with zeros.

    Attributes:
        sections_before_hooks: The checkpoint's sections before any `on_save_checkpoint` of the user's.
    """

    def __init__(self) -> None:
        self.sections_before_hooks: set[Address] = set()
        self._in_state_dicts = self._in_hooks = False
        self._count = 0
        self._keys_before_hooks: set[object] | None = None

    def start(self) -> None:
        """Starts counting collectives from here."""
        self._count = count_so_far()

    @contextmanager
    def not_counted(self) -> Iterator[None]:
        """Ignores the block's collectives. The strategy uses those to collect weights or an optimizer's state."""
        before = count_so_far()
        yield
        self._count += count_so_far() - before

    def note_start_of_hooks(self, checkpoint: dict[str, Any]) -> None:
        """Records whether any `state_dict` has called a collective. Call it before the `on_save_checkpoint` hooks."""
        self._in_state_dicts, self._keys_before_hooks = count_so_far() != self._count, set(checkpoint)
        self.sections_before_hooks = set(sections_of(checkpoint))
        self.start()

    def stop(self) -> None:
        """Records whether any `on_save_checkpoint` hook has called a collective. Call it after the last hook."""
        self._in_hooks = count_so_far() != self._count

    @property
    def were_called(self) -> bool:
        """Whether the user's code has called any collective."""
        return self._in_state_dicts or self._in_hooks

    def may_have_made(self, key: object) -> bool:
        """Returns whether code that has called a collective may have made the entry at this key of the checkpoint."""
        if key in ("state_dict", "optimizer_states"):
            return False
        is_from_hook = self._keys_before_hooks is None or key not in self._keys_before_hooks
        return self._in_hooks if is_from_hook else self._in_state_dicts
