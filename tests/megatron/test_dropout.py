"""With dropout, tensor-parallel peers keep their replicated weights equal only while they share a random stream."""

import lightning as L
import pytest
import torch
import torch.distributed as dist

from examples.megatron_gpt import GPT
from tests.megatron.support import fit, sync

# isort: split
from megatron.core import parallel_state


class WithDropout(GPT):
    def configure_model(self):
        super().configure_model()
        for module in self.modules():
            if hasattr(module, "hidden_dropout"):
                module.hidden_dropout = 0.2
        torch.manual_seed(100 + parallel_state.get_data_parallel_rank())


class SeededByRank(WithDropout):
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
    fit(2, tmp_path, 3, module=WithDropout, compare=False)
    options = {"module": WithDropout, "callbacks": [ComparesThePeers(True)], "compare": False, "every": 0}
    assert len(fit(2, tmp_path, 7, resume=tmp_path / "3.ckpt", tensor_parallel=2, **options).losses) == 4


@pytest.mark.slow
def test_peers_with_streams_of_their_own_drift_apart(tmp_path):
    options = {"module": SeededByRank, "callbacks": [ComparesThePeers(False)], "compare": False, "every": 0}
    assert len(fit(2, tmp_path, 4, plugin=False, tensor_parallel=2, **options).losses) == 4
