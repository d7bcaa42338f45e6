"""Megatron through LightningCLI and Fabric, and out again through `lightning-ckpt export`."""

import lightning as L
import pytest
import torch
from megatron.core import dist_checkpointing

import lightning_ckpt
from examples.megatron_gpt import GPT, MegatronStrategy
from lightning_ckpt.commands.main import main
from tests.megatron.test_plain_loops import Loop, on_ranks
from tests.support.cli import run_cli
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks
from tests.support.training import make_trainer


def fit_with_cli(root, steps, *arguments):
    options = [
        f"--trainer.max_steps={steps}",
        "--trainer.strategy={class_path: examples.megatron_gpt.MegatronStrategy}",
    ]
    cli = run_cli(GPT, root, ["megatron.yaml"], *options, *arguments)
    return cli.trainer.checkpoint_callback.best_model_path, cli.model.hparams.tied


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return run_ranks(2, fit_with_cli, tmp_path_factory.mktemp("run"), 2, "--model.tied=true")[0][0]


def test_the_config_fits_and_resumes(tmp_path, checkpoint):
    path, tied = run_ranks(2, fit_with_cli, tmp_path, 4, f"--ckpt_path={checkpoint}")[0]
    assert (lightning_ckpt.load(path)["optimizer_states"][0]["step"], tied) == (4, True)


def weights_both_ways(root, checkpoint, exported, **layout):
    class Compares(L.Callback):
        def on_train_start(self, trainer, module):
            model = module.chunks[0].module
            ours = {name: value.clone() for name, value in model.state_dict().items() if torch.is_tensor(value)}
            for parameter in model.parameters():
                parameter.data.zero_()
            theirs = dist_checkpointing.load(model.sharded_state_dict(), exported, strict="raise_all")
            assert theirs["iteration"] == 2
            self.same = [torch.equal(theirs[name], value) for name, value in ours.items()]

    plugins = [lightning_ckpt.SafeCheckpointIO()]
    trainer = make_trainer(
        root, compares := Compares(), epochs=-1, max_steps=3, strategy=MegatronStrategy(), plugins=plugins
    )
    trainer.fit(GPT(tied=True, seed=1, **layout), ckpt_path=checkpoint)
    return compares.same


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("layout", [{}, {"tensor_parallel": 2}], ids=str)
def test_stock_megatron_loads_the_weights_of_an_export(tmp_path, checkpoint, layout):
    out = str(tmp_path / "out")
    assert main(["export", checkpoint, out, "--to", "megatron"]) == 0
    for same in run_ranks(2, weights_both_ways, tmp_path, checkpoint, out, **layout):
        assert (len(same) > 20, all(same)) == (True, True)


def test_no_ordinary_file_is_made_of_what_lightning_could_not_load(tmp_path, checkpoint, capsys):
    assert main(["export", checkpoint, str(tmp_path / "a.ckpt"), "--to", "ckpt"]) == 1
    assert "Use --to megatron" in capsys.readouterr().err
    for arguments in (["inspect", checkpoint], ["verify", checkpoint, "--finite"], ["diff", checkpoint, checkpoint]):
        assert main(arguments) == 0


def fit_into_a_store(root, url, steps, resume):
    saver = L.pytorch.callbacks.ModelCheckpoint(url, every_n_train_steps=2, save_last=True)
    options = {"strategy": MegatronStrategy(), "plugins": [lightning_ckpt.SafeCheckpointIO()]}
    trainer = make_trainer(root, saver, epochs=-1, max_steps=steps, **options)
    trainer.fit(module := GPT(seed=bool(resume)), ckpt_path=resume)
    return [parameter.detach().clone() for parameter in module.parameters()]


def stop_and_go_on(root, url):
    whole = fit_into_a_store(root, root, 3, None)
    fit_into_a_store(root, url, 2, None)
    return all(map(torch.equal, whole, fit_into_a_store(root, url, 3, "last")))


@pytest.mark.slow
def test_it_resumes_exactly_from_a_store(tmp_path, bucket):
    assert run_ranks(2, stop_and_go_on, tmp_path, bucket / "run") == [True, True]


def resume_under_fabric(root, storage_options):
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    lightning_ckpt.attach(fabric)
    fabric.launch()
    saving = Loop()
    saving.train(2)
    fabric.save(root / "a.ckpt", saving.state, storage_options=storage_options)
    losses, end = saving.train(2), saving.whole_state()
    resumed = Loop(seed=7)
    assert fabric.load(root / "a.ckpt", resumed.state) == {}
    assert resumed.train(2) == losses
    assert_same(resumed.whole_state(), end)


@pytest.mark.parametrize("storage_options", [None, pytest.param({"background": True}, marks=pytest.mark.slow)], ids=str)
def test_fabric_saves_fresh_weights_and_the_whole_optimizer(tmp_path, storage_options):
    on_ranks(2, resume_under_fabric, tmp_path, storage_options)
