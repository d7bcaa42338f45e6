"""A save or a load that one rank makes in the middle of the Trainer's own belongs to that rank alone."""

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import lightning_ckpt
from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.plugin import saving
from lightning_ckpt.plugin.binding import binding_of
from tests.plugin.test_fabric import Program
from tests.support.compare import assert_same
from tests.support.files import names
from tests.support.ranks import outcomes, reuse_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer

SIDE = {"adapter": torch.ones(2)}


class SavesASideFile(L.Callback):
    def __init__(self, path, through):
        self.path, self.through = path, through

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if trainer.is_global_zero:
            saver = trainer.strategy if self.through == "strategy" else trainer.strategy.checkpoint_io
            saver.save_checkpoint(dict(SIDE), self.path)
            assert_same(trainer.strategy.checkpoint_io.load_checkpoint(self.path), SIDE)  # It is there at once.

    def on_load_checkpoint(self, trainer, module, checkpoint):
        if trainer.is_global_zero:
            assert_same(trainer.strategy.checkpoint_io.load_checkpoint(self.path), SIDE)


def fit_and_resume(root, strategy, layout, through, timeout=30):
    records = Record(), Record()
    for record, resume in zip(records, (None, root / "run/0.ckpt"), strict=True):
        callbacks = record, SavesASideFile(root / "side.pt", through), every_epoch(root / "run", save_last=True)
        io = SafeCheckpointIO(layout=layout, timeout=timeout)
        make_trainer(root, *callbacks, strategy=make_strategy(strategy), plugins=[io]).fit(Net(), ckpt_path=resume)
    assert_same(records[1].end["moments"], records[0].end["moments"])


@pytest.mark.parametrize(
    ("strategy", "layout", "through"),
    [("ddp", "file", "io"), ("ddp", "shards", "strategy"), ("fsdp2", "auto", "io"), ("fsdp2", "auto", "strategy")],
)
def test_rank_zero_saves_and_loads_a_side_file_from_the_checkpoint_hooks(tmp_path, strategy, layout, through):
    reuse_ranks(2, fit_and_resume, tmp_path, strategy, layout, through)
    assert_same(lightning_ckpt.load(tmp_path / "side.pt"), SIDE)
    assert len(lightning_ckpt.load(tmp_path / "run/0.ckpt")["lightning_ckpt_ranks"]) == 2


def let_the_hook_take_the_pending_save(root):
    def dump_checkpoint(original, binding, *arguments):
        binding.pending_save.stage = "ready"
        return original(*arguments)

    saving.dump_checkpoint = dump_checkpoint
    fit_and_resume(root, "ddp", "file", "strategy", timeout=1)


def test_a_side_file_that_counted_as_the_trainers_save_would_be_mixed_with_the_other_ranks_state(tmp_path):
    errors = [error for _, error in outcomes(2, let_the_hook_take_the_pending_save, tmp_path)]
    assert "actual.keys() == expected.keys()" in errors[0]


class SavesWhenTold(CSVLogger):
    """Lightning calls this hook on rank 0 only."""

    def after_save_checkpoint(self, callback):
        self.io.save_checkpoint({"best": callback.best_model_path}, f"{self.save_dir}/note.pt")


def fit_with_a_saving_logger(root, mode):
    logger = SavesWhenTold(root)
    logger.io = SafeCheckpointIO(mode=mode, timeout=30)
    trainer = make_trainer(
        root, every_epoch(root / "run", save_last=True), strategy="ddp", logger=logger, plugins=[logger.io]
    )
    trainer.fit(Net())
    return binding_of(trainer.strategy).pending_save


@pytest.mark.parametrize("mode", ["sync", "thread"])
def test_a_logger_may_save_when_it_hears_of_a_checkpoint(tmp_path, mode):
    assert reuse_ranks(2, fit_with_a_saving_logger, tmp_path, mode) == [None, None]
    assert names(tmp_path / "run") == ["0.ckpt", "1.ckpt", "last.ckpt"]
    assert lightning_ckpt.load(tmp_path / "note.pt") == {"best": str(tmp_path / "run/1.ckpt")}
    assert_same(*(lightning_ckpt.load(tmp_path / "run" / name)["state_dict"] for name in ("1.ckpt", "last.ckpt")))


class SavesWhenAsked:
    def __init__(self, program, path):
        self.program, self.path = program, path

    def state_dict(self):
        if self.program.fabric.is_global_zero:
            self.program.io.save_checkpoint(SIDE, self.path)
            self.program.fabric.strategy.save_checkpoint(f"{self.path}.too", SIDE)
        return {}

    def load_state_dict(self, state):
        pass


def save_with_fabric(root):
    program = Program("ddp", timeout=30)
    program.fabric.save(root / "a.ckpt", {**program.state, "side": SavesWhenAsked(program, root / "side.pt")})


def test_a_stateful_object_may_save_on_rank_zero_during_fabrics_save(tmp_path):
    reuse_ranks(2, save_with_fabric, tmp_path)
    assert names(tmp_path) == ["a.ckpt", "side.pt", "side.pt.too"]
    assert_same(lightning_ckpt.load(tmp_path / "side.pt.too"), SIDE)
