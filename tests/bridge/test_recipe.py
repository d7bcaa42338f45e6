"""What `add_to_recipe` does to a recipe, what it refuses, and how its options reach the ranks."""

import copy
import logging
import re
from datetime import timedelta

import pytest

import lightning_ckpt
from lightning_ckpt.bridge.recipe import options_in
from lightning_ckpt.nemo import add_to_recipe
from tests.bridge.support import TINY, Watch, apply, one_rank, our_recipe, tiny_recipe, tracked, train, train_and_fail
from tests.bridge.test_saves import MustNotStep
from tests.support.docs import snippets
from tests.support.faults import logged
from tests.support.files import ROOT, run_python
from tests.support.ranks import outcomes, run_ranks

# isort: split
from megatron.bridge.models.distillation_provider import convert_to_distillation_provider
from megatron.bridge.models.megatron_mimo.megatron_mimo_config import (
    MegatronMIMOParallelismConfig,
    ModuleParallelismConfig,
)
from megatron.bridge.models.megatron_mimo.megatron_mimo_provider import MegatronMIMOProvider
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training.config import ConfigContainer, InProcessRestartConfig
from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides
from megatron.core.utils import unwrap_model
from modelopt.torch.opt.conversion import ModeloptStateManager

UNSERVED = {
    "checkpoint.save": "msc://profile/run",
    "checkpoint.ckpt_format": "fsdp_dtensor",
    "checkpoint.non_persistent_ckpt_type": "local",
    "checkpoint.non_persistent_save_interval": 10,
    "checkpoint.also_save_hf_checkpoint": True,
    "checkpoint.load_main_params_from_ckpt": True,
    "peft": LoRA(),
    "dist.use_megatron_fsdp": True,
    "dist.use_torch_fsdp2": True,
    "ddp.use_megatron_fsdp": True,
    "dist.use_decentralized_pg": True,
    "model.restore_modelopt_state": True,
    "model.moe_mlp_glu_interleave_size": 32,
    "model.moe_shared_expert_glu_interleave_size": 32,
    "optimizer.use_layer_wise_distributed_optimizer": True,
    "optimizer.optimizer": "dist_muon",
    "inprocess_restart": InProcessRestartConfig(enabled=True),
}


@pytest.mark.parametrize("setting", UNSERVED)
def test_a_setting_that_is_not_served_is_refused_by_name(tmp_path, setting):
    recipe = tiny_recipe(tmp_path, {setting: UNSERVED[setting]})
    with pytest.raises(lightning_ckpt.CheckpointError, match=rf"\n- {re.escape(setting)}\b"):
        add_to_recipe(recipe)
    assert recipe.checkpoint.custom_manager_class is None
    assert f"`{setting}" in (ROOT / "docs/bridge.md").read_text()


@pytest.mark.parametrize("setting", ["checkpoint.non_persistent_save_interval", "model.moe_mlp_glu_interleave_size"])
def test_one_that_is_made_afterwards_is_refused_before_the_first_step(tmp_path, setting):
    errors = train_and_fail(apply(our_recipe(tmp_path), {setting: UNSERVED[setting]}), MustNotStep())
    assert all(f"- {setting}=" in error for error in errors)


def test_distillation_and_several_layouts_in_one_model_are_refused(tmp_path):
    student, teacher = (tiny_recipe(None).model for _ in range(2))
    with pytest.raises(lightning_ckpt.CheckpointError, match=r"model\.teacher"):
        add_to_recipe(apply(tiny_recipe(tmp_path), {"model": convert_to_distillation_provider(student, teacher)}))
    layouts = MegatronMIMOParallelismConfig(module_parallelisms={"language": ModuleParallelismConfig()})
    with pytest.raises(lightning_ckpt.CheckpointError, match=r"model\.megatron_mimo_parallelism_config"):
        add_to_recipe(
            apply(tiny_recipe(tmp_path), {"model": MegatronMIMOProvider(megatron_mimo_parallelism_config=layouts)})
        )


class ConvertsTheModel(Watch):
    def on_train_start(self, context):
        ModeloptStateManager(unwrap_model(context.model)[0], init_state=True)


def test_a_model_that_modelopt_has_converted_is_not_saved_without_that_state(tmp_path):
    assert all("ModelOpt has converted" in error for error in train_and_fail(our_recipe(tmp_path), ConvertsTheModel()))


def test_another_manager_is_not_replaced(tmp_path):
    with pytest.raises(lightning_ckpt.CheckpointError, match=r"custom_manager_class='their\.Manager'"):
        our_recipe(tmp_path, {"checkpoint.custom_manager_class": "their.Manager"})


@pytest.mark.parametrize(("option", "value"), [("mode", "fork"), ("layout", "file"), ("timeuot", 5)])
def test_a_wrong_option_is_refused_at_once(tmp_path, option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        our_recipe(tmp_path, **{option: value})


def test_the_options_survive_a_copy_and_bridges_overrides_and_a_second_call_replaces_them(tmp_path):
    recipe = our_recipe(tmp_path, timeout=timedelta(seconds=1.5), max_host_memory="1.5 GiB", write_threads=2)
    recipe = process_config_with_overrides(copy.deepcopy(recipe), cli_overrides=["train.train_iters=9"])
    assert recipe.train.train_iters == 9
    expected = {"timeout": "1500ms", "max_host_memory": 3 << 29, "write_threads": 2}
    assert options_in(recipe.checkpoint.custom_manager_class) == expected
    assert options_in(add_to_recipe(recipe).checkpoint.custom_manager_class) == {}


def from_yaml(path, first_lines):
    exec(first_lines, {})
    with logged(logging.INFO) as lines:
        one_rank(ConfigContainer.from_yaml(path))
    return "\n".join(lines)


from_yaml.makes_its_own_group = True


def test_a_recipe_from_yaml_keeps_its_options_and_needs_the_manuals_line(tmp_path):
    our_recipe(tmp_path / "run", mode="sync").to_yaml(path := str(tmp_path / "recipe.yaml"))
    assert all("register_allowed_target_prefix" in error for _, error in outcomes(2, from_yaml, path, ""))
    _, registration = snippets("python", ROOT / "docs/bridge.md")[:2]
    assert "mode=sync (as requested)" in run_ranks(2, from_yaml, path, registration)[0]
    assert tracked(tmp_path / "run") == 6


def test_the_manuals_first_lines(tmp_path, monkeypatch):
    """The recipe is made small between the lines that make it and the one that trains it."""
    monkeypatch.chdir(tmp_path)
    *lines, last = snippets("python", ROOT / "docs/bridge.md")[0].splitlines()
    assert last == "pretrain(recipe, forward_step)"
    exec("\n".join(lines), variables := {})
    recipe = apply(variables["recipe"], {**TINY, "train.exit_interval": 3})
    assert [train(recipe)[0].at_start["step"] for _ in range(2)] == [0, 3]
    assert tracked(tmp_path / "checkpoints") == 6
    lightning_ckpt.verify(tmp_path / "checkpoints/iter_0000006")


def test_it_imports_neither_lightning_nor_bridge():
    modules = run_python("-c", "import sys, lightning_ckpt.nemo; print(*sys.modules)").stdout.split()
    assert "lightning_ckpt.bridge.manager" in modules
    assert not {"lightning", "megatron"} & set(modules)
