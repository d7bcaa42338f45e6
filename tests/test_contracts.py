"""The methods that we replace and the private names that we use, and what happens when a release moves one.

At run time only names and signatures are checked. Whether Lightning still calls each method is checked here.
"""

import inspect
import tomllib
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _process_dataloader
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from packaging.requirements import Requirement
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.plugin import contract, model_checkpoint, patches
from lightning_ckpt.plugin.patches import Feature
from tests.support.faults import held_writer
from tests.support.files import ROOT, names, run_python
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, every_epoch, make_trainer

# Each of Lightning's methods on the left must go on calling the names on the right, or a patch would do nothing.
CALLS = {
    Trainer.save_checkpoint: "dump_checkpoint save_checkpoint barrier",
    Trainer._fit_impl: "_select_ckpt_path _run",
    Trainer._run: "setup register_signal_handlers",
    Trainer._teardown: "teardown",
    _process_dataloader: "process_dataloader _auto_add_worker_init_fn",
    Fabric.save: "save_checkpoint barrier",
    Fabric.load: "load_checkpoint barrier",
    _CallbackConnector.on_trainer_init: "_load_external_callbacks _reorder_callbacks",
    _CheckpointConnector._select_ckpt_path: "_parse_ckpt_path",
    _CheckpointConnector._restore_modules_and_callbacks: "resume_start",
    _CheckpointConnector.resume_start: "load_checkpoint",
    _CheckpointConnector.restore_model: "load_model_state_dict",
    _CheckpointConnector.restore_optimizers: "load_optimizer_state_dict",
    _CheckpointConnector.restore_training_state: "restore_loops",
    _CheckpointConnector.dump_checkpoint: "optimizer_state _get_lightning_module_state_dict",
    _CheckpointConnector._get_lightning_module_state_dict: "lightning_module_state_dict",
    _SignalConnector.register_signal_handlers: "_slurm_sigusr_handler_fn _sigterm_notifier_fn",
    LightningModule.log: "should_reset_tensors log",
    _CheckpointConnector.restore: "resume_start resume_end",
    _FitLoop.run: "setup_data reset on_advance_start",
    _FitLoop.setup_data: "_load_combined_loader_states _data_fetcher",
    _TrainingEpochLoop.run: "reset on_run_start advance on_advance_end",
    _TrainingEpochLoop.on_advance_end: "_should_check_val_fx update_lr_schedulers _batches_that_stepped",
    ModelCheckpoint._save_checkpoint: "save_checkpoint loggers after_save_checkpoint",
    ModelCheckpoint._save_last_checkpoint: "file_exists _link_checkpoint _save_checkpoint _should_remove_checkpoint",
    ModelCheckpoint._save_none_monitor_checkpoint: "_save_checkpoint _remove_checkpoint",
    ModelCheckpoint._update_best_and_save: "_save_checkpoint _remove_checkpoint",
    ModelCheckpoint._remove_checkpoint: "remove_checkpoint",
    DataLoader.__iter__: "_get_iterator _iterator",
}


@pytest.mark.parametrize("caller", CALLS, ids=lambda caller: caller.__qualname__)
def test_lightning_still_calls_what_we_replace(caller):
    assert set(CALLS[caller].split()) - set(inspect.unwrap(caller).__code__.co_names) == set()


def test_the_installed_releases_have_moved_nothing(tmp_path):
    assert contract.moves_in_trainer(make_trainer(tmp_path)) == {}
    assert contract.moves_in_fabric(Fabric(accelerator="cpu")) == {}


def test_we_know_all_that_model_checkpoint_keeps_of_its_checkpoints():
    assert all(callable(getattr(ModelCheckpoint, name)) for name in model_checkpoint.SAVING_METHODS)
    assert set(ModelCheckpoint().state_dict()) - set(model_checkpoint.RECORD_FIELDS) == {"monitor", "dirpath"}


