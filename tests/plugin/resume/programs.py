"""Programs that must resume exactly and without a warning, each with the number of a save that shows its point.

Without validation, an epoch of four batches makes five saves. So save 6 is in the middle of the second epoch, 8 is
after its last batch, and 9 is at its end.
"""

import enum
import os
import random
from functools import partial

import lightning as L
import numpy
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, random_split
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.plugin.resume.support import Model, Program, Validated

SAMPLES = 8


# The user's own resume logic


class StartsAt(Sampler):
    """Shuffles by the epoch, and leaves out the first `start` samples of its first pass."""

    def __init__(self, start):
        self.start, self.epoch = start % SAMPLES, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        start, self.start = self.start, 0
        yield from random.Random(self.epoch).sample(range(SAMPLES), SAMPLES)[start:]


class CountsTheRest(StartsAt):
    def __len__(self):
        return SAMPLES - self.start


class CountsSteps(L.LightningDataModule):
    """Saves how many samples the optimizer steps have used."""

    used, sampler = 0, StartsAt

    def state_dict(self):
        return {"used": 2 * self.trainer.global_step * self.trainer.accumulate_grad_batches}

    def load_state_dict(self, state):
        self.used = state["used"]

    def train_dataloader(self):
        return DataLoader(range(SAMPLES), 2, sampler=self.sampler(self.used))


class CountsBatches(CountsSteps):
    def state_dict(self):
        return {"used": 2 * (self.trainer.fit_loop.total_batch_idx + 1)}


class Shortens(CountsSteps):
    sampler = CountsTheRest


class Consumes(Sampler):
    """A batch sampler in the manner of Megatron's, which counts all samples of the run as it hands them out."""

    def __init__(self):
        self.consumed = 0

    def __len__(self):
        return SAMPLES // 2

    def __iter__(self):
        epoch, start = divmod(self.consumed, SAMPLES)
        order = random.Random(epoch).sample(range(SAMPLES), SAMPLES)
        for first in range(start, SAMPLES, 2):
            self.consumed += 2
            yield order[first : first + 2]


