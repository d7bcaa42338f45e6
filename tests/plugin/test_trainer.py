"""Turning the plugin on, under each stock strategy."""

import copy
import logging
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, XLAStrategy
from lightning.pytorch.tuner import Tuner

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointCallback, SafeCheckpointIO
from lightning_ckpt.plugin.overrides import refuse_self_saving
from tests.support.compare import assert_same
from tests.support.files import names, run_python, stored_tensors
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer

STRATEGIES = [("auto", 1), ("ddp", 2), ("fsdp2", 2), ("gathered", 2)]


def fit(root, strategy="auto", way="io", epochs=2, resume=None, **options):
    record = Record()
    callbacks = [record, every_epoch(root), *[SafeCheckpointCallback()] * (way in ("callback", "both"))]
    plugins = [SafeCheckpointIO(**options)] if way in ("io", "both") else None
    trainer = make_trainer(root, *callbacks, epochs=epochs, strategy=make_strategy(strategy), plugins=plugins)
    if way == "attach":
        assert lightning_ckpt.attach(trainer) is lightning_ckpt.attach(trainer)
    trainer.fit(Net(seed=1 if resume else 0), ckpt_path=resume)
    assert sum(isinstance(callback, SafeCheckpointCallback) for callback in trainer.callbacks) == (way != "stock")
    return record


def is_ours(checkpoint):
    return (
        (checkpoint / "manifest.json").exists()
        if checkpoint.is_dir()
        else b"lightning_ckpt_v" in checkpoint.read_bytes()
    )


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize("way", ["io", "callback", "both", "attach"])
@pytest.mark.parametrize(("strategy", "ranks"), STRATEGIES)
def test_each_way_in_saves_and_resumes_exactly(tmp_path, strategy, ranks, way):
    """Its ranks are fresh, so nothing but the checkpoint can carry the run over."""
    reference = run_ranks(ranks, fit, tmp_path, strategy, way, epochs=3)[0]
    assert names(tmp_path) == ["0.ckpt", "1.ckpt", "2.ckpt"]
    assert is_ours(tmp_path / "1.ckpt")
    assert (tmp_path / "1.ckpt").is_dir() == (strategy == "fsdp2")
    resumed = run_ranks(ranks, fit, tmp_path / "resumed", strategy, way, epochs=3, resume=tmp_path / "1.ckpt")[0]
    assert resumed.losses == reference.losses[4:]
    assert_same(resumed.end, reference.end)


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(("strategy", "ranks"), STRATEGIES)
def test_what_stock_lightning_wrote_resumes_exactly(tmp_path, strategy, ranks):
    reference = reuse_ranks(ranks, fit, tmp_path, strategy, "stock", epochs=3)[0]
    assert not is_ours(tmp_path / "1.ckpt")
    ours, stock = (
        reuse_ranks(ranks, fit, tmp_path / way, strategy, way, epochs=3, resume=tmp_path / "1.ckpt")[0]
        for way in ("io", "stock")
    )
    assert ours.losses == reference.losses[4:]
    assert_same(ours.end, stock.end)  # not the reference: a stock directory may hold any rank's buffers


def test_stock_model_parallel_never_calls_a_checkpoint_io(tmp_path):
    reuse_ranks(2, fit_with_only_an_io, tmp_path)
    assert (tmp_path / "0.ckpt" / "meta.pt").exists()


def fit_with_only_an_io(root):
    trainer = make_trainer(root, every_epoch(root), epochs=1, strategy=make_strategy("fsdp2"))
    trainer.strategy.checkpoint_io = SafeCheckpointIO()
    trainer.fit(Net())


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(
    ("source", "layout", "target"),
    [
        (("ddp", 2), "file", ("fsdp2", 3)),
        (("ddp", 2), "shards", ("fsdp2", 3)),
        (("ddp", 2), "shards", ("auto", 1)),
        (("fsdp2", 4), "shards", ("ddp", 2)),
    ],
    ids=str,
)
def test_a_checkpoint_moves_between_strategies(tmp_path, source, layout, target):
    saved = reuse_ranks(source[1], fit, tmp_path, source[0], layout=layout)[0].end
    for record in reuse_ranks(target[1], fit, tmp_path / "moved", target[0], epochs=3, resume=tmp_path / "1.ckpt"):
        assert_same(record.start, saved)


