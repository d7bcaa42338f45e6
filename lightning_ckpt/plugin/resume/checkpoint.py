"""Encodes a rank's record for a checkpoint, and starts a resume from the records in a loaded checkpoint.

Everything here runs in the training thread, and is rank-local except `resume_from`.
"""

import io
import os
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_ckpt.checkpointer import own_values
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.formats.keys import RANKS
from lightning_ckpt.plugin.patching import Original
from lightning_ckpt.plugin.resume import callbacks, layout, pruning, random_state
from lightning_ckpt.plugin.resume.record import record_of
from lightning_ckpt.plugin.resume.recorder import GLOBAL_SEED, Record, Recorder, remove_patches
from lightning_ckpt.plugin.resume.replay import Agreement, Replay

# `prepare_checkpoint` leaves the pruning masks under this key of the loaded checkpoint. It is never on disk.
_MASKS = "lightning_ckpt_masks"


def start_recorder(trainer: Trainer, *, is_wanted: bool) -> Recorder | None:
    """Returns a recorder for the fit that is being set up, or None if exact resume is off or not possible.

    It first removes the patches of any earlier recorder.
    """
    remove_patches(trainer)
    if is_wanted and is_param_in_hook_signature(
        trainer.lightning_module.training_step, "dataloader_iter", explicit=True
    ):
        rank_zero_warn("lightning_ckpt: training_step takes dataloader_iter, so resumes will not be exact.")
        return None
    return Recorder(trainer) if is_wanted else None


def encode_record(recorder: Recorder) -> bytes | None:
    """Returns this rank's record as the bytes that a checkpoint holds, or None before training has begun."""
    record = record_of(recorder)
    if record is None:
        return None
    _share_equal_streams(record)
    torch.save(record, stream := io.BytesIO())
    return stream.getvalue()


def _share_equal_streams(record: Record) -> None:
    """Replaces equal random states in the record with one shared object, so that the pickle holds it only once."""
    passes = [
        position for position, (kind, _) in zip(record["positions"], record["kinds"], strict=False) if kind == "Indexed"
    ]
    snapshots = [
        position[moment][0] for position in passes for moment in ("iter", "first") if moment in (position or ())
    ]
    random_state.share_equal_states(
        [record["streams"], *record["replay"], *snapshots, record["prefetch"] or {}, record.get("setup", [{}])[0]]
    )


def prepare_checkpoint(recorder: Recorder | None, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Prepares the model, the optimizers and a checkpoint that a fit has just read, so that the checkpoint loads."""
    if trainer.state.fn != TrainerFn.FITTING:
        return
    if trainer.strategy.restore_checkpoint_after_setup:
        callbacks.rebuild_parameter_groups(trainer, checkpoint)
    elif trainer.precision == "64-true":
        # Lightning would convert the module only after loading, which would round the weights to float32.
        trainer.precision_plugin.convert_module(trainer.lightning_module)
    is_exact = recorder is not None and _has_records(checkpoint) and "state_dict" in checkpoint
    if is_exact and (masks := pruning.take_masks(trainer, checkpoint["state_dict"])):
        checkpoint[_MASKS] = masks


def restore_for_tuner(original: Original, binding: Any, *args: Any, **kwargs: Any) -> None:
    """Replaces the connector's `restore`, by which the batch size and learning rate finders undo their trials.

    The finders run in `on_fit_start`, when only half of the checkpoint that is being resumed has been applied. After
    their `restore`, Lightning would forget the other half and train from step 0, so that checkpoint is put back.
    """
    connector, run = original.owner, binding.run
    resumed = connector._loaded_checkpoint, connector._ckpt_path, run.is_restoring_ckpt_path
    original(*args, **kwargs)
    if resumed[0]:
        connector._loaded_checkpoint, connector._ckpt_path, run.is_restoring_ckpt_path = resumed


def _has_records(checkpoint: dict[str, Any]) -> bool:
    # A plain loop or a Fabric may have saved a Trainer's checkpoint again, with records of its own.
    return bool(checkpoint.get(RANKS)) and "loops" in checkpoint and not own_values.are_among(checkpoint[RANKS])


def _report_missing_records(trainer: Any) -> None:
    loop = trainer.fit_loop.epoch_loop
    reason = "the checkpoint was saved without the plugin's record of the random state and the data position"
    epochs = trainer.fit_loop.epoch_progress.current
    if (
        loop.batch_progress.current.ready
        and not loop.batch_progress.is_last_batch
        and epochs.started > epochs.processed
    ):
        rank_zero_warn(f"lightning_ckpt: this resume is not exact: {reason}, so its epoch may repeat or lose batches.")
    elif trainer.global_step:
        rank_zero_info(f"lightning_ckpt: {reason}, so Lightning resumes it in its usual way.")


def resume_from(
    recorder: Recorder, checkpoint: dict[str, Any], coordinator: Coordinator, weights_only: bool | None
) -> None:
    """Makes the fit loop continue from this rank's record, if the checkpoint has records.

    All ranks call this together, once the loops have their saved progress.
    """
    trainer = recorder.trainer
    if "loops" not in checkpoint or trainer.state.fn != TrainerFn.FITTING:
        return
    if not _has_records(checkpoint):
        _report_missing_records(trainer)
        return
    records, record = checkpoint[RANKS], Record()

    def read() -> dict[str, Any]:
        encoded = records[coordinator.rank % len(records)]
        record.update(torch.load(io.BytesIO(encoded), "cpu", weights_only=weights_only))
        has_same_sizes = (len(records), record["layout"]) == (coordinator.size, layout.layout_of(trainer))
        return {
            "has_same_role": has_same_sizes and record.get("peers") in (None, recorder.peers),
            "streams": random_state.digest(record["streams"]),
            "holds_gradients": (record.get("gradients") or {}).get("values") is not None,
            "global_seed": record.get("setup", [None, None])[1],
        }

    def combine(by_rank: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "has_same_ranks": all(facts["has_same_role"] for facts in by_rank),
            "salt": by_rank[0]["streams"],
            "all_hold_gradients": all(facts["holds_gradients"] for facts in by_rank),
            "shared_global_seed": len({facts["global_seed"] for facts in by_rank}) == 1,
        }

    open_channel = partial(coordinator.open, "resume", trainer.ckpt_path)
    agreed = open_channel().agree("resume", read, combine)
    if (agreed.pop("shared_global_seed") or agreed["has_same_ranks"]) and "setup" in record:
        recorder.keep_global_seed(record["setup"][1])
        if agreed["has_same_ranks"] and os.environ.get(GLOBAL_SEED) not in (None, record["setup"][1]):
            rank_zero_info(
                "lightning_ckpt: the random state continues from the checkpoint, so the new seed of seed_everything "
                "has no effect. Pass exact_resume=False to continue from the new seed."
            )
    agreement = Agreement(saved_world_size=len(records), **agreed)
    # The Replay patches the fit loop, and those patches keep it alive.
    Replay(recorder, record, agreement, masks=checkpoint.pop(_MASKS, {}), open_channel=open_channel)
