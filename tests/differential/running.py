"""Runs a program once, on the ranks that it asks for."""

import os
import shutil
import tempfile
import warnings
from contextlib import chdir
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_ckpt import SafeCheckpointIO
from tests.differential import outputs
from tests.differential.classifier import EPOCHS
from tests.differential.observer import Observation, Observer
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.training import make_strategy


@dataclass
class Run:
    """A finished run: the directory with all that it wrote, and each rank's observation."""

    directory: Path
    ranks: list[Observation]

    @cached_property
    def checkpoints(self):
        """What each checkpoint holds, by its relative path."""
        return {
            name: outputs.read_checkpoint(self.directory / name) for name in outputs.checkpoint_names(self.directory)
        }


def run(program, root, *, with_plugin, ckpt_path=None, files=None):
    """Runs the program, and moves what it wrote into a new directory under `root`.

    Every run works in `root / "run"`, because checkpoints hold absolute paths, which must not differ between two runs.

    Args:
        ckpt_path: The checkpoint to resume, relative to the run's directory.
        files: What an interrupted run has left there. It maps each relative path to the file or directory to copy.
    """
    working, kept = root / "run", Path(tempfile.mkdtemp(prefix="plugin-" if with_plugin else "stock-", dir=root))
    working.mkdir()
    for name, source in (files or {}).items():
        (working / name).parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, working / name)
        else:
            shutil.copy(source, working / name, follow_symlinks=False)
    arguments = (program, working, kept, with_plugin, ckpt_path)
    try:
        if program.strategy == "ddp_spawn":
            run_ranks(1, _run_as_parent_of_ranks, *arguments)
        elif program.ranks > 1:
            reuse_ranks(program.ranks, _run_script, *arguments)
        else:  # It runs here, since a script for one device has no process group.
            _run_script(*arguments)
    finally:
        working.rename(kept / "run")
    return Run(kept / "run", [torch.load(kept / f"{rank}.pt", weights_only=False) for rank in range(program.ranks)])


def _run_as_parent_of_ranks(*arguments):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    _run_script(*arguments)


_run_as_parent_of_ranks.makes_its_own_group = True


def _run_script(program, directory, observations, with_plugin, ckpt_path):
    with chdir(directory), mock.patch.dict(os.environ), isolate_rng(), warnings.catch_warnings():
        L.seed_everything(program.seed_after_restart if ckpt_path else 0, workers=True, verbose=False)
        callbacks = [build() for build in program.callbacks]
        observer = Observer(observations, callbacks)
        observer.listen_for_warnings()
        plugins = [build() for build in program.plugins]
        if with_plugin:
            plugins.append(SafeCheckpointIO(**program.io_options))
        options = {
            "accelerator": "cpu",
            "devices": program.ranks,
            "strategy": program.strategy() if callable(program.strategy) else make_strategy(program.strategy),
            "max_epochs": EPOCHS,
            "logger": CSVLogger(directory, name="logs", version=""),
            "log_every_n_steps": 1,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "default_root_dir": directory,
            "callbacks": [*callbacks, observer, *_checkpoints_to_resume(program)],
            "plugins": plugins,
        }
        program.script(L.Trainer(**options | program.trainer_options), program.module(program), ckpt_path)


def _checkpoints_to_resume(program):
    mid_epoch = [
        ModelCheckpoint("mid_epoch", f"{{step:02}}-every-{interval}", save_top_k=-1, every_n_train_steps=interval)
        for interval in program.save_intervals
    ]
    return [*mid_epoch, ModelCheckpoint("epoch_end", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)]