def fit(root):
    """Returns the plugin's warnings. It fails unless both checkpoints are ours, and whole."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        trainer = make_trainer(root, every_epoch(root), plugins=[SafeCheckpointIO(layout="shards")])
        trainer.fit(Net())
        trainer.test(Net(), ckpt_path=root / "1.ckpt", verbose=False)
    assert [lightning_ckpt.load(root / name)["global_step"] for name in names(root)] == [2, 4]
    assert (root / "1.ckpt/manifest.json").exists()
    return [str(warning.message) for warning in warned if str(warning.message).startswith("lightning_ckpt")]


def as_lightnings(function):
    """Returns the function as if a module of Lightning's had defined it."""
    home = {**globals(), "__name__": "lightning.pytorch.next_release"}
    return types.FunctionType(function.__code__, home, function.__name__, function.__defaults__, function.__closure__)


def test_a_patch_release_that_adds_to_a_method_changes_nothing_and_its_addition_runs(tmp_path, monkeypatch):
    stock, added = ModelCheckpoint._save_checkpoint, []

    def _save_checkpoint(self, trainer, filepath, verbose=False):
        added.append((trainer.global_step, names(tmp_path).count("0.ckpt")))
        stock(self, trainer, filepath)
        if trainer.global_step == 2:
            added.append(names(tmp_path).count("0.ckpt"))
            release.set()

    monkeypatch.setattr(ModelCheckpoint, "_save_checkpoint", as_lightnings(_save_checkpoint))
    with held_writer() as release:
        assert fit(tmp_path) == []
    assert added[:2] == [(2, 0), 0]  # So the save was still in the background.
    assert added[2][0] == 4


def test_another_librarys_wrapper_is_no_move(tmp_path, monkeypatch):
    save = Trainer.save_checkpoint
    monkeypatch.setattr(Trainer, "save_checkpoint", lambda *arguments, **options: save(*arguments, **options))
    assert fit(tmp_path) == []


def test_a_release_may_pass_a_new_option_to_a_method(tmp_path, monkeypatch):
    def lightning_module_state_dict(self, verbose=False):
        given.append(verbose)
        return self.lightning_module.state_dict()

    given = []
    monkeypatch.setattr(Strategy, "lightning_module_state_dict", as_lightnings(lightning_module_state_dict))
    monkeypatch.setattr(
        _CheckpointConnector,
        "_get_lightning_module_state_dict",
        lambda self: self.trainer.strategy.lightning_module_state_dict(verbose=True),
    )
    assert (fit(tmp_path), given) == ([], [True, True])


def test_our_callback_arrives_even_if_a_release_passes_our_first_patch_by(tmp_path, monkeypatch):
    code = _CallbackConnector.on_trainer_init.__code__
    names = tuple("reorder" if name == "_reorder_callbacks" else name for name in code.co_names)
    monkeypatch.setattr(_CallbackConnector.on_trainer_init, "__code__", code.replace(co_names=names))
    monkeypatch.setattr(_CallbackConnector, "reorder", vars(_CallbackConnector)["_reorder_callbacks"], raising=False)
    assert fit(tmp_path) == []
    assert "lightning_ckpt_ranks" in lightning_ckpt.load(tmp_path / "0.ckpt")


def with_renamed_parameter(monkeypatch, owner, method, parameter):
    function = inspect.unwrap(getattr(owner, method))
    renamed = tuple(f"{name}_v2" if name == parameter else name for name in function.__code__.co_varnames)
    monkeypatch.setattr(function, "__code__", function.__code__.replace(co_varnames=renamed))


