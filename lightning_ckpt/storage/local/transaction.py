"""The base class of `RenamingTransaction` and `InPlaceTransaction`, the transactions for mounted filesystems."""

import os
from abc import ABC
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from typing_extensions import override

from lightning_ckpt.storage.local.claims import claims_in, hidden_path
from lightning_ckpt.storage.local.files import SequentialPath, copy_durably, look_afresh
from lightning_ckpt.storage.local.spares import committed_id
from lightning_ckpt.storage.local.sweeping import sweep
from lightning_ckpt.storage.protocols import Abilities, StoragePath, Transaction


class MountedTransaction(Transaction, ABC):
    """The part of a transaction that does not depend on how it publishes."""

    def __init__(self, target: Path, save_id: str, abilities: Abilities) -> None:
        self.id, self._abilities = save_id, abilities
        self._target = Path(target) if abilities.random_writes else SequentialPath(target)
        self._hidden = hidden_path(self._target.parent, save_id)

    @override
    def join(self) -> bool:
        data = self.data
        assert isinstance(data, Path)
        if not self._abilities.random_writes:  # A bucket has no empty directories, so each host must make its own.
            data.mkdir(parents=True, exist_ok=True)
        return look_afresh(data)

    @override
    def sweep(self) -> None:
        # A sweep makes a claim for each leftover that it deletes, and here those claims would pile up.
        if self._abilities.deletes:
            sweep(self._target.parent)

    @override
    def borrow(self, names: Iterable[str], source: StoragePath) -> None:
        data = self.data
        assert isinstance(source, Path)
        assert isinstance(data, Path)
        for name in names:
            try:
                os.link(source / name, data / name)  # Our files never change in place, so they can be shared.
            except OSError:  # The filesystem has no hard links.
                copy_durably(source / name, data / name)

    def _deletable(self, outdated: Iterable[str]) -> Iterator[Path]:
        """Yields those of the names in the target that no other job has committed, or may yet commit."""
        names = set(outdated) - {self.id}
        if not names:
            return
        with suppress(OSError):
            # The claims must be listed before the manifest is read. A job keeps its claim until it has committed, so a
            # job without a claim now cannot commit after the manifest has been read.
            names -= {claim.save_id for claim in claims_in(self._target.parent)}
            if (committed := committed_id(self._target)) is not None:
                yield from (self._target / name for name in sorted(names - {committed}))