class ListsItsParametersBackwards(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(list(self.parameters())[::-1], lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


def test_one_device_takes_sharded_optimizer_state_by_name_and_not_by_position(tmp_path):
    saved, resumed = reuse_ranks(2, fit, tmp_path, "fsdp2", epochs=1)[0], Record()
    trainer = make_trainer(tmp_path / "resumed", resumed, plugins=[SafeCheckpointIO()])
    trainer.fit(ListsItsParametersBackwards(), ckpt_path=tmp_path / "0.ckpt")
    assert_same(resumed.start["moments"], saved.end["moments"])


def test_shards_under_ddp_spread_the_writing_and_hold_what_stock_saves(tmp_path):
    records = reuse_ranks(2, fit, tmp_path / "ours", "ddp", layout="shards")
    reuse_ranks(2, fit, tmp_path / "stock", "ddp", "stock")
    written = [0, 0]
    for file, tensors in stored_tensors(tmp_path / "ours/1.ckpt").items():
        written[int(file[-13])] += sum(tensor.nbytes for tensor in tensors.values())
    assert min(written) > 0.45 * sum(written)
    means = [record.end["weights"]["layers.1.running_mean"] for record in records]
    assert not torch.equal(*means)  # so taking a buffer from rank 1 would show below
    ours, stock = lightning_ckpt.load(tmp_path / "ours/1.ckpt"), torch.load(tmp_path / "stock/1.ckpt")
    assert len(ours.pop("lightning_ckpt_ranks")) == 2
    assert_same({**ours, "callbacks": None}, {**stock, "callbacks": None})  # they hold the directory's name


WITHOUT_THE_PLUGIN = """
import sys
sys.modules["lightning_ckpt"] = None  # importing it now fails
import torch
from tests.support.training import Net
path = sys.argv[1]
loaded = [torch.load(path)["state_dict"], torch.load(path, mmap=True)["state_dict"]]
torch.save([dict(weights) for weights in (*loaded, Net.load_from_checkpoint(path).state_dict())], sys.argv[2])
"""


@pytest.mark.slow
def test_an_unsharded_checkpoint_opens_without_the_plugin(tmp_path):
    weights = fit(tmp_path).end["weights"]
    run_python("-c", WITHOUT_THE_PLUGIN, tmp_path / "1.ckpt", tmp_path / "read.pt")
    assert_same(torch.load(tmp_path / "read.pt"), [weights] * 3)


def test_load_from_checkpoint_takes_lightnings_arguments(tmp_path, layout):
    weights = fit(tmp_path, layout=layout).end["weights"]
    assert_same(dict(lightning_ckpt.load_from_checkpoint(Net, tmp_path / "1.ckpt").state_dict()), weights)
    with pytest.raises(RuntimeError, match=r"layers\.extra\.weight"):
        lightning_ckpt.load_from_checkpoint(Net, tmp_path / "1.ckpt", extra=True)
    with pytest.warns(UserWarning, match=r"layers\.extra\.weight"):
        assert lightning_ckpt.load_from_checkpoint(Net, tmp_path / "1.ckpt", extra=True, strict=False).hparams.extra


def test_a_trainer_that_names_neither_is_left_alone(tmp_path, caplog):
    shared = [every_epoch(tmp_path)]
    options = {"callbacks": shared, "logger": False, "accelerator": "cpu", "devices": 1, "max_epochs": 1}
    equipped = L.Trainer(plugins=[SafeCheckpointIO()], **options)
    equipped.fit(Net())
    caplog.clear()
    with caplog.at_level(logging.INFO, "lightning"):
        trainer = L.Trainer(**options)
        trainer.fit(Net())
        trainer.save_checkpoint(tmp_path / "plain.ckpt")
    assert "lightning_ckpt" not in caplog.text
    assert not any(isinstance(callback, SafeCheckpointCallback) for callback in trainer.callbacks)
    assert type(trainer.strategy.checkpoint_io) is TorchCheckpointIO
    assert not any(callable(vars(thing).get("save_checkpoint")) for thing in (trainer, trainer.strategy))
    assert "_save_checkpoint" not in vars(shared[0])
    assert not is_ours(tmp_path / "plain.ckpt")


def log_of_fit(root, strategy, **options):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).addHandler(handler)
    fit(root, strategy, **options)
    return [line for line in lines if "lightning_ckpt" in line and ": saved " not in line]


@pytest.mark.parametrize(
    ("strategy", "options", "expected"),
    [
        ("ddp", {}, "mode=thread (few tensors), layout=file (no tensor is sharded)"),
        ("gathered", {}, "mode=thread (few tensors), layout=file (no tensor is sharded)"),
        ("fsdp2", {}, "mode=thread (few tensors), layout=shards ('layers.0.weight' is sharded)"),
        ("ddp", {"mode": "sync", "layout": "shards"}, "mode=sync (as requested), layout=shards (as requested)"),
    ],
)
def test_one_line_says_what_was_chosen_and_why(tmp_path, strategy, options, expected):
    (line,), silence = run_ranks(2, log_of_fit, tmp_path, strategy, **options)
    assert expected in line
    assert silence == []


def test_a_trainer_still_pickles_after_a_fit(tmp_path):
    trainer = make_trainer(tmp_path, every_epoch(tmp_path), plugins=[SafeCheckpointIO()])
    module = Net()
    trainer.fit(module)
    for twin in (pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)):
        twin.lightning_module.layers[0].bias.data.fill_(7)
        twin.save_checkpoint(tmp_path / "twin.ckpt")
        assert lightning_ckpt.load(tmp_path / "twin.ckpt")["state_dict"]["layers.0.bias"].eq(7).all()


