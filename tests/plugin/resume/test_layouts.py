"""On another layout, ranks share a random stream exactly if the new run makes them share it."""

import random

import lightning as L
import numpy
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from tests.plugin.resume.support import Model, Program, rank
from tests.support.ranks import reuse_ranks


class SeededByReplica(Model):
    """Each data-parallel rank has its own seed, and so its own order."""

    def setup(self, stage):
        L.seed_everything(self.device_mesh["data_parallel"].get_local_rank(), verbose=False)

    def train_dataloader(self):
        return DataLoader(range(16), 2, shuffle=True)

    def training_step(self, batch):
        self.drawn = (random.random(), numpy.random.rand(), torch.rand(()).item())
        return self.loss(batch)

    def results(self):
        return self.drawn


def save_and_resume(root, saved_mesh, new_mesh):
    def program(mesh):
        options = {"strategy": ModelParallelStrategy(*mesh), "use_distributed_sampler": False, "epochs": 1}
        return Program(SeededByReplica, options=options)

    path, _ = program(saved_mesh).fit(root, saves="saves", numbers=[1]).saves[1]
    return program(new_mesh).fit(root, resume=path)


def test_replicas_that_become_tensor_parallel_peers_share_their_streams_and_their_batches(tmp_path):
    first, second = reuse_ranks(2, save_and_resume, tmp_path, (2, 1), (1, 2))
    assert (first.end["results"], first.batches) == (second.end["results"], second.batches)
    assert ["the ranks have changed" in line for line in first.warnings] == [True]


def test_peers_that_become_replicas_share_neither(tmp_path):
    first, second = reuse_ranks(2, save_and_resume, tmp_path, (1, 2), (2, 1))
    assert not set(first.end["results"]) & set(second.end["results"])
    assert first.batches != second.batches


def save_and_resume_on_a_mesh_of_the_users(root):
    def program(dimension):
        class OnItsOwnMesh(Model):
            def configure_model(self):
                fully_shard(self.head, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=(dimension,)))
                self.body.requires_grad_(False)
                torch.manual_seed(rank() if dimension == "data" else 0)

        return Program(OnItsOwnMesh, options={"strategy": "fsdp2", "epochs": 1})

    path, _ = program("data").fit(root, saves="saves", numbers=[1]).saves[1]
    return program("tensor").fit(root, resume=path).end["draws"]


@pytest.mark.slow
def test_a_mesh_that_lightning_does_not_know_counts_too(tmp_path):
    first, second = reuse_ranks(2, save_and_resume_on_a_mesh_of_the_users, tmp_path)
    assert first == second
