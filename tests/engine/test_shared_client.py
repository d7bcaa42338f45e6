"""The ranks share torch's connection to the store, and neither side holds the other up."""

import os
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import lightning_ckpt
from lightning_ckpt.engine import liveness, shared_client
from lightning_ckpt.engine.coordinator import LOCAL, connect
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.requests import SaveRequest
from lightning_ckpt.engine.task import Task
from lightning_ckpt.options import EngineOptions
from tests.support.faults import held_writer
from tests.support.processes import eventually
from tests.support.ranks import reuse_ranks, run_ranks


def connections_to_the_store():
    port = int(os.environ["MASTER_PORT"])
    return sum(bool(link.raddr) and link.raddr.port == port for link in psutil.Process().net_connections())


def make_a_group_while_a_background_step_waits():
    channel = connect(60, LOCAL).open("test", "a test")
    if dist.get_rank() == 0:
        dist.destroy_process_group(dist.new_group())
        return channel.agree("step", dist.get_rank, list)
    step = Task(lambda: channel.agree("step", dist.get_rank, list))
    time.sleep(0.2)
    dist.destroy_process_group(dist.new_group())
    return step.result()


def test_a_background_save_that_waits_does_not_hold_up_torch():
    assert reuse_ranks(2, make_a_group_while_a_background_step_waits) == [[0, 1]] * 2


def wait_in_torch_for_a_rank_that_waits_for_the_save(blocked_rank, held_up_seconds, timeout):
    """The save takes longer than a rank on another host may go without a heartbeat."""
    mock.patch.object(shared_client, "HELD_UP_SECONDS", held_up_seconds).start()
    mock.patch.object(liveness.Process, "is_running_here", False).start()
    mock.patch.multiple(liveness, BEAT_SECONDS=0.5, SILENT_BEATS=3).start()
    channel, is_blocked = connect(timeout, LOCAL).open("test", "a test"), dist.get_rank() == blocked_rank
    step = Task(lambda: channel.agree("step", lambda: time.sleep(6 * is_blocked) or dist.get_rank(), list))
    if not is_blocked:
        step.finished.wait()
    dist.new_group()
    return step.result(), connections_to_the_store()


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("blocked_rank", [1, 0])
def test_torch_does_not_hold_up_a_background_save_or_the_heartbeat(blocked_rank):
    assert run_ranks(2, wait_in_torch_for_a_rank_that_waits_for_the_save, blocked_rank, 0.2, 60) == [([0, 1], 1)] * 2


@pytest.mark.slow
def test_without_detours_it_would():
    with pytest.raises(AssertionError, match=r"Ranks \[1\] did not reach"):
        run_ranks(2, wait_in_torch_for_a_rank_that_waits_for_the_save, 1, 3600, 60)


def destroy_the_group_during_a_save(path):
    engine = Engine(EngineOptions(timeout=20))
    request = SaveRequest(state={"weight": torch.ones(3)}, path=path, coordinator=engine.all_ranks(), background=True)
    with held_writer() as release:
        engine.save(request)
        dist.destroy_process_group()
        release.set()
        engine.wait()
    eventually(lambda: connections_to_the_store() == 0)


def test_a_save_in_flight_outlives_the_group(tmp_path):
    run_ranks(2, destroy_the_group_during_a_save, tmp_path / "a.ckpt")
    lightning_ckpt.verify(tmp_path / "a.ckpt")
