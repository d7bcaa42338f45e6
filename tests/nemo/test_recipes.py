"""NeMo's real recipes, MegatronStrategy, ModelCheckpoint and AutoResume."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import SafeCheckpointCallback, SafeCheckpointIO
from lightning_ckpt.commands.main import main
from tests.nemo.support import L, Watch, fiddle, llm, nl, run, train
from tests.support.docs import snippets
from tests.support.faults import held_writer, on_new_file
from tests.support.files import ROOT, damage, names, run_python
from tests.support.no_fork import forbid_fork
from tests.support.ranks import outcomes, run_ranks

EMBEDDING = "module.embedding.word_embeddings.weight"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Stock NeMo's own run, in which nothing is saved."""
    return run_ranks(2, train, tmp_path_factory.mktemp("reference"), change=never_save, plugin=False)[0]


def never_save(recipe):
    recipe.log.ckpt, recipe.trainer.enable_checkpointing, recipe.trainer.strategy.ckpt_async_save = None, False, False


def saved(root):
    return root / "run/checkpoints"


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_recipe_fits_saves_and_auto_resumes_exactly(tmp_path, reference, asynchronous, save_last):
    first = run_ranks(2, train, tmp_path, 4, asynchronous=asynchronous, save_last=save_last)[0]
    assert names(saved(tmp_path)) == ["step=3", "step=3-last"]
    last = saved(tmp_path) / "step=3-last"
    assert (names(last), last.is_symlink()) == (["context", "weights"], save_last == "link")
    lightning_ckpt.verify(last)
    resumed = run_ranks(2, train, tmp_path, asynchronous=asynchronous, save_last=save_last, seed=1)[0]
    assert (resumed["first step"], resumed["path"]) == (4, last / "weights")
    assert first["losses"] + resumed["losses"] == reference["losses"]
    assert names(saved(tmp_path))[-2:] == ["step=5", "step=5-last"]


@pytest.mark.parametrize("layout", [{"tensor": 2}, {"pipeline": 2}, {"pipeline": 2, "virtual_pipeline": 2}], ids=str)
def test_weights_and_optimizer_move_between_parallel_layouts(tmp_path, reference, layout):
    run_ranks(2, train, tmp_path, 2)
    run_ranks(2, train, tmp_path, 4, seed=1, **layout)
    resumed = run_ranks(2, train, tmp_path, seed=2)[0]
    assert resumed["losses"] == pytest.approx(reference["losses"][4:], abs=0.01)
    assert lightning_ckpt.load(saved(tmp_path) / "step=5", weights_only=False)["optimizer_states"][0]["step"] == 6


class Holds(L.Callback):
    """Training goes on from step 2 to 3 while the writer is held, and the checkpoints stay marked."""

    def on_train_start(self, trainer, module):
        self.stack = ExitStack()
        self.stack.enter_context(held_writer())

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 3:
            Watch.seen["while held"] = names(trainer.checkpoint_callback.dirpath)
            trainer.strategy.barrier()
            self.stack.close()


def with_callback(kind, recipe):
    recipe.trainer.callbacks.append(run.Config(kind))


def test_training_waits_neither_for_the_top_k_checkpoint_nor_for_the_last(tmp_path):
    seen = run_ranks(2, train, tmp_path, 4, partial(with_callback, Holds))[0]
    assert {"step=1-unfinished", "step=1-last-unfinished"} <= set(seen["while held"])
    assert names(saved(tmp_path)) == ["step=3", "step=3-last"]
    (state,) = lightning_ckpt.load(saved(tmp_path) / "step=3-last", weights_only=False)["callbacks"].values()
    assert state["last_model_path"] == str(saved(tmp_path) / "step=3-last.ckpt")


