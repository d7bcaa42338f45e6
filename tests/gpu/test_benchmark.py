"""The benchmark, on the CPU and with tiny states, so that it cannot rot."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests.support.files import ROOT
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("parts", ["A1 loads-A1", "B2 loads-B2", "fits-fsdp2", "trainer-loads store"])
def test_these_parts_print_their_tables(tmp_path, parts):
    command = [sys.executable, "-m", "benchmarks", "--directory", tmp_path, "--parts", *parts.split()]
    environment = os.environ | {"TINY_BENCHMARK": "1", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "| ours, shards" in output
    assert "FAILED" not in output


def save_change_and_load(key, packs, directory):
    from benchmarks import states, subjects

    subjects.MANY_TENSORS = 0 if packs else 1000
    size = dist.get_world_size()
    mesh = dist.init_device_mesh("cpu", (size,)) if size > 1 else None
    state = {"state_dict": states.weights_of([(1024, 1024)] * 16, mesh=mesh)}
    expected = [tensor.clone() for tensor in states.local_tensors(state)]
    subject, path = subjects.subjects(sharded=size > 1)[key](), directory / "a.ckpt"
    subject.save(state, path)
    subject.wait_for_copy()
    for tensor in states.local_tensors(state):
        tensor.zero_()
    subject.finish(path)
    dist.barrier()
    loaded = states.local_tensors(subject.loader(path, state)())
    return all(torch.equal(*pair) for pair in zip(loaded, expected, strict=True))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("key", ["TorchSnapshot", "torch_checkpointing"])
def test_a_peer_is_set_up_to_save_the_state_of_one_instant(tmp_path, key, packs, ranks):
    pytest.importorskip(key.lower())
    assert all(run_ranks(ranks, save_change_and_load, key, packs, tmp_path))
