"""Programs with the common data loaders and samplers."""

import os
from functools import partial
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.differential.classifier import BATCH_SIZE, BATCHES, Classifier, Samples, training_samples
from tests.differential.program import Program, Warns


class Stream(data.IterableDataset):
    """Yields one rank's samples in order. It has no length."""

    def __init__(self, module):
        self.samples = Samples(BATCHES * BATCH_SIZE, seed=module.global_rank)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


class SizedStream(Stream):
    def __len__(self):
        return len(self.samples)


class StatefulStream(Stream):
    """It keeps its place in the way that torchdata's loader asks for."""

    start = position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < len(self.samples):
            self.position += 1
            yield self.samples[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class HomemadeLoader:
    """It is no DataLoader, and has no state."""

    def __init__(self, module):
        self.samples = Samples(BATCHES * BATCH_SIZE, seed=module.global_rank)

    def __len__(self):
        return BATCHES

    def __iter__(self):
        return (self.samples[indices] for indices in torch.randperm(len(self.samples)).split(BATCH_SIZE))


class ShuffledByEpoch(data.Sampler):
    """Lightning calls its `set_epoch`."""

    def __init__(self, samples):
        self.count, self.epoch = len(samples), 0

    def __len__(self):
        return self.count

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(self.count, generator=torch.Generator().manual_seed(self.epoch)).tolist())


class StartsAtOffset(data.Sampler):
    """Its first pass leaves out the samples that an earlier run has used."""

    def __init__(self, count, offset):
        self.count, self.offset = count, offset

    def __len__(self):
        return self.count

    def __iter__(self):
        offset, self.offset = self.offset, 0
        yield from range(offset, self.count)


class ResumesItself(L.LightningDataModule):
    """Keeps its own place in the data, as programs do that were written for stock Lightning."""

    offset = 0

    def state_dict(self):
        return {"offset": self.trainer.global_step % BATCHES * BATCH_SIZE}

    def load_state_dict(self, state):
        self.offset = state["offset"]

    def train_dataloader(self):
        samples = Samples(BATCHES * BATCH_SIZE)
        return data.DataLoader(samples, BATCH_SIZE, sampler=StartsAtOffset(len(samples), self.offset))


class SplitsAtRandom(L.LightningDataModule):
    """Its split draws from the global stream, which is seeded alike in every run."""

    def setup(self, stage):
        self.training, self.validation = data.random_split(Samples(28), [20, 8])

    def train_dataloader(self):
        return data.DataLoader(self.training, BATCH_SIZE, shuffle=True)

    def val_dataloader(self):
        return data.DataLoader(self.validation, 8)


def fit_with(datamodule, trainer, module, ckpt_path):
    trainer.fit(module, datamodule=datamodule(), ckpt_path=ckpt_path)


class TrainsOnSeveralLoaders(Classifier):
    def training_step(self, batch):
        loss = sum(self.loss(part) for part in batch.values() if part is not None)
        self.log("loss", loss, batch_size=BATCH_SIZE)
        return loss


class TakesTheIterator(Classifier):
    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        self.log("loss", loss := self.loss(batch), batch_size=BATCH_SIZE)
        return loss


def loader(module, kind=data.DataLoader, augmented=True, **options):
    return kind(training_samples(module, augmented=augmented), BATCH_SIZE, **options)


def sampled(module, sampler, kind=data.DataLoader):
    samples = training_samples(module)
    return kind(samples, BATCH_SIZE, sampler=sampler(samples))


def streamed(module, stream, kind=data.DataLoader):
    return kind(stream(module), BATCH_SIZE)


def with_own_generator(module):
    return loader(module, shuffle=True, generator=torch.Generator().manual_seed(1))


def with_a_short_last_batch(module):
    return data.DataLoader(Samples(18 * module.trainer.world_size), BATCH_SIZE, shuffle=True)


def with_a_batch_sampler(module):
    samples = training_samples(module)
    return data.DataLoader(samples, batch_sampler=data.BatchSampler(data.RandomSampler(samples), BATCH_SIZE, True))


def set_up_from_the_epoch(module):
    return data.DataLoader(training_samples(module, seed=module.current_epoch), BATCH_SIZE, shuffle=True)


def combined(module, mode):
    shorter = data.DataLoader(Samples(3 * BATCH_SIZE, seed=2), BATCH_SIZE, shuffle=True)
    return CombinedLoader({"longer": loader(module, shuffle=True), "shorter": shorter}, mode)


def litdata_loader(module, **options):
    """Its chunks lie beside the run's directory, where the later runs find them."""
    chunks = Path("../chunks").resolve()
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", LITDATA_CACHE_DIR=str(chunks.with_name("cache")))
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import Cache

    if not chunks.exists():
        cache, samples = Cache(str(chunks), chunk_size=BATCH_SIZE), training_samples(module, augmented=False)
        for index in range(len(samples)):
            point, label = samples[index]
            cache[index] = (point, int(label))
        cache.done()
        cache.merge()
    return StreamingDataLoader(StreamingDataset(str(chunks), shuffle=True), batch_size=BATCH_SIZE, **options)