class SavesItsSampler(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.batches = Consumes()

    def state_dict(self):
        return {"consumed": self.batches.consumed}

    def load_state_dict(self, state):
        self.batches.consumed = state["consumed"]

    def train_dataloader(self):
        return DataLoader(range(SAMPLES), batch_sampler=self.batches)


class SlicesItsDataset(CountsSteps):
    def train_dataloader(self):
        return DataLoader(range(self.used % SAMPLES, SAMPLES), 2)


class SlicesItsList(CountsSteps):
    def train_dataloader(self):
        return list(range(SAMPLES // 2))[self.used % SAMPLES // 2 :]


# Data that is set up from the epoch or from the seed


class Loads(Model):
    """Takes its loader from a function of the module."""

    def train_dataloader(self):
        return self.make_loader()


def loading(make_loader, **options):
    return Program(type("Loading", (Loads,), {"make_loader": make_loader}), options=options)


def from_the_epoch(module):
    return DataLoader(range(module.current_epoch, SAMPLES + module.current_epoch), 2, shuffle=True)


def from_the_global_seed(module):
    return DataLoader(range(SAMPLES), 2, sampler=DistributedSampler(range(SAMPLES), 1, 0, seed=torch.initial_seed()))


def from_the_environment(module):
    first = int(os.environ["PL_GLOBAL_SEED"])
    return DataLoader(range(first, first + SAMPLES), 2)


def from_a_random_split(module):
    return DataLoader(random_split(range(2 * SAMPLES), [SAMPLES, SAMPLES])[0], 2)


class CountsItsEpochs(Sampler):
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(SAMPLES), SAMPLES))


class OwnsAGenerator(Sampler):
    def __init__(self):
        self.rng = numpy.random.default_rng()

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        yield from self.rng.permutation(SAMPLES).tolist()


class Augmented(Dataset):
    def __init__(self):
        self.rng = random.Random()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index + self.rng.random()


class Curriculum(Dataset):
    def __init__(self):
        self.shift = 0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index + self.shift


class SetsUpEachEpoch(Model):
    def train_dataloader(self):
        return DataLoader(Curriculum(), 2)

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.shift = 10 * self.current_epoch
        self.body[1].p = 0.1 * (self.current_epoch + 1)
        self.body.train(self.current_epoch != 2)


class Counted:
    """A loader with a state, whose iterator is a generator around a `DataLoader`."""

    def __init__(self):
        self.next = 0

    def __len__(self):
        return SAMPLES // 2

    def __iter__(self):
        for batch in list(DataLoader(range(SAMPLES), 2))[self.next % len(self) :]:
            self.next += 1
            yield batch

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class AppliesItsStateLate(Counted):
    """Begins each epoch anew, except that the first iterator after a load goes on from that state."""

    start = 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        while self.next < len(self):
            self.next += 1
            yield torch.tensor([self.next, -self.next])

    def load_state_dict(self, state):
        self.start = state["next"]


class OnTorchdata(Validated):
    def train_dataloader(self):
        return StatefulDataLoader(range(SAMPLES), 2, shuffle=True)


def with_a_stateful_sampler(module):
    return StatefulDataLoader(range(SAMPLES), 2, sampler=StatefulDistributedSampler(range(SAMPLES), 1, 0))


class StreamOfEpochs(IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(range(self.passes, self.passes + SAMPLES))


class InSlots:
    __slots__ = ("passes",)
    __init__, __len__, __iter__ = CountsItsEpochs.__init__, CountsItsEpochs.__len__, CountsItsEpochs.__iter__


class Cached(Curriculum):
    def __init__(self):
        self.cache = [None] * SAMPLES

    def __getitem__(self, index):
        self.cache[index] = index
        return index


class Noise(L.Callback):
    def __init__(self):
        self.rng = random.Random()

    def on_train_batch_start(self, trainer, module, *_):
        module.head.bias.data += self.rng.random()


class HidesItsGenerators(Model):
    def __init__(self):
        super().__init__()
        self.helper, self.by_name, self.listed = Noise(), {"mix": random.Random()}, [numpy.random.default_rng()]

    def training_step(self, batch):
        return self.loss(batch) * self.helper.rng.random() * self.by_name["mix"].random() * self.listed[0].random()


class AnnealsInPlace(Model):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"scale": 1.0})
        self.weights = {"loss": 1.0}
        self.register_buffer("temperature", torch.ones(()), persistent=False)

    def on_train_epoch_start(self):
        self.hparams.scale, self.weights["loss"] = 1 + self.current_epoch, numpy.cos(self.current_epoch / 3)

    def on_train_epoch_end(self):
        self.temperature.mul_(0.5)

    def training_step(self, batch):
        return self.loss(batch) * self.hparams.scale * self.weights["loss"] * self.temperature


class ResetsItsSums(Model):
    def __init__(self):
        super().__init__()
        self.count, self.sums, self.history = 0, {"samples": 0}, {}

    def on_train_epoch_start(self):
        self.count = self.sums["samples"] = 0

    def training_step(self, batch):
        self.count, self.sums["samples"] = self.count + 1, self.sums["samples"] + len(batch)
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.history["last"] = self.current_epoch
        if self.current_epoch:  # In the first epoch, no hook has changed them yet.
            self.head.bias.data += self.count + self.sums["samples"]


class LeavesItsCriticFrozen(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.1), torch.optim.SGD(self.body.parameters(), 0.1)

    def training_step(self, batch):
        for optimizer, trains_the_critic in zip(self.optimizers(), (True, False), strict=True):
            self.head.requires_grad_(trains_the_critic)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()


def with_a_partial_collate(module):
    return DataLoader(
        range(SAMPLES), 2, collate_fn=partial(lambda rng, rows: [*rows[1:], rng.random()], random.Random())
    )


class WrapsItsMetrics(Model):
    def __init__(self):
        super().__init__()
        self.recent = torchmetrics.wrappers.Running(torchmetrics.SumMetric(), 3)
        self.extremes = torchmetrics.wrappers.MinMaxMetric(torchmetrics.SumMetric())

    def training_step(self, batch):
        self.recent.update(torch.rand(()))
        self.extremes.update(torch.rand(()))
        return self.loss(batch) * self.recent.compute() * self.extremes.compute()["min"]


# Callbacks


class SavesAtTheEpochsEnd(Validated):
    """EarlyStopping's turn comes after this hook's."""

    def on_train_epoch_end(self):
        self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/epoch {self.current_epoch}.ckpt")


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


class Normed(Model):
    def __init__(self):
        super().__init__()
        self.body.insert(1, torch.nn.BatchNorm1d(6))