@pytest.mark.parametrize(
    ("owner", "method", "parameter", "feature"),
    [
        (ModelCheckpoint, "_link_checkpoint", "linkpath", Feature.LINK.value),
        (ModelCheckpoint, "file_exists", "filepath", "saving in the background"),
        (ModelCheckpoint, "_should_remove_checkpoint", "previous", "sparing the resumed checkpoint in a store"),
        (_TrainingEpochLoop, "on_advance_end", "data_fetcher", "exact resume"),
        (_CheckpointConnector, "_parse_ckpt_path", "state_fn", 'the fallback of ckpt_path="last"'),
        (_CallbackConnector, "_reorder_callbacks", "callbacks", "running before the other callbacks' setup"),
    ],
)
def test_a_changed_signature_turns_its_feature_off_with_one_warning(
    tmp_path, monkeypatch, owner, method, parameter, feature
):
    with_renamed_parameter(monkeypatch, owner, method, parameter)
    (warning,) = fit(tmp_path)
    assert warning.startswith(f"lightning_ckpt: {feature} is off, since ")
    assert f".{method} now takes (" in warning
    is_exact = "lightning_ckpt_ranks" in lightning_ckpt.load(tmp_path / "0.ckpt")
    assert is_exact == (method != "on_advance_end")


def test_a_dropped_name_turns_its_feature_off_too(tmp_path, monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    (warning,) = fit(tmp_path)
    assert "copying optimizer state late is off, since torch._C._storage_Use_Count is gone in torch 2." in warning


def test_a_move_that_would_make_checkpoints_wrong_is_refused_at_start_up(tmp_path, monkeypatch):
    with monkeypatch.context() as release:
        with_renamed_parameter(release, Strategy, "save_checkpoint", "filepath")
        with pytest.raises(CheckpointError, match=r"lightning 2\..*save_checkpoint now takes.*Upgrade lightning-ckpt"):
            make_trainer(tmp_path, plugins=[SafeCheckpointIO()])
    monkeypatch.delattr(torch._utils, "_rebuild_tensor_v2")
    with pytest.raises(CheckpointError, match=r"cannot work with torch .*_rebuild_tensor_v2 is gone"):
        make_trainer(tmp_path, plugins=[SafeCheckpointIO()])


def test_only_the_table_replaces_methods():
    """Each row is installed somewhere, and no module of the plugin sets another object's method by itself."""
    everything = "".join(file.read_text() for file in (ROOT / "lightning_ckpt/plugin").rglob("*.py"))
    rows = [name for name, value in vars(patches).items() if name.isupper() and name[0] != "_" and name != "TABLE"]
    assert [name for name in rows if f"patches.{name}" not in everything] == []
    # Our own classes have the first two, and the third is also the name of Lightning's logger.
    replaced = {patch.name for patch in patches.TABLE} - {"save_checkpoint", "run", "log"}
    assert [name for name in replaced if f".{name} = " in everything] == []


@pytest.mark.parametrize(
    ("package", "version"),
    [("torch", "2.8.0a0+5228986c39.nv25.6"), ("torch", "2.99.0"), ("torch", "3.0.0"), ("lightning", "2.99.0")],
)
def test_later_releases_and_nvidias_builds_may_be_installed(package, version):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (requirement,) = (found for found in map(Requirement, dependencies) if found.name == package)
    assert requirement.specifier.contains(version, prereleases=True)


def test_torch_storages():
    tensor = torch.ones(2)
    storage = tensor.__reduce_ex__(2)[1][0]
    assert storage._pickle_storage_type() == "FloatStorage"
    before = torch._C._storage_Use_Count(storage._untyped_storage._cdata)
    view = tensor[1:]
    assert torch._C._storage_Use_Count(storage._untyped_storage._cdata) == before + 1
    del view
    assert torch._C._storage_Use_Count(storage._untyped_storage._cdata) == before
    assert "overall_storage" in inspect.signature(torch.serialization._load).parameters


def use_torch_distributed():
    store = dist.distributed_c10d._get_default_store()
    store.clone().set("key", "value")
    return store.get("key"), DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)))._local_tensor.tolist()


def test_torch_distributed():
    assert reuse_ranks(1, use_torch_distributed) == [(b"value", [1, 1])]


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
