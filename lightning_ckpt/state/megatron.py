"""The backend for a module that holds Megatron models, or whose optimizers are Megatron's."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ckpt.adapters.megatron import hooks, offloading, rng
from lightning_ckpt.adapters.megatron.model import Model, is_ddp, is_first_of_stage, pipeline_size, replica_count
from lightning_ckpt.adapters.megatron.optimizer import collect_optimizers
from lightning_ckpt.adapters.megatron.shard_cache import cache_of
from lightning_ckpt.adapters.megatron.sharding import collect, is_extra_state
from lightning_ckpt.adapters.megatron.slots import ParameterMap, find_optimizers, inner_of, is_distributed
from lightning_ckpt.adapters.megatron.structure import Structure, custom_code_in
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.requests import LoadTarget, Read
from lightning_ckpt.engine.split import collector_paused
from lightning_ckpt.shard import ScatteredTensor, TensorInfo
from lightning_ckpt.state import buffer_size
from lightning_ckpt.state.backend import StateDict
from lightning_ckpt.state.model import LiveModel, Source
from lightning_ckpt.state.replicated import ReplicatedBackend

RNG_TRACKER = "rng_tracker"  # An optimizer's state dict keeps Megatron's random streams under this key.


def read_scattered_lazily(info: TensorInfo) -> Read:
    """The load target that leaves Megatron's tensors on disk, so that `megatron_loading` can read them later."""
    return Read.LAZY if info.scattered else Read.WHOLE


