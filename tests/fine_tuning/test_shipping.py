"""An export gives the logits of the model that was trained, to the libraries that open it."""

import json
import shutil
import threading
from unittest import mock

import lightning as L
import peft
import pytest
import safetensors
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lightning_ckpt
from lightning_ckpt import CheckpointError
from lightning_ckpt.export import hf
from lightning_ckpt.state.model_records import add_records
from tests.fine_tuning.support import VOCABULARY, Tuned, fit, from_pretrained, logits, save_pretrained
from tests.support.compare import assert_same
from tests.support.files import names
from tests.support.ranks import reuse_ranks
from tests.support.training import Net

ATTENTION = {"target_modules": ["q_proj", "v_proj"], "r": 4, "lora_alpha": 12}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
MERGEABLE = {
    "plain": ("qwen3", ATTENTION),
    "rank-stabilized, with other ranks": ("qwen3", ATTENTION | {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
    "DoRA": ("qwen3", ATTENTION | {"use_dora": True}),
    "an embedding that is tied": ("qwen3", {"target_modules": ["embed_tokens"]}),
    "a trained copy of the head": ("qwen3", ATTENTION | {"modules_to_save": ["lm_head"]}),
    "transposed weights and biases": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}),
    "a bias of its own": ("gpt2", {"target_modules": ["c_fc"], "fan_in_fan_out": True, "lora_bias": True}),
    "fused experts": ("qwen3_moe", ATTENTION | {"target_parameters": EXPERTS}),
}


def names_on_disk(directory):
    return {name for file in directory.glob("*.safetensors") for name in safetensors.safe_open(file, "pt").keys()}  # noqa: SIM118


