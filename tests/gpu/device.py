"""Sets a rank up for a GPU or for the CPU, so that one test serves both."""

import gc
import os
from dataclasses import dataclass
from importlib.util import find_spec

import pytest
import torch

# NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk through sockets on loopback.
_THROUGH_SOCKETS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}


@dataclass(frozen=True)
class Device:
    type: str
    ranks: int
    is_shared: bool  # Each rank then counts as a node with one device.

    @property
    def is_gpu(self):
        return self.type == "cuda"

    @property
    def trainer_options(self):
        nodes = self.ranks if self.is_shared else 1
        return {"accelerator": self.type, "devices": self.ranks // nodes, "num_nodes": nodes}

    def reset_peak(self):
        """Returns how many bytes of the GPU are in use. On the CPU all readings are 0."""
        if not self.is_gpu:
            return 0
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()

    def peak(self):
        return torch.cuda.max_memory_allocated() if self.is_gpu else 0


def as_a_rank(kind, function, *args, **kwargs):
    """Calls the function in a spawned rank. Lightning makes the process group, as it does for a user."""
    environment, rank, ranks = os.environ, os.environ["RANK"], int(os.environ["WORLD_SIZE"])
    for name in [name for name in environment if name.startswith("SLURM_")]:  # The tests may run inside a job.
        del environment[name]
    if kind == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    environment.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
    environment.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", TORCHDYNAMO_DISABLE="1")  # Compiling would take minutes.
    device = Device(kind, ranks, is_shared=torch.cuda.device_count() < ranks)
    if device.is_shared:
        environment.update(_THROUGH_SOCKETS, NCCL_HOSTID=f"rank{rank}", LOCAL_RANK="0", NODE_RANK=rank)
    if device.is_gpu:
        torch.cuda.set_device(int(environment["LOCAL_RANK"]))
    return function(device, *args, **kwargs)


def needs(library):
    """Skips without importing the library, which could start CUDA or patch torch in the process that runs the tests."""
    return pytest.mark.skipif(find_spec(library) is None, reason=f"needs {library}")
