"""Find the Megatron models inside a module."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lightning_ckpt.adapters.megatron import check_names, is_a, loaded
from lightning_ckpt.errors import CheckpointError


@dataclass
class Model:
    """A model, or one virtual-pipeline chunk of it."""

    module: Any  # without its wrappers
    prefix: str  # of its keys in a checkpoint; the same on every parallel layout
    paths: list[str] = field(default_factory=list)  # the prefixes of its keys in the outer module's state_dict
    wrappers: list[Any] = field(default_factory=list)

    def sharded_state_dict(self, metadata: dict[str, Any] | None = None) -> dict[str, Any]:
        describe = loaded("transformer.utils").sharded_state_dict_default  # it adds the process group to the metadata
        state: dict[str, Any] = describe(self.module, metadata=dict(metadata or {}))
        return state


def is_ddp(module: object) -> bool:
    return is_a(module, "distributed.distributed_data_parallel", "DistributedDataParallel")


def pipeline_size() -> int:
    state = loaded("parallel_state")
    return int(state.get_pipeline_model_parallel_world_size()) if state.is_initialized() else 1


def is_first_of_stage() -> bool:
    state = loaded("parallel_state")
    return not (state.get_data_parallel_rank(with_context_parallel=True) or state.get_tensor_model_parallel_rank())


def find_models(outer: nn.Module | None) -> list[Model]:
    if outer is None or "megatron.core" not in sys.modules:
        return []
    models: dict[int, Model] = {}
    pipelines: dict[str, dict[int, Any]] = {}  # the chunks of each model, which share their keys
    for path, name, module in _outermost(outer, "", set()):
        check_names()
        wrappers = []
        while _is_wrapper(module):
            wrappers.append(module)
            module = module.module
        if (stage := getattr(module, "vp_stage", None)) is not None:
            unfinished = (first for first, chunks in pipelines.items() if chunks.get(stage, module) is module)
            name = next(unfinished, path if name in pipelines else name)
            pipelines.setdefault(name, {})[stage] = module
        model = models.setdefault(id(module), Model(module, name))
        model.paths.append(path)
        model.wrappers += wrappers
    return list(models.values())


def _is_wrapper(module: object) -> bool:
    if is_a(module, "distributed.data_parallel_base", "_BaseDataParallel") and not is_ddp(module):
        raise CheckpointError(
            f"lightning_ckpt cannot serve Megatron's {type(module).__name__}. "
            "Use its DistributedDataParallel, or remove the plugin."
        )
    return is_ddp(module) or is_a(module, "transformer.module", "Float16Module")


def _is_megatrons(module: object) -> bool:
    in_megatron = any(kind.__module__.startswith("megatron.") for kind in type(module).__mro__)
    return in_megatron and isinstance(module, nn.Module) and hasattr(module, "sharded_state_dict")


def _outermost(holder: Any, path: str, visited: set[int]) -> Iterator[tuple[str, str, Any]]:
    """Each Megatron module's path and name. Megatron programs often keep their chunks in a plain list."""
    visited.add(id(holder))
    if isinstance(holder, nn.Module):
        lists = [(name, value) for name, value in vars(holder).items() if _lists_megatron_modules(value)]
        children: list[tuple[object, Any]] = [*holder.named_children(), *lists]
    else:
        children = list(enumerate(holder))
    for step, child in children:
        if _is_megatrons(child):
            # A list of chunks must name a model alike with and without a virtual pipeline.
            virtual = getattr(getattr(child, "config", None), "virtual_pipeline_model_parallel_size", None)
            is_chunk = isinstance(holder, nn.ModuleList | list | tuple) and (len(holder) == 1 or bool(virtual))
            yield f"{path}{step}.", path if is_chunk else f"{path}{step}.", child
        elif id(child) not in visited and (isinstance(child, nn.Module) or _lists_megatron_modules(child)):
            yield from _outermost(child, f"{path}{step}.", visited)


def _lists_megatron_modules(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and _is_megatrons(value[0])
