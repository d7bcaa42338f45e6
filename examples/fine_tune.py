"""Fine-tunes a pretrained language model with LoRA, on one device or under FSDP2. It knows nothing of checkpoints.

The config tells the plugin to load the pretrained weights, to keep the frozen weights out of the checkpoints, and to
export the merged model.

hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir pretrained --exclude 'onnx/*'
python examples/fine_tune.py fit --config configs/fine_tune.yaml
"""

import lightning as L
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SENTENCES = [
    "A checkpoint is the state of one instant.",
    "A resume is the same run, bit for bit.",
    "The last good checkpoint is never lost.",
    "Saving never changes the run.",
]


class FineTune(L.LightningModule):
    def __init__(self, pretrained: str, rank: int = 8, lr: float = 2e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained)  # Exports include a tokenizer that the module holds.
        self.model: PeftModel | None = None

    def configure_model(self) -> None:
        if self.model is not None:
            return
        config = AutoConfig.from_pretrained(self.hparams.pretrained, use_cache=False)
        lora = LoraConfig(task_type="CAUSAL_LM", r=self.hparams.rank, target_modules="all-linear")
        with torch.device("meta"):  # No rank ever holds the whole model. Each reads its own part of it later.
            base = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            self.model = get_peft_model(base, lora)
        if self.device_mesh is not None:
            for part in (*base.model.layers, self.model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, sentences: list[str]) -> torch.Tensor:
        batch = self.tokenizer(sentences, padding=True, return_tensors="pt").to(self.device)
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        loss = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(sentences), prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([value for value in self.parameters() if value.requires_grad], lr=self.hparams.lr)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(SENTENCES, batch_size=2 // min(2, self.trainer.world_size), shuffle=True)


if __name__ == "__main__":
    from lightning.pytorch.cli import LightningCLI

    LightningCLI(FineTune, save_config_kwargs={"overwrite": True})
