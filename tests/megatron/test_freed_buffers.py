"""Programs that free their parameter buffers between steps, as those for reinforcement learning do."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import lightning_ckpt
from examples.megatron_gpt import GPT
from examples.megatron_on_cpu import for_megatron
from lightning_ckpt.plugin.binding import binding_of
from tests.megatron.support import failures, fit, fit_once
from tests.megatron.test_resume import Float32, NoOverlap, NotDistributed
from tests.support.compare import assert_same

WITHOUT_SAVES = {"plugin": False, "every": 0, "compare": False}


class Frees(GPT):
    """Its buffers have memory only during a step. It keeps their values where only it can find them."""

    patches_its_process = True  # Reading freed memory ends the process.

    def offload(self, buffer):
        self.kept = buffer.param_data.to("cpu", copy=True)
        buffer.param_data.untyped_storage().resize_(0)

    def reload(self, buffer):
        buffer.param_data.untyped_storage().resize_(self.kept.nbytes)
        buffer.param_data.copy_(self.kept)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.offload(*self.chunks[0].buffers)
        return optimizer

    def optimizer_step(self, *args, **kwargs):
        (buffer,) = self.chunks[0].buffers
        assert not buffer.param_data.untyped_storage().nbytes()
        self.reload(buffer)
        super().optimizer_step(*args, **kwargs)
        self.offload(buffer)
        for state in self.optimizer.chained_optimizers[0].optimizer.state.values():
            state.update({field: tensor.clone() for field, tensor in state.items()})  # as a move to the host would

    def on_train_end(self):
        self.reload(*self.chunks[0].buffers)


class AsVerlDoes(Frees):
    def offload(self, buffer):
        super().offload(buffer)
        buffer.param_data.cpu_data = self.kept


class AsMegatronDoes(Frees):
    def setup(self, stage):
        for_megatron(torch.Tensor, "pin_memory", lambda _, tensor: tensor.clone())

    def offload(self, buffer):
        buffer.offload_to_cpu()

    def reload(self, buffer):
        buffer.reload_from_cpu()


class WithoutOverlap(AsMegatronDoes, NoOverlap):
    pass


class InFloat32(AsVerlDoes, Float32):
    pass


@pytest.mark.parametrize(
    ("module", "plain"),
    [
        (AsVerlDoes, GPT),
        pytest.param(AsMegatronDoes, GPT, marks=pytest.mark.slow),
        pytest.param(WithoutOverlap, NoOverlap, marks=pytest.mark.slow),
        pytest.param(InFloat32, Float32, marks=pytest.mark.slow),
    ],
)
def test_it_saves_and_resumes_exactly_while_offloaded(tmp_path, module, plain):
    reference = fit(2, tmp_path / "plain", 5, module=plain, compare=False)
    assert fit(2, tmp_path, 5, module=module, compare=False).losses == reference.losses
    saved, expected = (lightning_ckpt.load(root / "3.ckpt") for root in (tmp_path, tmp_path / "plain"))
    for key in ("state_dict", "optimizer_states"):
        assert_same(saved[key], expected[key])
    assert fit(2, tmp_path, 5, module=module, compare=False, resume=tmp_path / "3.ckpt").losses == reference.losses[3:]


@pytest.mark.slow
def test_values_that_cannot_be_found_stop_only_a_save_which_says_what_to_do(tmp_path):
    reference = fit_once(2, tmp_path, 4, **WITHOUT_SAVES)
    assert fit(2, tmp_path, 4, module=Frees, every=100, compare=False).losses == reference.losses
    for error in failures(2, tmp_path, 4, module=Frees, compare=False):
        assert "Offload with Megatron's offload_to_cpu, or bring them back before" in str(error)


class FreesItsMoments(GPT):
    def on_train_batch_start(self, *_):
        if self.global_step == 1:
            for state in self.optimizer.chained_optimizers[0].optimizer.state.values():
                state["exp_avg"].untyped_storage().resize_(0)
            self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/by-hand.ckpt")


@pytest.mark.slow
def test_so_does_freed_optimizer_state(tmp_path):
    (error,) = failures(1, tmp_path, 2, module=FreesItsMoments, compare=False)
    assert "The memory of the optimizer's 'exp_avg' for 'chunks." in str(error)


class Larger(GPT):
    def transformer_options(self):
        return {**super().transformer_options(), "hidden_size": 256, "num_layers": 2}


class LargerNotDistributed(Larger, NotDistributed):
    pass


class ChecksTheGuess(Callback):
    def on_train_end(self, trainer, module):
        binding = binding_of(trainer.strategy)
        guess = binding.backend().estimate_snapshot("shards", with_optimizers=True)
        written = sum(
            file.stat().st_size
            for file in Path(trainer.default_root_dir).glob(f"3.ckpt/*/*-0000{trainer.global_rank}.safetensors")
        )
        assert 0.9 < guess / written < 1.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "layout"),
    [
        (Larger, {}),
        (Larger, {"tensor_parallel": 2}),
        (Larger, {"experts": 2, "expert_parallel": 2}),
        (LargerNotDistributed, {}),
    ],
    ids=str,
)
def test_the_size_that_is_guessed_from_shapes_is_within_a_tenth(tmp_path, module, layout):
    assert len(fit(2, tmp_path, 4, module=module, callbacks=[ChecksTheGuess()], compare=False, **layout).losses) == 4
