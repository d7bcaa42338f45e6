"""What LightningCLI leaves out: the hyperparameters of anything but a local file, and the options that are valid."""

import functools
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ckpt.engine.contents import open_contents
from lightning_ckpt.engine.opening import shards_in
from lightning_ckpt.formats.torch_zip.inert_archive import write_archive
from lightning_ckpt.options import options_of
from lightning_ckpt.storage import Url, locate
from lightning_ckpt.storage.names import MANIFEST

_HYPERPARAMETERS, _MADE_BY_CLI = "hyper_parameters", "_instantiator"
_OUR_CLASS = re.compile(r"class_path '(lightning_ckpt[\w.]*)\.(\w+)'")


def teach_lightning_cli() -> None:
    """On the classes, since it parses its config and builds the model before we can see any instance."""
    lessons = ("LightningCLI", "_parse_ckpt_path", _reading_any), ("LightningArgumentParser", "error", _naming_options)
    for module in ("lightning.pytorch.cli", "pytorch_lightning.cli"):
        for name, method, extended in lessons:
            kind = getattr(sys.modules.get(module), name, None)
            if (stock := getattr(kind, method, None)) is not None and not hasattr(stock, "lightning_ckpt"):
                setattr(kind, method, ours := functools.wraps(stock)(extended(stock)))
                vars(ours)["lightning_ckpt"] = True


def _naming_options(stock: Callable[..., None]) -> Callable[..., None]:
    def error(parser: object, message: str, *arguments: Any, **options: Any) -> None:
        for module, name in dict.fromkeys(_OUR_CLASS.findall(str(message))):
            if isinstance(kind := getattr(sys.modules.get(module), name, None), type):
                message = f"{message}\nThe options of {name} are {options_of(kind)}."
        stock(parser, message, *arguments, **options)

    return error


def _reading_any(stock: Callable[..., None]) -> Callable[..., None]:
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

    return parse


def warn_of_other_hyperparameters(module: LightningModule, checkpoint: Mapping[str, Any], path: object) -> None:
    """For what the CLI cannot have read: "last", and any checkpoint before Lightning 2.6."""
    saved, live = checkpoint.get(_HYPERPARAMETERS), module.hparams
    if not (isinstance(saved, Mapping) and _MADE_BY_CLI in live):
        return
    pairs = {key: (_plain(own), _plain(live[key])) for key, own in saved.items() if key in live}
    if changes := [f"{key}={old!r}, now {new!r}" for key, (old, new) in pairs.items() if repr(old) != repr(new)]:
        rank_zero_warn(
            f"lightning_ckpt: LightningCLI has not taken the hyperparameters from {path}, which has "
            f"{'; '.join(changes)}. To keep them, pass the run's config.yaml with --config."
        )


def _plain(value: object) -> object:
    """As yaml would have it. Of any other object, only the class can be compared."""
    if isinstance(value, Mapping):
        return {key: _plain(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, bool | int | float | str | PurePath | Enum | None) else type(value)
