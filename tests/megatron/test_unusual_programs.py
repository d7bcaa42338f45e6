"""Megatron programs that differ from the example: frozen layers, two models, mixed optimizers, evaluation."""

import shutil

import pytest
import torch

import lightning_ckpt
from examples.megatron_gpt import GPT, MegatronStrategy, OptimizerFacade
from lightning_ckpt import SafeCheckpointIO
from tests.megatron.support import failures, fit, fit_once, global_state
from tests.megatron.test_hooks import BorrowsTheGradientBuffer
from tests.megatron.test_resume import NotDistributed, assert_exact_resume
from tests.megatron.test_torch_dist import saved_by_megatron
from tests.support.compare import assert_same
from tests.support.files import data_directory, flip_bit
from tests.support.ranks import run_ranks
from tests.support.training import every_epoch, make_trainer

# isort: split
from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig, ParamKey, get_megatron_optimizer


class Evaluated(GPT):
    def val_dataloader(self):
        return [0]

    def validation_step(self, _batch):
        self.optimizer = ChainedOptimizer([])
        self.seen = global_state(self)


def validate(root, layout):
    module = Evaluated(seed=7, **layout)
    trainer = make_trainer(root, strategy=MegatronStrategy(), plugins=[SafeCheckpointIO()])
    trainer.validate(module, ckpt_path=root / "3.ckpt", verbose=False)
    return module.seen


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("layout", [{"tensor_parallel": 2}, {"pipeline_parallel": 2}], ids=str)
def test_validation_keeps_each_ranks_own_shards(tmp_path, layout):
    saved = fit_once(2, tmp_path, 3, **layout).end
    weights = {key: value for key, value in saved.items() if key.startswith("weight:")}
    assert_same(run_ranks(2, validate, tmp_path, layout)[1], weights)


class MovesOffItsBuffers(GPT):
    """Lightning's teardown does the same on a GPU, where `cpu()` makes a copy."""

    def teardown(self, stage):
        for parameter in self.parameters():
            parameter.data = parameter.data.clone()

    def val_dataloader(self):
        return [0]

    def validation_step(self, _batch):
        self.forward_step(self.microbatches(), self.chunks[0])


class MovesAndBorrows(MovesOffItsBuffers, BorrowsTheGradientBuffer):
    pass


def validate_after_a_fit(root, kind, **on_device):
    def trainer(*callbacks, **options):
        options |= {"strategy": MegatronStrategy(), "plugins": [SafeCheckpointIO()], **on_device}
        return make_trainer(root, *callbacks, **options)

    module = kind()
    saving = every_epoch(root, filename="{step}", every_n_train_steps=2)
    trainer(saving, max_steps=4, limit_val_batches=0).fit(module)
    trainer(enable_checkpointing=False).validate(module, ckpt_path=root / "2.ckpt", verbose=False)
    saved = lightning_ckpt.load(root / "2.ckpt")["state_dict"]["chunks.output_layer.weight"]
    weight, (buffer,) = module.chunks[0].module.output_layer.weight, module.chunks[0].buffers
    assert_same(weight.data, saved)
    if kind is MovesOffItsBuffers:  # A second fit would gather from the buffer.
        start, end, _ = buffer.param_index_map[weight]
        assert_same(buffer.param_data[start:end].cpu(), saved.flatten())


@pytest.mark.parametrize("kind", [MovesOffItsBuffers, pytest.param(MovesAndBorrows, marks=pytest.mark.slow)])
def test_validation_after_a_fit_runs_the_weights_of_an_earlier_checkpoint(tmp_path, kind):
    run_ranks(2, validate_after_a_fit, tmp_path, kind)


class FirstLayerFrozen(GPT):
    def build_chunk(self, config, stage):
        chunk = super().build_chunk(config, stage)
        for layer in chunk.decoder.layers:
            layer.requires_grad_(layer.layer_number > 1)
        return chunk


def test_a_frozen_layer_resumes_exactly_and_is_named_when_it_thaws(tmp_path):
    assert_exact_resume(tmp_path, 2, module=FirstLayerFrozen, pipeline_parallel=2, compare=False)
    options = {"resume": tmp_path / "3.ckpt", "every": 0, "compare": False}
    assert fit(2, tmp_path, 4, module=FirstLayerFrozen, **options).first_global_step == 3
    assert all("it has no 'exp_avg' for 'chunks.decoder" in str(e) for e in failures(2, tmp_path, 4, **options))


