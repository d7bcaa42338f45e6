"""examples/fine_tune.py, from the pretrained model to the merged one."""

import os
from contextlib import chdir
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoTokenizer

import lightning_ckpt
from examples.fine_tune import SENTENCES, FineTune
from lightning_ckpt.storage import locate, size_of
from tests.fine_tuning.support import from_pretrained, logits
from tests.support.cli import run_cli
from tests.support.compare import assert_same, whole
from tests.support.files import run_python
from tests.support.ranks import reuse_ranks
from tests.support.training import world_size

FSDP2 = ["=ModelParallelStrategy", ".data_parallel_size=2", ".tensor_parallel_size=1"]


def train(root, epochs):
    strategy = [f"--trainer.strategy{option}" for option in FSDP2] if world_size() > 1 else []
    with chdir(root):
        module = run_cli(FineTune, root, ["fine_tune.yaml"], f"--trainer.max_epochs={epochs}", *strategy).model
    return {name: whole(value) for name, value in module.named_parameters() if value.requires_grad}


def check_the_whole_path(root, pretrained, command, size):
    """Returns the size of a checkpoint, against the trained weights and Adam's two moments."""
    for name in ("straight", "stopped"):
        (root / name).mkdir()
        (root / name / "pretrained").symlink_to(pretrained)
    straight = reuse_ranks(size, train, root / "straight", 3)[0]
    reuse_ranks(size, train, root / "stopped", 1)
    assert_same(reuse_ranks(size, train, root / "stopped", 3)[0], straight)

    best = min(lightning_ckpt.list_checkpoints(root / "stopped/run"), key=lambda each: each.scores["loss"])
    assert command("export", best.path, root / "adapter", "--to", "peft")[0] == 0
    adapted = peft.PeftModel.from_pretrained(from_pretrained(pretrained), root / "adapter")
    merged = from_pretrained(root / "stopped/merged")
    torch.testing.assert_close(logits(merged), logits(adapted), atol=1e-3, rtol=1e-4)
    tokens = AutoTokenizer.from_pretrained(root / "stopped/merged")(SENTENCES[0], return_tensors="pt").input_ids
    assert merged(tokens, labels=tokens).loss < from_pretrained(pretrained)(tokens, labels=tokens).loss
    return size_of(locate(best.path)) / (3 * sum(value.nbytes for value in straight.values()))


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_on_a_tiny_model(tmp_path, qwen3, command, size):
    check_the_whole_path(tmp_path, qwen3, command, size)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_on_real_pretrained_weights(tmp_path, command, size):
    download = "snapshot_download('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['*.json', '*.safetensors'])"
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="0", HF_HUB_DISABLE_TELEMETRY="1"):
        result = run_python("-c", f"from huggingface_hub import snapshot_download; print({download})", check=False)
    if result.returncode:
        pytest.skip(f"the model cannot be downloaded: {result.stderr.splitlines()[-1]}")
    ratio = check_the_whole_path(tmp_path, result.stdout.splitlines()[-1], command, size)
    print(f"A checkpoint has {ratio:.3f} times the bytes of the trained state.")
    assert ratio < 1.1
