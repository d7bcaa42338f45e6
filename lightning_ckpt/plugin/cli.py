"""LightningCLI takes a checkpoint's hyperparameters only from a local file, and silently from nothing else."""

import functools
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ckpt.engine.contents import open_contents
from lightning_ckpt.engine.opening import shards_in
from lightning_ckpt.formats.archive import write_archive
from lightning_ckpt.storage import Url, locate
from lightning_ckpt.storage.staging import MANIFEST

_HOOK, _HYPERPARAMETERS, _MADE_BY_CLI = "_parse_ckpt_path", "hyper_parameters", "_instantiator"


def teach_lightning_cli() -> None:
    """On the class, since it builds the model before any plugin, and so before we see an instance."""
    for module in ("lightning.pytorch.cli", "pytorch_lightning.cli"):
        kind = getattr(sys.modules.get(module), "LightningCLI", None)
        if (stock := getattr(kind, _HOOK, None)) is not None and not hasattr(stock, "reads_any_checkpoint"):
            setattr(kind, _HOOK, _reading_any(stock))


def _reading_any(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(stock)
    def parse(cli: Any) -> None:
        command = cli.config.get("subcommand")
        path = command and cli.config[command].get("ckpt_path")
        if not path or str(path).startswith("registry"):
            return stock(cli)
        place = locate(path)
        if not ((isinstance(place, Url) and place.is_file()) or (shards_in(place) / MANIFEST).is_file()):
            return stock(cli)
        with open_contents(place) as contents, tempfile.TemporaryDirectory() as directory:
            write_archive(
                file := Path(directory, "hparams.ckpt"), {_HYPERPARAMETERS: contents.get(_HYPERPARAMETERS, {})}
            )
            cli.config[command]["ckpt_path"] = str(file)
            try:
                return stock(cli)
            finally:
                cli.config[command]["ckpt_path"] = path

    parse.reads_any_checkpoint = True  # type: ignore[attr-defined]
    return parse


def warn_of_other_hyperparameters(module: LightningModule, checkpoint: Mapping[str, Any], path: object) -> None:
    """For what the CLI cannot have read: "last", and any checkpoint before Lightning 2.6."""
    saved, live = checkpoint.get(_HYPERPARAMETERS), module.hparams
    if not (isinstance(saved, Mapping) and _MADE_BY_CLI in live):
        return
    simple = {
        key: own for key, own in saved.items() if isinstance(own, bool | int | float | str | None) and key in live
    }
    if changes := [f"{key}={own!r}, now {live[key]!r}" for key, own in simple.items() if repr(own) != repr(live[key])]:
        rank_zero_warn(
            f"lightning_ckpt: LightningCLI has not taken the hyperparameters from {path}, which has "
            f"{'; '.join(changes)}. To keep them, pass the run's config.yaml with --config."
        )
