"""What ranks send each other, at any size."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import lightning_ckpt
from lightning_ckpt.engine import messages
from lightning_ckpt.engine.coordinator import LOCAL, connect
from lightning_ckpt.errors import CheckpointError, OutOfTouchError
from tests.support.engine import new_engine, save
from tests.support.ranks import outcomes, reuse_ranks, run_ranks

STORE_LIMIT = 8 << 20


def leftover_keys():
    dist.barrier()
    keys = [key for key in dist.distributed_c10d._get_default_store().list_keys() if "lightning_ckpt" in key]
    dist.barrier()
    return {key for key in keys if "heartbeat" not in key}


def text_of(rank, size):
    return f"{rank}é" * (size // 7)  # JSON spells the accent in six bytes.


def send_every_way(size):
    rank, before = dist.get_rank(), leftover_keys()
    channel, texts = connect(30, LOCAL).open("test", "a test"), [text_of(rank, size) for rank in range(3)]
    assert channel.gather("gather", lambda: texts[rank]) == (texts if rank == 0 else [])
    assert channel.broadcast("broadcast", lambda: texts[0]) == texts[0]
    assert channel.agree("agree", lambda: texts[rank], max) == texts[2]
    assert channel.exchange("exchange", lambda: texts[rank], lambda sent: sent[::-1]) == texts[2 - rank]
    assert channel.all_ok("all_ok", lambda: threading) is threading  # The result is not sent, so it need not be JSON.
    return leftover_keys() - before


@pytest.mark.parametrize("size", [7, messages.CHUNK_SIZE, STORE_LIMIT + 1000])
def test_messages_of_any_size_arrive_whole_and_leave_no_key_behind(size):
    assert reuse_ranks(3, send_every_way, size) == [set()] * 3


def gather_in_one_piece():
    messages.CHUNK_SIZE = 1 << 40
    with pytest.raises(OutOfTouchError) as raised:
        connect(1, LOCAL).open("test", "a test").gather("gather", lambda: text_of(0, STORE_LIMIT + 1000))
    return str(raised.value)


def test_without_chunks_the_store_drops_the_sender():
    assert "Rank 1 lost touch" in run_ranks(2, gather_in_one_piece)[1]


def fail_on_rank_one(error):
    def work():
        if dist.get_rank() == 1:
            raise error

    channel = connect(30, LOCAL).open("test", "a test")
    with pytest.raises((KeyError, CheckpointError)) as raised:
        channel.all_ok("first", work)
    return type(raised.value), str(raised.value), channel.agree("second", dist.get_rank, sum)


def test_a_failure_on_one_rank_is_raised_on_all_and_they_stay_in_step():
    others, culprit = reuse_ranks(2, fail_on_rank_one, KeyError("lost"))
    assert others == (CheckpointError, "KeyError: 'lost' (Reported by rank 1.)", 1)
    assert culprit == (KeyError, "'lost'", 1)


def use_two_channels():
    coordinator, rank = connect(30, LOCAL), dist.get_rank()
    purposes = ["save", "load"][:: 1 if rank else -1]
    channels = {purpose: coordinator.open(purpose, "a test") for purpose in purposes}
    steps = ["save", "load", "load", "save"]
    return [channels[purpose].agree("step", lambda text=f"{purpose} {rank}": text, list) for purpose in steps]


def test_each_channel_counts_its_own_steps():
    saves, loads = ["save 0", "save 1"], ["load 0", "load 1"]
    assert reuse_ranks(2, use_two_channels) == [[saves, loads, loads, saves]] * 2


def save_many_sharded_tensors(path, count, name):
    """Returns the size of the largest message."""
    mesh, rank, sizes, pack = init_device_mesh("cpu", (2,)), dist.get_rank(), [0], messages.pack
    messages.pack = lambda store, key, message: (
        sizes.append(len(messages.json.dumps(message))) or pack(store, key, message)
    )
    template = DTensor.from_local(torch.zeros(1, 1), mesh, [Shard(0)])
    values = torch.arange(count * 2.0).view(count, 2, 1, 1)[:, rank].unbind()
    weights = {name.format(at): DTensor(value, template._spec, requires_grad=False) for at, value in enumerate(values)}
    save(new_engine(), {"state_dict": weights}, path)
    return max(sizes)


EXPERT = "model.language_model.decoder.layers.0.mlp.experts.local_experts.{}.linear_fc1.weight"


@pytest.mark.parametrize(
    ("count", "name"),
    [
        pytest.param(2_000, "layers." * 600 + EXPERT, id="long names"),
        pytest.param(61_000, EXPERT, id="a large MoE", marks=pytest.mark.slow),
    ],
)
def test_a_plan_may_be_larger_than_the_store_allows_a_message_to_be(tmp_path, count, name):
    results = outcomes(2, save_many_sharded_tensors, tmp_path / "a.ckpt", count, name)
    assert all(is_ok for is_ok, _ in results), results
    assert results[1][1] > STORE_LIMIT
    weights = lightning_ckpt.load(tmp_path / "a.ckpt")["state_dict"]
    assert list(weights) == list(map(name.format, range(count)))
    assert torch.equal(torch.cat(list(weights.values())).flatten(), torch.arange(count * 2.0))