class MegatronBackend(ReplicatedBackend):
    """Collects Megatron's sharded state. Whatever lies outside Megatron's modules and optimizers counts as replicated.

    Its load methods take whole tensors, such as those of a file that stock Lightning wrote. `megatron_loading` applies
    a checkpoint whose tensors are sharded.

    Attributes:
        models: The Megatron models. There may be none, if only the optimizer is Megatron's.
        frozen_keys: The keys of the weights that some rank does not train.
    """

    def __init__(self, model: LiveModel, engine: Engine, *, models: Sequence[Model], frozen_keys: Set[str]) -> None:
        super().__init__(model, engine)
        self.models, self.frozen_keys = models, frozen_keys
        self.is_sharded = bool(models)

    @override
    def collect_weights(self, default: Callable[[], StateDict]) -> StateDict:
        if not self.models:
            return default()
        structure = Structure(self.models)
        sharded = cache_of(self.models[0].module).shards(
            self._describe_weights,
            signature=structure.signature_with_extra_state(),
            sources=structure.tensors,
            is_constant=is_extra_state,
        )
        state = self._state_outside_models()
        # Rank 0 lacks the plain tensors of other pipeline stages, so every stage writes the tensors that it holds.
        if pipeline_size() > 1:
            for name, value in state.items():
                if isinstance(value, torch.Tensor):
                    sharded |= _written_by_first_of_stage(name, value)
        state.update(sharded)
        return state

    @override
    def collect_optimizer(
        self, optimizer: Optimizer, default: Callable[[], StateDict], coordinator: Coordinator
    ) -> StateDict:
        links = self.sharded_optimizers_in(optimizer)
        if not links:
            return default()
        return {**collect_optimizers(links, self.parameter_map(), self.frozen_keys), RNG_TRACKER: rng.collect_rng()}

    @override
    def load_target(self, *, with_optimizers: bool, is_unseen: bool = False) -> LoadTarget:
        return read_scattered_lazily if self.models else super().load_target(with_optimizers=with_optimizers)

    @override
    def load_weights(self, saved: Mapping[str, Any], source: Source, default: Callable[[], object]) -> None:
        with hooks.replacing_weights(self.ddp_chunks()):
            super().load_weights(saved, source, default)

    @override
    @contextmanager
    def settled_weights(self) -> Iterator[None]:
        # The thousands of shards that a save makes are gone when it ends, so the garbage collector need never see them.
        with collector_paused(), offloading.resident(self.ddp_chunks(), "read"), self._fresh_weights():
            yield

    @override
    def finish_training(self) -> None:
        chunks = self.ddp_chunks()
        if any(chunk.remove_forward_pre_hook_handles for chunk in chunks) and offloading.can_bring_back(chunks):
            with offloading.resident(chunks, "write"), self._fresh_weights():
                pass

    @override
    def sample_weights(self) -> StateDict:
        if self.models and (offloading.are_offloaded(self.ddp_chunks()) or self.freed_weight()):
            return {model.prefix: ScatteredTensor(torch.float32, (0,), []) for model in self.models}
        return self.collect_weights(default=super().sample_weights)

    @override
    def replicated_addresses(self) -> set[int]:
        return set() if self.models else super().replicated_addresses()

    def ddp_chunks(self) -> list[Any]:
        """Returns Megatron's data-parallel wrappers, wherever the program keeps them."""

        def candidates() -> Iterator[Any]:
            yield self.model.wrapped
            for model in self.models:
                yield from model.wrappers
            for optimizer in find_optimizers(self.model.optimizers):
                yield from getattr(optimizer, "model_chunks", ())

        return list({id(chunk): chunk for chunk in candidates() if is_ddp(chunk)}.values())

    def freed_weight(self) -> str | None:
        """Returns the name of a parameter whose memory the program has freed, if there is one."""
        named = (item for model in self.models for item in model.module.named_parameters(model.prefix[:-1]))
        return next((name for name, value in named if offloading.is_freed(value)), None)

    def refuse_freed_weights(self) -> None:
        """Raises if the program has freed a parameter's memory, since reading or writing it would end the process."""
        if name := self.freed_weight():
            raise offloading.offloaded_error(repr(name))

    def agree_on_frozen_keys(self, channel: Channel) -> frozenset[str]:
        """Returns the keys of the weights that some rank does not train. All ranks call this together."""

        def frozen_here() -> list[str]:
            self.refuse_freed_weights()
            return list(self.parameter_map().frozen_keys())

        return frozenset(channel.agree("start", frozen_here, lambda keys: list(set().union(*keys))))

    def sharded_optimizers_in(self, optimizer: Optimizer) -> list[Any]:
        """Returns the Megatron optimizers in `optimizer`, or else `optimizer` itself if it trains a Megatron model."""
        if found := find_optimizers(optimizer):
            return found
        sharded = {id(parameter) for model in self.models for parameter in model.module.parameters()}
        trained = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
        return [] if sharded.isdisjoint(trained) else [optimizer]

    def parameter_map(self, metadata: dict[str, Any] | None = None) -> ParameterMap:
        """Returns the map from the parameters to their positions in the checkpoint's tensors."""
        return ParameterMap(self.models, self._parameters_outside_models(), metadata)

    def outside_models(self, named: Mapping[str, Any]) -> StateDict:
        """Returns those entries of a state dict that belong to no Megatron model."""
        paths = tuple(path for model in self.models for path in model.paths)
        outside = OrderedDict((name, value) for name, value in named.items() if not name.startswith(paths))
        vars(outside).update(getattr(named, "__dict__", {}))  # `_metadata` holds the modules' versions.
        return outside

    @override
    def estimate_snapshot(self, layout: str, *, with_optimizers: bool, left_out: Set[str] = frozenset()) -> int:
        if not self.models:
            return super().estimate_snapshot(layout, with_optimizers=with_optimizers, left_out=left_out)
        # The estimate uses only shapes, because the program may have freed the tensors' memory until its next step.
        weights = {id(weight): weight for model in self.models for weight in model.module.parameters()}
        size = sum(buffer_size.weight_size(weight) / replica_count(weight) for weight in weights.values())
        for optimizer in self.model.optimizers if with_optimizers else ():
            for link in self.sharded_optimizers_in(optimizer):
                size += _optimizer_share(link, weights.keys())
        return buffer_size.with_allowance(size)

    def _describe_weights(self) -> dict[str, ScatteredTensor]:
        self.refuse_freed_weights()
        sharded: dict[str, ScatteredTensor] = {}
        for model in self.models:
            collect(model.sharded_state_dict(), model.prefix, sharded)
        return sharded

    def _state_outside_models(self) -> StateDict:
        """Returns the rest of the module's state dict. It skips the models, unless custom code may look for them."""
        with ExitStack() as undo:
            if custom_code_in([*self._modules_outside_models().values(), *self._outermost()]) is None:
                for outermost in self._outermost():
                    vars(outermost)["state_dict"] = _no_state
                    undo.callback(vars(outermost).pop, "state_dict")
            return self.outside_models(self.model.module.state_dict())

    def _parameters_outside_models(self) -> StateDict:
        first_names: dict[torch.Tensor, str] = {}
        for path, module in self._modules_outside_models().items():
            for name, parameter in module.named_parameters(path, recurse=False):
                first_names.setdefault(parameter, name)
        return {name: parameter for parameter, name in first_names.items()}

    def _modules_outside_models(self) -> dict[str, nn.Module]:
        # `named_modules` skips the modules in `memo` and their children.
        return dict(self.model.module.named_modules(memo=self._outermost()))

    def _outermost(self) -> set[nn.Module]:
        """Returns the models and their wrappers."""
        return {module for model in self.models for module in (*model.wrappers, model.module)}

    def _fresh_weights(self) -> AbstractContextManager[None]:
        def scratch(size: int, device: torch.device) -> torch.Tensor:
            # Memory that stays pinned would count against a limit that the user has set for the snapshot.
            is_limited = self.engine.resources.options.max_host_memory is not None
            return self.engine.resources.stager.scratch.take(size, torch.device("cpu") if is_limited else device)

        return hooks.fresh_weights(self.ddp_chunks(), find_optimizers(self.model.optimizers), scratch)


def _no_state(*args: object, **kwargs: object) -> StateDict:
    return {}


def _optimizer_share(optimizer: Any, weight_ids: Set[int]) -> float:
    """Returns about how many bytes of one optimizer's masters and state this rank writes."""
    if (inner := inner_of(optimizer)) is None:
        return 0
    size = 0.0
    for group in inner.param_groups:
        for stepped in group["params"]:
            fields = [value for value in inner.state.get(stepped, {}).values() if isinstance(value, torch.Tensor)]
            is_master = id(stepped) not in weight_ids and stepped.dtype == torch.float32
            # Low-precision state is saved as float32, except for the int16 remainders of masters.
            held = sum(field.numel() * (2 if field.dtype == torch.int16 else 4) for field in fields)
            held += stepped.nbytes if is_master else 0
            if is_distributed(optimizer):
                size += held / optimizer.ddp_config.num_distributed_optimizer_instances
            else:
                size += held / replica_count(stepped)
    return size


def _written_by_first_of_stage(name: str, value: torch.Tensor) -> dict[str, ScatteredTensor]:
    scattered: dict[str, ScatteredTensor] = {}
    collect(value, name, scattered)
    if is_first_of_stage():
        return scattered
    return {key: replace(tensor, shards=[]) for key, tensor in scattered.items()}
