"""A callback that writes down what one rank does. It uses no collective, and touches no optimizer until the end."""

import copy
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import lightning as L
import torch
from torch.distributed.tensor import DTensor


@dataclass
class Observation:
    """What one rank did in one run.

    Attributes:
        events: Every training batch with its loss, every validation and every end of an epoch, in order.
        events_before_resume: How many events the run had behind it that saved the checkpoint which this one resumed.
        final_state: This rank's weights, buffers, optimizer state and so on, once the fit is over.
        warnings: The text of each warning.
    """

    events: list = field(default_factory=list)
    events_before_resume: int = 0
    final_state: dict = field(default_factory=dict)
    warnings: list = field(default_factory=list)


class Observer(L.Callback):
    """Leaves each rank's Observation in a file, since ddp_spawn gives its parent no callback back."""

    def __init__(self, directory, watched_callbacks):
        self.directory, self.watched_callbacks = Path(directory), watched_callbacks
        self.observation = Observation()

    def listen_for_warnings(self):
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: self.observation.warnings.append(str(message))

    def setup(self, trainer, module, stage):
        self.listen_for_warnings()  # A spawned rank has not inherited the listener.

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["events_before_save"] = self.observation.events_before_resume + len(self.observation.events)

    def on_load_checkpoint(self, trainer, module, checkpoint):
        if not self.observation.events:  # Otherwise it is a load after the fit, such as that of `trainer.test`.
            self.observation.events_before_resume = checkpoint["events_before_save"]

    def note(self, kind, trainer, **details):
        event = {"kind": kind, "epoch": trainer.current_epoch, "step": trainer.global_step, **details}
        self.observation.events.append(local_copy(event))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.note("training batch", trainer, index=batch_idx, batch=batch, outputs=outputs)

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.note("validation", trainer)

    def on_train_epoch_end(self, trainer, module):
        self.note("end of epoch", trainer)

    def on_fit_end(self, trainer, module):
        state = {
            "step": trainer.global_step,
            "weights": dict(module.named_parameters()),
            "buffers": dict(module.named_buffers()),
            # ZeRO keeps this rank's part in an inner optimizer, and its own state_dict needs all ranks.
            "optimizers": [getattr(optimizer, "optim", optimizer).state_dict() for optimizer in trainer.optimizers],
            "callbacks": {type(callback).__name__: _lasting_state(callback) for callback in self.watched_callbacks},
        }
        self.observation.final_state = local_copy(state)
        torch.save(self.observation, self.directory / f"{trainer.global_rank}.pt")


def _lasting_state(callback):
    # ModelCheckpoint sets `current_score` anew for each save, and never loads it.
    return {name: value for name, value in callback.state_dict().items() if name != "current_score"}


def local_copy(value):
    """Returns a copy of nested state in which each DTensor is replaced by this rank's shard."""
    if isinstance(value, torch.Tensor):
        return (value.to_local() if isinstance(value, DTensor) else value).detach().clone()
    if isinstance(value, dict):
        return {key: local_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [local_copy(item) for item in value]
    return copy.deepcopy(value)
