"""Seeded random states and shardings, against the whole tensor."""

import collections
import math
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import lightning_ckpt
from tests.engine.test_round_trip import DTYPES
from tests.support.compare import assert_same
from tests.support.engine import load, load_like, new_engine, save
from tests.support.ranks import reuse_ranks

Pair = collections.namedtuple("Pair", "first second")
KEYS = [
    "a",
    "a.b",
    "b",
    "state_dict",
    "",
    "__metadata__",
    "a#2",
    "a#box1",
    "é\n/",
    0,
    1,
    "1",
    1.5,
    None,
    (1, "a"),
    b"k",
    True,
]
ODD_DTYPES = [
    torch.uint32,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float4_e2m1fn_x2,
    torch.bits16,
    torch.complex32,
]


def random_tensor(rng, dtypes=(*DTYPES, *ODD_DTYPES), most=4):
    dtype, shape = rng.choice(dtypes), [rng.choice([0, 1, 2, 3, 5, 8, 9, 9]) for _ in range(rng.randrange(most))]
    data = rng.randbytes(math.prod(shape) * dtype.itemsize + 16)
    flat = torch.frombuffer(bytearray(data), dtype=torch.uint8)[16:].clone()
    return (flat % 2 if dtype == torch.bool else flat).view(dtype).view(shape)


def random_view(rng, tensor):
    if tensor.ndim and tensor.dtype not in ODD_DTYPES:
        views = [tensor[::2], tensor[1:], tensor.transpose(0, -1), tensor[None].expand(2, *tensor.shape), tensor.conj()]
        return rng.choice([tensor.detach(), *views])
    return tensor


def random_tree(rng, earlier, depth=0):
    kind = rng.choice(["tensor"] * 4 + ["again", "other"] + ["dict", "list"] * (5 - 2 * depth)) if depth else "dict"
    if kind == "tensor" or (kind == "again" and not earlier):
        earlier.append(random_view(rng, random_tensor(rng)))
        return earlier[-1]
    if kind == "again":
        return random_view(rng, rng.choice(earlier))
    if kind == "other":
        return rng.choice(
            [None, 1 << 70, -0.0, "text", b"", {1}, numpy.float32(2), torch.Size([2]), torch.int8, range(3)]
        )
    children = [random_tree(rng, earlier, depth + 1) for _ in range(rng.randrange(5))]
    if kind == "dict":
        return rng.choice([dict, collections.OrderedDict])(zip(rng.sample(KEYS, len(children)), children, strict=True))
    return Pair(*children) if len(children) == 2 else rng.choice([list, tuple])(children)


@pytest.mark.parametrize("max_host_memory", [None, 0])
def test_random_trees_come_back_from_one_engine_whose_state_keeps_changing(tmp_path, sweep, layout, max_host_memory):
    engine = new_engine(layout=layout, max_host_memory=max_host_memory)
    for seed in sweep(range(120), 25):
        state = random_tree(random.Random(seed), [])
        try:
            torch.save(state, tmp_path / "stock.pt")
        except RuntimeError:  # it refuses some views
            continue
        save(engine, state, tmp_path / "a.ckpt")
        assert_same(load(engine, tmp_path / "a.ckpt", weights_only=False), state, f"seed {seed}")


def random_placements(rng, tensor, mesh):
    choices = [Replicate(), *map(Shard, range(tensor.ndim))]
    placements = [rng.choice(choices) for _ in range(mesh.ndim)]
    if mesh.ndim == 2 and placements[0] == placements[1] != Replicate() and rng.random() < 0.7:
        placements[0] = _StridedShard(placements[0].dim, split_factor=mesh.size(1))  # FSDP2 over tensor parallelism
    return placements


def wholes():
    return {
        f"t{seed}": random_tensor(random.Random(seed), [torch.int8, torch.bfloat16, torch.float64])
        for seed in range(150)
    }


def sharded_at_random(seed, shapes):
    rng, meshes = random.Random(seed), [init_device_mesh("cpu", shape) for shape in shapes]
    chosen = {key: (tensor, rng.choice(meshes)) for key, tensor in wholes().items()}
    return {
        k: distribute_tensor(t, m, random_placements(rng, t, m), src_data_rank=None) for k, (t, m) in chosen.items()
    }


def save_at_random(path, shapes):
    save(new_engine(), sharded_at_random(0, shapes), path)


def load_at_random(path, shapes):
    state = sharded_at_random(1, shapes)
    for key, loaded in load_like(state, path).items():
        assert loaded.placements == state[key].placements
        assert loaded.to_local().numel() == state[key].to_local().numel()
        assert_same(loaded.to_local().flatten(), state[key].to_local().flatten(), key)


def test_random_shardings_load_into_other_random_shardings(tmp_path):
    reuse_ranks(4, save_at_random, tmp_path / "a.ckpt", [(4,), (2, 2), (1, 4), (2, 1, 2)])
    assert_same(lightning_ckpt.load(tmp_path / "a.ckpt"), wholes())
    reuse_ranks(3, load_at_random, tmp_path / "a.ckpt", [(3,), (1, 3)])
    reuse_ranks(4, load_at_random, tmp_path / "a.ckpt", [(4,), (2, 2)])


def round_trip_partials(path):
    mesh = init_device_mesh("cpu", (2, 2))
    local = torch.randint(9, (3, 4), generator=torch.Generator().manual_seed(dist.get_rank())).float()
    state = {
        op: DTensor.from_local(local, mesh, [Partial(op), Shard(1)]) for op in ("sum", "avg", "max", "min", "product")
    }
    state["twice"] = DTensor.from_local(local, mesh, [Partial(), Partial()])
    save(new_engine(), state, path)
    for loaded in load_like(state, path).values():
        assert loaded.placements[0].is_partial()
        assert_same(loaded.to_local(), local)
    assert_same(lightning_ckpt.load(path), {key: tensor.full_tensor() for key, tensor in state.items()})


def test_each_rank_gets_its_term_of_a_partial_back_and_a_reader_their_reduction(tmp_path):
    reuse_ranks(4, round_trip_partials, tmp_path / "a.ckpt")
