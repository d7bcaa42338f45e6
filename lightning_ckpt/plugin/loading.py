"""Build a module from a checkpoint of either layout."""

import os
from typing import Any, TypeVar

from lightning.pytorch import LightningDataModule, LightningModule

from lightning_ckpt.engine.restore import on_every_rank, opened
from lightning_ckpt.engine.team import SOLO
from lightning_ckpt.storage.local import local_path

Module = TypeVar("Module", bound=LightningModule | LightningDataModule)


def load_from_checkpoint(cls: type[Module], path: str | os.PathLike[str], **kwargs: Any) -> Module:
    """`cls.load_from_checkpoint(path, **kwargs)`, with checksums, and for shard directories too."""
    checkpoint = local_path(path)
    built: list[Any] = []

    def build() -> None:
        with opened(checkpoint, kwargs.get("map_location")) as (stream, _):
            built.append(cls.load_from_checkpoint(stream, **kwargs))

    on_every_rank(SOLO, checkpoint, build)
    module: Module = built[0]
    return module
