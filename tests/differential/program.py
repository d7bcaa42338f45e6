"""What describes one program of the matrix, and what its resumes are known to do."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from tests.differential.classifier import Classifier, shuffled_loader


@dataclass(frozen=True)
class Exact:
    """Every resume is equal to the uninterrupted run, and none warns."""

    def __str__(self):
        return "Exact"


@dataclass(frozen=True)
class Warns:
    """Some resume gives a warning with this phrase in it. Any that gives none is equal to the uninterrupted run."""

    phrase: str

    def __str__(self):
        return f'Warns: "{self.phrase}"'


@dataclass(frozen=True)
class FailsAsStock:
    """Some resume raises an error with this phrase in it, and so does stock Lightning from its own checkpoint."""

    phrase: str

    def __str__(self):
        return f'Raises, as it does without the plugin: "{self.phrase}"'


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def fit(trainer, module, ckpt_path):
    trainer.fit(module, ckpt_path=ckpt_path)


@dataclass(frozen=True)
class Program:
    """A training script, given by where it departs from the plain one. It is pickled to the ranks, so it has no lambda.

    Attributes:
        name: Its row in the manual, and the ID of its test.
        module: Builds the LightningModule from this program.
        optimizer: Builds the optimizer from the parameters.
        scheduler: Builds the learning rate scheduler from the optimizer.
        scheduler_config: Lightning's options for that scheduler, such as its interval.
        loader: Builds the training loader from the module.
        callbacks: Each builds one callback. Their relative paths lead into the run's directory.
        plugins: Each builds one of the Trainer's other plugins.
        trainer_options: Further arguments of the Trainer.
        strategy: A name that `make_strategy` knows, or what builds a strategy. All but "auto" run on two ranks.
        io_options: The arguments of SafeCheckpointIO.
        script: What is done with the Trainer.
        seed_after_restart: The seed of a resumed run. The first run's is 0.
        save_intervals: For each of these numbers of steps, a ModelCheckpoint saves mid-epoch. The default saves once
            within each epoch, and once on the second epoch's last batch, before its validation.
        measurements: Prefixes of the metrics and callback states that measure the process, such as its speed. No two
            runs agree on their values, with or without the plugin.
        mid_epoch: What a resume from the middle of an epoch does.
        epoch_end: What a resume from the end of an epoch does.
        needs: An optional library without which its test skips.
        combines: Whether the seeded combinations may draw it. It is False where Lightning or torch would refuse some.
    """

    name: str
    module: Callable = Classifier
    optimizer: Callable = adamw
    scheduler: Callable | None = None
    scheduler_config: dict = field(default_factory=dict)
    loader: Callable = shuffled_loader
    callbacks: tuple[Callable, ...] = ()
    plugins: tuple[Callable, ...] = ()
    trainer_options: dict = field(default_factory=dict)
    strategy: str | Callable = "auto"
    io_options: dict = field(default_factory=dict)
    script: Callable = fit
    seed_after_restart: int = 0
    save_intervals: tuple[int, ...] = (4, 10)
    measurements: tuple[str, ...] = ()
    mid_epoch: Exact | Warns | FailsAsStock = Exact()
    epoch_end: Exact | Warns | FailsAsStock = Exact()
    needs: str | None = None
    combines: bool = True

    @property
    def ranks(self):
        return 1 if self.strategy == "auto" else 2

    def __repr__(self):
        return self.name
