"""The private names of other libraries that we lean on. When a release moves one, these fail first."""

import inspect

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from lightning_ckpt.plugin import model_checkpoint
from tests.support.files import run_python
from tests.support.ranks import run_ranks


def test_model_checkpoint():
    assert all(callable(getattr(ModelCheckpoint, name)) for name in model_checkpoint._SAVING_METHODS)
    for name, replacement in model_checkpoint._REPLACEMENTS.items():
        theirs = inspect.signature(getattr(ModelCheckpoint, name)).parameters
        assert list(inspect.signature(replacement).parameters)[1:] == [name for name in theirs if name != "self"]
    assert set(ModelCheckpoint().state_dict()) - set(model_checkpoint._RECORD) == {"monitor", "dirpath"}
    # Our replacement of `_save_checkpoint` must do everything that it does.
    assert set(ModelCheckpoint._save_checkpoint.__code__.co_names) == {
        *("save_checkpoint", "save_weights_only", "global_step", "_last_global_step_saved", "_last_checkpoint_saved"),
        *("is_global_zero", "loggers", "after_save_checkpoint", "proxy"),
    }


def test_strategies():
    assert ModelParallelStrategy(save_distributed_checkpoint=False)._save_distributed_checkpoint is False
    assert ModelParallelStrategy().lightning_restore_optimizer is False
    trainer = Trainer(accelerator="cpu", logger=False)
    assert trainer.strategy._checkpoint_io is None
    assert "load_checkpoint" in trainer._checkpoint_connector.resume_start.__code__.co_names
    assert "_parse_ckpt_path" in trainer._checkpoint_connector._select_ckpt_path.__code__.co_names
    assert "_slurm_sigusr_handler_fn" in trainer._signal_connector.register_signal_handlers.__code__.co_names
    assert FSDPStrategy(state_dict_type="sharded")._state_dict_type == "sharded"


def test_the_fit_loop():
    loop = Trainer(accelerator="cpu", logger=False).fit_loop
    calls = {
        loop.run: ["setup_data", "reset", "on_run_start", "on_advance_start", "advance", "on_advance_end"],
        loop.setup_data: ["_load_combined_loader_states", "iter"],
        loop.epoch_loop.run: ["reset", "on_run_start", "advance", "on_advance_end"],
        loop.epoch_loop.on_advance_end: ["_skip_next_val", "update_lr_schedulers", "_batches_that_stepped"],
        torch.utils.data.DataLoader.__iter__: ["_get_iterator"],
    }
    for method, names in calls.items():
        assert [name for name in method.__code__.co_names if name in names] == names


def test_torch_storages():
    storage = torch.ones(2).__reduce_ex__(2)[1][0]
    assert storage._pickle_storage_type() == "FloatStorage"
    assert torch._C._storage_Use_Count(storage._untyped_storage._cdata) >= 1
    assert "overall_storage" in inspect.signature(torch.serialization._load).parameters


def use_torch_distributed():
    store = dist.distributed_c10d._get_default_store()
    store.clone().set("key", "value")
    return store.get("key"), DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)))._local_tensor.tolist()


def test_torch_distributed():
    assert run_ranks(1, use_torch_distributed) == [(b"value", [1, 1])]


def test_torchao():
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

    values = torch.ones(2)
    weight = WeightWithDynamicFloat8CastTensor(values, None, torch.float8_e4m3fn)
    assert weight._tensor is values
    assert weight._precomputed_scale is None


def test_importing_the_package_imports_no_library():
    program = "import sys, lightning_ckpt; print(*sys.modules)"
    assert not {"torch", "lightning", "torchao"} & set(run_python("-c", program).stdout.split())
