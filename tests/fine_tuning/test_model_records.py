"""Every save of a transformers or peft model describes it. That must neither fail the save nor change the run."""

from unittest import mock

import lightning as L
import peft
import pytest
from transformers import PreTrainedTokenizerBase

from lightning_ckpt.adapters import transformers
from lightning_ckpt.formats.model_record import ADAPTER_FILES, REFUSAL, TOKENIZER
from lightning_ckpt.state.model_records import records_of
from tests.fine_tuning.support import Tuned, fit


def records(module):
    return records_of(module, module.state_dict(), needs_base=False)


def test_a_tokenizer_that_implements_little_costs_no_checkpoint(qwen3):
    (module := Tuned(qwen3, "none")).tokenizer = PreTrainedTokenizerBase()
    assert not {REFUSAL, TOKENIZER} & records(module)["model."].keys()


def test_a_programs_own_peft_config_is_not_taken_for_an_adapter(qwen3):
    expected = records(module := Tuned(qwen3))
    module.peft_config = {"r": 4}
    assert records(module) == expected


def test_adaloras_ranks_stay_as_they_are_and_are_not_exported_stale(qwen3):
    module = Tuned(qwen3, peft.AdaLoraConfig(target_modules=["q_proj"], total_step=10, init_r=2, target_r=1))
    assert REFUSAL not in records(module)["model.base_model.model."][ADAPTER_FILES]
    config = module.model.peft_config["default"]
    config.rank_pattern = pattern = {"model.layers.0.self_attn.q_proj.lora_E.default": [True, False]}
    assert REFUSAL in records(module)["model.base_model.model."][ADAPTER_FILES]
    assert config.rank_pattern == pattern


def test_the_first_save_traces_nothing_during_its_stall(tmp_path, moe):
    class Forget(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                assert trace.called
                trace.reset_mock()

    with mock.patch.object(transformers, "trace", wraps=transformers.trace) as trace:
        fit(tmp_path, Tuned(moe), Forget())
    assert not trace.called


@pytest.mark.parametrize("adapter", ["none", peft.LoraConfig(target_modules=["embed_tokens"])], ids=["plain", "peft"])
def test_ties_are_found_without_the_list_that_transformers_4_lacks(qwen3, adapter):
    ((_, model),) = transformers.outermost_models(Tuned(qwen3, adapter))
    listed = vars(model).pop("all_tied_weights_keys")
    assert transformers.ties_of(model) == listed == {"lm_head.weight": "model.embed_tokens.weight"}
