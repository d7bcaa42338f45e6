"""A plain PyTorch loop that trains a small FP8 Qwen3 under FSDP2 and tensor parallelism, and then exports it.

torchrun --nproc-per-node 4 -m examples.loop_fp8_qwen3 qwen3 --steps 4 --tensor-parallel 2

Run it again with more steps, and on any layout, and it goes on from the newest checkpoint in that directory.
"""

import argparse
import os
import subprocess
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel
from transformers import Qwen3Config, Qwen3ForCausalLM

from lightning_ckpt import Checkpointer, list_checkpoints

VOCABULARY, LENGTH, BATCH = 67, 16, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_model(mesh: DeviceMesh) -> Qwen3ForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 1}
    config = Qwen3Config(vocab_size=VOCABULARY, num_attention_heads=2, num_key_value_heads=2, **sizes)
    model = Qwen3ForCausalLM(config).to(DEVICE)
    has_fp8_kernels = DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    fp8 = Float8LinearConfig(emulate=not has_fp8_kernels, enable_fsdp_float8_all_gather=True)
    convert_to_float8_training(model, config=fp8, module_filter_fn=lambda _, name: name != "lm_head")
    for layer in model.model.layers:
        if mesh["tensor"].size() > 1:
            columns = {name: Float8ColwiseParallel() for name in ("gate_proj", "up_proj")}
            parallelize_module(layer.mlp, mesh["tensor"], {**columns, "down_proj": Float8RowwiseParallel()})
        fully_shard(layer, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


def batch_for(step: int, mesh: DeviceMesh) -> torch.Tensor:
    """Sequences that count upward. They follow from the step, so every layout trains on the same ones."""
    first = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    rows = (first + torch.arange(LENGTH)) % VOCABULARY
    return rows.chunk(mesh["data"].size())[mesh["data"].get_local_rank()].to(DEVICE)


def checkpoints_by_step(directory):
    """`list_checkpoints` goes by the files' times, which a copy of the directory may have changed."""
    return [
        checkpoint.path for checkpoint in sorted(list_checkpoints(directory), key=lambda checkpoint: checkpoint.step)
    ]


def train(directory: Path, steps: int, tensor_parallel: int) -> dict:
    shape = dist.get_world_size() // tensor_parallel, tensor_parallel
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("data", "tensor"))
    model = build_model(mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}

    kept = checkpoints_by_step(directory)
    with Checkpointer() as checkpointer:
        if kept:
            checkpointer.load(kept[-1], state)
        while state["step"] < steps:
            tokens = batch_for(state["step"], mesh)
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            state["step"] += 1
            if dist.get_rank() == 0:
                print(f"step {state['step']}: loss {loss.item():.4f}")
            if state["step"] % 2 == 0 or state["step"] == steps:
                kept.append(directory / f"step={state['step']}.ckpt")
                checkpointer.save(kept[-1], state)  # Training goes on while this is being written.
                if len(kept) > 2:
                    checkpointer.remove(kept.pop(0))  # This happens only once that save is durable.
    return state


def export(directory: Path) -> None:
    """Makes a directory for `from_pretrained` out of the newest checkpoint. It takes one process, and no GPU."""
    command, newest = Path(sysconfig.get_path("scripts"), "lightning-ckpt"), checkpoints_by_step(directory)[-1]
    subprocess.run([command, "export", newest, directory / "hf", "--to", "hf", "--overwrite"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    arguments = parser.parse_args()
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    train(**vars(arguments))
    dist.destroy_process_group()
    if os.environ["RANK"] == "0":
        export(arguments.directory)
