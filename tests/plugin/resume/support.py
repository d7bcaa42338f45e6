"""Trains a small program, resumes it from its checkpoints, and compares each resumed run with the uninterrupted one."""

import os
import pkgutil
import random
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import lightning as L
import numpy
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.seed import isolate_rng
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_ckpt import SafeCheckpointIO
from tests.support.compare import assert_same, whole
from tests.support.ranks import reuse_ranks
from tests.support.training import make_strategy, make_trainer, world_size


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Model(L.LightningModule):
    """Its batches are sample numbers, four batches an epoch. With dropout, one draw too many changes its weights."""

    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Dropout(0.2))
        self.head = torch.nn.Linear(6, 2)

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.head, torch.distributed.fsdp.FSDPModule):
            for layer in (self.body, self.head):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def loss(self, batch):
        features = torch.sin(torch.as_tensor(batch).to(self.dtype).reshape(-1, 1) * torch.arange(1.0, 5.0))
        return (self.head(self.body(features).tanh()) - 1).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW([value for value in self.parameters() if value.requires_grad], lr=0.05)

    def train_dataloader(self):
        return DataLoader(range(8 * world_size()), 2, shuffle=True)


class Validated(Model):
    """Its validation loss gets worse with every step."""

    def validation_step(self, batch):
        self.log("worse", self.global_step + self.loss(batch) / 100, batch_size=2)

    def val_dataloader(self):
        return DataLoader(range(2), 2)


@dataclass
class Run:
    """What one fit did. `saves` has each checkpoint's path, and how many batches came before it."""

    batches: list = field(default_factory=list)
    end: dict = field(default_factory=dict)
    warnings: list = field(default_factory=list)
    saves: list = field(default_factory=list)


class Saver(Checkpoint):
    """Notes the batches, and saves from the hooks that ModelCheckpoint uses. With `numbers`, it writes only those."""

    def __init__(self, run, directory, numbers):
        self.run, self.directory, self.numbers = run, directory, numbers

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.run.batches.append((trainer.current_epoch, index, torch.as_tensor(batch).tolist()))
        self.save(trainer)

    def save(self, trainer, *_):
        if self.directory and not trainer.sanity_checking:
            self.run.saves.append((self.directory / f"{len(self.run.saves)}.ckpt", len(self.run.batches)))
            if self.numbers is None or len(self.run.saves) - 1 in self.numbers:
                trainer.save_checkpoint(self.run.saves[-1][0])

    on_validation_end = on_train_epoch_end = save


@contextmanager
def keeping_the_process_as_it_is():
    with mock.patch.dict(os.environ), isolate_rng():
        yield


@dataclass
class Program:
    """Each of `model`, `callbacks` and `data` builds its objects anew, as a new process would."""

    model: object = Model
    callbacks: object = list
    data: object = None
    options: dict = field(default_factory=dict)

    @keeping_the_process_as_it_is()
    def fit(self, root, *, saves=None, numbers=None, resume=None, plugin=True, seed=0):
        L.seed_everything(seed, verbose=False)
        run, model, options = Run(), self.model(), {"epochs": 3, **self.options}
        if isinstance(options.get("strategy"), str):
            options["strategy"] = make_strategy(options["strategy"])
        callbacks = [*self.callbacks(), Saver(run, saves and root / saves, numbers)]
        trainer = make_trainer(root, *callbacks, plugins=[SafeCheckpointIO()] if plugin else [], **options)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            trainer.fit(model, datamodule=self.data and self.data(), ckpt_path=resume)
        run.warnings = [str(warning.message) for warning in heard if "lightning_ckpt" in str(warning.message)]
        # Batch norm's statistics differ between the ranks, and a checkpoint need not keep each rank's.
        weights = {key: value for key, value in model.state_dict().items() if world_size() == 1 or "running" not in key}
        run.end = {
            "weights": whole(weights),
            "rates": [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
            "steps": trainer.global_step,
            "draws": (random.random(), numpy.random.rand(), torch.rand(())),
            "results": getattr(model, "results", lambda: None)(),
        }
        return run


def difference(resumed, straight, batches_before):
    """Returns the first way in which a resumed run is not the rest of the uninterrupted one, or None."""
    try:
        assert_same(resumed.batches, straight.batches[batches_before:], "batches")
        assert_same(resumed.end, straight.end, "end")
    except AssertionError as error:
        return str(error).splitlines()[0]
    return None


def resume_each(root, program, numbers=None, *, plugin=True, seed=1):
    """Resumes from these saves or from all, with another seed, and returns each one's difference and warnings."""
    straight, outcomes = program.fit(root, saves="saves", numbers=numbers, plugin=plugin), {}
    for number in numbers or range(len(straight.saves)):
        path, batches_before = straight.saves[number]
        # It saves once too, since a save that comes before its first batch finds the loaders in a state of their own.
        resumed = program.fit(root, resume=path, saves="again", numbers=[0], plugin=plugin, seed=seed)
        outcomes[number] = difference(resumed, straight, batches_before), resumed.warnings
    return outcomes


def resume_twice(root, program, number, later=0):
    """Resumes from a save, and then from a save of that resumed run. It returns the outcome as `resume_each` does."""
    straight = program.fit(root, saves="first", numbers=[number])
    path, before = straight.saves[number]
    path, more = program.fit(root, resume=path, saves="second", numbers=[later], seed=1).saves[later]
    again = program.fit(root, resume=path, seed=2)
    return {number: (difference(again, straight, before + more), again.warnings)}


def on_ranks(size, root, name, table, numbers=None, **options):
    """Runs `resume_each` on real ranks, for a program that a module's table names, and returns each rank's outcomes."""
    return reuse_ranks(size, _resume_named, root, name, table, numbers, options)


def _resume_named(root, name, table, numbers, options):
    program, _ = pkgutil.resolve_name(table)[name]
    return resume_each(root, replace(program, options=program.options | options), numbers)


def assert_exact(outcomes):
    assert outcomes
    wrong = {number: outcome for number, outcome in outcomes.items() if outcome != (None, [])}
    assert not wrong, wrong


def assert_warned(outcomes, text):
    """Each of these resumes must differ from the uninterrupted run, and say why in one warning."""
    assert outcomes
    for number, (found, heard) in outcomes.items():
        assert (found is not None, len(heard)) == (True, 1), (number, found, heard)
        assert text in heard[0], heard[0]
