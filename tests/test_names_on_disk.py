"""Names of this package that released checkpoints and users' configs contain. None of them may ever move."""

import io
import json
import pickle
import re
import zipfile
from importlib import import_module, metadata
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import lightning_ckpt
from lightning_ckpt import SafeCheckpointCallback, SafeCheckpointIO
from lightning_ckpt.checkpointer import own_values
from lightning_ckpt.engine.rank_local import overlay
from lightning_ckpt.formats import keys
from lightning_ckpt.plugin import patching
from tests.support.files import data_directory, names, save
from tests.support.training import Net, every_epoch, make_trainer

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("lightning_ckpt.plugin.io", "SafeCheckpointIO"),
        ("lightning_ckpt.plugin.callback", "SafeCheckpointCallback"),
        ("lightning_ckpt.plugin.entry_point", "equip_new_trainer"),
        ("lightning_ckpt.formats.skeleton", "stored_tensor"),
    ],
)
def test_each_is_defined_where_configs_and_pickles_look_for_it(module, name):
    assert getattr(import_module(module), name).__module__ == module


def test_installed_copies_name_the_entry_point():
    for package in ("lightning.pytorch", "pytorch_lightning"):
        (entry_point,) = metadata.entry_points(group=f"{package}.callbacks_factory", name="lightning_ckpt")
        assert entry_point.value == "lightning_ckpt.plugin.entry_point:equip_new_trainer"


def test_the_index_keeps_its_field_names(tmp_path):
    weight = torch.ones(2, 3).t()
    path = save({"a": weight, "b": weight.detach()}, tmp_path / "a.ckpt", layout="shards")
    lines = (data_directory(path) / "index.jsonl").read_text().splitlines()
    assert list(json.loads(lines[1])) == ["key", "address", "dtype", "shape", "stride", "same_as", "boxes"]


class Resumable(list):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(("make_loader", "kind"), [(list, "Tracked"), (Resumable, "Stateful"), (DataLoader, "Indexed")])
def test_a_resume_record_names_each_kind_of_loader_as_released(tmp_path, make_loader, kind):
    class OnOneLoader(Net):
        def training_step(self, batch):
            return super().training_step(torch.randn(4, 5))

        def train_dataloader(self):
            return make_loader([0, 1])

    make_trainer(tmp_path, every_epoch(tmp_path), epochs=1, plugins=[SafeCheckpointIO()]).fit(OnOneLoader())
    (record,) = lightning_ckpt.load(tmp_path / "0.ckpt")["lightning_ckpt_ranks"]
    assert torch.load(io.BytesIO(record))["kinds"] == [(kind, 0)]


def test_the_plugin_as_a_release_pickled_it_still_works(tmp_path):
    """Some libraries keep their Trainer's arguments as hyperparameters, so checkpoints hold these objects."""
    arguments = pickle.loads((FIXTURES / "version_1/plugin.pickle").read_bytes())
    (plugin,), (callback,) = arguments["plugins"], arguments["callbacks"]
    options = {"mode": "sync", "layout": "shards", "timeout": "2m", "max_host_memory": "1GB", "write_threads": 3}
    assert plugin.__getstate__() == SafeCheckpointIO(**options).__getstate__()
    assert isinstance(callback, SafeCheckpointCallback)
    make_trainer(tmp_path, callback, every_epoch(tmp_path), epochs=1).fit(Net())
    assert (tmp_path / "0.ckpt/manifest.json").exists()  # so the callback has installed that very IO
    assert "lightning_ckpt_ranks" not in lightning_ckpt.load(tmp_path / "0.ckpt")  # and exact_resume is still off


def test_so_does_a_model_checkpoint_that_a_release_pickled_with_its_patches(tmp_path):
    saver = pickle.loads((FIXTURES / "version_1/model_checkpoint.pickle").read_bytes())
    assert "_save_checkpoint" in vars(saver)
    saver.dirpath = str(tmp_path / "run")
    make_trainer(tmp_path, saver, epochs=1, plugins=[SafeCheckpointIO()]).fit(Net())
    assert names(tmp_path / "run") == ["epoch=0-step=2.ckpt", "last.ckpt"]
    assert lightning_ckpt.load(tmp_path / "run/last.ckpt")["global_step"] == 2


def test_so_do_a_strategy_and_a_loader_that_a_release_pickled_with_their_patches(tmp_path):
    arguments = torch.load(FIXTURES / "version_1/arguments.pt", weights_only=False)
    assert "save_checkpoint" in vars(arguments["strategy"])
    assert "_get_iterator" in vars(arguments["loader"])
    options = {"strategy": arguments["strategy"], "accelerator": "auto"}
    make_trainer(tmp_path, SafeCheckpointCallback(), every_epoch(tmp_path), **options).fit(Net(), arguments["loader"])
    assert lightning_ckpt.load(tmp_path / "1.ckpt")["global_step"] == 4


class KeepsItsTrainersArguments(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["callback"] = self.trainer.checkpoint_callback
        checkpoint["loader"], checkpoint["strategy"] = self.trainer.train_dataloader, self.trainer.strategy


def test_todays_patches_put_no_name_of_ours_into_a_checkpoint(tmp_path):
    saver = every_epoch(tmp_path)
    make_trainer(tmp_path, saver, epochs=1, plugins=[SafeCheckpointIO()]).fit(KeepsItsTrainersArguments())
    with zipfile.ZipFile(tmp_path / "0.ckpt") as archive:
        (pickled,) = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    assert b"ModelCheckpoint" in pickled
    assert set(re.findall(rb"lightning_ckpt\.[\w.]+", pickled)) == {b"lightning_ckpt.plugin.io"}
    assert b"Trainer\n" not in pickled
    restored = torch.load(tmp_path / "0.ckpt", weights_only=False)["callback"]
    assert restored._save_checkpoint.__func__ is type(saver)._save_checkpoint
    assert not patching.is_overridden(restored, "_save_checkpoint")  # So its saves go to the background again.


def test_the_keys_and_markers_that_checkpoints_hold():
    assert {
        value for value in vars(keys).values() if isinstance(value, str) and value.startswith("lightning_ckpt_")
    } >= {f"lightning_ckpt_{name}" for name in ("configs", "frozen", "overlays", "own", "ranks", "values")}
    assert overlay.AS_ON_RANK_ZERO == "lightning_ckpt: as on rank 0"
    assert own_values._TENSOR == "lightning_ckpt: a tensor"
