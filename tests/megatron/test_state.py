"""Each kind of thing that Megatron's state can hold, and checkpoints that do not fit."""

import itertools
import warnings
from importlib.metadata import version

import lightning as L
import pytest
import torch
import torch.distributed as dist

import lightning_ckpt
from examples.megatron_gpt import GPT, MegatronStrategy
from lightning_ckpt import CheckpointError, CorruptCheckpointError, SafeCheckpointIO
from tests.megatron import offloading
from tests.megatron.support import _fit, failures, fit, fit_once
from tests.megatron.test_resume import assert_exact_resume
from tests.megatron.test_torch_dist import SavesAsMegatronDoes
from tests.support.compare import assert_same
from tests.support.files import data_directory, flip_bit, run_python
from tests.support.no_fork import forbid_fork, needs_seccomp
from tests.support.ranks import free_port, run_ranks
from tests.support.training import make_trainer

# isort: split
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.module import MegatronModule


class Counter(MegatronModule):
    """Has `_extra_state` of a length that varies, a value that is never saved, and a flat range of a 3 x 5 grid."""

    def __init__(self, config, layer):
        super().__init__(config)
        self.layer, self.history, self.local = layer, [], None
        size, rank = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
        self.range = slice(15 * rank // size, 15 * (rank + 1) // size)
        self.register_buffer("flat", torch.zeros(15)[self.range].clone())

    def advance(self):
        self.history.append(self.layer)
        self.flat += torch.arange(15.0)[self.range] + self.layer

    def get_extra_state(self):
        return torch.tensor(self.history, dtype=torch.uint8)

    def set_extra_state(self, state):
        self.history = state.tolist()

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        grid = ShardedTensor.from_rank_offsets(
            f"{prefix}flat", torch.empty(3, 5), *sharded_offsets, prepend_axis_num=len(sharded_offsets)
        )
        grid.data, grid.flattened_range = self.flat, self.range  # as before 0.16, whose constructor refuses it
        return {**state, f"{prefix}flat": grid, f"{prefix}local": LocalNonpersistentObject(dist.get_rank())}

    def _load_from_state_dict(self, state, prefix, *args):
        self.local = state.pop(f"{prefix}local")
        super()._load_from_state_dict(state, prefix, *args)


class WithCounters(GPT):
    def build_chunk(self, config, stage):
        chunk = super().build_chunk(config, stage)
        for layer in chunk.decoder.layers:
            layer.counter = Counter(config, layer.layer_number)
        return chunk

    def counters(self):
        return [layer.counter for chunk in self.chunks for layer in chunk.module.decoder.layers]

    def on_train_start(self):
        for counter in self.counters():
            assert counter.history == [counter.layer] * self.global_step
            assert_same(counter.flat, self.global_step * (torch.arange(15.0)[counter.range] + counter.layer))
            assert counter.local == (self.global_rank if self.global_step else None)

    def on_after_backward(self):
        for counter in self.counters():
            counter.advance()


def test_objects_and_flat_ranges_follow_their_layer_to_another_layout(tmp_path, sweep):
    fit(2, tmp_path, 3, every=1, module=WithCounters, compare=False)
    for ranks, layout in sweep([(4, {"pipeline_parallel": 2}), (4, {}), (1, {})], 1):
        resumed = fit(ranks, tmp_path, 4, resume=tmp_path / "3.ckpt", module=WithCounters, compare=False, **layout)
        assert resumed.first_global_step == 3


class WithOutsiders(GPT):
    """Its last stage has a plain module, which rank 0 never sees under a pipeline."""

    def configure_model(self):
        super().configure_model()
        if parallel_state.is_pipeline_last_stage():
            self.head = torch.nn.BatchNorm1d(3).requires_grad_(False)

    def on_train_batch_start(self, *_):
        if parallel_state.is_pipeline_last_stage():
            assert self.head.running_mean.tolist() == [self.global_step] * 3
            self.head.running_mean += 1


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(("saved_with", "resumed_with"), [(1, 2), (2, 1)])
def test_plain_modules_beside_megatrons_are_kept(tmp_path, saved_with, resumed_with):
    fit(2, tmp_path, 3, module=WithOutsiders, pipeline_parallel=saved_with)
    resumed = fit(2, tmp_path, 4, module=WithOutsiders, pipeline_parallel=resumed_with, resume=tmp_path / "3.ckpt")
    assert resumed.first_global_step == 3


class Float16(GPT):
    def precision_options(self):
        return {"fp16": True, "params_dtype": torch.float16}

    def optimizer_options(self):
        return {**super().optimizer_options(), "initial_loss_scale": 16, "loss_scale_window": 2}

    def on_train_batch_start(self, *_):
        assert self.optimizer.get_loss_scale() == 16 * 2 ** (self.global_step // 2)


class Decays(GPT):
    """Changes its groups' settings as it goes, and has an fp32 parameter in a group of bf16 ones."""

    def build_chunk(self, config, stage):
        chunk = super().build_chunk(config, stage)
        chunk.embedding.position_embeddings.float().register_forward_hook(lambda _, __, output: output.bfloat16())
        return chunk

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        for index, group in enumerate(self.optimizer.param_groups):
            group["lr"] *= 0.9 - index / 10


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize("module", [Float16, Decays, offloading.Offloaded])
def test_the_loss_scale_the_groups_and_offloaded_state_resume_exactly(tmp_path, module):
    assert_exact_resume(tmp_path, 2, module=module, compare=False)


def test_precision_aware_offloaded_state_moves_to_the_ordinary_optimizer_and_back(tmp_path, sweep):
    for source, target in sweep(itertools.permutations((offloading.Offloaded, GPT)), 1):
        root = tmp_path / source.__name__
        saved = fit(2, root, 3, module=source).end
        assert_same(fit(4, root, 4, module=target, resume=root / "3.ckpt").start, saved)


class SavesFirst(L.Callback):
    def on_train_start(self, trainer, module):
        trainer.save_checkpoint(f"{trainer.default_root_dir}/0.ckpt")


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("module", [GPT, offloading.Offloaded])
def test_a_checkpoint_from_before_the_first_step_resumes(tmp_path, module):
    reference = fit(2, tmp_path, 3, module=module, callbacks=[SavesFirst()], compare=False)
    assert fit(2, tmp_path, 3, module=module, resume=tmp_path / "0.ckpt", compare=False).losses == reference.losses


class Transposed(GPT):
    """Stores a weight transposed, so that no flat range of it is a box."""

    def build_chunk(self, config, stage):
        chunk = super().build_chunk(config, stage)
        layer = chunk.output_layer
        describe = layer.sharded_state_dict

        def sharded_state_dict(prefix, *args, **kwargs):
            state = describe(prefix, *args, **kwargs)
            weight = state[f"{prefix}weight"]
            split = (1, parallel_state.get_tensor_model_parallel_rank(), config.tensor_model_parallel_size)

            def build(key, data, replica_id, flattened_range):
                return ShardedTensor.from_rank_offsets(
                    key, data.t().contiguous(), split, replica_id=replica_id, allow_shape_mismatch=True
                )

            factory = ShardedTensorFactory(weight.key, weight.data, build, torch.t, weight.replica_id)
            return {**state, f"{prefix}weight": factory}

        layer.sharded_state_dict = sharded_state_dict
        return chunk


class HearsOfTheFallback(L.Callback):
    def setup(self, trainer, module, stage):
        self.heard = []
        warnings.showwarning = lambda message, *_: self.heard.append(str(message))

    def on_train_start(self, trainer, module):
        heard = [m for m in self.heard if "dp_reshardable" in m and "'chunks.output_layer.weight'" in m]
        assert trainer.strategy.reduce_boolean_decision(len(heard) == 1, all=False)  # the rank that steps it warns


def test_a_factory_that_copies_falls_back_to_dp_reshardable_and_says_so(tmp_path):
    assert_exact_resume(tmp_path, 2, module=Transposed, compare=False)
    saved = fit(2, tmp_path / "a", 3, module=Transposed, callbacks=[HearsOfTheFallback()]).end
    options = {"module": Transposed, "resume": tmp_path / "a/3.ckpt"}
    assert_same(fit(4, tmp_path, 4, bucket_size=999, **options).start, saved)
    for error in failures(2, tmp_path, 4, tensor_parallel=2, **options):
        assert "'chunks.output_layer.weight' is dp_reshardable, and needs the split" in str(error)


class TorchAdam(GPT):
    def ddp_options(self):
        return {"use_distributed_optimizer": False}

    def configure_optimizers(self):
        self.optimizer = torch.optim.Adam(self.parameters(), lr=1e-3)
        return self.optimizer

    def backward(self, loss):
        super().backward(loss)
        for parameter in self.parameters():
            parameter.grad = parameter.main_grad.clone()


def test_a_torch_optimizer_over_tensor_parallel_weights_resumes_exactly(tmp_path):
    assert_exact_resume(tmp_path, 2, module=TorchAdam, tensor_parallel=2, compare=False)


class Wider(GPT):
    def transformer_options(self):
        return {**super().transformer_options(), "ffn_hidden_size": 64}


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize(
    ("saved", "resumed", "expected"),
    [
        ({}, {"module": Wider}, "'chunks.decoder.layers.mlp.linear_fc1.weight' has the shape (4, 256, 32) there"),
        ({"tied": True}, {"pipeline_parallel": 2}, "it lacks ['chunks.output_layer.weight']"),
        ({}, {"tied": True, "pipeline_parallel": 2}, "no rank's model has ['chunks.output_layer.weight']"),
    ],
    ids=["shape", "missing", "extra"],
)
def test_a_mismatch_names_the_key_on_every_rank_and_honours_strict_loading(tmp_path, saved, resumed, expected):
    state = fit_once(2, tmp_path, 3, **saved).end
    for error in failures(2, tmp_path, 4, resume=tmp_path / "3.ckpt", **resumed):
        assert type(error) is CheckpointError
        assert expected in str(error)
    if "shape" not in expected:
        start = fit(2, tmp_path, 4, resume=tmp_path / "3.ckpt", strict=False, **resumed).start
        assert_same(*({k: v for k, v in side.items() if "output_layer" not in k} for side in (start, state)))


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("part", ["weights", "state"])
def test_damage_that_one_stage_reads_raises_on_every_rank(tmp_path, part):
    fit_once(2, tmp_path, 3, pipeline_parallel=2)
    file = data_directory(tmp_path / "3.ckpt") / f"{part}-00001.safetensors"
    flip_bit(file, file.stat().st_size // 2)
    for error in failures(2, tmp_path, 4, resume=tmp_path / "3.ckpt", pipeline_parallel=2):
        assert type(error) is CorruptCheckpointError
        assert file.name in str(error)


def ask_for_one_file(root):
    trainer = make_trainer(root, strategy=MegatronStrategy(), plugins=[SafeCheckpointIO(layout="file")])
    with pytest.raises(CheckpointError, match="Use layout='shards'"):
        trainer.fit(GPT())
    return trainer.global_step


def test_the_file_layout_is_refused_before_the_first_step(tmp_path):
    assert run_ranks(1, ask_for_one_file, tmp_path) == [0]


class ForbidsForks(L.Callback):
    patches_its_process = True

    def setup(self, *_, **__):
        forbid_fork()


def save_as_megatron_does(root):
    with pytest.raises(BaseException, match="Cannot allocate memory"):
        _fit(root, 3, plugin=False, every=0, callbacks=[ForbidsForks(), SavesAsMegatronDoes()])


@needs_seccomp
@pytest.mark.skipif(not version("megatron-core").startswith("0.16."), reason="later releases fork only in async saves")
def test_megatrons_own_save_fails_where_a_process_cannot_fork(tmp_path):
    run_ranks(1, save_as_megatron_does, tmp_path)


@needs_seccomp
def test_ours_does_not(tmp_path):
    fit(2, tmp_path, 3, callbacks=[ForbidsForks()])
    assert fit(2, tmp_path, 4, resume=tmp_path / "3.ckpt", callbacks=[ForbidsForks()]).first_steps == {3}


@pytest.mark.slow
def test_the_example_runs_and_resumes_under_torchrun(tmp_path):
    for resume in ([], ["checkpoints/step=10.ckpt"]):
        launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        run_python(*launch, "--nproc-per-node=2", "-m", "examples.megatron_gpt", *resume, cwd=tmp_path)
    assert lightning_ckpt.load(tmp_path / "checkpoints/step=20.ckpt")["global_step"] == 20
