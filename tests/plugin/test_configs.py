"""The files in configs/, through a real LightningCLI."""

import sys

import pytest
from lightning.pytorch.cli import LightningCLI

import lightning_ckpt
from examples.fp8_qwen3 import Qwen3
from tests.support.files import ROOT
from tests.support.ranks import run_ranks


def fit(root, config, ranks, epochs, *arguments):
    trainer = {"accelerator": "cpu", "devices": ranks, "max_epochs": epochs, "default_root_dir": root, "logger": False}
    options = [f"--trainer.{name}={value}" for name, value in trainer.items()]
    sys.argv = ["train.py", "fit", f"--config={ROOT / 'configs' / config}", *options, *arguments]
    cli = LightningCLI(Qwen3, save_config_callback=None, seed_everything_default=0)
    assert isinstance(cli.trainer.strategy.checkpoint_io, lightning_ckpt.SafeCheckpointIO)
    return cli.trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize(("config", "ranks"), [("default.yaml", 1), ("fp8_fsdp2.yaml", 2)])
def test_a_config_fits_and_resumes(tmp_path, config, ranks):
    first = run_ranks(ranks, fit, tmp_path, config, ranks, 1)[0]
    second = run_ranks(ranks, fit, tmp_path, config, ranks, 2, f"--ckpt_path={first}")[0]
    assert [lightning_ckpt.load(path)["global_step"] for path in (first, second)] == [2, 4]
