"""Torch's strategies resume exactly, and neither a save nor a resume takes more of the device's memory."""

import os
import subprocess
import sys

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import SafeCheckpointIO
from tests.gpu.device import needs
from tests.gpu.programs import Peaks, Program, Stack, fit
from tests.support.compare import assert_same

SLACK = 2 << 20  # It is half of one layer's weights.


def train_and_resume(device, program, root):
    if program.fp8 and device.is_gpu and torch.cuda.get_device_capability() < (8, 9):
        return None
    return (
        fit(device, Stack(program, device), root, plugin=False, every=0),
        fit(device, Stack(program, device), root),
        fit(device, Stack(program, device, seed=1), root / "resumed", resume=root / "3.ckpt"),
    )


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "program",
    [
        Program("ddp"),
        Program("ddp", fused=True),
        Program("fsdp1"),
        Program("fsdp1", gathered=True),
        Program("fsdp2"),
        Program("fsdp2", fused=True),
        Program("fsdp2", frozen=True),
        Program("fsdp2", gathered=True),
        Program("fsdp2", gathered=True, frozen=True),
        Program("fsdp2", offloaded=True),
        Program("fsdp2", offloaded=True, gathered=True),
        pytest.param(Program("fsdp2", fp8=True), marks=needs("torchao")),
    ],
    ids=str,
)
def test_saving_changes_nothing_and_a_resume_within_an_epoch_is_exact(tmp_path, on_ranks, program, ranks):
    for losses in on_ranks(ranks, train_and_resume, program, tmp_path):
        stock, saving, resumed = losses or pytest.skip("this GPU has no FP8 kernels")
        assert stock[-1] < stock[0]
        assert (saving, resumed) == (stock, stock[3:])
    straight, resumed = (
        lightning_ckpt.load(tmp_path / name, map_location="cpu") for name in ("6.ckpt", "resumed/6.ckpt")
    )
    for key in ("state_dict", "optimizer_states"):
        assert_same(resumed[key], straight[key])


def measure_peaks(device, program, root):
    def peaks(name, **options):
        meter = Peaks(device, root / name)
        module = Stack(program, device, width=1024 if device.is_gpu else 64, depth=16)
        return fit(device, module, root, meter, steps=4, every=0, **options)[-1], meter.bytes

    return peaks("stock.ckpt", plugin=False), peaks("ours.ckpt"), peaks("unused.ckpt", resume=root / "ours.ckpt")


@pytest.mark.parametrize(
    "program", [Program("ddp"), Program("fsdp1"), Program("fsdp2"), Program("fsdp2", frozen=True)], ids=str
)
def test_a_save_takes_no_device_memory_and_a_resume_no_more_than_training(tmp_path, on_ranks, program):
    for (loss, stock), (_, ours), (resumed_loss, resumed) in on_ranks(2, measure_peaks, program, tmp_path):
        assert resumed_loss == loss
        # FSDP1's own state dict gathers each unit.
        assert ours["save"] <= SLACK + (stock["save"] if program.strategy == "fsdp1" else 0)
        assert resumed["start"] <= SLACK + stock["training"]


def fit_with_scores(device, root):
    fit(device, Stack(Program("fsdp2"), device), root, monitor="score")


def test_a_shard_directory_loads_on_a_host_without_a_gpu(tmp_path, on_ranks):
    on_ranks(2, fit_with_scores, tmp_path)
    code = "import sys, lightning_ckpt; print(*lightning_ckpt.load(sys.argv[1])['callbacks'].values())"
    command, environment = [sys.executable, "-c", code, tmp_path / "6.ckpt"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    scores = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert ("'best_model_score': tensor(" in scores, "device=" in scores) == (True, False)


def load_onto_the_device(device, root):
    state = {str(size): torch.rand(size) for size in (0, 1, 1000, *range(5_000_001, 5_000_009), 20_000_000)}
    SafeCheckpointIO(layout="shards").save_checkpoint(state, root / "a.ckpt")
    before = device.reset_peak()
    loaded = lightning_ckpt.load(root / "a.ckpt", map_location=device.type)
    rounding = len(state) * (2 << 20)  # The allocator may give a large tensor up to 2 MiB more than it needs.
    assert device.peak() - before <= sum(tensor.nbytes for tensor in state.values()) + rounding
    assert_same({key: tensor.cpu() for key, tensor in loaded.items()}, state)
    return {tensor.device.type for tensor in loaded.values()} == {device.type}


def test_a_load_of_twice_the_pinned_ring_arrives_on_the_device(tmp_path, on_ranks):
    assert on_ranks(1, load_onto_the_device, tmp_path) == [True]
