"""The names of Megatron's that we lean on. When a release moves one, this fails first."""

import functools

import lightning as L
import pytest

from lightning_ckpt.adapters.megatron import loaded
from tests.megatron.support import fit


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("dist_checkpointing.mapping", "ShardedTensor ShardedTensorFactory ShardedObject LocalNonpersistentObject"),
        ("distributed.data_parallel_base", "_BaseDataParallel"),
        ("distributed.distributed_data_parallel", "DistributedDataParallel.disable_forward_pre_hook"),
        ("optimizer.optimizer", "MegatronOptimizer"),
        ("optimizer.distrib_optimizer", "DistributedOptimizer._get_model_param_range_map"),
        ("optimizer.distrib_optimizer", "DistributedOptimizer._copy_main_params_to_param_buffer"),
        ("optimizer.cpu_offloading.hybrid_optimizer", "HybridDeviceOptimizer._update_fp32_params_by_new_state"),
        ("tensor_parallel.random", "_CUDA_RNG_STATE_TRACKER get_cuda_rng_tracker"),
        ("transformer.module", "Float16Module"),
        ("transformer.utils", "sharded_state_dict_default"),
    ],
)
def test_what_is_looked_up_by_name_exists(module, names):
    assert loaded(module) is not None
    for name in names.split():
        functools.reduce(getattr, name.split("."), loaded(module))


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
