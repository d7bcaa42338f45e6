"""Dropout draws from the tracker's streams, and from a default one that tensor-parallel peers must share."""

import lightning as L
import pytest
import torch
import torch.distributed as dist

from examples.megatron_gpt import GPT
from tests.megatron.support import fit, sync

# isort: split
from megatron.core import parallel_state
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker


class KeepsItsSeeds(GPT):
    """Notes the tracker's streams as they are seeded, and puts them back once the checkpoint has been loaded."""

    def configure_model(self):
        super().configure_model()
        self.seeded = dict(get_cuda_rng_tracker().get_states())

    def on_train_start(self):
        loaded = get_cuda_rng_tracker().get_states()["model-parallel-rng"]
        assert torch.equal(loaded, self.seeded["model-parallel-rng"]) == (self.hparams.tensor_parallel == 1)
        get_cuda_rng_tracker().set_states(self.seeded)


def test_a_resume_needs_the_trackers_streams_and_gets_them_on_the_same_layout_only(tmp_path):
    options = {"resume": tmp_path / "3.ckpt", "every": 0, "compare": False}
    reference = fit(2, tmp_path, 4, tensor_parallel=2, compare=False).losses[3:]
    assert fit(2, tmp_path, 4, tensor_parallel=2, **options).losses == reference
    assert fit(2, tmp_path, 4, tensor_parallel=2, module=KeepsItsSeeds, **options).losses != reference
    assert len(fit(2, tmp_path, 4, module=KeepsItsSeeds, **options).losses) == 1


class SeededByReplica(GPT):
    def configure_model(self):
        super().configure_model()
        torch.manual_seed(100 + parallel_state.get_data_parallel_rank())


class SeededByRank(SeededByReplica):
    def on_train_epoch_start(self):
        torch.manual_seed(self.global_rank)


class ComparesThePeers(L.Callback):
    def __init__(self, expect_equal):
        self.expect_equal = expect_equal

    def on_train_end(self, trainer, module):
        sync(module)
        norms = torch.cat([value.detach().float() for name, value in module.named_parameters() if "norm" in name])
        dist.all_gather(both := [torch.empty_like(norms), torch.empty_like(norms)], norms)
        assert torch.equal(*both) == self.expect_equal


def test_replicas_that_are_resumed_as_peers_keep_equal_norm_weights(tmp_path):
    fit(2, tmp_path, 3, module=SeededByReplica, compare=False)
    options = {"module": SeededByReplica, "callbacks": [ComparesThePeers(True)], "compare": False, "every": 0}
    assert len(fit(2, tmp_path, 7, resume=tmp_path / "3.ckpt", tensor_parallel=2, **options).losses) == 4


@pytest.mark.slow
def test_peers_with_streams_of_their_own_drift_apart(tmp_path):
    options = {"module": SeededByRank, "callbacks": [ComparesThePeers(False)], "compare": False, "every": 0}
    assert len(fit(2, tmp_path, 4, plugin=False, tensor_parallel=2, **options).losses) == 4
