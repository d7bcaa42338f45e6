"""The job that `tests/support/chaos.py` runs under torchrun. Its one argument is its settings, as JSON."""

import json
import logging
import os
import signal
import sys
import time
import warnings
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from lightning_ckpt import SafeCheckpointIO
from tests.support.training import Net

GROUP_TIMEOUT = timedelta(seconds=15)


class Noisy(Net):
    """It shuffles and drops out, so only an exact resume ends with its weights."""

    def __init__(self):
        super().__init__(width=256)
        self.layers[1] = torch.nn.Dropout(0.1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)

    def train_dataloader(self):
        return DataLoader(torch.arange(1000.0).view(-1, 5).sin(), batch_size=4, shuffle=True)


class SavesOnSigtermAlone(ModelCheckpoint):
    """After another exception, rank 0 of a DDP job would save by itself, and that resume warns that it is not exact."""

    def on_exception(self, trainer, module, exception):
        if isinstance(exception, SIGTERMException):
            super().on_exception(trainer, module, exception)


def module_and_strategy(name):
    if name == "megatron":
        from examples.megatron_gpt import GPT, MegatronStrategy

        return GPT(), MegatronStrategy(timeout=GROUP_TIMEOUT)
    strategy = (
        DDPStrategy(timeout=GROUP_TIMEOUT) if name == "ddp" else ModelParallelStrategy(2, 1, timeout=GROUP_TIMEOUT)
    )
    return Noisy(), strategy


class Reports(L.Callback):
    """Tells the test how far each rank has come, and in the end what its weights are."""

    def __init__(self, directory, pause):
        self.directory, self.pause = directory, pause

    def on_train_batch_end(self, trainer, *_):
        (self.directory / f"step-{trainer.global_rank}").write_text(f"{os.getpid()} {trainer.global_step}")
        time.sleep(self.pause)

    def on_train_end(self, trainer, module):
        # Megatron gathers the last step's weights only in a forward pass or a save, and the reference makes neither.
        for chunk in getattr(module, "chunks", ()):
            chunk.disable_forward_pre_hook(param_sync=True)

    def on_fit_end(self, trainer, module):
        weights = [getattr(value, "_local_tensor", value).detach().clone() for value in module.parameters()]
        torch.save(weights, unfinished := self.directory / f"unfinished-{trainer.global_rank}")
        unfinished.rename(self.directory / f"end-{trainer.global_rank}")


def main(*, directory, strategy, steps, mode=None, checkpoints=None, **saving):
    """Without a `mode`, it is the reference: no plugin, and no save."""
    warnings.simplefilter("ignore")
    warnings.filterwarnings("always", ".*lightning_ckpt")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    L.seed_everything(0, verbose=False)
    module, built = module_and_strategy(strategy)
    kind = SavesOnSigtermAlone if strategy == "ddp" else ModelCheckpoint
    savers = [kind(checkpoints, every_n_train_steps=2, **saving)] if mode else []
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=built,
        max_steps=steps,
        callbacks=[Reports(Path(directory), pause=0.02 if mode else 0), *savers],
        plugins=[SafeCheckpointIO(mode=mode, timeout=5)] if mode else None,
        default_root_dir=directory,
        logger=False,
        enable_checkpointing=bool(mode),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, ckpt_path="last" if mode else None)


if __name__ == "__main__":
    # A forked rank inherits torchrun's own handler, and torchrun takes only a return from it for a clean exit.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with suppress(SIGTERMException):
        main(**json.loads(sys.argv[1]))