class WithTeacher(GPT):
    def configure_model(self):
        super().configure_model()
        chunks = (self.build_chunk(self.chunks[0].config, stage) for stage in range(2))
        self.teacher = torch.nn.ModuleList(chunks).requires_grad_(False)


@pytest.mark.slow
def test_two_models_under_a_virtual_pipeline_keep_their_own_weights(tmp_path):
    assert_exact_resume(tmp_path, 2, module=WithTeacher, pipeline_parallel=2, virtual_chunks=2)
    keys = lightning_ckpt.load(tmp_path / "3.ckpt")["state_dict"]
    assert {key.partition(".")[0] for key in keys} == {"chunks", "teacher"}


class EarlyOptimizer(GPT):
    def configure_model(self):
        super().configure_model()
        self.facade = super().configure_optimizers()

    def configure_optimizers(self):
        return self.facade


def test_an_optimizer_that_is_built_before_the_load_takes_its_masters_from_loaded_weights(tmp_path):
    saved_by_megatron(tmp_path)
    options = {"every": 0, "resume": tmp_path / "weights", "compare": False}
    assert fit(2, tmp_path, 6, module=EarlyOptimizer, **options).losses == fit(2, tmp_path, 6, **options).losses


class Dropout(GPT):
    def build_chunk(self, config, stage):
        config.hidden_dropout = 0.1
        return super().build_chunk(config, stage)


class SgdAndAdam(NotDistributed):
    def configure_optimizers(self):
        links = []
        for kind, dimensions in (("sgd", 2), ("adam", 1)):
            for parameter in self.parameters():
                parameter.requires_grad = parameter.ndim == dimensions
            config = OptimizerConfig(**self.precision_options() | self.optimizer_options(), optimizer=kind)
            links += get_megatron_optimizer(config, list(self.chunks)).chained_optimizers
        self.requires_grad_()
        links[0].config = links[1].config  # a chain wants them equal
        self.optimizer = ChainedOptimizer(links)
        return OptimizerFacade(self.optimizer)


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("module", [Dropout, SgdAndAdam])
def test_dropout_and_a_chain_of_unlike_optimizers_resume_exactly_and_save_again(tmp_path, module):
    reference = fit(2, tmp_path, 6, module=module, compare=False)
    resumed = fit(2, tmp_path / "resumed", 6, module=module, compare=False, resume=tmp_path / "3.ckpt")
    assert resumed.losses == reference.losses[3:]
    assert (tmp_path / "resumed/6.ckpt").is_dir()


class OtherGroups(GPT):
    def configure_optimizers(self):
        config = OptimizerConfig(**self.precision_options() | self.optimizer_options())
        overrides = {ParamKey(attr="is_embedding_or_output_parameter"): {"wd_mult": 2.0}}
        self.optimizer = get_megatron_optimizer(config, list(self.chunks), config_overrides=overrides)
        return OptimizerFacade(self.optimizer)

    def on_train_start(self):
        assert sorted(group["wd_mult"] for group in self.optimizer.param_groups) == [1.0, 2.0]


def test_other_parameter_groups_never_get_the_saved_ones_settings(tmp_path):
    fit(1, tmp_path, 3)
    options = {"module": OtherGroups, "resume": tmp_path / "3.ckpt"}
    assert "it has no parameter group with {'wd_mult': 2.0" in str(failures(1, tmp_path, 4, **options)[0])
    assert fit(1, tmp_path, 4, strict=False, **options).first_steps == {3}


def test_last_falls_back_though_the_damage_is_in_what_is_read_latest(tmp_path):
    reference = fit(2, tmp_path, 6)
    shutil.copytree(tmp_path / "6.ckpt", tmp_path / "last.ckpt")
    for name in ("6.ckpt", "last.ckpt"):
        file = data_directory(tmp_path / name) / "state-00001.safetensors"
        flip_bit(file, file.stat().st_size // 2)
    assert fit(2, tmp_path, 6, resume="last").losses == reference.losses[3:]
