"""DTensors of every placement, against the whole tensor."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.engine import load_like
from tests.support.files import stored_tensors
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.wrapped import as_rows

SHAPES = [(8, 6), (7, 5), (1, 3), (4, 0), (600, 700)]  # even, uneven, empty shards, empty, several checksum blocks
PLACEMENTS = [
    *itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2),
    (_StridedShard(0, split_factor=2), Shard(0)),  # FSDP2 over tensor parallelism
    (_StridedShard(0, split_factor=2), Replicate()),  # several boxes a rank
]


def whole_tensors():
    generator = torch.Generator().manual_seed(0)
    cases = itertools.product(SHAPES, range(len(PLACEMENTS)))
    return {f"{shape} {index}": (torch.rand(shape, generator=generator), index) for shape, index in cases}


def distributed_state(mesh_shape, shift):
    mesh = init_device_mesh("cpu", mesh_shape)
    return {
        key: distribute_tensor(tensor, mesh, PLACEMENTS[(index + shift) % len(PLACEMENTS)], src_data_rank=None)
        for key, (tensor, index) in whole_tensors().items()
    }


def save_all(path):
    SafeCheckpointIO().save_checkpoint(distributed_state((2, 2), 0), path)


def load_all(path, mesh_shape, shifts):
    for shift in shifts:
        state = distributed_state(mesh_shape, shift)
        loaded = load_like(state, path)
        for key, expected in state.items():
            assert loaded[key].placements == expected.placements
            assert_same(loaded[key].to_local(), expected.to_local(), key)


def test_every_placement_is_written_once_and_loads_into_every_other(tmp_path, sweep):
    path, expected = tmp_path / "a.ckpt", {key: tensor for key, (tensor, _) in whole_tensors().items()}
    reuse_ranks(4, save_all, path)
    assert_same(lightning_ckpt.load(path), expected)
    written = sum(tensor.nbytes for tensors in stored_tensors(path).values() for tensor in tensors.values())
    assert written == sum(tensor.nbytes for tensor in expected.values())
    shifts = sweep(range(len(PLACEMENTS)), 1)  # Even one shift reads from every placement and into every placement.
    reuse_ranks(4, load_all, path, (2, 2), shifts)
    reuse_ranks(3, load_all, path, (1, 3), shifts)


def save_from_a_sub_mesh(path):
    tensor = distribute_tensor(torch.arange(5.0), DeviceMesh("cpu", [1, 2]), [Shard(0)], src_data_rank=None)
    SafeCheckpointIO().save_checkpoint({"a": tensor}, path)


def test_a_mesh_may_leave_out_rank_zero(tmp_path):
    run_ranks(3, save_from_a_sub_mesh, tmp_path / "a.ckpt")
    assert_same(lightning_ckpt.load(tmp_path / "a.ckpt"), {"a": torch.arange(5.0)})


class Tagged(torch.Tensor):
    pass


def save_what_cannot_be_exact(path):
    mesh, rows = init_device_mesh("cpu", (2,)), 1 + 2 * dist.get_rank()
    refused = {
        "Redistribute": DTensor.from_local(torch.ones(2), mesh, [Shard(0)]).norm(),
        "torch.chunk": DTensor.from_local(torch.ones(rows), mesh, [Shard(0)], shape=torch.Size([4]), stride=(1,)),
        "register_adapter": as_rows(torch.ones(2, 2).as_subclass(Tagged), 4),
    }
    for reason, tensor in refused.items():
        with pytest.raises(CheckpointError, match=f"'odd' .*{reason}"):
            SafeCheckpointIO().save_checkpoint({"odd": tensor}, path)


def test_what_cannot_be_stored_exactly_is_refused_by_name(tmp_path):
    run_ranks(2, save_what_cannot_be_exact, tmp_path / "a.ckpt")
    assert not (tmp_path / "a.ckpt").exists()
