"""A LightningCLI program that says nothing about checkpoints."""

import sys

from lightning.pytorch.cli import LightningCLI

from tests.support.files import ROOT
from tests.support.training import world_size


def run_cli(module, root, configs, *arguments, kind=LightningCLI):
    trainer = {"accelerator": "cpu", "devices": world_size(), "default_root_dir": root, "enable_progress_bar": False}
    options = [f"--trainer.{name}={value}" for name, value in {**trainer, "logger": False}.items()]
    sys.argv = ["train.py", "fit", *(f"--config={ROOT / 'configs' / name}" for name in configs), *options, *arguments]
    return kind(module, save_config_kwargs={"overwrite": True}, seed_everything_default=0)
