"""Saves and restores Megatron's RNG tracker, along with torch's default generators.

These random streams belong to one rank of one parallel layout, so they are stored under a key that names both.
Everything here is rank-local and runs in the caller's thread.
"""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_ckpt.adapters.megatron import loaded
from lightning_ckpt.adapters.objects import decode_object, encode_object
from lightning_ckpt.shard import ScatteredTensor, StoredTensor

# Outside tensor-parallel regions, dropout draws from torch's default generators. They are saved among the tracker's
# streams, under these names.
_CPU_STREAM = "torch's default"
_CUDA_STREAM = "torch's default on CUDA"
# The parallel sizes in the key do not say which ranks share a tensor-parallel group, and so must draw the same random
# numbers. The ranks of those groups are saved under this name, so that a load can compare them.
_PEERS = "tensor-parallel peers"


def collect_rng() -> dict[str, ScatteredTensor]:
    """Returns this rank's random streams as one encoded object, under the key for this rank and layout."""
    return {_rank_key(): encode_object({**current_streams(), _PEERS: tensor_parallel_peers()})}


def current_streams() -> dict[str, torch.Tensor]:
    """Returns the state of each of this rank's random streams, as `restore_rng` takes them."""
    tracker = _existing_tracker()
    states = {} if tracker is None else tracker.get_states()
    streams = {
        name: state.get_state() if isinstance(state, torch.Generator) else state for name, state in states.items()
    }
    streams[_CPU_STREAM] = torch.get_rng_state()
    if torch.cuda.is_initialized():
        streams[_CUDA_STREAM] = torch.cuda.get_rng_state()
    return streams


def read_rng(saved: Mapping[str, Any]) -> dict[str, torch.Tensor] | None:
    """Reads this rank's streams out of what `collect_rng` gave on all ranks, without applying them.

    The result is None if the checkpoint was saved on another parallel layout. The ranks then keep the seeds of the new
    run, so that the right ranks share each stream.
    """
    if not saved or _rank_key() not in saved:
        return None
    streams: dict[str, Any] = decode_object(StoredTensor.of(saved[_rank_key()]), weights_only=True)
    return streams if streams.pop(_PEERS, None) in (None, tensor_parallel_peers()) else None


def restore_rng(saved: Mapping[str, torch.Tensor]) -> None:
    """Sets the tracker and torch's default generators to the streams that `read_rng` returned."""
    tracker = loaded("tensor_parallel.random").get_cuda_rng_tracker()
    states = tracker.get_states()
    for name, state in saved.items():
        if name == _CPU_STREAM:
            torch.set_rng_state(state)
        elif name == _CUDA_STREAM:
            torch.cuda.set_rng_state(state)
        elif isinstance(states.get(name), torch.Generator):
            # CUDA graphs hold on to the generator object, so it is set in place.
            states[name].set_state(state)
        else:
            states[name] = state
    tracker.set_states(states)


def _existing_tracker() -> Any:
    """Returns the tracker, or None if there is none yet. Megatron's getter would create one."""
    return getattr(loaded("tensor_parallel.random"), "_CUDA_RNG_STATE_TRACKER", None)


def parallel_layout() -> str:
    """Returns Megatron's parallel sizes, as in "-tp2-pp1-ep1-cp1", or an empty string if it has not been set up."""
    state = loaded("parallel_state")
    if state is None or not state.is_initialized():
        return ""
    return (
        f"-tp{state.get_tensor_model_parallel_world_size()}"
        f"-pp{state.get_pipeline_model_parallel_world_size()}"
        f"-ep{state.get_expert_model_parallel_world_size()}"
        f"-cp{state.get_context_parallel_world_size()}"
    )


def tensor_parallel_peers() -> list[list[int]]:
    """Returns the ranks in this rank's tensor-parallel groups, for dense layers and for experts, if there are any."""
    state = loaded("parallel_state")
    if state is None or not state.is_initialized():
        return []
    groups = [state.get_tensor_model_parallel_group(), state.get_expert_tensor_parallel_group()]
    return [torch.distributed.get_process_group_ranks(group) for group in groups]


def _rank_key() -> str:
    return f"rank{torch.distributed.get_rank()}-of{torch.distributed.get_world_size()}{parallel_layout()}"
