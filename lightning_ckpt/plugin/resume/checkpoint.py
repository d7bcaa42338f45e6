"""Each rank's record, into a checkpoint and out of it."""

import io
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.formats.keys import RANKS
from lightning_ckpt.plugin.resume import random_state
from lightning_ckpt.plugin.resume.recorder import Recorder, layout_of, remove_patches
from lightning_ckpt.plugin.resume.replay import Replay


def start_recorder(trainer: Trainer, *, is_wanted: bool) -> Recorder | None:
    """Returns a recorder for the fit that is being set up, if one is wanted and possible. It ends any earlier one."""
    remove_patches(trainer)
    if is_wanted and is_param_in_hook_signature(
        trainer.lightning_module.training_step, "dataloader_iter", explicit=True
    ):
        rank_zero_warn("lightning_ckpt: training_step takes dataloader_iter, so resumes will not be exact.")
        return None
    return Recorder(trainer) if is_wanted else None


def encode_record(recorder: Recorder) -> bytes | None:
    """Returns this rank's record as the bytes that a checkpoint holds, or None before training has begun."""
    record = recorder.record()
    if record is None:
        return None
    torch.save(record, stream := io.BytesIO())
    return stream.getvalue()


def resume_from(
    recorder: Recorder, checkpoint: dict[str, Any], coordinator: Coordinator, weights_only: bool | None
) -> None:
    """Makes the fit loop go on from this rank's record, if the checkpoint has records.

    All ranks call this together, in the training thread, once the loops have their saved progress.
    """
    trainer, records = recorder.trainer, checkpoint.get(RANKS)
    if not records or "loops" not in checkpoint or trainer.state.fn != TrainerFn.FITTING:
        return
    record: dict[str, Any] = {}

    def read() -> str:
        record.update(
            torch.load(io.BytesIO(records[coordinator.rank % len(records)]), "cpu", weights_only=weights_only)
        )
        return random_state.digest(record["streams"])

    salt = coordinator.open("resume", trainer.ckpt_path).agree("resume", read, lambda digests: digests[0])
    has_same_ranks = (len(records), record["layout"]) == (coordinator.size, layout_of(trainer))
    Replay(recorder, record, None if has_same_ranks else salt)
