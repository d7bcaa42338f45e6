"""Tiny models of the real transformers and peft, as they come from the Hub."""

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import ByteLevelBPETokenizer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from examples.fine_tune import SENTENCES
from lightning_ckpt import SafeCheckpointCallback, SafeCheckpointIO
from tests.support.training import Record, every_epoch, make_strategy, make_trainer, world_size

VOCABULARY = 301  # It is odd, so that the embedding's shards are uneven.
TOKENS = torch.randint(VOCABULARY, (8, 6), generator=torch.Generator().manual_seed(0))
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
_CONFIGS = {
    "qwen3": _SIZES | {"head_dim": 16, "num_hidden_layers": 1, "tie_word_embeddings": True},
    # With more than ten experts, their names sort in another order than their numbers.
    "qwen3_moe": _SIZES
    | {"num_hidden_layers": 1, "num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0},
    "mixtral": _SIZES | {"num_hidden_layers": 1, "num_local_experts": 3},
}


def make_tokenizer():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(SENTENCES, VOCABULARY - 1, 1, show_progress=False, special_tokens=["<|endoftext|>"])
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, pad_token="<|endoftext|>")


def save_pretrained(directory, kind="qwen3", *, seed=0, dtype=torch.bfloat16, shard_size="20KB", **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, vocab_size=VOCABULARY, use_cache=False, **_CONFIGS[kind] | changes)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(directory, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(directory)
    return directory


def from_pretrained(directory, dtype=torch.float32):
    model, report = AutoModelForCausalLM.from_pretrained(directory, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def from_config(directory, device="cpu", dtype=torch.float32):
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(directory), dtype=dtype)


def shard(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (world_size(),))
    layers = [part for part in model.modules() if type(part).__name__.endswith("DecoderLayer")]
    for part in (*layers, model):
        fully_shard(part, mesh=mesh)
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS).logits


class Tuned(L.LightningModule):
    """Starts from `from_pretrained`, as most programs do. It takes two steps an epoch."""

    def __init__(self, pretrained, adapter=None, seed=0, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(seed)
        adapter = adapter or LoraConfig(r=4, lora_alpha=12, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
        self.model = from_pretrained(pretrained, dtype)
        if adapter != "none":
            self.model = get_peft_model(self.model, adapter)
        self.train()

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.model, torch.distributed.fsdp.FSDPModule):
            shard(self.model, self.device_mesh["data_parallel"])

    def training_step(self, tokens):
        self.log("score", [3.0, 1.0, 2.0, 4.0][self.current_epoch % 4], on_step=False, on_epoch=True)
        return self.model(input_ids=tokens, labels=tokens).loss

    def validation_step(self, tokens):
        self.log("loss", self.model(input_ids=tokens, labels=tokens).loss, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW([value for value in self.parameters() if value.requires_grad], lr=0.01)

    def train_dataloader(self):
        sampler = DistributedSampler(TOKENS, self.trainer.world_size, self.global_rank, shuffle=False)
        return DataLoader(TOKENS, batch_size=len(sampler) // 2, sampler=sampler)


def fit(root, module, *callbacks, strategy="auto", layout="auto", epochs=1, resume=None, saver=None, **options):
    """Saves 0.ckpt, 1.ckpt and so on in `root`, and returns a `Record`. The options are the callback's."""
    ours = SafeCheckpointCallback(io=SafeCheckpointIO(layout=layout), **options)
    callbacks = (ours, saver or every_epoch(root), record := Record(), *callbacks)
    trainer = make_trainer(root, *callbacks, epochs=epochs, strategy=make_strategy(strategy), limit_val_batches=0)
    trainer.fit(module, ckpt_path=resume)
    return record
