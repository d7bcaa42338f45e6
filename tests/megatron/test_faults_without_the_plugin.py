"""What goes wrong under stock Lightning and stock Megatron."""

import lightning as L
import pytest
import torch

from examples.megatron_gpt import GPT
from tests.megatron.support import failures, fit, sync

# isort: split
from megatron.core.dist_checkpointing.core import CheckpointingException


class CountsStaleWeights(L.Callback):
    def on_train_end(self, trainer, module):
        saved = torch.load(f"{trainer.default_root_dir}/3.ckpt")["state_dict"]
        sync(module)
        pairs = [(saved[key], value) for key, value in module.state_dict().items() if value is not None]
        stale = sum((old != new).sum() for old, new in pairs) / sum(new.numel() for _, new in pairs)
        assert 0.3 < stale < 0.6


def test_about_half_of_the_saved_weights_are_a_step_old_and_the_moments_are_missing(tmp_path):
    fit(2, tmp_path, 3, plugin=False, compare=False, callbacks=[CountsStaleWeights()])
    (optimizer,) = torch.load(tmp_path / "3.ckpt")["optimizer_states"]
    assert optimizer["optimizer"].keys() == {"param_groups"}


class RenamesKeys(GPT):
    """The least that makes a stock resume run at all."""

    def on_load_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {key.replace("chunks.0.", "chunks.0.module."): t for key, t in weights.items()}

    def configure_optimizers(self):
        facade = super().configure_optimizers()
        facade.load_state_dict = lambda state: None  # Megatron's would fill the moments with unset memory
        return facade


@pytest.mark.slow
def test_the_loss_spikes_on_resume(tmp_path):
    reference = fit(2, tmp_path, 46, plugin=False, every=40)
    for error in failures(2, tmp_path, 46, plugin=False, every=0, resume=tmp_path / "40.ckpt"):
        assert "Missing key(s)" in str(error)
    stock = fit(2, tmp_path, 46, plugin=False, every=0, resume=tmp_path / "40.ckpt", module=RenamesKeys)
    assert stock.losses[0] != reference.losses[40]
    assert sum(stock.losses) > 1.5 * sum(reference.losses[40:])
    fit(2, tmp_path / "ours", 40, every=40)
    assert fit(2, tmp_path, 46, every=0, resume=tmp_path / "ours/40.ckpt").losses == reference.losses[40:]


class AsksForTheDefaultLayout(L.Callback):
    def on_train_end(self, trainer, module):
        with pytest.raises(CheckpointingException, match="flattened_range is not supported"):
            module.optimizer.sharded_state_dict(module.chunks[0].module.sharded_state_dict())


def test_megatrons_default_optimizer_layout_raises(tmp_path):
    assert fit(2, tmp_path, 1, plugin=False, every=0, callbacks=[AsksForTheDefaultLayout()]).losses
