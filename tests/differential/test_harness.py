"""The comparisons can fail: each kind of fault that they exist for is caught."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_ckpt import SafeCheckpointIO
from tests.differential.comparison import differences_from_stock
from tests.differential.program import Exact, FailsAsStock, Program, Warns
from tests.differential.programs.loaders import HomemadeLoader
from tests.differential.resuming import faults_of_resumes
from tests.differential.running import run

# It saves once in the middle of its one epoch, and once at the end.
SHORT = Program("short", trainer_options={"max_epochs": 1}, save_intervals=(3,))


def has_plugin(trainer):
    return isinstance(trainer.strategy.checkpoint_io, SafeCheckpointIO)


def only_with_the_plugin(hook, fault):
    """Returns the short program with a callback that commits a fault, as if the plugin had."""

    def commit(trainer, *arguments):
        if has_plugin(trainer):
            fault(trainer, *arguments)

    return replace(SHORT, callbacks=(partial(L.pytorch.callbacks.LambdaCallback, **{hook: commit}),))


def flip_the_last_bit_of_a_weight(trainer, module):
    module.head[0].bias.detach().view(torch.int32)[0] ^= 1


def draw_a_random_number(trainer, module):
    torch.rand(())


def leave_a_hidden_file(trainer, module):
    Path("epoch_end/.leftover").touch()


def change_a_checkpoint(trainer, module, checkpoint):
    checkpoint["epoch"] += 1


def log_another_metric(trainer, module):
    trainer.logger.log_metrics({"other": 1.0}, step=99)


def log_a_cost_too_early(trainer, module):
    trainer.logger.log_metrics({"checkpoint/bytes": 1.0}, step=0)


def refuse_to_load(trainer, module, checkpoint):
    raise ValueError("refused")


def log_no_more(trainer, module, checkpoint):
    trainer.loggers = []


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(
    ("hook", "fault", "report"),
    [
        ("on_train_end", flip_the_last_bit_of_a_weight, "final state['weights']['head.0.bias'] is"),
        ("on_train_start", draw_a_random_number, "events[0]['batch'][0] is"),
        ("on_train_end", leave_a_hidden_file, "files has an extra 'epoch_end/.leftover'"),
        ("on_save_checkpoint", change_a_checkpoint, "files['epoch_end/epoch=0.ckpt']['epoch'] is 1, not 0"),
        ("on_train_end", log_another_metric, "logged rows has 7 entries, not 6"),
        ("on_train_end", log_a_cost_too_early, "the logged steps run backwards"),
    ],
)
def test_a_change_to_the_run_is_caught(tmp_path, hook, fault, report):
    program = only_with_the_plugin(hook, fault)
    plugin, stock = (run(program, tmp_path, with_plugin=with_plugin) for with_plugin in (True, False))
    assert report in "\n".join(differences_from_stock(program, plugin, stock))


def test_stock_lightnings_mid_epoch_resume_is_caught_as_inexact_and_silent(tmp_path):
    stock = run(SHORT, tmp_path, with_plugin=False)
    (fault,) = faults_of_resumes(SHORT, tmp_path, stock, stock, "mid_epoch", with_plugin=False)
    assert fault.startswith("mid_epoch/step=03-every-3.ckpt is inexact and silent: rank 0's events[0]")


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    ("program", "record", "report"),
    [
        (replace(SHORT, loader=HomemadeLoader), Exact(), "gives a warning that is not on record"),
        (replace(SHORT, loader=HomemadeLoader), Warns("something else"), "gives a warning that is not on record"),
        (SHORT, Warns("starts over"), "is exact now"),
        (only_with_the_plugin("on_load_checkpoint", log_no_more), Exact(), "silent: logged rows has 0 entries"),
        (only_with_the_plugin("on_load_checkpoint", refuse_to_load), Exact(), "raises ValueError: refused"),
        (
            only_with_the_plugin("on_load_checkpoint", refuse_to_load),
            FailsAsStock("refused"),
            "stock Lightning does not",
        ),
    ],
)
def test_a_resume_that_departs_from_its_record_is_caught(tmp_path, program, record, report):
    plugin, stock = (run(program, tmp_path, with_plugin=with_plugin) for with_plugin in (True, False))
    (fault,) = faults_of_resumes(replace(program, mid_epoch=record), tmp_path, plugin, stock, "mid_epoch")
    assert report in fault
