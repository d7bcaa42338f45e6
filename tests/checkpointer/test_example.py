"""The plain loop in examples/loop_fp8_qwen3.py."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import lightning_ckpt
from examples import loop_fp8_qwen3
from lightning_ckpt.commands.main import main
from tests.support.compare import assert_same, whole
from tests.support.docs import run_as_in_the_manual
from tests.support.files import names
from tests.support.ranks import reuse_ranks


def train(directory, steps, tensor_parallel):
    """The weights, the moments and the learning rate at the end, as torch itself gathers them."""
    state = loop_fp8_qwen3.train(directory, steps, tensor_parallel)
    optimizer = state["optimizer"].state_dict()
    return whole(state["model"].state_dict()), whole(optimizer["state"]), optimizer["param_groups"][0]["lr"]


def assert_opens_with(export, weights):
    model, report = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(report.values())
    assert_same(dict(model.state_dict()), weights)


@pytest.mark.parametrize(
    ("layout", "other_layout"), [((2, 1), (2, 2)), pytest.param((4, 2), (2, 1), marks=pytest.mark.slow)], ids=str
)
def test_it_resumes_bit_for_bit_and_on_another_layout_and_exports(tmp_path, layout, other_layout):
    def run(name, steps, layout):
        return reuse_ranks(layout[0], train, tmp_path / name, steps, tensor_parallel=layout[1])[0]

    uninterrupted = run("whole", 3, layout)
    run("stopped", 2, layout)
    assert_same(run("stopped", 3, layout), uninterrupted)
    assert_same(run("stopped", 3, other_layout), uninterrupted)  # It only loads, having no step left to take.
    weights, _, _ = run("stopped", 4, other_layout)
    assert names(tmp_path / "stopped") == ["step=3.ckpt", "step=4.ckpt"]
    assert not torch.equal(weights["lm_head.weight"], uninterrupted[0]["lm_head.weight"])
    assert main(["export", str(tmp_path / "stopped/step=4.ckpt"), str(tmp_path / "hf"), "--to", "hf"]) == 0
    assert_opens_with(tmp_path / "hf", weights)


@pytest.mark.slow
def test_the_manuals_commands_run_under_torchrun_and_end_with_an_export(tmp_path):
    outputs = run_as_in_the_manual("examples.loop_fp8_qwen3", tmp_path)
    assert [re.findall(r"step (\d+): loss", output) for output in outputs] == [list("1234"), list("5678")]
    assert_opens_with(tmp_path / "qwen3/hf", dict(lightning_ckpt.load(tmp_path / "qwen3/step=8.ckpt")["model"]))