class WithBackbone(Normed):
    @property
    def backbone(self):
        return self.body


class Scheduled(Normed):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class SumsItsEpochs(Model):
    """Acts on sums over the epoch, both Lightning's and those of torchmetrics."""

    def __init__(self):
        super().__init__()
        self.largest = torchmetrics.MaxMetric()
        self.total = torchmetrics.SumMetric()
        self.register_buffer("history", torch.zeros(3, 3))

    def training_step(self, batch):
        loss = self.loss(batch)
        self.largest.update(loss.detach())
        self.total.update(loss.detach())
        self.log("mean", loss + self.current_epoch, on_step=False, on_epoch=True, batch_size=2, sync_dist=True)
        self.log("total", self.total, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.history[self.current_epoch] = torch.stack([metrics["mean"], metrics["total"], self.largest.compute()])
        self.largest.reset()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "mean"}]


class Name(enum.StrEnum):
    STEPS = "steps"


class ValidatesWithAMetric(Validated):
    def __init__(self):
        super().__init__()
        self.steps = torchmetrics.SumMetric()
        self.steps.persistent(True)

    def training_step(self, batch):
        self.log(Name.STEPS, 1.0, on_epoch=True, batch_size=2)
        return self.loss(batch) * (1 + self.trainer.callback_metrics.get("validated steps", 0))

    def validation_step(self, batch):
        self.steps.update(self.global_step)
        self.log("validated steps", self.steps)


class ActsAfterValidation(Validated):
    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.head.bias.data += 1


class Tunable(Model):
    batch_size, lr = 1, 0.05

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)

    def train_dataloader(self):
        return DataLoader(range(2 * SAMPLES), self.batch_size, shuffle=True)


def swa():
    return [callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=3)]


def pruning(**options):
    return lambda: [callbacks.ModelPruning("l1_unstructured", amount=0.2, **options)]


def stops(monitor, **options):
    return lambda: [callbacks.EarlyStopping(monitor, patience=1, **options)]


# Gradient accumulation


class CountsItsBatches(Normed):
    """Keeps counts of its batches in all the usual places."""

    def __init__(self):
        super().__init__()
        self.count, self.sizes = 0, []
        self.samples = torchmetrics.SumMetric()
        self.samples.persistent(True)
        self.register_buffer("backward_passes", torch.zeros(()))

    def training_step(self, batch):
        self.count += 1
        self.sizes.append(len(batch))
        self.samples.update(len(batch))
        return self.loss(batch)

    def on_after_backward(self):
        self.backward_passes = self.backward_passes + 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["counts"] = self.results()

    def on_load_checkpoint(self, checkpoint):
        self.count, self.sizes = checkpoint["counts"]

    def results(self):
        return self.count, list(self.sizes)


class WarmsUp(CountsItsBatches):
    """Its gradients depend on its count, so that running a batch again gives others."""

    def training_step(self, batch):
        return super().training_step(batch) * self.count


class ValidatesBetweenSteps(Normed):
    """Its result is its last validation loss, which depends on each rank's own batch norm statistics."""

    def validation_step(self, batch):
        self.last_loss = self.loss(batch).item()

    def val_dataloader(self):
        return DataLoader(range(4), 2)

    def results(self):
        return self.last_loss


