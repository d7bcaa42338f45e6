"""Programs with each of torch's learning rate schedulers."""

from functools import partial

from torch.optim import lr_scheduler

from tests.differential.classifier import Classifier
from tests.differential.program import Program


class SchedulesByEstimatedSteps(Classifier):
    """Asking for the number of steps makes Lightning set up the loader before it has restored the loops."""

    def configure_optimizers(self):
        optimizer = self.program.optimizer(self.parameters_to_optimize())
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def inverse_square_root(step):
    return (step + 1) ** -0.5


def nine_tenths(step):
    return 0.9


def _warm_up_and_decay(optimizer):
    return [lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.ExponentialLR(optimizer, 0.9)]


def sequential(optimizer):
    return lr_scheduler.SequentialLR(optimizer, _warm_up_and_decay(optimizer), milestones=[5])


def chained(optimizer):
    return lr_scheduler.ChainedScheduler(_warm_up_and_decay(optimizer))


def each_step(kind, **options):
    return Program(kind.__name__, scheduler=partial(kind, **options), scheduler_config={"interval": "step"})


# No epoch improves by this threshold, so each lowers the rate, and a step that is lost or repeated shows.
plateau = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.99)
_halving = partial(lr_scheduler.StepLR, step_size=1, gamma=0.5)

PROGRAMS = [
    Program("ChainedScheduler", scheduler=chained, scheduler_config={"interval": "step"}),
    each_step(lr_scheduler.ConstantLR, total_iters=7),
    each_step(lr_scheduler.CosineAnnealingLR, T_max=15),
    each_step(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3, T_mult=2),
    each_step(lr_scheduler.CyclicLR, base_lr=0.001, max_lr=0.01, step_size_up=3, cycle_momentum=False),
    each_step(lr_scheduler.ExponentialLR, gamma=0.9),
    each_step(lr_scheduler.LambdaLR, lr_lambda=inverse_square_root),
    each_step(lr_scheduler.LinearLR, total_iters=7),
    each_step(lr_scheduler.MultiplicativeLR, lr_lambda=nine_tenths),
    each_step(lr_scheduler.MultiStepLR, milestones=[3, 8]),
    each_step(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=20, cycle_momentum=False),
    Program("OneCycleLR over estimated_stepping_batches", module=SchedulesByEstimatedSteps, combines=False),
    each_step(lr_scheduler.PolynomialLR, total_iters=20),
    Program("ReduceLROnPlateau", scheduler=plateau, scheduler_config={"monitor": "val_loss"}),
    Program("SequentialLR", scheduler=sequential, scheduler_config={"interval": "step"}),
    Program("StepLR, each epoch", scheduler=_halving),
    Program("StepLR, every third step", scheduler=_halving, scheduler_config={"interval": "step", "frequency": 3}),
]
