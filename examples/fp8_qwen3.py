"""A small Qwen3 with torchao FP8 under FSDP2 and tensor parallelism. Nothing in it knows about checkpoints.

python examples/fp8_qwen3.py fit --config configs/fp8_fsdp2.yaml --trainer.devices 2 --trainer.max_epochs 3
"""

import lightning as L
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.data import DataLoader, DistributedSampler
from transformers import Qwen3Config, Qwen3ForCausalLM

VOCABULARY = 67  # odd, so that the embedding's shards are uneven
LENGTH = 16


class Qwen3(L.LightningModule):
    def __init__(
        self, width: int = 32, layers: int = 1, fp8: bool = True, tied: bool = False, noisy: bool = False, seed: int = 0
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model: Qwen3ForCausalLM | None = None

    def configure_model(self) -> None:
        if self.model is not None:
            return
        width = self.hparams.width
        config = Qwen3Config(
            vocab_size=VOCABULARY,
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=self.hparams.layers,
            head_dim=width // 2,
            num_attention_heads=2,
            num_key_value_heads=2,
            tie_word_embeddings=self.hparams.tied,
            attention_dropout=0.1 * self.hparams.noisy,
            use_cache=False,
        )
        torch.manual_seed(self.hparams.seed)
        self.model = Qwen3ForCausalLM(config)
        if self.hparams.fp8:
            use_fp8(self.model)
        if self.device_mesh is not None:
            parallelize(self.model, self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"])

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.1 / self.hparams.width)

    def train_dataloader(self) -> DataLoader:
        """Eight sequences that count upward. `noisy` shuffles them, and turns dropout on."""
        first = torch.randint(VOCABULARY, (8, 1), generator=torch.Generator().manual_seed(0))
        tokens = (first + torch.arange(LENGTH)) % VOCABULARY
        ranks = getattr(self.trainer.strategy, "distributed_sampler_kwargs", {"num_replicas": 1, "rank": 0})
        sampler = DistributedSampler(tokens, shuffle=self.hparams.noisy, **ranks)
        return DataLoader(tokens, batch_size=max(1, len(sampler) // 2), sampler=sampler)


def use_fp8(model: Qwen3ForCausalLM) -> None:
    # The import is here so that fp8=False works without torchao.
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    has_fp8_kernels = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    config = Float8LinearConfig(emulate=not has_fp8_kernels, enable_fsdp_float8_all_gather=True)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "lm_head")


def parallelize(model: Qwen3ForCausalLM, data_mesh: DeviceMesh, tensor_mesh: DeviceMesh) -> None:
    if tensor_mesh.size() > 1:
        from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel

        for layer in model.model.layers:
            columns = {name: Float8ColwiseParallel() for name in ("gate_proj", "up_proj")}
            parallelize_module(layer.mlp, tensor_mesh, {**columns, "down_proj": Float8RowwiseParallel()})
    if data_mesh.size() > 1:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=data_mesh)


if __name__ == "__main__":
    from lightning.pytorch.cli import LightningCLI

    LightningCLI(Qwen3)
