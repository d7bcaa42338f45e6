"""Trains a Megatron-Core GPT, with Megatron's DDP and distributed optimizer, under a Lightning Trainer.

The plugin takes one line, near the end of this file.

torchrun --nproc-per-node 2 -m examples.megatron_gpt [checkpoint to resume]
"""

import os
import sys

import torch

from examples import megatron_on_cpu

if not torch.cuda.is_available():
    megatron_on_cpu.install()

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig

vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 leaves it undefined without Transformer Engine

VOCABULARY, LENGTH, BATCH, MICROBATCHES = 60, 16, 8, 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class MegatronStrategy(DDPStrategy):
    """Lightning starts the ranks, and Megatron's own DDP reduces the gradients."""

    def configure_ddp(self) -> None:
        pass


class OptimizerFacade(torch.optim.Optimizer):
    """Presents Megatron's optimizer as a torch optimizer, which is the only kind that Lightning accepts."""

    def __init__(self, optimizer: MegatronOptimizer) -> None:
        self.mcore_optimizer, self.defaults, self.state = optimizer, {}, {}

    @property
    def param_groups(self) -> list[dict]:
        return self.mcore_optimizer.param_groups

    def step(self, closure) -> torch.Tensor:
        loss = closure()
        self.mcore_optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        pass  # Lightning calls this after training_step, which has already run the backward pass

    def state_dict(self) -> dict:
        return self.mcore_optimizer.state_dict()

    def load_state_dict(self, state_dict: dict) -> None:
        self.mcore_optimizer.load_state_dict(state_dict)


class GPT(L.LightningModule):
    def __init__(
        self,
        tensor_parallel: int = 1,
        pipeline_parallel: int = 1,
        virtual_chunks: int | None = None,
        expert_parallel: int = 1,
        context_parallel: int = 1,
        experts: int | None = None,
        tied: bool = False,
        bucket_size: int = 5000,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.chunks = torch.nn.ModuleList()

    def transformer_options(self) -> dict:
        swiglu = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
        dropout = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
        return {"num_layers": 4, "hidden_size": 32, "add_bias_linear": False, **swiglu, **dropout}

    def ddp_options(self) -> dict:
        return {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}

    def optimizer_options(self) -> dict:
        shared = {name: self.ddp_options()[name] for name in ("use_distributed_optimizer", "overlap_param_gather")}
        return {"lr": 1e-2, "clip_grad": 1.0, **shared}

    def layer_spec(self) -> ModuleSpec:
        return get_gpt_layer_local_spec(num_experts=self.hparams.experts)

    def precision_options(self) -> dict:
        return {"bf16": True, "params_dtype": torch.bfloat16}

    def configure_model(self) -> None:
        if self.chunks:
            return
        hparams, precision = self.hparams, self.precision_options()
        layout = {
            "tensor_model_parallel_size": hparams.tensor_parallel,
            "pipeline_model_parallel_size": hparams.pipeline_parallel,
            "virtual_pipeline_model_parallel_size": hparams.virtual_chunks,
            "expert_model_parallel_size": hparams.expert_parallel,
            "context_parallel_size": hparams.context_parallel,
        }
        parallel_state.destroy_model_parallel()
        instances = self.ddp_options().get("num_distributed_optimizer_instances", 1)
        parallel_state.initialize_model_parallel(**layout, num_distributed_optimizer_instances=instances)
        model_parallel_cuda_manual_seed(hparams.seed + 1)
        torch.manual_seed(hparams.seed)
        config = TransformerConfig(
            num_attention_heads=4,
            num_moe_experts=hparams.experts,
            moe_token_dispatcher_type="allgather",  # the other dispatchers need CUDA streams
            use_cpu_initialization=True,
            pipeline_dtype=precision["params_dtype"],
            **layout | precision | self.transformer_options(),
        )
        ddp = DistributedDataParallelConfig(bucket_size=hparams.bucket_size, **self.ddp_options())
        for stage in range(hparams.virtual_chunks) if hparams.virtual_chunks else [None]:
            self.chunks.append(DistributedDataParallel(config, ddp, self.build_chunk(config, stage)))
        no_sync = [chunk.no_sync for chunk in self.chunks]
        config.no_sync_func = no_sync if hparams.virtual_chunks else no_sync[0]

    def build_chunk(self, config: TransformerConfig, stage: int | None) -> GPTModel:
        multiple = 8 * self.hparams.tensor_parallel if self.hparams.tensor_parallel > 1 else 1
        return GPTModel(
            config,
            self.layer_spec(),
            vocab_size=-(-VOCABULARY // multiple) * multiple,  # padded, so that it splits evenly
            max_sequence_length=LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=self.hparams.tied,
            vp_stage=stage,
        ).to(DEVICE, config.params_dtype)  # self.device is the CPU until Lightning moves the module

    def configure_optimizers(self) -> OptimizerFacade:
        config = OptimizerConfig(**self.precision_options() | self.optimizer_options())
        self.optimizer = get_megatron_optimizer(config, list(self.chunks))
        self.chunks[0].config.grad_scale_func = self.optimizer.scale_loss
        return OptimizerFacade(self.optimizer)

    def train_dataloader(self) -> list[int]:
        return list(range(1000))

    def microbatches(self):
        """Sequences that count upward. They depend only on the step, so every layout trains on the same data."""
        first = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(self.global_step))
        rows = ((first + torch.arange(LENGTH + 1)) % VOCABULARY).to(self.device)
        replicas, replica = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
        return iter(rows.chunk(replicas)[replica].chunk(MICROBATCHES))

    def forward_step(self, microbatches, chunk: DistributedDataParallel):
        rows = next(microbatches)
        tokens, labels = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
        positions = torch.arange(LENGTH, device=self.device).expand_as(tokens)
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=self.device).triu(1)
        return chunk(tokens, positions, mask, labels=labels), lambda losses: (losses.mean(), losses.mean().item())

    def zero_gradients(self) -> None:
        self.optimizer.zero_grad()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()

    def training_step(self, _batch: int) -> torch.Tensor:
        self.zero_gradients()
        losses = get_forward_backward_func()(
            forward_step_func=self.forward_step,
            data_iterator=[self.microbatches() for _ in self.chunks],
            model=list(self.chunks),
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH // MICROBATCHES // parallel_state.get_data_parallel_world_size(),
            forward_only=False,
        )
        return torch.tensor(sum(losses) / MICROBATCHES)  # This is zero except on the last pipeline stage.

    def backward(self, loss: torch.Tensor) -> None:
        finalize_model_grads(list(self.chunks))  # Megatron's schedule has already run the backward pass


if __name__ == "__main__":
    from lightning_ckpt import SafeCheckpointIO

    resume = sys.argv[1] if len(sys.argv) > 1 else None
    trainer = L.Trainer(
        plugins=[SafeCheckpointIO()],  # This line turns the plugin on.
        callbacks=[ModelCheckpoint("checkpoints", "{step}", every_n_train_steps=5)],
        strategy=MegatronStrategy(),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_steps=20 if resume else 10,
        logger=False,
    )
    trainer.fit(GPT(), ckpt_path=resume)