class AccumulatesByHand(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        if self.trainer.fit_loop.total_batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class WithPCG64(Model):
    def on_train_start(self):
        if not self.trainer.ckpt_path:
            numpy.random.set_bit_generator(numpy.random.PCG64(0))

    def training_step(self, batch):
        return self.loss(batch) * numpy.random.rand()

    def results(self):
        kind = type(numpy.random.get_bit_generator()).__name__
        numpy.random.set_bit_generator(numpy.random.MT19937(0))  # Other tests use this process.
        return kind


ONE_EPOCH, IN_PAIRS = {"epochs": 1}, {"accumulate_grad_batches": 2}
RELOADS = {"reload_dataloaders_every_n_epochs": 2, "epochs": 4}
EXACT = {
    "a sampler with an offset": (Program(data=CountsSteps), 6),
    "a sampler as long as the rest": (Program(data=Shortens), 6),
    "a batch sampler that counts": (Program(data=SavesItsSampler), 6),
    "an offset at the last step": (Program(data=CountsSteps, options=IN_PAIRS), 7),
    "an offset between steps": (Program(data=CountsBatches, options=IN_PAIRS), 7),
    "a sliced dataset": (Program(data=SlicesItsDataset, options=ONE_EPOCH), 1),
    "a sliced list": (Program(data=SlicesItsList, options=ONE_EPOCH), 1),
    "reloaded from the epoch": (loading(from_the_epoch, **RELOADS), 6),
    "a sampler from the seed": (loading(from_the_global_seed), 6),
    "reloaded from the seed": (loading(from_the_environment, **RELOADS), 6),
    "a random split": (loading(from_a_random_split), 6),
    "a sampler that counts epochs": (loading(lambda _: DataLoader(range(SAMPLES), 2, sampler=CountsItsEpochs())), 9),
    "a sampler's generator": (loading(lambda _: DataLoader(range(SAMPLES), 2, sampler=OwnsAGenerator())), 6),
    "a dataset's generator": (loading(lambda _: DataLoader(Augmented(), 2)), 6),
    "a state that is applied late": (loading(lambda _: AppliesItsStateLate()), 9),
    "StatefulDataLoader": (Program(OnTorchdata), 9),
    "StatefulDistributedSampler": (loading(with_a_stateful_sampler), 9),
    "StatefulDistributedSampler with a limit": (loading(with_a_stateful_sampler, limit_train_batches=3), 7),
    "set up by a hook": (Program(SetsUpEachEpoch), 11),
    "a sampler with slots": (loading(lambda _: DataLoader(range(SAMPLES), 2, sampler=InSlots())), 9),
    "a dataset with a cache": (loading(lambda _: DataLoader(Cached(), 2)), 6),
    "generators in helpers and callbacks": (Program(HidesItsGenerators, lambda: [Noise(), Noise()]), 6),
    "annealed in place": (Program(AnnealsInPlace), 6),
    "sums that a hook resets": (Program(ResetsItsSums), 8),
    "a critic that is left frozen": (Program(LeavesItsCriticFrozen), 6),
    "a generator in a partial": (loading(with_a_partial_collate), 6),
    "wrapped metrics": (Program(WrapsItsMetrics), 6),
    "BaseFinetuning": (Program(Normed, lambda: [Thaw()]), 9),
    "BackboneFinetuning": (Program(WithBackbone, lambda: [callbacks.BackboneFinetuning(1)]), 6),
    "EarlyStopping at an epoch's end": (Program(Validated, stops("worse")), 11),
    "EarlyStopping within an epoch": (Program(Validated, stops("worse"), options={"val_check_interval": 3}), 9),
    "sums over the epoch": (Program(SumsItsEpochs, stops("mean")), 6),
    "a metric of the validation": (Program(ValidatesWithAMetric), 4),
    "a hook after the saving one": (Program(ActsAfterValidation), 4),
    "a plateau at the last epoch's end": (Program(SumsItsEpochs), 14),
    "BatchSizeFinder": (Program(Tunable, lambda: [callbacks.BatchSizeFinder(steps_per_trial=1, max_trials=2)]), 6),
    "LearningRateFinder": (Program(Tunable, lambda: [callbacks.LearningRateFinder(num_training_steps=2)]), 6),
    "SWA": (Program(Model, swa), 6),
    "SWA with batch norm": (Program(Scheduled, swa), 16),
    "ModelPruning": (Program(Model, pruning()), 8),
    "ModelPruning with masks": (
        Program(Model, pruning(make_pruning_permanent=False, use_lottery_ticket_hypothesis=False)),
        6,
    ),
    "ModelPruning by layer": (Program(Model, pruning(use_global_unstructured=False)), 2),
    "counted batches": (Program(WarmsUp, options={"accumulate_grad_batches": 3}), 6),
    "accumulation by hand": (Program(AccumulatesByHand), 4),
    "double precision": (Program(options={"precision": "64-true"}), 6),
    "NumPy's PCG64": (Program(WithPCG64), 6),
}
BETWEEN_STEPS = {
    "validation": (
        Program(ValidatesBetweenSteps, options={"accumulate_grad_batches": 4, "val_check_interval": 3, "epochs": 1}),
        1,
    )
}
if hasattr(callbacks, "WeightAveraging"):  # It came with Lightning 2.6.
    EXACT["WeightAveraging"] = (Program(Validated, lambda: [callbacks.EMAWeightAveraging(decay=0.5)]), 15)
