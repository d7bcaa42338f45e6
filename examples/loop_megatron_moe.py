"""A plain Megatron-Core loop that trains a small MoE with pipeline and expert parallelism and an offloaded optimizer.

torchrun --nproc-per-node 4 -m examples.loop_megatron_moe moe --steps 4 --pipeline-parallel 2 --expert-parallel 2

Run it again with more steps, and on any layout, and it goes on from the newest checkpoint in that directory.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

from examples import megatron_on_cpu

if not torch.cuda.is_available():
    megatron_on_cpu.install()

from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_config import TransformerConfig

from lightning_ckpt import Checkpointer, list_checkpoints

vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 leaves it undefined without Transformer Engine.

VOCABULARY, LENGTH, BATCH, MICROBATCHES, EXPERTS = 64, 16, 8, 2, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISION = {"bf16": True, "params_dtype": torch.bfloat16}
SHARDING = {"use_distributed_optimizer": True, "overlap_param_gather": True}


def build_model(pipeline_parallel: int, expert_parallel: int) -> DistributedDataParallel:
    layout = {"pipeline_model_parallel_size": pipeline_parallel, "expert_model_parallel_size": expert_parallel}
    parallel_state.initialize_model_parallel(**layout)
    model_parallel_cuda_manual_seed(1)
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        add_bias_linear=False,
        num_moe_experts=EXPERTS,
        moe_token_dispatcher_type="allgather",  # The others need CUDA streams.
        use_cpu_initialization=True,
        pipeline_dtype=torch.bfloat16,
        finalize_model_grads_func=finalize_model_grads,
        **layout | PRECISION,
    )
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=EXPERTS),
        vocab_size=VOCABULARY,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    ddp = DistributedDataParallelConfig(overlap_grad_reduce=True, **SHARDING)
    model = DistributedDataParallel(config, ddp, gpt.to(DEVICE, torch.bfloat16))
    config.no_sync_func = model.no_sync
    return model


def build_optimizer(model: DistributedDataParallel) -> MegatronOptimizer:
    if DEVICE == "cpu":
        megatron_on_cpu.pretend_to_offload()
    config = OptimizerConfig(
        lr=1e-2,
        use_precision_aware_optimizer=True,
        optimizer_cpu_offload=True,
        optimizer_offload_fraction=1.0,
        overlap_cpu_optimizer_d2h_h2d=False,
        pin_cpu_grads=False,
        store_param_remainders=False,
        **PRECISION | SHARDING,
    )
    return get_megatron_optimizer(config, [model])


def forward_step(microbatches, model: DistributedDataParallel):
    rows = next(microbatches)
    tokens, labels = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
    positions = torch.arange(LENGTH, device=DEVICE).expand_as(tokens)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
    return model(tokens, positions, mask, labels=labels), lambda losses: (losses.mean(), losses.mean().item())


def train_step(model: DistributedDataParallel, optimizer: MegatronOptimizer, step: int) -> float:
    """Trains on sequences that count upward, and returns the loss, which only the last pipeline stage knows."""
    first = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    rows = ((first + torch.arange(LENGTH + 1)) % VOCABULARY).to(DEVICE)
    mine = rows.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
    optimizer.zero_grad()
    model.zero_grad_buffer()
    losses = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(mine.chunk(MICROBATCHES)),
        model=[model],
        num_microbatches=MICROBATCHES,
        seq_length=LENGTH,
        micro_batch_size=len(mine) // MICROBATCHES,
        forward_only=False,
    )
    optimizer.step()
    return sum(losses) / MICROBATCHES


def train(directory: Path, steps: int, pipeline_parallel: int, expert_parallel: int) -> dict:
    model = build_model(pipeline_parallel, expert_parallel)
    optimizer = build_optimizer(model)
    state = {"model": model, "optimizer": optimizer, "step": 0}

    with Checkpointer() as checkpointer:
        if finished := list_checkpoints(directory):
            checkpointer.load(max(finished, key=lambda checkpoint: checkpoint.step).path, state)
        while state["step"] < steps:
            loss = train_step(model, optimizer, state["step"])
            state["step"] += 1
            if dist.get_rank() == dist.get_world_size() - 1:
                print(f"step {state['step']}: loss {loss:.4f}")
            if state["step"] % 2 == 0 or state["step"] == steps:
                # The save gathers the weights itself, and leaves the forward pre-hooks as it found them.
                checkpointer.save(directory / f"step={state['step']}.ckpt", state)
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--pipeline-parallel", type=int, default=1)
    parser.add_argument("--expert-parallel", type=int, default=1)
    arguments = parser.parse_args()
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    train(**vars(arguments))
    dist.destroy_process_group()
