"""The plain program that all others depart from: a classifier that trains for three epochs of five batches."""

import random

import lightning as L
import numpy
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader, Dataset

EPOCHS, BATCHES, BATCH_SIZE = 3, 5, 4
FEATURES, CLASSES = 6, 3
WIDTH = 128  # A square layer of this width is just large enough for the late copy of its optimizer state.


class Samples(Dataset):
    """Labelled points. If they are `augmented`, each gets noise from Python's, NumPy's and torch's random streams."""

    def __init__(self, count, augmented=True, seed=0):
        self.points = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
        self.labels = self.points[:, :CLASSES].argmax(dim=1)
        self.augmented = augmented

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = random.random() + numpy.random.rand() + torch.rand(FEATURES) if self.augmented else 0
        return self.points[index] + noise / 10, self.labels[index]


def training_samples(module, **options):
    """Returns as many samples as give each rank five batches."""
    return Samples(BATCHES * BATCH_SIZE * module.data_parallel()["num_replicas"], **options)


def shuffled_loader(module):
    return DataLoader(training_samples(module), module.batch_size, shuffle=True)


class Classifier(L.LightningModule):
    """Its dropout draws random numbers, and its batch norm has buffers that differ between the ranks."""

    def __init__(self, program):
        super().__init__()
        self.program, self.batch_size = program, BATCH_SIZE
        self.backbone = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Dropout(0.2), nn.Linear(WIDTH, CLASSES))

    def data_parallel(self):
        return getattr(self.trainer.strategy, "distributed_sampler_kwargs", {"num_replicas": 1, "rank": 0})

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.head, FSDPModule):
            for part in (self.backbone, self.head):
                fully_shard(part, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def on_fit_start(self):
        # Ranks with streams of their own show whether each gets its own back.
        torch.manual_seed(torch.initial_seed() + self.data_parallel()["rank"])

    def forward(self, points):
        return self.head(self.backbone(points))

    def loss(self, batch):
        points, labels = batch
        return nn.functional.cross_entropy(self(points), labels)

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch):
        return self(batch[0])

    def parameters_to_optimize(self):
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def configure_optimizers(self):
        optimizer = self.program.optimizer(self.parameters_to_optimize())
        if self.program.scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": self.program.scheduler(optimizer), **self.program.scheduler_config}]

    def train_dataloader(self):
        return self.program.loader(self)

    def val_dataloader(self):
        return DataLoader(Samples(8 * self.data_parallel()["num_replicas"], augmented=False, seed=1), batch_size=8)

    def test_dataloader(self):
        return self.val_dataloader()

    def predict_dataloader(self):
        return self.val_dataloader()
