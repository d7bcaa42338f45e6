"""The manual's snippets do what it says, its links lead somewhere, and the errors that it quotes exist."""

import ast
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ckpt
from lightning_ckpt.commands.main import main
from tests.adapters.test_wrappers import Steps
from tests.commands.test_export import exported_weights
from tests.plugin.test_trainer import is_ours
from tests.support import patch_table
from tests.support.compare import assert_same
from tests.support.docs import PAGES, snippets
from tests.support.files import ROOT, damage, names, save
from tests.support.training import Net

# The snippets of these pages need other libraries or a pretrained model, and run with the tests of their topic.
OWN_PAGES = [page for page in PAGES if page.stem not in ("bridge", "nemo", "fine_tuning", "other_formats")]
PYTHON = [(page, text) for page in OWN_PAGES for text in snippets("python", page)]
SHELL = [
    shlex.split(line, comments=True)
    for page in OWN_PAGES
    for text in snippets("sh", page)
    for line in text.splitlines()
]
Trainer = partial(L.Trainer, accelerator="cpu", devices=1, max_epochs=1, logger=False, enable_progress_bar=False)


class MyModule(Net):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(2, 2)


class StepsOfTheManual(Steps):
    """An adapter cannot be taken back, so the manual's is registered for a class that no other test uses."""


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory, module = tmp_path_factory.mktemp("run"), MyModule()
    trainer = Trainer(plugins=[lightning_ckpt.SafeCheckpointIO(layout="shards")], enable_checkpointing=False)
    trainer.fit(module)
    for name in ("step=100", "last"):
        trainer.save_checkpoint(directory / f"{name}.ckpt")
    return directory, dict(module.state_dict())


