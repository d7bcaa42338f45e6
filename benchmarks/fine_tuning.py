"""What `skip_frozen` does to the size and the stall of a LoRA checkpoint, and what `load_weights` holds in memory."""

import time
from pathlib import Path

import lightning as L
import torch
from torch.distributed.fsdp import fully_shard

from benchmarks.harness import Clock, extra_memory, has, on_ranks, print_table, remove, warm_free_memory
from benchmarks.models import make_trainer
from lightning_ckpt import SafeCheckpointCallback, SafeCheckpointIO, load_weights
from lightning_ckpt.storage import size_of

SAVES = 7
SMOLLM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


def language_model() -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**SMOLLM2_135M))


class Adapted(L.LightningModule):
    """It saves after every step, and waits until that save is durable before it goes on."""

    def __init__(self, run: Path) -> None:
        from peft import LoraConfig, get_peft_model

        super().__init__()
        self.model, self.run, self.clock = get_peft_model(language_model(), LoraConfig(r=8)), run, Clock()

    def training_step(self, batch: int) -> torch.Tensor:
        return self.model(input_ids=(tokens := torch.arange(4).view(1, 4)), labels=tokens).loss

    def on_train_batch_end(self, *_: object) -> None:
        with self.clock.timing("durable") as split:
            self.trainer.save_checkpoint(self.run / "last.ckpt", storage_options={"background": True})
            split("stall")
            self.trainer.strategy.checkpoint_io.wait()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([value for value in self.parameters() if value.requires_grad])


def saves(run: Path, layout: str, skip_frozen: bool) -> tuple[float, dict[str, float]]:
    """Returns a checkpoint's size against the trained weights and Adam's two moments, and the times."""
    module, callback = Adapted(run), SafeCheckpointCallback(skip_frozen=skip_frozen, io=SafeCheckpointIO(layout=layout))
    warm_free_memory(sum(value.nbytes for value in module.parameters()))
    make_trainer(callbacks=[callback], max_steps=SAVES).fit(module, list(range(SAVES)))
    ratio = size_of(run / "last.ckpt") / (3 * sum(value.nbytes for value in module.parameters() if value.requires_grad))
    remove(run)
    return ratio, module.clock.medians()


def save_pretrained(directory: Path) -> None:
    language_model().to(torch.bfloat16).save_pretrained(directory)


def sharded_load(directory: Path) -> tuple[float, float]:
    """Returns one rank's peak memory against the whole model's, and the seconds."""
    with torch.device("meta"):
        model = language_model()
    for part in (*model.model.layers, model):
        fully_shard(part)
    start = time.perf_counter()
    peak = extra_memory(lambda: load_weights(model, directory))
    return peak / (4 * model.num_parameters()), time.perf_counter() - start


def run(directory: Path) -> None:
    if not (has("transformers", "fine-tuning") and has("peft", "fine-tuning")):
        return
    rows = []
    for layout in ("file", "shards"):
        (whole_size, whole), (size, times) = (
            on_ranks(1, saves, directory / "run", layout, skip) for skip in (False, True)
        )
        ratios = (times[name] / whole[name] for name in ("stall", "first stall", "durable"))
        rows.append([layout, whole_size, size, f"{whole['stall']:.3f} s", *ratios])
    header = [
        "",
        "Size, whole",
        "Size, skipping",
        "Stall, whole",
        "Stall / whole",
        "First stall / whole",
        "Durable / whole",
    ]
    print_table("LoRA of rank 8 on a model with SmolLM2-135M's shapes, without and with skip_frozen.", header, rows)
    on_ranks(1, save_pretrained, directory / "pretrained")
    peak, seconds = on_ranks(2, sharded_load, directory / "pretrained")
    print(
        f"\nOn two FSDP2 ranks, load_weights took {seconds:.1f} s, and a rank's memory grew by {peak:.2f} of the model."
    )
