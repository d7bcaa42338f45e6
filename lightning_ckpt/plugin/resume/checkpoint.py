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
from lightning_ckpt.plugin.resume.recorder import Recorder, layout_of, unshadow
from lightning_ckpt.plugin.resume.replay import Replay


def start_recorder(trainer: Trainer, is_wanted: bool) -> Recorder | None:
    unshadow(trainer)
    if is_wanted and is_param_in_hook_signature(
        trainer.lightning_module.training_step, "dataloader_iter", explicit=True
    ):
        rank_zero_warn("lightning_ckpt: training_step takes dataloader_iter, so resumes will not be exact.")
        return None
    return Recorder(trainer) if is_wanted else None


def encode_record(recorder: Recorder | None) -> bytes | None:
    record = recorder and recorder.record()
    if record is None:
        return None
    torch.save(record, stream := io.BytesIO())
    return stream.getvalue()


def resume_from(
    recorder: Recorder, checkpoint: dict[str, Any], coordinator: Coordinator, weights_only: bool | None
) -> None:
    """All ranks call this together, once the loops have their saved progress."""
    trainer, records = recorder.trainer, checkpoint.get(RANKS)
    if not records or "loops" not in checkpoint or trainer.state.fn != TrainerFn.FITTING:
        return
    record: dict[str, Any] = {}

    def read() -> dict[str, str]:
        record.update(
            torch.load(io.BytesIO(records[coordinator.rank % len(records)]), "cpu", weights_only=weights_only)
        )
        return random_state.digests(record["streams"])

    def find_those_that_differ(digests: list[dict[str, str]]) -> list[list[str]]:
        return [[name for name in digests[0] if len({own.get(name) for own in digests}) > 1]] * len(digests)

    differing = coordinator.exchange("resume", trainer.ckpt_path, read, find_those_that_differ)
    salts: dict[str, object] | None = None
    if (len(records), record["layout"]) != (coordinator.size, layout_of(trainer)):
        salts = {
            k: (d, k in differing and coordinator.rank) for k, d in random_state.digests(record["streams"]).items()
        }
    Replay(recorder, record, salts)
