"""Transformer Engine's layers and kernels, of whichever release is installed. tests/adapters has the CPU's part."""

import warnings

import lightning as L
import pytest
import torch

import lightning_ckpt
from lightning_ckpt import SafeCheckpointIO
from tests.support.compare import assert_same, whole
from tests.support.training import Net, Record, every_epoch, make_trainer
from tests.support.wrapped import insides

pytestmark = pytest.mark.gpu


def values_of(weight):
    return weight.dequantize(dtype=torch.float32)


class OnGpu(L.LightningModule):
    def __init__(self, recipe, seed):
        super().__init__()
        import transformer_engine.pytorch as te
        from transformer_engine.common import recipe as recipes

        torch.manual_seed(seed)
        self.te, self.recipe = te, getattr(recipes, recipe)()
        with te.quantized_model_init(recipe=self.recipe):
            self.layer = te.Linear(256, 256, params_dtype=torch.bfloat16)

    def cpu(self):
        return self  # Lightning calls it when a fit ends, and Transformer Engine 2.11 would requantize the weights.

    def training_step(self, batch):
        with self.te.autocast(recipe=self.recipe):
            return self.layer(batch.bfloat16()).float().square().mean()

    def train_dataloader(self):
        return list(torch.randn(2, 128, 256, generator=torch.Generator().manual_seed(0)))

    def configure_optimizers(self):
        return self.te.optimizers.FusedAdam(self.parameters(), lr=0.01, master_weights=True)


@pytest.mark.parametrize(
    ("recipe", "check"),
    [
        ("DelayedScaling", "is_fp8_available"),
        ("Float8CurrentScaling", "is_fp8_available"),
        ("Float8BlockScaling", "is_fp8_block_scaling_available"),
        ("MXFP8BlockScaling", "is_mxfp8_available"),
        ("NVFP4BlockScaling", "is_nvfp4_available"),
    ],
)
def test_real_layers_resume_exactly_and_requantize_on_a_gpu(tmp_path, layout, monkeypatch, recipe, check):
    if not getattr(pytest.importorskip("transformer_engine.pytorch"), check)():
        pytest.skip(f"this GPU cannot run {recipe}")
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")  # delayed scaling pickles its state

    def fit(epochs, resume=None):
        module, options = (
            OnGpu(recipe, seed=bool(resume)),
            {"accelerator": "cuda", "plugins": [SafeCheckpointIO(layout=layout)]},
        )
        trainer = make_trainer(tmp_path, every_epoch(tmp_path), epochs=epochs, **options)
        trainer.fit(module, ckpt_path=resume)
        return module.layer.weight, whole(list(trainer.optimizers[0].state.values()))

    saved, moments = fit(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*requantized")
        resumed, resumed_moments = fit(1, tmp_path / "0.ckpt")
    assert_same(insides(resumed), insides(saved))
    assert_same([values_of(resumed), resumed_moments], [values_of(saved), moments])
    values = lightning_ckpt.load(tmp_path / "0.ckpt", map_location="cuda")["state_dict"]["layer.weight"]
    assert_same(values, values_of(saved).detach())
    with pytest.warns(UserWarning, match="requantized"):
        lightning_ckpt.adapters.wrappers.copy_exactly(resumed, 100 * values)
    assert (values_of(resumed) / 100 - values).norm() < 0.2 * values.norm()


class Capturable(Net):
    def configure_optimizers(self):
        from transformer_engine.pytorch.optimizers import FusedAdam

        return FusedAdam(self.parameters(), lr=0.01, capturable=True)


def test_a_capturable_fused_adam_resumes_exactly(tmp_path):
    pytest.importorskip("transformer_engine.pytorch")
    straight, resumed = Record(), Record()
    for record, resume in ((straight, None), (resumed, tmp_path / "0.ckpt")):
        trainer = make_trainer(
            tmp_path, record, every_epoch(tmp_path), accelerator="cuda", plugins=[SafeCheckpointIO()]
        )
        trainer.fit(Capturable(seed=bool(resume)), ckpt_path=resume)
    assert resumed.start["lr"].is_cuda
    assert_same(resumed.end, straight.end)