@pytest.fixture
def weights(finished_run, tmp_path, monkeypatch):
    """The trained weights of the checkpoints in `run/`, which the snippets take for granted."""
    directory, weights = finished_run
    shutil.copytree(directory, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    return weights


def run_snippet(text):
    """The snippet's variables, and the Trainers that it has made."""
    model, made = MyModule(), []

    def make_trainer(**options):
        made.append(Trainer(**options))
        return made[-1]

    variables = {"lightning_ckpt": lightning_ckpt, "SafeCheckpointIO": lightning_ckpt.SafeCheckpointIO}
    variables |= {"Trainer": make_trainer, "ModelCheckpoint": ModelCheckpoint, "MyModule": MyModule}
    variables |= {"Steps": StepsOfTheManual, "trainer": Trainer(), "fabric": L.Fabric(accelerator="cpu")}
    variables |= {"Callback": L.Callback, "os": os}
    variables |= {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    exec(text, variables)
    return SimpleNamespace(**variables), made


def assert_saves_through_the_plugin(trainer):
    trainer.fit(MyModule())
    path = Path(trainer.checkpoint_callback.best_model_path)
    assert is_ours(path)
    assert "lightning_ckpt_ranks" in torch.load(path), "the callback has not kept its record for an exact resume"


def check_the_one_line(text, weights):
    assert_saves_through_the_plugin(run_snippet(text)[0].trainer)


def check_the_whole_program(text, weights):
    path = Path(run_snippet(text)[0].trainer.checkpoint_callback.best_model_path)
    assert (is_ours(path), torch.load(path)["epoch"]) == (True, 1)


def check_resuming(text, weights):
    def weights_after(text):
        shutil.rmtree("resumed", ignore_errors=True)
        return dict(run_snippet(text)[0].model.state_dict())

    never_stopped = weights_after(text.replace("train(30)", ""))
    assert_same(weights_after(text), never_stopped)
    without_the_plugin = weights_after(text.replace("[SafeCheckpointIO()]", "[]"))
    assert not torch.equal(without_the_plugin["layer.weight"], never_stopped["layer.weight"])


def check_reading_a_live_run(text, weights):
    variables, _ = run_snippet(text)
    assert Path(variables.newest.path).name == "last.ckpt"
    assert_same({key: dict(value) for key, value in variables.checkpoint.items()}, {"state_dict": weights})


def check_each_way_to_turn_it_on(text, weights):
    variables, made = run_snippet(text)
    assert len(made) == 2
    for trainer in (*made, variables.trainer):
        assert_saves_through_the_plugin(trainer)


def check_the_options(text, weights):
    parameters = inspect.signature(lightning_ckpt.SafeCheckpointIO).parameters.values()
    assert re.findall(r"(\w+)=", text) == [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    assert_saves_through_the_plugin(Trainer(plugins=[run_snippet(f"io = {text}")[0].io]))


class HoldsSteps(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(StepsOfTheManual(torch.zeros(3, dtype=torch.int8), 1.0), requires_grad=False)


def check_the_adapter(text, weights):
    run_snippet(text)
    counts = torch.tensor([127, -4, 9], dtype=torch.int8)
    save({"state_dict": {"weight": StepsOfTheManual(counts, 0.5)}}, "wrapped.ckpt")
    assert_same(torch.load("wrapped.ckpt")["state_dict"], {"weight": counts * 0.5})
    save({"state_dict": {"weight": counts * 0.25}, "pytorch-lightning_version": L.__version__}, "plain.ckpt")
    with pytest.warns(UserWarning, match="requantized"):
        weight = lightning_ckpt.load_from_checkpoint(HoldsSteps, "plain.ckpt").weight
    assert_same((weight.counts, weight.step), (counts, 0.25))


def check_the_store(text, weights):
    first, second = (run_snippet(text)[0] for _ in range(2))
    assert (first.trainer.ckpt_path, second.trainer.ckpt_path) == (None, "s3://my-bucket/run/last.ckpt")
    assert_same(dict(second.model.state_dict()), dict(first.model.state_dict()))


def check_fabric(text, weights):
    variables, _ = run_snippet(text)
    assert is_ours(Path("fabric.ckpt"))
    assert variables.io is variables.fabric.strategy.checkpoint_io
    saved = torch.load("fabric.ckpt")
    assert (list(saved), saved["step"]) == (list(variables.state), 100)
    assert_same(dict(saved["model"]), dict(variables.model.state_dict()))


def check_loading(text, weights):
    variables, _ = run_snippet(text)
    assert_same(dict(variables.checkpoint["state_dict"]), weights)
    assert_same(dict(variables.model.state_dict()), weights)


def check_waiting(text, weights):
    callback = run_snippet(text)[0].UploadTheBest()
    saver = ModelCheckpoint("best", save_top_k=-1)
    trainer = Trainer(callbacks=[callback, saver], plugins=[lightning_ckpt.SafeCheckpointIO()], max_epochs=2)
    trainer.fit(MyModule())
    assert callback.size == min(Path("best").iterdir()).stat().st_size


def check_preemption(text, weights):
    first, second = (run_snippet(text)[0] for _ in range(2))
    assert (first.trainer.ckpt_path, Path(second.trainer.ckpt_path).name) == (None, "last.ckpt")
    assert_same(dict(second.model.state_dict()), dict(first.model.state_dict()))


def check_the_plain_loop(text, weights):
    first, second = (run_snippet(text)[0] for _ in range(2))
    assert names("checkpoints") == ["step=100.ckpt", "step=50.ckpt"]
    assert not hasattr(second, "loss"), "the second run has not resumed at the last step"
    assert_same(dict(second.model.state_dict()), dict(first.model.state_dict()))


def check_keeping_two(text, weights):
    variables = {"checkpointer": lightning_ckpt.Checkpointer(), "state": {"model": MyModule()}}
    exec(text, variables)
    assert names("checkpoints") == ["step=200.ckpt", "step=300.ckpt"]


# Each snippet must hold exactly one of these phrases, so a new snippet fails until it has a check of its own.
CHECKS = {
    "trainer = Trainer(plugins=[SafeCheckpointIO()])": check_the_one_line,
    "trainer.fit(BoringModel())": check_the_whole_program,
    "train(30)": check_resuming,
    'list_checkpoints("run")[-1]': check_reading_a_live_run,
    "attach(trainer)": check_each_way_to_turn_it_on,
    "SafeCheckpointIO(mode=": check_the_options,
    "register_adapter(": check_the_adapter,
    "s3://my-bucket": check_the_store,
    "attach(fabric": check_fabric,
    "load_from_checkpoint(": check_loading,
    "save_on_exception=True": check_preemption,
    "checkpoint_io.wait()": check_waiting,
    "with Checkpointer() as checkpointer": check_the_plain_loop,
    "checkpointer.remove(": check_keeping_two,
}


@pytest.mark.parametrize("text", [text for _, text in PYTHON], ids=[page.stem for page, _ in PYTHON])
def test_python(weights, request, text):
    if "s3://" in text:
        request.getfixturevalue("bucket").client.create_bucket(Bucket="my-bucket")
    checks = [check for phrase, check in CHECKS.items() if phrase in text]
    assert len(checks) == 1, "this snippet needs exactly one entry in CHECKS"
    checks[0](text, weights)


def option(words, name):
    return words[words.index(name) + 1] if name in words else None


def check_inspect(words, output, weights):
    assert ("intact" in output) == ("--quick" not in words)
    assert all(f"state_dict.{name}" in output for name in weights) == ("--tensors" in words)
    assert words[2] != "run" or all(name in output for name in names("run"))


def check_verify(words, output, weights):
    assert output.startswith(f"{words[2]} is intact")
    assert ("its values are finite" in output) == ("--finite" in words)
    damage(Path(words[2]))
    assert main(words[1:]) == 1


def check_diff(words, output, weights):
    result = json.loads(output)
    assert (result["same"] > len(weights), result["different"]) == (True, {})


def check_export(words, output, weights):
    """Opens the export with the library that it is for."""
    out, kind = Path(words[3]), option(words, "--to")
    if prefix := option(words, "--strip-prefix"):
        weights = {name.removeprefix(f"{prefix}."): t for name, t in weights.items() if name.startswith(f"{prefix}.")}
    if dtype := option(words, "--dtype"):
        weights = {name: t.to(getattr(torch, dtype)) if t.is_floating_point() else t for name, t in weights.items()}
    if kind == "hf":
        exported = exported_weights(out)
    elif kind == "ckpt":
        exported = dict(torch.load(out)["state_dict"])
    else:  # Megatron's torch_dist is DCP's format, with the weights at the top
        exported = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        dcp.load({"state_dict": exported} if kind == "dcp" else exported, checkpoint_id=out, no_dist=True)
    assert weights
    assert_same(exported, weights)


COMMAND_CHECKS = {"inspect": check_inspect, "verify": check_verify, "diff": check_diff, "export": check_export}


@pytest.mark.parametrize("words", [words for words in SHELL if words[0] == "lightning-ckpt"], ids=shlex.join)
def test_commands(weights, capsys, words):
    capsys.readouterr()
    assert main(words[1:]) == 0
    COMMAND_CHECKS[words[1]](words, capsys.readouterr().out, weights)


@pytest.mark.skipif(shutil.which("rsync") is None, reason="it needs rsync")
def test_copying_a_live_run(weights):
    Path("run/.tmp-0123").mkdir()
    (words,) = (words for words in SHELL if words[0] == "rsync")
    subprocess.run(words, check=True)
    assert sorted(os.listdir("backup")) == ["last.ckpt", "step=100.ckpt"]
    assert_same(dict(lightning_ckpt.load("backup/last.ckpt")["state_dict"]), weights)


def test_the_other_shell_lines_name_what_exists():
    # The tests of each example run its torchrun lines, and test_installation.py installs the package.
    assert {words[0] for words in SHELL} == {"lightning-ckpt", "make", "pip", "rsync", "torchrun"}
    targets = re.findall(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[0].split()
    assert {target for page in PAGES for target in re.findall(r"[`\n]make ([\w-]+)", page.read_text())} <= set(targets)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)], file
    for path in re.findall(r"`(\w+/[\w/]+\.(?:py|yaml))`", text):
        assert (ROOT / path).exists() or (ROOT / "lightning_ckpt" / path).exists(), path


def test_the_table_of_patches_is_that_of_the_code():
    assert patch_table.PAGE.read_text().endswith(patch_table.table()), "Run python -m tests.support.patch_table."


def test_troubleshooting_quotes_what_the_package_says():
    nodes = (node for file in ROOT.glob("lightning_ckpt/**/*.py") for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    assert (len(quotes) > 30, [quote for quote in quotes if quote not in texts]) == (True, [])
