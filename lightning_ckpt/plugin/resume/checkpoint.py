"""Each rank's record, into a checkpoint and out of it."""

import io
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_ckpt.engine.team import Team
from lightning_ckpt.formats.index import RANKS
from lightning_ckpt.plugin.resume import random_state
from lightning_ckpt.plugin.resume.journal import Journal, layout_of, unshadow
from lightning_ckpt.plugin.resume.replay import Replay


def start_journal(trainer: Trainer, is_wanted: bool) -> Journal | None:
    unshadow(trainer)
    if is_wanted and is_param_in_hook_signature(
        trainer.lightning_module.training_step, "dataloader_iter", explicit=True
    ):
        rank_zero_warn("lightning_ckpt: training_step takes dataloader_iter, so resumes will not be exact.")
        return None
    return Journal(trainer) if is_wanted else None


def encode_record(journal: Journal | None) -> bytes | None:
    record = journal and journal.record()
    if record is None:
        return None
    torch.save(record, stream := io.BytesIO())
    return stream.getvalue()


def resume_from(journal: Journal, checkpoint: dict[str, Any], team: Team, weights_only: bool | None) -> None:
    """All ranks call this together, once the loops have their saved progress."""
    trainer, records = journal.trainer, checkpoint.get(RANKS)
    if not records or "loops" not in checkpoint or trainer.state.fn != TrainerFn.FITTING:
        return
    record: dict[str, Any] = {}

    def read() -> dict[str, str]:
        record.update(torch.load(io.BytesIO(records[team.rank % len(records)]), "cpu", weights_only=weights_only))
        return random_state.digests(record["streams"])

    def find_those_that_differ(digests: list[dict[str, str]]) -> list[list[str]]:
        return [[name for name in digests[0] if len({own.get(name) for own in digests}) > 1]] * len(digests)

    differing = team.exchange("resume", trainer.ckpt_path, read, find_those_that_differ)
    salts: dict[str, object] | None = None
    if (len(records), record["layout"]) != (team.size, layout_of(trainer)):
        salts = {k: (d, k in differing and team.rank) for k, d in random_state.digests(record["streams"]).items()}
    Replay(journal, record, salts)
