"""Uses the default process group's store without keeping it open.

`destroy_process_group` closes that store only if nothing else refers to it. If it stayed open, the next
`init_process_group` would be given the same one, would read the old group's addresses from it, and would hang.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


class GroupStore:
    """A proxy for the default process group's store, which puts `prefix` before all keys.

    It has the same methods as the store. They raise once the store has been closed.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._store = weakref.ref(dist.distributed_c10d._get_default_store())

    @property
    def is_current(self) -> bool:
        """Whether its process group is still the default one. A default group must exist."""
        return self._store() is dist.distributed_c10d._get_default_store()

    def keep_open(self) -> object:
        """Returns an object that keeps the store open for as long as it exists."""
        return self._store()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: getattr(self._with_prefix(), name)(*arguments)

    def _with_prefix(self) -> Any:
        if (store := self._store()) is None:
            raise dist.DistStoreError("the process group has been destroyed")
        return dist.PrefixStore(self._prefix, store)
