"""The private names of other libraries that we lean on. Each Trainer checks them at start-up."""

import inspect

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.plugin import contract, model_checkpoint
from tests.support.files import names, run_python
from tests.support.ranks import run_ranks
from tests.support.training import Net, make_trainer


def test_model_checkpoint():
    assert all(callable(getattr(ModelCheckpoint, name)) for name in model_checkpoint._SAVING_METHODS)
    for name, replacement in model_checkpoint._REPLACEMENTS.items():
        theirs = inspect.signature(getattr(ModelCheckpoint, name)).parameters
        assert list(inspect.signature(replacement).parameters)[1:] == [name for name in theirs if name != "self"]
    assert set(ModelCheckpoint().state_dict()) - set(model_checkpoint._RECORD) == {"monitor", "dirpath"}


@pytest.mark.parametrize(
    ("owner", "method", "name"),
    [
        (Trainer, "save_checkpoint", "save_checkpoint"),
        (ModelCheckpoint, "_save_checkpoint", "_last_checkpoint_saved"),
        (ModelCheckpoint, "_save_last_checkpoint", "_link_checkpoint"),
        (_CheckpointConnector, "dump_checkpoint", "optimizer_state"),
        (_CheckpointConnector, "_restore_modules_and_callbacks", "resume_start"),
        (_TrainingEpochLoop, "run", "on_advance_end"),
    ],
)
def test_a_release_that_stops_calling_what_we_shadow_is_refused_at_start_up(tmp_path, monkeypatch, owner, method, name):
    function = getattr(owner, method)
    renamed = tuple(f"{own}_v2" if own == name else own for own in function.__code__.co_names)
    monkeypatch.setattr(function, "__code__", function.__code__.replace(co_names=renamed))
    with pytest.raises(
        CheckpointError, match=rf"cannot work with lightning 2\..*{method}.*{name}.*Upgrade lightning-ckpt"
    ):
        make_trainer(tmp_path, plugins=[SafeCheckpointIO()]).fit(Net())
    assert names(tmp_path) == []


def test_so_is_one_that_has_dropped_a_name(tmp_path, monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    contract._check_shared.cache_clear()
    with pytest.raises(CheckpointError, match=r"cannot work with torch .*torch\._C\._storage_Use_Count is gone"):
        make_trainer(tmp_path, plugins=[SafeCheckpointIO()])


def test_another_librarys_wrapper_is_no_move(tmp_path, monkeypatch):
    save = Trainer.save_checkpoint
    monkeypatch.setattr(Trainer, "save_checkpoint", lambda *arguments, **options: save(*arguments, **options))
    make_trainer(tmp_path, epochs=1, plugins=[SafeCheckpointIO()]).fit(Net())
    assert names(tmp_path / "checkpoints") == ["epoch=0-step=2.ckpt"]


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
    pytest.importorskip("torchao")
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

    values = torch.ones(2)
    weight = WeightWithDynamicFloat8CastTensor(values, None, torch.float8_e4m3fn)
    assert weight._tensor is values
    assert weight._precomputed_scale is None


def test_importing_the_package_imports_no_library():
    program = "import sys, lightning_ckpt; print(*sys.modules)"
    assert not {"torch", "lightning", "torchao"} & set(run_python("-c", program).stdout.split())