def assert_close_to_trained(model, trained):
    """A merged weight is rounded once more, and so cannot give the very same bits."""
    torch.testing.assert_close(logits(model), logits(trained), atol=1e-5, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("case", MERGEABLE)
def test_the_merged_model_and_the_adapter_give_the_trained_logits(tmp_path, command, case):
    kind, options = MERGEABLE[case]
    base = save_pretrained(tmp_path / "base", kind)
    fit(tmp_path, module := Tuned(base, peft.LoraConfig(**options)), skip_frozen=True)
    assert (logits(module.model) - logits(from_pretrained(base))).abs().max() > 1e-3, "training has changed nothing"
    assert command("export", tmp_path / "0.ckpt", tmp_path / "merged", "--to", "hf", "--base", base)[0] == 0
    assert_close_to_trained(from_pretrained(tmp_path / "merged"), module.model)
    assert names_on_disk(tmp_path / "merged") - {"lm_head.weight"} == names_on_disk(base) - {"lm_head.weight"}
    assert command("export", tmp_path / "0.ckpt", tmp_path / "adapter", "--to", "peft")[0] == 0
    assert_same(
        logits(peft.PeftModel.from_pretrained(from_pretrained(base), tmp_path / "adapter")), logits(module.model)
    )


@pytest.mark.parametrize(
    "adapter",
    [
        peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["IA3", "a prompt"],
)
def test_what_cannot_be_merged_is_refused_and_still_ships_as_an_adapter(tmp_path, command, qwen3, adapter):
    fit(tmp_path, module := Tuned(qwen3, adapter))
    code, _, text = command("export", tmp_path / "0.ckpt", tmp_path / "out", "--to", "hf")
    assert code == 1
    assert "--to peft" in text
    assert names(tmp_path) == ["0.ckpt"]
    assert command("export", tmp_path / "0.ckpt", tmp_path / "out", "--to", "peft")[0] == 0
    assert_same(logits(peft.PeftModel.from_pretrained(from_pretrained(qwen3), tmp_path / "out")), logits(module.model))
    with pytest.raises(CheckpointError, match="export_to cannot make one model"):
        fit(tmp_path / "b", Tuned(qwen3, adapter), export_to=tmp_path / "model")


def test_an_adapter_that_stock_lightning_saved_is_not_exported_as_a_broken_model(tmp_path, command, qwen3):
    torch.save({"state_dict": Tuned(qwen3).state_dict()}, tmp_path / "a.ckpt")
    code, _, text = command("export", tmp_path / "a.ckpt", tmp_path / "out", "--to", "hf")
    assert code == 1
    assert "belongs to an adapter" in text


def test_only_the_right_base_completes_a_checkpoint(tmp_path, command, qwen3, other_qwen3):
    fit(tmp_path, module := Tuned(qwen3), skip_frozen=True)
    export = ("export", tmp_path / "0.ckpt", tmp_path / "out")
    for more, message in (((), "Give --base"), (("--base", other_qwen3), "was saved on another base")):
        code, _, text = command(*export, "--to", "hf", *more)
        assert code == 1
        assert message in text
        assert names(tmp_path) == ["0.ckpt"]
    assert command(*export, "--to", "ckpt", "--base", qwen3, "--weights-only")[0] == 0
    assert not {"optimizer_states", "lr_schedulers"} & torch.load(tmp_path / "out").keys()
    stock = Tuned.load_from_checkpoint(tmp_path / "out", pretrained=other_qwen3)
    assert_same(dict(stock.state_dict()), dict(module.state_dict()))


class Classifier(Tuned):
    """Its head is new, and starts with other values for each seed."""

    def __init__(self, pretrained, seed):
        super().__init__(pretrained, "none", seed)
        base = AutoModelForSequenceClassification.from_pretrained(pretrained, dtype=torch.float32, pad_token_id=0)
        self.model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", **ATTENTION)).train()

    def training_step(self, tokens):
        return self.model(input_ids=tokens, labels=tokens[:, 0] % 2).loss


@pytest.mark.slow
def test_a_new_head_that_was_not_seeded_resumes_and_ships(tmp_path, command, qwen3):
    straight = fit(tmp_path, module := Classifier(qwen3, seed=0), epochs=2, skip_frozen=True)
    resumed = fit(tmp_path / "b", Classifier(qwen3, seed=1), epochs=2, skip_frozen=True, resume=tmp_path / "0.ckpt")
    assert_same(resumed.end, straight.end)
    assert command("export", tmp_path / "1.ckpt", tmp_path / "merged", "--to", "hf", "--base", qwen3)[0] == 0
    assert_close_to_trained(AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged"), module.model)
    assert command("export", tmp_path / "1.ckpt", tmp_path / "adapter", "--to", "peft")[0] == 0
    assert not any("original_module" in name for name in names_on_disk(tmp_path / "adapter"))


@pytest.mark.slow
@pytest.mark.parametrize("skip_frozen", [False, True])
def test_resized_embeddings_ship_though_they_are_frozen(tmp_path, command, qwen3, skip_frozen):
    def resized():
        (model := from_pretrained(qwen3)).resize_token_embeddings(VOCABULARY + 9, mean_resizing=False)
        return model

    (module := Tuned(qwen3, "none")).model = peft.get_peft_model(resized(), peft.LoraConfig(**ATTENTION)).train()
    fit(tmp_path, module, skip_frozen=skip_frozen)
    assert command("export", tmp_path / "0.ckpt", tmp_path / "adapter", "--to", "peft")[0] == 0
    assert_same(logits(peft.PeftModel.from_pretrained(resized(), tmp_path / "adapter")), logits(module.model))
    assert command("export", tmp_path / "0.ckpt", tmp_path / "merged", "--to", "hf", "--base", qwen3)[0] == 0
    assert_close_to_trained(from_pretrained(tmp_path / "merged"), module.model)


def test_tied_weights_that_a_gather_has_stored_apart_stay_tied(tmp_path, command, qwen3):
    module = Tuned(qwen3, "none")
    state = {"state_dict": {name: value.clone() for name, value in module.state_dict().items()}}
    add_records(state, {"state_dict": module})
    torch.save(state, tmp_path / "a.ckpt")
    assert command("export", tmp_path / "a.ckpt", tmp_path / "out", "--to", "hf")[0] == 0
    assert names_on_disk(tmp_path / "out") == names_on_disk(qwen3)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"]


def test_an_adapter_has_the_batch_norms_statistics_and_names_its_bases_class(tmp_path, command):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(tmp_path / "base")
    base = transformers.ResNetModel.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["convolution"]))
    model.train()(images := torch.randn(2, 3, 16, 16))
    add_records(state := {"state_dict": model.state_dict()}, {"state_dict": model})
    torch.save(state, tmp_path / "a.ckpt")
    assert command("export", tmp_path / "a.ckpt", tmp_path / "out", "--to", "peft")[0] == 0
    assert torch.equal(peft.AutoPeftModel.from_pretrained(tmp_path / "out")(images)[0], model.eval()(images)[0])


@pytest.mark.slow
def test_a_frozen_second_adapter_and_a_merge_in_place_spoil_no_export(tmp_path, command, qwen3):
    (module := Tuned(qwen3)).model.add_adapter("reference", peft.LoraConfig(**ATTENTION))
    fit(tmp_path, module, skip_frozen=True)
    module.model.merge_adapter()
    module.trainer.save_checkpoint(path := tmp_path / "merged.ckpt")
    assert command("export", path, tmp_path / "model", "--to", "hf", "--base", qwen3)[0] == 0
    assert_close_to_trained(from_pretrained(tmp_path / "model"), module.model)
    assert command("export", path, tmp_path / "adapter", "--to", "peft")[0] == 0
    assert_close_to_trained(peft.PeftModel.from_pretrained(from_pretrained(qwen3), tmp_path / "adapter"), module.model)


def train_moe(root, pretrained):
    return fit(root, Tuned(pretrained, "none"), strategy="fsdp2").end["weights"]


def test_a_sharded_moe_is_exported_under_the_names_of_save_pretrained(tmp_path, command, moe):
    weights, _ = reuse_ranks(2, train_moe, tmp_path, moe)
    assert command("export", tmp_path / "0.ckpt", tmp_path / "out", "--to", "hf")[0] == 0
    assert names_on_disk(tmp_path / "out") == names_on_disk(moe)
    assert "model.layers.0.mlp.experts.10.up_proj.weight" in names_on_disk(moe)
    assert_same(dict(from_pretrained(tmp_path / "out").state_dict(prefix="model.")), weights)


@pytest.mark.parametrize("skip_frozen", [False, True])
def test_the_modules_tokenizer_comes_along(tmp_path, command, qwen3, skip_frozen):
    module = Tuned(qwen3)
    module.tokenizer = AutoTokenizer.from_pretrained(qwen3, chat_template="{{ messages[0].content }}!")
    module.tokenizer.add_tokens(["<tool>"])
    with mock.patch("lightning_ckpt.formats.model_record._SMALL_FILE", 2000):  # Its vocabulary then counts as large.
        fit(tmp_path, module, skip_frozen=skip_frozen)
    assert (
        command("export", tmp_path / "0.ckpt", tmp_path / "out", "--to", "hf", *["--base", qwen3] * skip_frozen)[0] == 0
    )
    exported, text = AutoTokenizer.from_pretrained(tmp_path / "out"), "The last <tool> checkpoint"
    assert (
        exported(text).input_ids
        == module.tokenizer(text).input_ids
        != AutoTokenizer.from_pretrained(qwen3)(text).input_ids
    )
    assert exported.chat_template == module.tokenizer.chat_template


def test_of_the_bases_files_only_the_tokenizer_comes_along(tmp_path, command, qwen3):
    base = shutil.copytree(qwen3, tmp_path / "base")
    (base / "hf_quant_config.json").write_text("{}")
    torch.save({"state_dict": {"weight": torch.ones(1)}}, tmp_path / "a.ckpt")
    assert command("export", tmp_path / "a.ckpt", tmp_path / "out", "--to", "hf", "--base", base)[0] == 0
    assert "tokenizer.json" in names(tmp_path / "out")
    assert "hf_quant_config.json" not in names(tmp_path / "out")


def train_with_export(root, pretrained, strategy, monitor):
    saver = ModelCheckpoint(root / "run", "{epoch}", monitor, auto_insert_metric_name=False, save_top_k=-1)
    fit(root, Tuned(pretrained), strategy=strategy, saver=saver, epochs=3, skip_frozen=True, export_to=root / "model")
    return logits(from_pretrained(root / "model"))  # It is there for every rank as soon as the fit returns.


@pytest.mark.parametrize(("size", "strategy", "monitor", "epoch"), [(1, "auto", None, 2), (2, "fsdp2", "score", 1)])
def test_export_to_holds_the_best_model_or_else_the_latest(tmp_path, qwen3, size, strategy, monitor, epoch):
    results = reuse_ranks(size, train_with_export, tmp_path, qwen3, strategy, monitor)
    lightning_ckpt.load_weights(expected := Tuned(qwen3), tmp_path / f"run/{epoch}.ckpt")
    for exported in results:
        torch.testing.assert_close(exported, logits(expected.model), atol=1e-5, rtol=1e-5)
    assert (names(tmp_path), names(tmp_path / "run")) == (["model", "run"], ["0.ckpt", "1.ckpt", "2.ckpt"])


class FreezeAtFirst(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        module.model.model.layers.requires_grad_(trainer.current_epoch > 1)


@pytest.mark.slow
def test_export_to_finds_the_weights_that_were_frozen_for_a_while(tmp_path, qwen3):
    def run(name, **options):
        saver = ModelCheckpoint(tmp_path / "run", "{epoch}", "score", auto_insert_metric_name=False, save_top_k=-1)
        options |= {"saver": saver, "skip_frozen": True, "export_to": tmp_path / name}
        fit(tmp_path, Tuned(qwen3, "none"), FreezeAtFirst(), **options)
        return logits(from_pretrained(tmp_path / name))

    first, resumed = run("first", epochs=3), run("resumed", epochs=4, resume=tmp_path / "run/2.ckpt")
    lightning_ckpt.load_weights(best := Tuned(qwen3, "none"), tmp_path / "run/1.ckpt")
    assert_same([first, resumed], [logits(best.model)] * 2)


def test_a_slow_export_holds_up_no_step_and_no_save_and_shows_no_part(tmp_path, qwen3):
    has_started, may_go_on, write_files = threading.Event(), threading.Event(), hf.write_files

    def held(*arguments):
        has_started.set()
        assert may_go_on.wait(60)
        write_files(*arguments)

    class Release(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:  # By now the first save has been seen to be committed.
                assert has_started.wait(60)
            if trainer.current_epoch == 3:
                trainer.strategy.checkpoint_io.wait()
                assert names(tmp_path / "run") == ["0.ckpt", "1.ckpt", "2.ckpt"]
                assert not (tmp_path / "model").exists()
                may_go_on.set()

    with mock.patch.object(hf, "write_files", held):
        fit(tmp_path / "run", module := Tuned(qwen3), Release(), epochs=4, export_to=tmp_path / "model")
    assert_close_to_trained(from_pretrained(tmp_path / "model"), module.model)
    assert json.loads((tmp_path / "model/config.json").read_text())["architectures"] == ["Qwen3ForCausalLM"]


def test_export_to_refuses_at_the_start_what_would_fail_or_destroy(tmp_path, qwen3):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    for module, target, message in (
        (Net(), tmp_path / "model", "needs one transformers model"),
        (Tuned(qwen3), tmp_path / "mine", "holds 'notes.txt'"),
        (Tuned(qwen3), qwen3, "itself, holds it"),
        (Tuned(qwen3), tmp_path / "run", "holds the run's checkpoints"),
    ):
        with pytest.raises(CheckpointError, match=message):
            fit(tmp_path / "run", module, export_to=target)
        assert module.global_step == 0


def test_export_to_warns_of_a_head_outside_the_model(tmp_path, qwen3):
    (module := Tuned(qwen3)).head = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match=r"will lack the trainable 'head\.weight'"):
        fit(tmp_path / "run", module, epochs=0, export_to=tmp_path / "model")


def test_export_to_refuses_at_the_start_a_model_whose_files_are_computed(tmp_path, qwen3):
    def computing(model, weights):
        return {name: value * 2 for name, value in weights.items()}

    patched = mock.patch("transformers.core_model_loading.revert_weight_conversion", computing)
    with patched, pytest.raises(CheckpointError, match="export_to cannot export the model"):
        fit(tmp_path / "run", module := Tuned(qwen3), export_to=tmp_path / "model")
    assert module.global_step == 0
