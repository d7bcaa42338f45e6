"""How ranks plan, commit and fail together."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import lightning_ckpt
from lightning_ckpt import CheckpointError
from lightning_ckpt.engine import planner
from tests.support.compare import assert_same
from tests.support.engine import new_engine, save
from tests.support.faults import on_new_file
from tests.support.files import names
from tests.support.ranks import run_ranks


def spread(tensor, placement=None):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(tensor, mesh, [placement or Shard(0)], src_data_rank=None)


def save_changing_states(root):
    plans, assign = [], planner.assign_together
    planner.assign_together = lambda *arguments, **options: plans.append(1) or assign(*arguments, **options)
    engine, counts, keys = new_engine(), [], []
    for step, dtype in enumerate([torch.float32] * 3 + [torch.bfloat16] * 2):
        weight = torch.arange(7).to(dtype) + step
        save(engine, {"weight": spread(weight), f"score of {step}": torch.ones(1)}, root / "a.ckpt")
        assert_same(lightning_ckpt.load(root / "a.ckpt"), {"weight": weight, f"score of {step}": torch.ones(1)})
        counts.append(len(plans))
        dist.barrier()
        keys.append(dist.distributed_c10d._get_default_store().list_keys())
        dist.barrier()
    assert not [key for key in keys[-1] if "lightning_ckpt" in key]
    return counts


def test_the_plan_is_made_again_only_when_shared_tensors_change(tmp_path):
    assert run_ranks(3, save_changing_states, tmp_path) == [[1, 1, 1, 2, 2]] * 3


def failure_of_save(root, make_state, timeout=30):
    engine = new_engine(timeout=timeout)
    save(engine, {"weight": spread(torch.ones(4))}, root / "a.ckpt")
    with pytest.raises(CheckpointError) as raised:
        save(engine, make_state(dist.get_rank()), root / "a.ckpt")
    assert lightning_ckpt.load(root / "a.ckpt")["weight"].tolist() == [1] * 4
    dist.barrier()
    save(engine, {"weight": spread(torch.zeros(4))}, root / "a.ckpt")  # the ranks are still in step
    return str(raised.value)


def extra_key(rank):
    return {f"layer{index}": spread(torch.ones(4)) for index in range(rank + 1)}


def missing_key(rank):
    return {f"layer{index}": spread(torch.ones(4)) for index in range(2 - rank)}


def other_dtype(rank):
    return {"layer": spread(torch.ones(4, dtype=torch.float64 if rank else torch.float32))}


def other_placement(rank):
    return {"layer": spread(torch.ones(4), Shard(0) if rank else Replicate())}


def unpicklable(rank):
    return {"layer": spread(torch.ones(4)), "lock": threading.Lock() if rank else None}


def late(rank):
    time.sleep(3 * rank)
    return {"layer": spread(torch.ones(4))}


@pytest.mark.parametrize(
    ("make_state", "expected"),
    [
        (extra_key, "rank 1 holds 'layer1' and rank 0 does not"),
        (missing_key, "do not cover 'layer1' exactly once"),
        (other_dtype, "'layer' is torch.float64 (4,) on rank 1"),
        (other_placement, "do not cover 'layer' exactly once"),
        (unpicklable, "cannot pickle"),
        (late, "Ranks [1] did not reach the 'compare' step"),
    ],
)
def test_one_ranks_fault_is_an_error_on_all(tmp_path, make_state, expected):
    for message in run_ranks(2, failure_of_save, tmp_path, make_state, timeout=2 if make_state is late else 30):
        assert expected in message
        assert str(tmp_path / "a.ckpt") in message
    assert names(tmp_path) == ["a.ckpt"]


def stall_while_writing(root):
    engine, state = new_engine(timeout=2), {"weight": spread(torch.ones(4))}
    with on_new_file(lambda: time.sleep(1.5 * dist.get_rank())), pytest.raises(CheckpointError) as raised:
        save(engine, state, root / "a.ckpt")
    return str(raised.value)


def test_a_rank_that_stalls_in_its_write_is_named_and_nothing_is_published(tmp_path):
    assert "Ranks [1] did not reach the 'commit' step" in run_ranks(2, stall_while_writing, tmp_path)[0]
    assert "a.ckpt" not in names(tmp_path)


def save_to_private_disks(root):
    (root / os.environ["RANK"]).mkdir()
    os.chdir(root / os.environ["RANK"])
    with pytest.raises(CheckpointError, match=r"rank 1 cannot see .* share no filesystem"):
        save(new_engine(), {"weight": spread(torch.ones(4))}, "/proc/self/cwd/a.ckpt")


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs Linux's /proc")
def test_ranks_that_share_no_filesystem_are_told_so(tmp_path):
    run_ranks(2, save_to_private_disks, tmp_path)
    assert names(tmp_path / "0") == []
