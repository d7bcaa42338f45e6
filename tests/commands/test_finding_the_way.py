"""`inspect` and `list_checkpoints` say what each of a run's checkpoints has scored."""

import argparse
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf

from lightning_ckpt import CheckpointError, SafeCheckpointIO, list_checkpoints
from tests.support.files import damage, save
from tests.support.training import Net, every_epoch, make_trainer

SCORES = [2.0, 1.0, 0.0, 4.0]  # What `Net` logs in the last step of each epoch.


def train(root, *savers, layout="file"):
    plugins = [] if layout == "stock" else [SafeCheckpointIO(layout=layout)]
    make_trainer(root, *savers, epochs=4, plugins=plugins).fit(Net(width=7))


@pytest.mark.parametrize(("layout", "mode", "best"), [("file", "min", 2), ("shards", "max", 3), ("stock", "min", 2)])
def test_each_score_is_shown_and_the_best_is_marked(tmp_path, command, layout, mode, best):
    train(tmp_path, every_epoch(tmp_path / "run", monitor="score", mode=mode), layout=layout)
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    expected = [(f"{run}/{epoch}.ckpt", 2 * epoch + 2, {"score": score}) for epoch, score in enumerate(SCORES)]
    assert [(each.path, each.step, each.scores) for each in list_checkpoints(run)] == expected
    _, data, text = command("inspect", run)
    assert [(row["path"], row["step"], row["scores"]) for row in data["checkpoints"]] == expected
    assert [row["best"] for row in data["checkpoints"]] == [epoch == best for epoch in range(4)]
    assert [line.split()[0] for line in text.splitlines() if "(best)" in line] == [f"{best}.ckpt"]
    _, data, text = command("inspect", run / "0.ckpt")
    assert data["hyperparameters"] == {"width": 7, "seed": 0, "extra": False}
    assert ["width", "7"] in map(str.split, text.splitlines())


def test_last_has_its_own_score_and_not_that_of_the_best(tmp_path):
    train(tmp_path, ModelCheckpoint(tmp_path, "best", "score", save_last=True, save_top_k=2))
    listed = list_checkpoints(tmp_path)
    assert [each.scores["score"] for each in listed] == [SCORES[each.step // 2 - 1] for each in listed]


def test_only_finished_checkpoints_are_listed(tmp_path):
    assert list_checkpoints(tmp_path / "not yet") == []
    paths = [save({"step": step, "a": torch.ones(9)}, tmp_path / f"{step}.ckpt") for step in (10, 9, 11)]
    damage(paths[1])
    (tmp_path / "unfinished.ckpt").mkdir()
    with pytest.warns(UserWarning, match=r"leaving out .*9\.ckpt"):
        assert [(each.step, each.scores) for each in list_checkpoints(tmp_path)] == [(10, {}), (11, {})]
    with pytest.raises(CheckpointError, match="Give the directory that holds it"):
        list_checkpoints(paths[0])


def test_hyperparameters_of_any_class_come_as_plain_values(tmp_path, command):
    values = {
        "args": argparse.Namespace(lr=float("inf")),
        "config": OmegaConf.create({"sizes": [1, 2]}),
        "data": Path("/data/set"),
        "kind": torch.nn.ReLU,
    }
    data = command("inspect", save({"hyper_parameters": values}, tmp_path / "a.ckpt"))[1]
    assert data["hyperparameters"] == {
        "args": {"lr": "inf"},
        "config": {"sizes": [1, 2]},
        "data": "/data/set",
        "kind": "torch.nn.modules.activation.ReLU",
    }


def test_text_from_a_checkpoint_cannot_command_the_terminal(tmp_path, command):
    text = "a\x1b[2J\r\n\x9b\u202eé"
    a = save({"state_dict": {text: torch.full((1,), torch.nan)}, "hyper_parameters": {text: text}}, tmp_path / "a.ckpt")
    b = save({"state_dict": {}}, tmp_path / "b\x1b.ckpt")
    for arguments in (("inspect", a, "--tensors"), ("inspect", tmp_path), ("diff", a, b), ("verify", a, "--finite")):
        printed = command(*arguments)[2]
        assert printed.replace("\n", "").isprintable()
        assert r"a\x1b[2J\r\n\x9b\u202eé" in printed
    assert command("inspect", a)[1]["hyperparameters"] == {text: text}