def weighted_sampler(samples):
    return data.WeightedRandomSampler(samples.labels + 1, len(samples))


def subset_sampler(samples):
    return data.SubsetRandomSampler(range(len(samples)))


def _combining(mode):
    name = f"CombinedLoader in mode {mode}"
    return Program(name, module=TrainsOnSeveralLoaders, loader=partial(combined, mode=mode), combines=False)


_workers = partial(loader, shuffle=True, num_workers=2, multiprocessing_context="fork")
_WORKERS_DIFFER = Warns("workers draw at random")
_PERSISTENT_WORKERS_DIFFER = Warns("persistent workers draw at random")
_STARTS_OVER = Warns("starts over")

PROGRAMS = [
    Program("A loader in order", loader=loader),
    Program("A loader with its own generator", loader=with_own_generator),
    Program("A short last batch", loader=with_a_short_last_batch),
    Program("A loader that is no DataLoader", loader=HomemadeLoader, mid_epoch=_STARTS_OVER),
    Program("Workers", loader=partial(_workers, augmented=False), mid_epoch=_WORKERS_DIFFER),
    Program("Workers that augment", loader=_workers, mid_epoch=_WORKERS_DIFFER),
    Program(
        "Persistent workers",
        loader=partial(_workers, augmented=False, persistent_workers=True),
        mid_epoch=_WORKERS_DIFFER,
        epoch_end=_PERSISTENT_WORKERS_DIFFER,
    ),
    Program(
        "Persistent workers that augment",
        loader=partial(_workers, persistent_workers=True),
        mid_epoch=_WORKERS_DIFFER,
        epoch_end=_PERSISTENT_WORKERS_DIFFER,
    ),
    Program(
        "RandomSampler with replacement",
        loader=partial(sampled, sampler=partial(data.RandomSampler, replacement=True)),
    ),
    Program("WeightedRandomSampler", loader=partial(sampled, sampler=weighted_sampler)),
    Program("SubsetRandomSampler", loader=partial(sampled, sampler=subset_sampler)),
    Program("BatchSampler", loader=with_a_batch_sampler),
    Program(
        "DistributedSampler", loader=partial(sampled, sampler=data.DistributedSampler), strategy="ddp", combines=False
    ),
    Program("A sampler with set_epoch", loader=partial(sampled, sampler=ShuffledByEpoch)),
    Program("A sampler that resumes itself", script=partial(fit_with, ResumesItself), combines=False),
    Program("A data module with a random split", script=partial(fit_with, SplitsAtRandom), combines=False),
    Program(
        "A loader that is set up from the epoch",
        loader=set_up_from_the_epoch,
        trainer_options={"reload_dataloaders_every_n_epochs": 1},
    ),
    Program(
        "A loader that is set up from every second epoch",
        loader=set_up_from_the_epoch,
        trainer_options={"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4},
        combines=False,
    ),
    Program("Another seed after the restart", seed_after_restart=1, combines=False),
    Program("Another seed after the restart, under DDP", seed_after_restart=1, strategy="ddp", combines=False),
    Program("IterableDataset", loader=partial(streamed, stream=Stream), mid_epoch=_STARTS_OVER),
    Program("IterableDataset with a length", loader=partial(streamed, stream=SizedStream), mid_epoch=_STARTS_OVER),
    _combining("min_size"),
    _combining("max_size"),
    _combining("max_size_cycle"),
    Program("StatefulDataLoader", loader=partial(loader, kind=StatefulDataLoader, shuffle=True)),
    Program(
        "StatefulDataLoader with workers",
        loader=partial(_workers, kind=StatefulDataLoader, augmented=False),
        mid_epoch=_WORKERS_DIFFER,
    ),
    Program(
        "StatefulDataLoader with workers that augment",
        loader=partial(_workers, kind=StatefulDataLoader),
        mid_epoch=_WORKERS_DIFFER,
    ),
    Program(
        "StatefulDataLoader over a stream with state",
        loader=partial(streamed, stream=StatefulStream, kind=StatefulDataLoader),
    ),
    Program(
        "StatefulDistributedSampler",
        loader=partial(sampled, sampler=StatefulDistributedSampler, kind=StatefulDataLoader),
        strategy="ddp",
        combines=False,
    ),
    Program("litdata's StreamingDataLoader", loader=litdata_loader, needs="litdata", combines=False),
    Program(
        "litdata's StreamingDataLoader with workers",
        loader=partial(litdata_loader, num_workers=2, multiprocessing_context="fork"),
        mid_epoch=_WORKERS_DIFFER,
        needs="litdata",
        combines=False,
    ),
    Program(
        "A training_step that takes dataloader_iter",
        module=TakesTheIterator,
        mid_epoch=Warns("takes dataloader_iter"),
        epoch_end=Warns("takes dataloader_iter"),
    ),
]
