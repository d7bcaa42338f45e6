"""Finds the Megatron models inside a module, and picks the prefix of each one's keys in a checkpoint.

Everything here is rank-local and runs in the caller's thread.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from lightning_ckpt.adapters.megatron import check_names, is_a, loaded
from lightning_ckpt.errors import CheckpointError


@dataclass
class Model:
    """A Megatron model, or one virtual-pipeline chunk of it.

    Attributes:
        module: The model without its wrappers.
        prefix: What the model's keys start with in a checkpoint. It is the same on every parallel layout, and for all
            the chunks of one model.
        paths: What the model's keys start with in the outer module's `state_dict`. There is one path for each attribute
            that leads to the model.
        wrappers: The `DistributedDataParallel` and `Float16Module` wrappers around the model.
    """

    module: Any
    prefix: str
    paths: list[str] = field(default_factory=list)
    wrappers: list[Any] = field(default_factory=list)

    def sharded_state_dict(self, metadata: dict[str, Any] | None = None) -> dict[str, Any]:
        """Returns Megatron's sharded state dict, which says where each local tensor lies in its global one.

        Args:
            metadata: Megatron's options for the layout of the keys, such as a checkpoint's `content_metadata`.
        """
        utils = loaded("transformer.utils")
        # Unlike the module's method, this helper adds the process group to the metadata, so it is given a copy.
        state: dict[str, Any] = utils.sharded_state_dict_default(self.module, metadata=dict(metadata or {}))
        return state


class _FoundModule(NamedTuple):
    """A Megatron module, still in its wrappers, with its attribute path and the prefix proposed for its keys."""

    path: str
    prefix: str
    module: Any


def is_ddp(module: object) -> bool:
    """Returns whether the module is Megatron's `DistributedDataParallel`, as opposed to torch's or any other class."""
    return is_a(module, "distributed.distributed_data_parallel", "DistributedDataParallel")


def pipeline_size() -> int:
    """Returns the number of pipeline stages, or 1 if Megatron's process groups have not been set up."""
    state = loaded("parallel_state")
    return int(state.get_pipeline_model_parallel_world_size()) if state.is_initialized() else 1


def replica_count(parameter: object) -> int:
    """Returns how many data- and context-parallel ranks hold the same values of a parameter."""
    state = loaded("parallel_state")
    if not state.is_initialized():
        return 1
    if not getattr(parameter, "allreduce", True):  # That is how Megatron marks an expert's parameter.
        return max(1, int(state.get_expert_data_parallel_world_size()))
    return int(state.get_data_parallel_world_size(with_context_parallel=True))


def is_first_of_stage() -> bool:
    """Returns whether this is the first data-, context- and tensor-parallel rank of its pipeline stage."""
    state = loaded("parallel_state")
    return not (state.get_data_parallel_rank(with_context_parallel=True) or state.get_tensor_model_parallel_rank())


def find_models(outer: nn.Module | None) -> list[Model]:
    """Returns the outermost Megatron modules inside `outer`, without repeats. Without Megatron, the list is empty.

    Raises:
        CheckpointError: A model has a data-parallel wrapper other than DDP, or Megatron lacks a name that we rely on.
    """
    if outer is None or "megatron.core" not in sys.modules:
        return []
    models: dict[int, Model] = {}
    chunks_by_prefix: dict[str, dict[int, Any]] = {}
    for path, prefix, module in _outermost_modules(outer, path="", visited=set()):
        check_names()
        wrappers = []
        while _is_wrapper(module):
            wrappers.append(module)
            module = module.module
        stage = getattr(module, "vp_stage", None)
        if stage is not None:
            # The chunks of one model must share a prefix, wherever the program keeps them. So a chunk joins the first
            # model that has no other chunk for its virtual stage. Failing that, it starts a model with a new prefix.
            joinable = (known for known, chunks in chunks_by_prefix.items() if chunks.get(stage, module) is module)
            new_prefix = path if prefix in chunks_by_prefix else prefix
            prefix = next(joinable, new_prefix)
            chunks_by_prefix.setdefault(prefix, {})[stage] = module
        model = models.setdefault(id(module), Model(module=module, prefix=prefix))
        model.paths.append(path)
        model.wrappers += wrappers
    return list(models.values())


def _is_wrapper(module: object) -> bool:
    """Returns whether the module is Megatron's DDP or `Float16Module`. Other wrappers, such as its FSDP, raise."""
    if is_a(module, "distributed.data_parallel_base", "_BaseDataParallel") and not is_ddp(module):
        raise CheckpointError(
            f"lightning_ckpt cannot serve Megatron's {type(module).__name__}. "
            "Use its DistributedDataParallel, or remove the plugin."
        )
    return is_ddp(module) or is_a(module, "transformer.module", "Float16Module")


def as_holder(model: Any) -> Any:
    """Puts a Megatron model, or a list of its chunks, into a `ModuleList`, in which `find_models` can find it.

    Any other value is returned as it is.
    """
    if is_megatron_module(model):
        return nn.ModuleList([model])
    return nn.ModuleList(model) if _lists_megatron_modules(model) else model


def is_megatron_module(module: object) -> bool:
    """Returns whether the value is one of Megatron's modules, or one of Megatron's wrappers around a module."""
    in_megatron = any(cls.__module__.startswith("megatron.") for cls in type(module).__mro__)
    return in_megatron and isinstance(module, nn.Module) and hasattr(module, "sharded_state_dict")


def _outermost_modules(holder: Any, path: str, visited: set[int]) -> Iterator[_FoundModule]:
    """Yields the Megatron modules under a module or a list, and does not look inside them.

    Megatron programs often keep their chunks in a plain list, which `named_children` omits, so lists are searched too.
    """
    visited.add(id(holder))
    if isinstance(holder, nn.Module):
        lists = [(name, value) for name, value in vars(holder).items() if _lists_megatron_modules(value)]
        children: list[tuple[object, Any]] = [*holder.named_children(), *lists]
    else:
        children = list(enumerate(holder))
    for name, child in children:
        child_path = f"{path}{name}."
        if is_megatron_module(child):
            # A chunk's prefix leaves out its list index, so that keys are the same with and without a virtual pipeline.
            virtual_size = getattr(getattr(child, "config", None), "virtual_pipeline_model_parallel_size", None)
            is_chunk = isinstance(holder, nn.ModuleList | list | tuple) and (len(holder) == 1 or bool(virtual_size))
            yield _FoundModule(path=child_path, prefix=path if is_chunk else child_path, module=child)
        elif id(child) not in visited and (isinstance(child, nn.Module) or _lists_megatron_modules(child)):
            yield from _outermost_modules(child, child_path, visited)


def _lists_megatron_modules(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_megatron_module(value[0])