def fit_then_test(root, strategy):
    best = every_epoch(root, monitor="score", save_top_k=1)
    trainer = make_trainer(root, best, epochs=4, strategy=make_strategy(strategy), plugins=[SafeCheckpointIO()])
    module = Net()
    trainer.fit(module)
    first = trainer.test(module, ckpt_path="best", verbose=False)
    fresh = make_trainer(root, strategy=make_strategy(strategy), plugins=[SafeCheckpointIO()])
    assert fresh.test(Net(seed=5), ckpt_path=best.best_model_path, verbose=False) == first
    return first


@pytest.mark.parametrize(("strategy", "ranks"), STRATEGIES)
def test_testing_loads_the_best_checkpoint(tmp_path, strategy, ranks):
    assert reuse_ranks(ranks, fit_then_test, tmp_path, strategy)[0][0]["test_loss"] > 0


def test_the_tuner_restores_the_weights(tmp_path, layout):
    module = Net()
    before = copy.deepcopy(module.state_dict())
    trainer = make_trainer(tmp_path, plugins=[SafeCheckpointIO(layout=layout)])
    Tuner(trainer).lr_find(module, num_training=4, update_attr=False)
    assert_same(module.state_dict(), before)
    assert names(tmp_path) == []


SPAWN = """
import sys, torch, lightning_ckpt
from tests.support.training import Net, every_epoch, make_trainer
if __name__ == "__main__":
    module, root = Net(), sys.argv[1]
    plugins = [lightning_ckpt.SafeCheckpointIO(layout="shards")]
    make_trainer(root, every_epoch(root), devices=2, strategy="ddp_spawn", plugins=plugins).fit(module)
    torch.save(module.state_dict(), root + "/parent.pt")
"""


def test_ddp_spawn_hands_the_weights_to_its_parent(tmp_path):
    (tmp_path / "train.py").write_text(SPAWN)
    run_python(tmp_path / "train.py", tmp_path)
    assert_same(torch.load(tmp_path / "parent.pt"), lightning_ckpt.load(tmp_path / "1.ckpt")["state_dict"])


def use_rank_zero_alone(root):
    trainer = make_trainer(root, epochs=1, strategy="ddp", plugins=[SafeCheckpointIO(timeout=5)])
    trainer.fit(Net())
    if trainer.is_global_zero:
        trainer.strategy.save_checkpoint({"answer": 42}, root / "own.ckpt")
        assert trainer.strategy.load_checkpoint(root / "own.ckpt") == {"answer": 42}
    trainer.save_checkpoint(root / "all.ckpt")


def test_rank_zero_may_call_the_strategy_alone_as_with_stock(tmp_path):
    run_ranks(2, use_rank_zero_alone, tmp_path)
    assert {"own.ckpt", "all.ckpt"} <= set(names(tmp_path))


class SavesItself(DDPStrategy):
    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        torch.save(checkpoint, filepath)


def test_it_refuses_to_do_nothing(tmp_path):
    with pytest.raises(CheckpointError, match="cannot serve SavesItself, which has a save_checkpoint of its own"):
        make_trainer(tmp_path, strategy=SavesItself(), plugins=[SafeCheckpointIO()])
    with pytest.raises(CheckpointError, match="not inside AsyncCheckpointIO"):
        make_trainer(tmp_path, plugins=[AsyncCheckpointIO(SafeCheckpointIO())])
    with pytest.raises(CheckpointError, match="beside AsyncCheckpointIO"):
        make_trainer(tmp_path, SafeCheckpointCallback(), plugins=[AsyncCheckpointIO()]).fit(Net())


def test_deepspeed_and_xla_save_by_themselves_and_so_are_refused():
    for kind in (DeepSpeedStrategy, XLAStrategy):  # neither can be built without its library
        with pytest.raises(CheckpointError, match=f"cannot serve {kind.__name__}, which has a save_checkpoint"):
            refuse_self_saving(kind, is_sharding=False)


def ask_for_one_file(root):
    trainer = make_trainer(root, strategy=ModelParallelStrategy(2, 1), plugins=[SafeCheckpointIO(layout="file")])
    with pytest.raises(CheckpointError, match=r"'layers.0.weight' is sharded.*save_distributed_checkpoint=False"):
        trainer.fit(Net())
    return trainer.global_step


def test_the_file_layout_refuses_sharded_weights_before_the_first_step(tmp_path):
    assert run_ranks(2, ask_for_one_file, tmp_path) == [0, 0]
