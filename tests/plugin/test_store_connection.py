"""A fit uses torch's own connection to the store, and lets that store close with its process group."""

import os
import socket

import pytest
import torch.distributed as dist

from lightning_ckpt import SafeCheckpointIO
from tests.engine.test_shared_client import connections_to_the_store
from tests.support.processes import eventually
from tests.support.ranks import run_ranks
from tests.support.training import Net, every_epoch, make_trainer


def count_connections_in_a_fit(root):
    counts = [connections_to_the_store()]

    class Counting(Net):
        def on_train_batch_end(self, *_):
            counts.append(connections_to_the_store())

    make_trainer(root, every_epoch(root), strategy="ddp", plugins=[SafeCheckpointIO()]).fit(Counting())
    return counts


def test_a_fit_opens_no_connection_beside_torchs(tmp_path):
    assert run_ranks(2, count_connections_in_a_fit, tmp_path) == [[1] * 5] * 2


def fit_and_destroy_the_group(root, keeps_the_store):
    """Returns whether the store still listens, while the Trainer is alive. If not, it trains in a new group."""
    rank, address = dist.get_rank(), ("127.0.0.1", int(os.environ["MASTER_PORT"]))
    trainer = make_trainer(root, every_epoch(root), strategy="ddp", plugins=[SafeCheckpointIO()])
    trainer.fit(Net())
    kept = trainer.strategy.checkpoint_io._engine.all_ranks().keep_open() if keeps_the_store else None
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        with socket.socket() as probe:
            (root / "listens" if probe.connect_ex(address) == 0 else root / "closed").touch()
    eventually(lambda: (root / "listens").exists() or (root / "closed").exists())
    if (root / "closed").exists():
        dist.init_process_group("gloo", rank=rank, world_size=2)
        trainer.fit_loop.max_epochs = 3
        trainer.fit(Net())
    del kept
    return (root / "listens").exists()


@pytest.mark.parametrize("keeps_the_store", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_store_closes_with_its_group_so_that_a_new_group_starts_afresh(tmp_path, keeps_the_store):
    assert run_ranks(2, fit_and_destroy_the_group, tmp_path, keeps_the_store) == [keeps_the_store] * 2
    assert (tmp_path / "2.ckpt").exists() != keeps_the_store
