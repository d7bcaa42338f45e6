"""The ways in from Bridge's own checkpoints and from Hugging Face, and the way out through Bridge's export."""

import shlex
import shutil

import pytest
import safetensors.torch
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import lightning_ckpt
from lightning_ckpt.commands.main import main
from tests.bridge.support import (
    NOT_DISTRIBUTED,
    WITHOUT_KERNELS,
    Watch,
    apply,
    assert_goes_on,
    iterations,
    our_recipe,
    tiny_recipe,
    tracked,
    train,
    train_and_fail,
)
from tests.support.compare import assert_same
from tests.support.docs import snippets
from tests.support.files import ROOT, names
from tests.support.ranks import run_ranks

# isort: split
from megatron.bridge import AutoBridge


def test_a_run_moves_over_from_bridges_own_checkpoints(tmp_path):
    """Without Transformer Engine or Apex, Bridge cannot load its own distributed optimizer."""
    train(tiny_recipe(theirs := tmp_path / "theirs", {**NOT_DISTRIBUTED, "train.exit_interval": 3}))
    ours = shutil.copytree(theirs, tmp_path / "ours")
    reference = train(tiny_recipe(theirs, {**NOT_DISTRIBUTED, "checkpoint.save": None}))
    settings = {**NOT_DISTRIBUTED, "checkpoint.save_interval": 2, "checkpoint.most_recent_k": 2}
    assert_goes_on(train(our_recipe(ours, settings)), reference, step=3)
    assert (iterations(ours), tracked(ours)) == ([4, 6], 6)
    assert_goes_on(train(our_recipe(ours, {**settings, "checkpoint.ckpt_step": 4})), reference, step=4)


def test_of_two_saves_of_one_step_the_later_one_counts_whoever_made_it(tmp_path):
    def saving(seed):
        return {**NOT_DISTRIBUTED, "train.exit_interval": 3, "checkpoint.load": None, "rng.seed": seed}

    train(tiny_recipe(tmp_path, saving(1)))
    train(our_recipe(tmp_path, saving(2)))
    assert not [name for name in names(tmp_path / "iter_0000003") if "metadata" in name or "distcp" in name]
    lightning_ckpt.verify(tmp_path / "iter_0000003")
    train(tiny_recipe(tmp_path, saving(3)))
    loading = {**NOT_DISTRIBUTED, "checkpoint.save": None, "train.exit_interval": 4}
    assert_goes_on(train(our_recipe(tmp_path, loading)), train(tiny_recipe(tmp_path, loading)), step=3)


def test_stock_bridge_fails_loudly_on_our_checkpoints(stopped):
    assert all("Unknown checkpoint format" in error for error in train_and_fail(tiny_recipe(stopped)))
    assert tracked(stopped) == 3


class KeepsHuggingFacesWeights(Watch):
    """Has Bridge convert the live model, at the start and at the end."""

    def on_train_start(self, context):
        super().on_train_start(context)
        self.seen.first = self.converted(context)

    def on_train_end(self, context):
        self.seen.last = self.converted(context)

    def converted(self, context):
        bridge = AutoBridge.from_hf_pretrained(context.state.cfg.model.hf_model_id)
        return {name: weight.detach().clone() for name, weight in bridge.export_hf_weights(context.model, cpu=True)}


def llama_recipe(root, base, settings=()):
    model = AutoBridge.from_hf_pretrained(base).to_megatron_provider(load_weights=False)
    recipe = tiny_recipe(root, {"model": model, "checkpoint.pretrained_checkpoint": str(base)})
    tokenizer = {"tokenizer.tokenizer_type": "HuggingFaceTokenizer", "tokenizer.tokenizer_model": str(base)}
    return apply(recipe, {**WITHOUT_KERNELS, **tokenizer, "model.seq_length": 16, **dict(settings)})


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory):
    """A directory with a tiny Llama in `base` and its tensor-parallel run in `checkpoints`, and what rank 0 saw."""
    root = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=2, max_position_embeddings=16, **sizes)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(root / "base")
    words = Tokenizer(WordLevel({f"word{number}": number for number in range(64)}, unk_token="word0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="word63").save_pretrained(root / "base")
    recipe = llama_recipe(root / "checkpoints", root / "base", {"model.tensor_model_parallel_size": 2})
    return root, train(lightning_ckpt.nemo.add_to_recipe(recipe), KeepsHuggingFacesWeights())[0]


def test_hugging_faces_weights_start_a_run(fine_tuned):
    root, seen = fine_tuned
    assert_same(seen.first, safetensors.torch.load_file(root / "base/model.safetensors"))
    assert tracked(root / "checkpoints") == 6


def test_a_checkpoint_has_its_tokenizer(fine_tuned):
    checkpoint = fine_tuned[0] / "checkpoints/iter_0000006"
    assert AutoTokenizer.from_pretrained(checkpoint / "tokenizer").convert_tokens_to_ids("word7") == 7
    lightning_ckpt.verify(checkpoint)


@pytest.fixture(scope="module")
def exported(fine_tuned):
    """The result of the manual's command."""
    root, _ = fine_tuned
    (command,) = snippets("sh", ROOT / "docs/bridge.md")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert main(shlex.split(command.replace("iter_0001000", "iter_0000006"))[1:]) == 0
    return root / "exported"


def run_lines(text):
    exec(text, {})


run_lines.makes_its_own_group = True


def test_bridges_export_turns_ours_into_a_hugging_face_model(fine_tuned, exported, monkeypatch):
    root, seen = fine_tuned
    monkeypatch.chdir(root)
    run_ranks(1, run_lines, snippets("python", ROOT / "docs/bridge.md")[2])
    assert_same(dict(LlamaForCausalLM.from_pretrained(root / "hf").state_dict()), seen.last)
    assert not torch.equal(seen.first["lm_head.weight"], seen.last["lm_head.weight"])


def test_stock_bridge_takes_the_export_as_a_pretrained_checkpoint(fine_tuned, exported):
    root, seen = fine_tuned
    settings = {"checkpoint.pretrained_checkpoint": str(exported)}
    assert_same(train(llama_recipe(None, root / "base", settings), KeepsHuggingFacesWeights())[0].first, seen.last)
