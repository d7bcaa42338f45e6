"""`ckpt_path="last"` falls back, and says so. An explicit path never does."""

import logging
import shutil

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import CorruptCheckpointError, SafeCheckpointCallback, SafeCheckpointIO
from tests.support.faults import logged
from tests.support.files import damage, names
from tests.support.ranks import reuse_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer


def fit(root, epochs, resume=None, strategy="auto", layout="auto", save_last="link", plugin=True):
    record, plugins = Record(), [SafeCheckpointIO(layout=layout)] if plugin is True else None
    callbacks = record, every_epoch(root, save_last=save_last), *[SafeCheckpointCallback()] * (plugin == "callback")
    trainer = make_trainer(root, *callbacks, epochs=epochs, strategy=make_strategy(strategy), plugins=plugins)
    with logged(logging.WARNING) as lines:
        trainer.fit(Net(), ckpt_path=resume)
    return trainer.ckpt_path, record.losses, "".join(lines)


@pytest.mark.parametrize(
    ("strategy", "ranks", "layout"),
    [
        ("auto", 1, "file"),
        ("ddp", 2, "shards"),
        ("fsdp2", 2, "auto"),
        ("gathered", 2, "auto"),
        ("fsdp1 sharded", 2, "auto"),
    ],
)
def test_it_goes_on_from_the_newest_intact_checkpoint_and_says_why(tmp_path, strategy, ranks, layout):
    options = {"strategy": strategy, "layout": layout}
    _, reference, _ = reuse_ranks(ranks, fit, tmp_path, 4, **options)[0]
    for name in ("3.ckpt", "2.ckpt"):
        damage(tmp_path / name)
    results = reuse_ranks(ranks, fit, tmp_path, 4, "last", **options)
    assert {path for path, _, _ in results} == {str(tmp_path / "1.ckpt")}
    assert results[0][1] == reference[4:]
    assert f"FALLS BACK to {tmp_path}/1.ckpt. {tmp_path}/last.ckpt is damaged" in results[0][2]
    assert lightning_ckpt.load(tmp_path / "last.ckpt")["epoch"] == 3


@pytest.mark.parametrize(("plugin", "resumed"), [(True, "1.ckpt"), ("callback", "1.ckpt"), (False, None)])
def test_a_dangling_link_restarts_only_stock_from_step_zero(tmp_path, plugin, resumed):
    fit(tmp_path, 3)
    (tmp_path / "2.ckpt").unlink()
    path, _, log = fit(tmp_path, 3, "last", plugin=plugin)
    assert path == (resumed and str(tmp_path / resumed))
    assert ("last.ckpt links to 2.ckpt, which is gone" in log) == bool(plugin)


def test_a_run_that_died_before_its_first_last_goes_on_but_not_from_bare_weights(tmp_path):
    fit(tmp_path, 2, save_last=True)
    (tmp_path / "last.ckpt").unlink()
    make_trainer(tmp_path, every_epoch(tmp_path, filename="bare", save_weights_only=True), epochs=1).fit(Net())
    path, _, log = fit(tmp_path, 3, "last", save_last=True)
    assert (path, "There is no last checkpoint" in log) == (str(tmp_path / "1.ckpt"), True)


def test_a_dangling_link_outranks_an_older_last(tmp_path):
    fit(tmp_path, 1)
    fit(tmp_path, 4, "last")
    (tmp_path / "3.ckpt").unlink()
    path, _, log = fit(tmp_path, 4, "last")
    assert (path, "last-v1.ckpt links to 3.ckpt" in log) == (str(tmp_path / "2.ckpt"), True)


@pytest.mark.parametrize("lost", ["*", "*/index.jsonl"])
def test_a_last_that_has_lost_files_is_overwritten_after_the_fallback(tmp_path, lost):
    options = {"layout": "shards", "save_last": True}
    fit(tmp_path, 2, **options)
    for path in (tmp_path / "last.ckpt").glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.name == "manifest.json" or path.unlink()
    assert fit(tmp_path, 3, "last", **options)[0] == str(tmp_path / "1.ckpt")
    assert (lightning_ckpt.load(tmp_path / "last.ckpt")["epoch"], len(names(tmp_path / "last.ckpt"))) == (2, 2)


def test_a_first_run_starts_from_step_zero_with_lightnings_warning(tmp_path):
    torch.save({}, tmp_path / "pretrained.ckpt")
    with pytest.warns(UserWarning, match="there is no last checkpoint available"):
        path, losses, _ = fit(tmp_path, 1, "last")
    assert (path, len(losses)) == (None, 2)


def test_it_raises_when_nothing_is_intact(tmp_path, layout):
    fit(tmp_path, 2, layout=layout)
    damage(tmp_path / "1.ckpt")
    damage(tmp_path / "0.ckpt")
    with pytest.raises(CorruptCheckpointError, match="finds no intact checkpoint"):
        fit(tmp_path, 3, "last")
    assert names(tmp_path) == ["0.ckpt", "1.ckpt", "last.ckpt"]


def test_an_explicit_path_and_hpc_never_fall_back(tmp_path):
    fit(tmp_path, 2)
    damage(tmp_path / "1.ckpt")
    shutil.copy(tmp_path / "1.ckpt", tmp_path / "hpc_ckpt_1.ckpt")
    for path in (str(tmp_path / "last.ckpt"), "hpc"):
        with pytest.raises(CorruptCheckpointError, match=r"newest intact checkpoint beside it is .*0\.ckpt"):
            fit(tmp_path, 3, path)
