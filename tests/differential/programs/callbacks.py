"""Programs with each of Lightning's built-in callbacks."""

from contextlib import suppress
from functools import partial

import torch
from lightning.pytorch import callbacks
from torch.optim.lr_scheduler import StepLR
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import DataLoader

from tests.differential.classifier import Classifier, Samples
from tests.differential.program import FailsAsStock, Program

# The built-in callbacks that no program uses, each with the reason.
EXCUSED = {
    callbacks.Callback: "It is the base class, and does nothing.",
    callbacks.Checkpoint: "It only marks its subclasses, so that Lightning runs them last.",
    callbacks.ProgressBar: "It is the base class of the two progress bars, and cannot be used by itself.",
}


class ThawBackbone(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class WritePredictions(callbacks.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        torch.save(predictions, f"predictions-{trainer.global_rank}.pt")


class AverageEachEpoch(callbacks.WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


class HasLearningRate(Classifier):
    """The learning rate finder writes its suggestion into the attribute `lr`."""

    lr = 0.01

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class FailsItsTest(Classifier):
    def test_step(self, batch):
        raise ZeroDivisionError


def fit_and_predict(trainer, module, ckpt_path):
    trainer.fit(module, ckpt_path=ckpt_path)
    trainer.predict(module, return_predictions=False)


def fit_and_test_the_best(trainer, module, ckpt_path):
    trainer.fit(module, ckpt_path=ckpt_path)
    trainer.test(module, ckpt_path="best", verbose=False)


def fit_and_fail(trainer, module, ckpt_path):
    trainer.fit(module, ckpt_path=ckpt_path)
    with suppress(ZeroDivisionError):
        trainer.test(module)


def shrink_weights(trainer, module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(0.9)


def size_of(batch):
    return len(batch[0])


def larger_loader(module):
    """It still has five batches at the size that the batch size finder ends on."""
    return DataLoader(Samples(40), module.batch_size, shuffle=True)


def weight_averaging():
    return callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.9))


def using(callback, name=None, **fields):
    """Returns a program with one callback, by default under the name of its class."""
    return Program(name or getattr(callback, "func", callback).__name__, callbacks=(callback,), **fields)


_best = partial(callbacks.ModelCheckpoint, "best", monitor="val_loss")
_stops_early = partial(callbacks.EarlyStopping, "val_loss", min_delta=10)  # No epoch improves by as much.
_prunes = partial(callbacks.ModelPruning, parameter_names=["weight"], amount=0.2)
_averages = partial(callbacks.StochasticWeightAveraging, swa_lrs=0.005, swa_epoch_start=2, annealing_epochs=2)

PROGRAMS = [
    using(partial(callbacks.BackboneFinetuning, unfreeze_backbone_at_epoch=1), combines=False),
    using(ThawBackbone, "BaseFinetuning", combines=False),
    using(partial(WritePredictions, "epoch"), "BasePredictionWriter", script=fit_and_predict),
    using(partial(callbacks.BatchSizeFinder, steps_per_trial=1, max_trials=3), loader=larger_loader, combines=False),
    using(partial(callbacks.DeviceStatsMonitor, cpu_stats=True), measurements=("DeviceStatsMonitor",)),
    using(partial(_stops_early, patience=2), trainer_options={"max_epochs": 4}, combines=False),
    using(
        partial(callbacks.EarlyStopping, "loss", min_delta=10, patience=2, check_on_train_epoch_end=True),
        "EarlyStopping on a training metric",
        trainer_options={"max_epochs": 4},
        combines=False,
    ),
    using(
        partial(_stops_early, patience=3),
        "EarlyStopping within an epoch",
        trainer_options={"val_check_interval": 2},
        combines=False,
    ),
    using(partial(callbacks.EMAWeightAveraging, decay=0.9), combines=False),
    using(partial(callbacks.GradientAccumulationScheduler, {0: 1, 1: 3, 2: 2})),
    using(partial(callbacks.LambdaCallback, on_train_epoch_start=shrink_weights)),
    using(partial(callbacks.LearningRateFinder, num_training_steps=15), module=HasLearningRate, combines=False),
    using(partial(callbacks.LearningRateMonitor, log_weight_decay=True), scheduler=partial(StepLR, step_size=1)),
    using(partial(_best, save_top_k=2, save_last=True), "ModelCheckpoint with top-k and last"),
    using(partial(_best, save_last="link"), "ModelCheckpoint with a link to the last"),
    using(partial(_best, save_top_k=-1, save_weights_only=True), "ModelCheckpoint with weights only"),
    using(_best, "ModelCheckpoint, and a test of the best", script=fit_and_test_the_best),
    using(partial(_prunes, "l1_unstructured"), combines=False),
    using(
        partial(_prunes, "random_unstructured", use_lottery_ticket_hypothesis=False),
        "ModelPruning at random, without the lottery ticket",
        combines=False,
    ),
    using(callbacks.ModelSummary),
    using(partial(callbacks.OnExceptionCheckpoint, "."), module=FailsItsTest, script=fit_and_fail, combines=False),
    using(callbacks.RichModelSummary),
    using(callbacks.RichProgressBar, trainer_options={"enable_progress_bar": True}),
    using(
        partial(callbacks.SpikeDetection, rtol=100),
        mid_epoch=FailsAsStock("no attribute 'running'"),
        epoch_end=FailsAsStock("no attribute 'running'"),
        combines=False,
    ),
    using(_averages, scheduler=partial(StepLR, step_size=1, gamma=0.5), combines=False),
    using(
        partial(callbacks.ThroughputMonitor, size_of, window_size=2),
        measurements=("train/", "validate/"),
        combines=False,
    ),
    using(partial(callbacks.Timer, "00:01:00:00"), measurements=("time_elapsed",)),
    using(callbacks.TQDMProgressBar, trainer_options={"enable_progress_bar": True}),
    using(weight_averaging, "WeightAveraging", combines=False),
    using(AverageEachEpoch, "WeightAveraging once an epoch", combines=False),
]
