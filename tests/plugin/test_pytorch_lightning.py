"""The same names serve programs that import `pytorch_lightning`. One process for each order of the imports."""

import pytest
import torch

from tests.support.files import run_python
from tests.support.ranks import run_ranks

PROGRAM = """
import logging, sys
{imports}
from lightning_utilities.core import rank_zero
assert rank_zero.log.name.startswith("pytorch_lightning."), "the user's log settings would be lost"
from tests.plugin.test_pytorch_lightning import resume_exactly
resume_exactly(sys.argv[1], "auto", {way})
"""


def make_module():
    import pytorch_lightning as pl
    from torch.distributed.fsdp import fully_shard

    class Noisy(pl.LightningModule):
        def __init__(self, width: int = 4):
            super().__init__()
            self.save_hyperparameters()
            self.layers = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Dropout(), torch.nn.Linear(width, 2))

        def configure_model(self):
            if self.device_mesh is not None:
                fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.arange(48.0).view(16, 3), 2, shuffle=True)

    return Noisy


def resume_exactly(root, strategy, **way):
    import pytorch_lightning as pl

    import lightning_ckpt
    from tests.support.compare import assert_same, whole
    from tests.support.faults import held_writer
    from tests.support.training import world_size

    class Releases(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step >= 4:  # so the save of step 3 has not held training up
                release.set()

    ends, kind = [], make_module()
    for seed, resume in enumerate((None, f"{root}/step=3.ckpt")):
        torch.manual_seed(seed)
        saver = pl.callbacks.ModelCheckpoint(root, "{step}", every_n_train_steps=3, save_top_k=-1)
        options = {"accelerator": "cpu", "devices": world_size(), "logger": False, "enable_progress_bar": False}
        options |= {"strategy": pl.strategies.ModelParallelStrategy(2, 1) if strategy == "fsdp2" else strategy}
        options |= {**way, "callbacks": [saver, Releases(), *way.get("callbacks", ())]}
        trainer = pl.Trainer(max_steps=10, **options)
        lightning_ckpt.attach(trainer) if not way else None
        with held_writer() as release:
            trainer.fit(module := kind(), ckpt_path=resume)
        ends.append(whole(module.state_dict()))
    assert_same(*ends)
    assert "lightning_ckpt_ranks" in lightning_ckpt.load(f"{root}/step=9.ckpt")
    assert lightning_ckpt.load_from_checkpoint(kind, f"{root}/step=9.ckpt").hparams.width == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "way"),
    [
        pytest.param(
            "import pytorch_lightning; from lightning_ckpt import SafeCheckpointIO",
            "plugins=[SafeCheckpointIO()]",
            marks=pytest.mark.slow,
        ),
        (
            "import lightning_ckpt; ours = lightning_ckpt.SafeCheckpointCallback(); import pytorch_lightning",
            "callbacks=[ours]",
        ),
    ],
)
def test_either_order_of_imports(tmp_path, imports, way):
    run_python("-c", PROGRAM.format(imports=imports, way=way), tmp_path)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_on_ranks(tmp_path, strategy):
    run_ranks(2, resume_exactly, tmp_path, strategy)
    assert (tmp_path / "step=3.ckpt").is_dir() == (strategy == "fsdp2")


def use_cli_and_fabric(root):
    import lightning_fabric
    from pytorch_lightning.cli import LightningCLI

    import lightning_ckpt
    from tests.support.cli import run_cli

    cli = run_cli(make_module(), root, ["low_memory.yaml", "default.yaml"], "--trainer.max_epochs=1", kind=LightningCLI)
    assert "lightning_ckpt_ranks" in lightning_ckpt.load(cli.trainer.checkpoint_callback.best_model_path)
    fabric = lightning_fabric.Fabric(accelerator="cpu", plugins=[lightning_ckpt.SafeCheckpointIO(layout="shards")])
    lightning_ckpt.attach(fabric)
    fabric.save(root / "fabric.ckpt", {"a": torch.ones(1)})
    assert (root / "fabric.ckpt/manifest.json").exists()


def test_its_cli_and_its_fabric(tmp_path):
    run_ranks(1, use_cli_and_fabric, tmp_path)