class FillsTheDisk(L.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 3:
            trainer.strategy.unwrapped_checkpoint_io.io.wait()
            self.listening = on_new_file(self.fail if trainer.global_rank == 1 else lambda: None)
            self.listening.__enter__()

    @staticmethod
    def fail():
        raise OSError(28, "No space left on device")


@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_failed_save_is_an_error_on_every_rank_and_auto_resume_takes_the_one_before(
    tmp_path, reference, asynchronous
):
    for ok, error in outcomes(2, train, tmp_path, 6, partial(with_callback, FillsTheDisk), asynchronous=asynchronous):
        assert (ok, "No space left on device" in error) == (False, True)
    assert run_ranks(2, train, tmp_path, asynchronous=asynchronous, seed=1)[0]["losses"] == reference["losses"][2:]


class Crashes(L.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 2:
            raise KeyError("crash")


def test_a_save_in_flight_at_an_exception_is_kept(tmp_path, reference):
    assert [ok for ok, _ in outcomes(2, train, tmp_path, 6, partial(with_callback, Crashes))] == [False, False]
    assert run_ranks(2, train, tmp_path, seed=1)[0]["losses"] == reference["losses"][2:]


def test_damage_is_named_with_a_checkpoint_that_is_intact(tmp_path):
    run_ranks(2, train, tmp_path, 2, asynchronous=False)
    damage(saved(tmp_path) / "step=1-last/weights")
    for ok, error in outcomes(2, train, tmp_path):
        assert (ok, f"beside it is {saved(tmp_path) / 'step=1/weights'}" in error) == (False, True)


def weights_only(recipe):
    recipe.log.ckpt.save_weights_only = True


def restore_from(path, recipe):
    recipe.resume.restore_config = run.Config(nl.RestoreConfig, path=str(path), load_artifacts=False)


@pytest.mark.parametrize("plugin", [True, False], ids=["ours", "NeMo's own"])
def test_a_base_model_is_restored_from_either_format(tmp_path, plugin):
    run_ranks(2, train, tmp_path / "base", 2, weights_only, plugin=plugin, asynchronous=False)
    base = saved(tmp_path / "base") / "step=1"
    assert (base / "weights/manifest.json").exists() == plugin
    restore = partial(restore_from, base)
    ours = run_ranks(2, train, tmp_path / "ours", 2, restore, seed=1)[0]
    assert ours["losses"] == run_ranks(2, train, tmp_path / "again", 2, restore, seed=2)[0]["losses"]
    if plugin:
        assert torch.equal(ours["weights"], lightning_ckpt.load(base, weights_only=False)["state_dict"][EMBEDDING])


def test_stock_nemo_restores_an_export(tmp_path):
    run_ranks(2, train, tmp_path, 2)
    out = tmp_path / "exported"
    assert main(["export", str(saved(tmp_path) / "step=1"), str(out), "--to", "megatron", "--strip-prefix", ""]) == 0
    seen = run_ranks(2, train, tmp_path / "stock", 1, partial(restore_and_never_save, out), plugin=False, seed=1)[0]
    assert torch.equal(
        seen["weights"], lightning_ckpt.load(saved(tmp_path) / "step=1", weights_only=False)["state_dict"][EMBEDDING]
    )


def restore_and_never_save(path, recipe):
    restore_from(path, recipe)
    never_save(recipe)


def with_dora(base, recipe):
    restore_from(base, recipe)
    recipe.model.model_transform = dora = run.Config(llm.peft.DoRA, target_modules=["linear_fc1", "linear_fc2"], dim=4)
    recipe.trainer.callbacks.append(dora)
    recipe.trainer.strategy.ddp.overlap_param_gather = False


def test_dora_adapters_are_saved_and_resumed(tmp_path):
    run_ranks(2, train, tmp_path / "base", 2, weights_only)
    dora = partial(with_dora, saved(tmp_path / "base") / "step=1")
    whole = run_ranks(2, train, tmp_path / "whole", 4, dora)[0]
    run_ranks(2, train, tmp_path, 2, dora)
    weights = saved(tmp_path) / "step=1-last/weights"
    assert "adapter_metadata.json" in names(weights)
    assert all(".adapter." in key for key in lightning_ckpt.load(weights, weights_only=False)["state_dict"])
    assert run_ranks(2, train, tmp_path, 4, dora, seed=1)[0]["losses"] == whole["losses"][2:]


def without_fork(*arguments, **options):
    forbid_fork()
    return train(*arguments, **options)


without_fork.makes_its_own_group = True


def test_it_saves_where_nemos_own_cannot_fork(tmp_path):
    run_ranks(2, without_fork, tmp_path / "ours", 2, asynchronous=False)
    (ok, _), _ = outcomes(2, without_fork, tmp_path / "stock", 2, plugin=False, asynchronous=False)
    assert not ok


def as_a_plugin(recipe):
    recipe.trainer.plugins = [recipe.trainer.plugins, run.Config(SafeCheckpointIO, mode="spawn")]


@pytest.mark.parametrize("way", [{"change": as_a_plugin, "plugin": False}, {}], ids=["plugins", "add_to_recipe"])
def test_either_way_in_leaves_a_context_that_nemo_loads(tmp_path, way):
    run_ranks(2, train, tmp_path, 2, **way)
    lightning_ckpt.verify(saved(tmp_path) / "step=1")
    assert run_ranks(1, load_context, saved(tmp_path) / "step=1/context") == [4]


def load_context(path):
    return nl.io.load_context(path).model.config.num_layers


def test_add_to_recipe_changes_only_the_callbacks():
    recipe = llm.llama32_1b.pretrain_recipe()
    plugins, callbacks = recipe.trainer.plugins, list(recipe.trainer.callbacks)
    for timeout in ("1m", "2m"):
        assert lightning_ckpt.nemo.add_to_recipe(recipe, timeout=timeout) is recipe
    *others, ours = recipe.trainer.callbacks
    assert (recipe.trainer.plugins is plugins, others, ours.io.timeout) == (True, callbacks, "2m")
    serializer = run.core.serialization.zlib_json.ZlibJSONSerializer()  # how a recipe travels to a cluster
    assert isinstance(
        fiddle.build(serializer.deserialize(serializer.serialize(recipe)).trainer.callbacks[-1]), SafeCheckpointCallback
    )
    with pytest.raises(TypeError, match=r"no option 'moed'\. Its options are mode, layout"):
        lightning_ckpt.nemo.add_to_recipe(recipe, moed="sync")
    with pytest.raises(TypeError, match="a recipe with a trainer"):
        lightning_ckpt.nemo.add_to_recipe(recipe.log)


@pytest.mark.parametrize("kind", [fiddle.Config, run.Config])
def test_a_trainers_config_may_have_no_callbacks_yet(kind):
    trainer = lightning_ckpt.nemo.add_to_recipe(kind(nl.Trainer, accelerator="cpu", logger=False), mode="sync")
    assert type(trainer.callbacks[0]) is kind
    assert fiddle.build(trainer).strategy.checkpoint_io._mode == "sync"


def test_the_package_does_not_import_nemo():
    program = (
        "import sys, lightning_ckpt as c; c.nemo.add_to_recipe, c.attach, c.SafeCheckpointIO(); print(*sys.modules)"
    )
    assert not {"nemo", "nemo_run", "fiddle", "megatron"} & set(run_python("-c", program).stdout.split())


def test_the_manuals_snippet():
    (text,) = snippets("python", ROOT / "docs/nemo.md")
    exec(text, given := {})
    assert isinstance(fiddle.build(given["recipe"].trainer.callbacks[-1]), SafeCheckpointCallback)
