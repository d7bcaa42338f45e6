"""Programs whose metrics gather state over an epoch, with torchmetrics and without."""

import torchmetrics
from torch import nn
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

from tests.differential.classifier import CLASSES, Classifier
from tests.differential.program import Program
from tests.differential.programs.schedulers import plateau


class LogsTheEpochsMean(Classifier):
    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("mean_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss


class ValidatesWithMetrics(Classifier):
    """The accuracy keeps sums, and the area under the curve keeps lists."""

    def __init__(self, program):
        super().__init__(program)
        self.metrics = torchmetrics.MetricCollection([MulticlassAccuracy(CLASSES), MulticlassAUROC(CLASSES)])

    def validation_step(self, batch):
        super().validation_step(batch)
        self.metrics.update(self(batch[0]), batch[1])
        self.log_dict(self.metrics)


class TrainsWithAMetric(Classifier):
    def __init__(self, program):
        super().__init__(program)
        self.accuracy = MulticlassAccuracy(CLASSES)

    def training_step(self, batch):
        points, labels = batch
        self.accuracy(logits := self(points), labels)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        return nn.functional.cross_entropy(logits, labels)


class KeepsAPersistentMetric(Classifier):
    """The metric is never reset, and its state is part of the module's."""

    def __init__(self, program):
        super().__init__(program)
        self.mean_loss = torchmetrics.MeanMetric()
        self.mean_loss.persistent(True)

    def training_step(self, batch):
        self.mean_loss.update(loss := super().training_step(batch))
        self.log("mean_loss", self.mean_loss.compute())
        return loss


PROGRAMS = [
    Program("A training loss that is averaged over the epoch", module=LogsTheEpochsMean),
    Program(
        "ReduceLROnPlateau on that average",
        module=LogsTheEpochsMean,
        scheduler=plateau,
        scheduler_config={"monitor": "mean_loss"},
        combines=False,
    ),
    Program("torchmetrics in validation", module=ValidatesWithMetrics),
    Program("torchmetrics in training", module=TrainsWithAMetric),
    Program("torchmetrics in training, under DDP", module=TrainsWithAMetric, strategy="ddp", combines=False),
    Program("torchmetrics with persistent state", module=KeepsAPersistentMetric, combines=False),
    Program(
        "torchmetrics with persistent state, under DDP", module=KeepsAPersistentMetric, strategy="ddp", combines=False
    ),
]
