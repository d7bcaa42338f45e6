"""The manual's snippets run, its links lead somewhere, and the errors that it quotes exist."""

import ast
import re
import shlex
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ckpt
from lightning_ckpt.commands.main import main
from tests.adapters.test_wrappers import Steps
from tests.support.docs import PAGES, snippets
from tests.support.files import ROOT
from tests.support.training import Net

PYTHON = [
    (page, text) for page in PAGES for text in snippets("python", page) if page.name != "nemo.md"
]  # make test-nemo
SHELL = [
    shlex.split(line, comments=True) for page in PAGES for text in snippets("sh", page) for line in text.splitlines()
]
Trainer = partial(L.Trainer, accelerator="cpu", devices=1, max_epochs=1, logger=False, enable_progress_bar=False)


class MyModule(Net):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(2, 2)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """What the snippets take for granted."""
    monkeypatch.chdir(tmp_path)
    trainer = Trainer(plugins=[lightning_ckpt.SafeCheckpointIO(layout="shards")], enable_checkpointing=False)
    trainer.fit(MyModule())
    for name in ("step=100", "last"):
        trainer.save_checkpoint(f"run/{name}.ckpt")


@pytest.mark.parametrize(("page", "text"), PYTHON, ids=[page.stem for page, _ in PYTHON])
def test_python(run, request, page, text):
    if "s3://" in text:
        request.getfixturevalue("bucket").client.create_bucket(Bucket="my-bucket")
    model = MyModule()
    given = {"lightning_ckpt": lightning_ckpt, "SafeCheckpointIO": lightning_ckpt.SafeCheckpointIO, "Trainer": Trainer}
    given |= {"ModelCheckpoint": ModelCheckpoint, "MyModule": MyModule, "Steps": type("Steps", (Steps,), {})}
    given |= {"trainer": Trainer(), "fabric": L.Fabric(accelerator="cpu"), "model": model}
    exec(compile(text, page, "exec"), given | {"optimizer": torch.optim.Adam(model.parameters())})


@pytest.mark.parametrize("words", [words for words in SHELL if words[0] == "lightning-ckpt"], ids=shlex.join)
def test_commands(run, words):
    assert main(words[1:]) == 0


def test_the_other_shell_lines_name_what_exists():
    assert {words[0] for words in SHELL} == {"lightning-ckpt", "make", "torchrun"}  # tests/megatron runs that example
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


def test_troubleshooting_quotes_what_the_package_says():
    nodes = (node for file in ROOT.glob("lightning_ckpt/**/*.py") for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    assert (len(quotes) > 30, [quote for quote in quotes if quote not in texts]) == (True, [])
