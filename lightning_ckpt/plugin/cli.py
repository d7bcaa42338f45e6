"""Two additions to LightningCLI.

`--ckpt_path` takes hyperparameters from shard directories and URLs too, and an error about one of our classes lists the
valid options. Each rank runs this by itself, in the main thread.
"""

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
from lightning_ckpt.formats.opening import shards_in
from lightning_ckpt.formats.torch_zip.inert_archive import write_archive
from lightning_ckpt.options import options_of
from lightning_ckpt.plugin import patches
from lightning_ckpt.plugin.patching import install_on_class
from lightning_ckpt.storage import StoragePath, Url, locate
from lightning_ckpt.storage.names import MANIFEST

_HYPERPARAMETERS, _MADE_BY_CLI = "hyper_parameters", "_instantiator"
_OUR_CLASS = re.compile(r"class_path '(lightning_ckpt[\w.]*)\.(\w+)'")


def teach_lightning_cli() -> None:
    """Patches LightningCLI, if the program has imported it. Calling it again changes nothing."""
    for module in map(sys.modules.get, ("lightning.pytorch.cli", "pytorch_lightning.cli")):
        install_on_class(patches.CLI_PARSE_CKPT_PATH, getattr(module, "LightningCLI", None), _parse_any_checkpoint)
        install_on_class(patches.CLI_ERROR, getattr(module, "LightningArgumentParser", None), _name_our_options)


def _name_our_options(original: Callable[..., None], parser: object, message: str, *args: Any, **kwargs: Any) -> None:
    for module, name in dict.fromkeys(_OUR_CLASS.findall(str(message))):
        if isinstance(kind := getattr(sys.modules.get(module), name, None), type):
            message = f"{message}\nThe options of {name} are {options_of(kind)}."
    original(message, *args, **kwargs)


def _parse_any_checkpoint(original: Callable[..., None], cli: Any, *args: Any, **kwargs: Any) -> None:
    """If LightningCLI cannot open the checkpoint, gives it a small local file with the checkpoint's hyperparameters."""
    command = cli.config.get("subcommand")
    path = command and cli.config[command].get("ckpt_path")
    if not path or str(path).startswith("registry") or not _is_url_or_shard_directory(locate(path)):
        original(*args, **kwargs)
        return
    with open_contents(locate(path)) as contents, tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "hparams.ckpt")
        write_archive(file, {_HYPERPARAMETERS: contents.get(_HYPERPARAMETERS, {})})
        cli.config[command]["ckpt_path"] = str(file)
        try:
            original(*args, **kwargs)
        finally:
            cli.config[command]["ckpt_path"] = path


def _is_url_or_shard_directory(path: StoragePath) -> bool:
    return (isinstance(path, Url) and path.is_file()) or (shards_in(path) / MANIFEST).is_file()


def warn_of_other_hyperparameters(module: LightningModule, checkpoint: Mapping[str, Any], path: object) -> None:
    """Warns if LightningCLI has built the module with hyperparameters that differ from the checkpoint's.

    LightningCLI does not read the hyperparameters for `ckpt_path="last"`, nor for any path before Lightning 2.6.
    """
    saved, live = checkpoint.get(_HYPERPARAMETERS), module.hparams
    if not (isinstance(saved, Mapping) and _MADE_BY_CLI in live):
        return
    pairs = {key: (_plain(value), _plain(live[key])) for key, value in saved.items() if key in live}
    if changes := [f"{key}={old!r}, now {new!r}" for key, (old, new) in pairs.items() if repr(old) != repr(new)]:
        rank_zero_warn(
            f"lightning_ckpt: LightningCLI has not taken the hyperparameters from {path}, which has "
            f"{'; '.join(changes)}. To keep them, pass the run's config.yaml with --config."
        )


def _plain(value: object) -> object:
    """Returns the value in the form that yaml would give it. An object that yaml cannot hold becomes its class."""
    if isinstance(value, Mapping):
        return {key: _plain(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, bool | int | float | str | PurePath | Enum | None) else type(value)
