"""The RNG tracker and torch's default generators, whose streams belong to one rank of one parallel layout."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_ckpt.adapters.megatron import loaded
from lightning_ckpt.adapters.objects import decode_object, encode_object
from lightning_ckpt.shard import ScatteredTensor, StoredTensor

_CPU, _CUDA = "torch's default", "torch's default on CUDA"  # dropout draws from these outside tensor-parallel regions


def collect_rng() -> dict[str, ScatteredTensor]:
    tracker = _tracker()
    states = {} if tracker is None else tracker.get_states()
    plain = {name: state.get_state() if isinstance(state, torch.Generator) else state for name, state in states.items()}
    plain[_CPU] = torch.get_rng_state()
    if torch.cuda.is_initialized():
        plain[_CUDA] = torch.cuda.get_rng_state()
    return {_key(): encode_object(plain)}


def read_rng(saved: Mapping[str, Any]) -> dict[str, torch.Tensor] | None:
    """None on another layout, where ranks keep their own seeds, so that no two come to share a stream."""
    return decode_object(StoredTensor.of(saved[_key()]), True) if saved and _key() in saved else None


def restore_rng(saved: Mapping[str, torch.Tensor]) -> None:
    tracker = loaded("tensor_parallel.random").get_cuda_rng_tracker()
    states = tracker.get_states()
    for name, state in saved.items():
        if name == _CPU:
            torch.set_rng_state(state)
        elif name == _CUDA:
            torch.cuda.set_rng_state(state)
        elif isinstance(states.get(name), torch.Generator):  # CUDA graphs hold on to this very object
            states[name].set_state(state)
        else:
            states[name] = state
    tracker.set_states(states)


def _tracker() -> Any:
    return getattr(loaded("tensor_parallel.random"), "_CUDA_RNG_STATE_TRACKER", None)  # the getter would create one


def parallel_layout() -> str:
    state = loaded("parallel_state")
    kinds = ("tensor_model", "pipeline_model", "expert_model", "context") if state and state.is_initialized() else ()
    sizes = [getattr(state, f"get_{kind}_parallel_world_size")() for kind in kinds]
    return "".join(f"-{name}{size}" for name, size in zip(("tp", "pp", "ep", "cp"), sizes, strict=False))


def _key() -> str:
    return f"rank{torch.distributed.get_rank()}-of{torch.distributed.get_world_size()}{parallel_layout()}"
