"""The names of Megatron's that we lean on. When a release moves one, this fails first."""

from importlib import import_module

import lightning as L
import pytest

from examples.megatron_gpt import GPT, MegatronStrategy
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.adapters.megatron import loaded
from tests.megatron.support import fit
from tests.support.ranks import run_ranks
from tests.support.training import make_trainer


def move_and_fit(root):
    import_module("megatron.core.models.mimo")  # Later releases import it only as they make the optimizer.
    del loaded("optimizer.optimizer").MegatronOptimizer
    with pytest.raises(CheckpointError, match=r"megatron-core .*optimizer\.MegatronOptimizer is gone"):
        make_trainer(root, strategy=MegatronStrategy(), plugins=[SafeCheckpointIO()]).fit(GPT())


def test_a_release_that_has_moved_a_name_is_refused_at_start_up(tmp_path):
    run_ranks(1, move_and_fit, tmp_path)


class LooksInside(L.Callback):
    def on_train_start(self, trainer, module):
        chunk, (optimizer,) = module.chunks[0], module.optimizer.chained_optimizers
        expected = {
            chunk: "remove_forward_pre_hook_handles bucket_groups expert_parallel_bucket_groups ddp_config",
            chunk.bucket_groups[0]: "param_gather_dispatched param_gather_handle grad_reduce_handle buckets",
            optimizer: "shard_fp32_groups model_fp32_groups shard_float16_groups model_float16_groups model_chunks "
            "shard_fp32_from_float16_groups model_param_gbuf_map data_parallel_group_idx is_stub_optimizer grad_scaler",
        }
        assert [name for owner, names in expected.items() for name in names.split() if not hasattr(owner, name)] == []
        assert optimizer.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 is False


def test_what_is_read_from_live_objects_exists(tmp_path):
    assert fit(1, tmp_path, 1, plugin=False, every=0, callbacks=[LooksInside()]).losses
