"""Programs with the Trainer's options for accumulation, validation, length and precision."""

from functools import partial

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from tests.differential.classifier import Classifier
from tests.differential.program import Program


class CountsItsSamples(Classifier):
    """Its step has a side effect, which a batch that is run again after a resume must not have twice."""

    samples_seen = 0

    def training_step(self, batch):
        self.samples_seen += len(batch[0])
        self.log("samples_seen", float(self.samples_seen))
        return super().training_step(batch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["samples_seen"] = self.samples_seen

    def on_load_checkpoint(self, checkpoint):
        self.samples_seen = checkpoint["samples_seen"]


class SkipsSomeBatches(Classifier):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else super().training_step(batch)


def mixed_precision_with_a_scaler():
    """Lightning makes a scaler by itself only for CUDA. This one's scale grows several times in a run."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3))


def setting(name, combines=True, **trainer_options):
    return Program(name, trainer_options=trainer_options, combines=combines)


# Validation comes one batch after an optimizer step, so this save falls where gradients have been accumulated.
_SAVES_BETWEEN_STEPS = {
    "trainer_options": {"accumulate_grad_batches": 3, "val_check_interval": 4},
    "callbacks": (partial(ModelCheckpoint, "mid_epoch", "validated-{epoch}", "val_loss", save_top_k=-1),),
    "combines": False,
}

LOOPS = [
    Program("The plain program"),
    setting("Gradient accumulation", accumulate_grad_batches=2),
    Program("Gradient accumulation, saved between two steps", **_SAVES_BETWEEN_STEPS),
    Program("Gradient accumulation with a step that counts", module=CountsItsSamples, **_SAVES_BETWEEN_STEPS),
    Program(
        "Gradient accumulation over two validations",
        trainer_options={"accumulate_grad_batches": 5, "val_check_interval": 2},
        callbacks=_SAVES_BETWEEN_STEPS["callbacks"],
        combines=False,
    ),
    setting("Gradient clipping", gradient_clip_val=0.1, combines=False),
    Program("A step that skips batches", module=SkipsSomeBatches, combines=False),
    setting("Validation within the epoch", val_check_interval=2),
    setting("Validation every second epoch", check_val_every_n_epoch=2, combines=False),
    setting("Validation every third step", check_val_every_n_epoch=None, val_check_interval=3, combines=False),
    setting("No validation", limit_val_batches=0, combines=False),
    setting("limit_train_batches", limit_train_batches=3),
    setting("max_steps", max_steps=13),
    setting("overfit_batches", overfit_batches=3, combines=False),
    setting("Logging every third step", log_every_n_steps=3),
]

PRECISIONS = [
    setting("64-true", precision="64-true"),
    setting("bf16-mixed", precision="bf16-mixed"),
    setting("bf16-true", precision="bf16-true"),
    Program("16-mixed with a GradScaler", plugins=(mixed_precision_with_a_scaler,), combines=False),
]
