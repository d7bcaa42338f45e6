"""The snippets of the pages on fine-tuning and on other formats, in the order in which a reader would run them."""

import shlex
from pathlib import Path

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import lightning_ckpt
from examples.fine_tune import FineTune
from lightning_ckpt.commands.main import main
from tests.fine_tuning.support import from_pretrained, logits
from tests.support.compare import assert_same
from tests.support.docs import snippets
from tests.support.files import ROOT
from tests.support.training import every_epoch, make_trainer


def test_the_snippets(tmp_path, monkeypatch, qwen3):
    monkeypatch.chdir(tmp_path)
    Path("pretrained").symlink_to(qwen3)
    saver = every_epoch("run", monitor="loss", save_last=True)
    variables = {"lightning_ckpt": lightning_ckpt, "torch": torch, "FineTune": FineTune}
    variables |= {"AutoConfig": AutoConfig, "AutoModelForCausalLM": AutoModelForCausalLM}
    variables |= {"Trainer": lambda callbacks: make_trainer(".", saver, *callbacks)}
    for page in ("fine_tuning", "other_formats"):
        for text in snippets("python", ROOT / f"docs/{page}.md"):
            exec(text, variables)
    base = from_pretrained("pretrained", torch.bfloat16)
    assert_same(logits(variables["model"]), logits(base))
    assert_same(variables["weights"], {"model.embed_tokens.weight": base.model.embed_tokens.weight.detach()})
    assert Path(variables["best"].path).samefile(saver.best_model_path)
    assert len(variables["adapter"]["state_dict"]) == 14, "each of seven linear layers has two factors"
    assert not torch.equal(logits(from_pretrained("merged")), logits(from_pretrained("pretrained")))

    Path("merged").rename("kept by export_to")
    (commands,) = snippets("sh", ROOT / "docs/fine_tuning.md")
    assert [main(shlex.split(line)[1:]) for line in commands.splitlines()] == [0, 0, 0]
    expected = logits(peft.PeftModel.from_pretrained(from_pretrained("pretrained"), "adapter"))
    torch.testing.assert_close(logits(from_pretrained("merged")), expected)
    lightning_ckpt.load_weights(module := configured(), "weights.ckpt")
    assert_same(logits(module.model), expected)


def configured():
    module = FineTune("pretrained")
    module.configure_model()
    return module
