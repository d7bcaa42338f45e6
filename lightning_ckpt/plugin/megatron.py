"""Collect and restore state where the LightningModule holds Megatron models. Any other goes to the strategy's own."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.optim import Optimizer

from lightning_ckpt.adapters.megatron import hooks, rng
from lightning_ckpt.adapters.megatron.model import Model, find_models, is_ddp, is_first_of_stage, pipeline_size
from lightning_ckpt.adapters.megatron.optimizer import SHARDED, OptimizerLoad, collect_optimizers
from lightning_ckpt.adapters.megatron.sharding import ShardedStateReader, collect, is_weight, leaves
from lightning_ckpt.adapters.megatron.slots import ParameterMap, find_optimizers, inner_of
from lightning_ckpt.adapters.megatron.torch_dist import TorchDist, check_masters, is_torch_dist
from lightning_ckpt.engine.loader import restore
from lightning_ckpt.engine.opening import on_every_rank
from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, StoreError, misfit
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.plugin.exact_state import loading_optimizers, loading_weights
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.trainee import Trainee
from lightning_ckpt.shard import ScatteredTensor, StoredTensor
from lightning_ckpt.storage import StoragePath

_RNG = "rng_tracker"


class Deferred(dict[str, Any]):
    """Its sharded tensors are still on disk, since Lightning loads before the optimizers exist."""

    path: StoragePath
    weights_only: bool | None
    torch_dist: TorchDist | None = None

    @property
    def metadata(self) -> dict[str, Any] | None:
        return self.torch_dist.metadata if self.torch_dist else None


def shards_by_torch(trainer: Trainer) -> bool:
    return is_a(trainer.strategy, ModelParallelStrategy) or is_a(trainer.strategy, FSDPStrategy)


def models_of(trainer: Trainer) -> list[Model]:
    modules = getattr(trainer.strategy, "megatron_parallel", None) or [
        trainer.lightning_module
    ]  # NeMo's virtual stages
    return [] if shards_by_torch(trainer) else [model for module in modules for model in find_models(module)]


def fresh_weights(trainer: Trainer) -> AbstractContextManager[None]:
    return hooks.fresh_weights(ddp_chunks(trainer), find_optimizers(trainer.optimizers))


def ddp_chunks(trainer: Trainer) -> list[Any]:
    candidates = [trainer.strategy.model, *(wrapper for model in models_of(trainer) for wrapper in model.wrappers)]
    for optimizer in find_optimizers(trainer.optimizers):
        candidates += getattr(optimizer, "model_chunks", ())
    return list({id(chunk): chunk for chunk in candidates if is_ddp(chunk)}.values())


def check_optimizers(trainer: Trainer, io: SafeCheckpointIO) -> None:
    """Raise or warn now, and not at the first save."""
    if models_of(trainer):
        io._runtime.frozen = frozenset(
            io._team(trainer.world_size).exchange(
                "start",
                trainer.default_root_dir,
                lambda: list(_parameter_map(trainer).frozen_keys()),
                lambda keys: [list(set().union(*keys))] * len(keys),
            )
        )
        for optimizer in (optimizer for optimizer in trainer.optimizers if _links(trainer, optimizer)):
            optimizer_state(trainer, io, optimizer)
    if any(chunk.ddp_config.use_distributed_optimizer for chunk in ddp_chunks(trainer)) and not find_optimizers(
        trainer.optimizers
    ):
        rank_zero_warn(
            "lightning_ckpt finds no Megatron optimizer, so checkpoints will lack its state. "
            "Return it from configure_optimizers, in an attribute of a torch.optim.Optimizer."
        )


def _outside(models: list[Model], named: Mapping[str, Any]) -> dict[str, Any]:
    paths = tuple(path for model in models for path in model.paths)
    outside = OrderedDict((name, value) for name, value in named.items() if not name.startswith(paths))
    vars(outside).update(getattr(named, "__dict__", {}))  # `_metadata` holds the modules' versions
    return outside


def _parameter_map(trainer: Trainer, metadata: dict[str, Any] | None = None) -> ParameterMap:
    models = models_of(trainer)
    return ParameterMap(models, _outside(models, dict(trainer.lightning_module.named_parameters())), metadata)


def _links(trainer: Trainer, optimizer: Optimizer) -> list[Any]:
    """The optimizers whose state is sharded as Megatron's weights are: its own, or a torch one that trains them."""
    if found := find_optimizers(optimizer):
        return found
    sharded = {id(parameter) for model in models_of(trainer) for parameter in model.module.parameters()}
    return [optimizer] if any(id(p) in sharded for group in optimizer.param_groups for p in group["params"]) else []


def weights(trainer: Trainer, io: SafeCheckpointIO) -> dict[str, Any]:
    models = models_of(trainer)
    if not models:
        return type(trainer.strategy).lightning_module_state_dict(trainer.strategy)
    sharded: dict[str, ScatteredTensor] = {}
    for model in models:
        collect(model.sharded_state_dict(), model.prefix, sharded)
    state = _outside(models, trainer.lightning_module.state_dict())
    for name, value in state.items() if pipeline_size() > 1 else ():  # rank 0 lacks those of the other stages
        if isinstance(value, torch.Tensor):
            own: dict[str, ScatteredTensor] = {}
            collect(value, name, own)
            sharded |= {key: t if is_first_of_stage() else replace(t, shards=[]) for key, t in own.items()}
    state.update(sharded)
    return state


def optimizer_state(trainer: Trainer, io: SafeCheckpointIO, optimizer: Optimizer) -> dict[str, Any]:
    links = _links(trainer, optimizer) if models_of(trainer) or find_optimizers(optimizer) else []
    if not links:
        return type(trainer.strategy).optimizer_state(trainer.strategy, optimizer)
    return {**collect_optimizers(links, _parameter_map(trainer), io._runtime.frozen), _RNG: rng.collect_rng()}


def load(trainer: Trainer, io: SafeCheckpointIO, path: StoragePath, weights_only: bool | None) -> dict[str, Any]:
    io.wait()
    coordinator = io._team(trainer.world_size)
    if isinstance(path, Path) and trainer.strategy.broadcast(is_torch_dist(path)):
        checkpoint = Deferred()
        on_every_rank(coordinator, path, lambda: _import(trainer, path, weights_only, checkpoint))
        weights_only = False
    else:
        state = restore(
            path, map_location="cpu", weights_only=weights_only, coordinator=coordinator, defer_scattered=True
        )
        if not any(isinstance(value, StoredTensor) for value in state.get("state_dict", {}).values()):
            return state  # Lightning's own file, which the module is used to loading
        checkpoint = Deferred(state)
    checkpoint.path, checkpoint.weights_only = path, weights_only
    return checkpoint


def _import(trainer: Trainer, path: Path, weights_only: bool | None, checkpoint: Deferred) -> None:
    """Dress Megatron's own checkpoint as Lightning's. What else it holds stays there for `on_load_checkpoint`."""
    if weights_only:
        raise CheckpointError(f"{path} is Megatron's own format, which is pickled. Drop weights_only if you trust it.")
    source = checkpoint.torch_dist = TorchDist(path, models_of(trainer))
    checkpoint.update(source.common, state_dict=source.weights())
    with _fitting(path, "the optimizers"):
        optimizer = source.optimizer_state()
    checkpoint["optimizer_states"] = [optimizer] if optimizer else []
    if "loops" not in checkpoint:
        step = int(checkpoint.get("iteration", checkpoint.get("global_step", 0)))
        loops = trainer._checkpoint_connector._get_loops_state_dict()
        fit = loops["fit_loop"]
        fit["epoch_loop.state_dict"]["_batches_that_stepped"] = step
        for progress in (
            fit["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"],
            fit["epoch_loop.manual_optimization.optim_step_progress"],
        ):
            progress["total"].update(ready=step, completed=step)
        checkpoint.update(loops=loops, global_step=step, epoch=0)
    checkpoint.setdefault("pytorch-lightning_version", lightning.__version__)
    checkpoint.setdefault("lr_schedulers", [])


def _load_weights(trainer: Trainer, io: SafeCheckpointIO, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
    if not isinstance(checkpoint, Deferred):
        with loading_weights(trainer.lightning_module):
            return type(trainer.strategy).load_model_state_dict(trainer.strategy, checkpoint, strict)
    module, models = trainer.lightning_module, models_of(trainer)
    own, saved = _outside(models, module.state_dict()), checkpoint["state_dict"]
    rest = OrderedDict(
        (key, value) for key, value in saved.items() if key in own and not isinstance(value, StoredTensor)
    )
    vars(rest).update(getattr(saved, "__dict__", {}))
    stored = {
        k: StoredTensor.of(v) for k, v in saved.items() if k not in rest and isinstance(v, StoredTensor | torch.Tensor)
    }
    state_reader = ShardedStateReader(stored, checkpoint.weights_only)
    states: list[dict[str, Any]] = []

    def read() -> list[str]:
        with reading(checkpoint, "the model"):
            states.extend(state_reader.rebuild(m.sharded_state_dict(checkpoint.metadata), m.prefix) for m in models)
            rest.update(state_reader.rebuild({key: value for key, value in own.items() if key not in rest}, ""))
            if strict and state_reader.missing:
                raise CheckpointError(f"it lacks {sorted(state_reader.missing)[:8]}")
        return [key for key in saved.keys() - rest.keys() - state_reader.used if strict and is_weight(key)]

    on_every_rank(io._team(trainer.world_size), checkpoint.path, read, partial(refuse_unused, checkpoint.path))
    hooks.finish_gathers(ddp_chunks(trainer))
    with loading_weights(module):
        if rest:
            module.load_state_dict(rest, strict=False)
        for model, state in zip(models, states, strict=True):
            model.module.load_state_dict(state, strict=strict)
    return None


def refuse_unused(path: StoragePath, unused: list[list[str]]) -> list[None]:
    if extra := set.intersection(*map(set, unused)):  # each pipeline stage uses only some
        raise misfit(path, "the model", f"no rank's model has {sorted(extra)[:8]}")
    return [None] * len(unused)


def load_optimizers(trainer: Trainer, io: SafeCheckpointIO, checkpoint: Mapping[str, Any]) -> None:
    if not isinstance(checkpoint, Deferred):
        with loading_optimizers(Trainee.of(trainer, io), checkpoint.get("state_dict", {})):
            return type(trainer.strategy).load_optimizer_state_dict(trainer.strategy, checkpoint)
    source, strict = checkpoint.torch_dist, trainer.lightning_module.strict_loading
    steps: list[Callable[[], None]] = []

    def read() -> None:
        with reading(checkpoint, "the optimizers"):
            for optimizer, saved in zip(trainer.optimizers, checkpoint["optimizer_states"], strict=False):
                if SHARDED not in saved:
                    steps.append(partial(optimizer.load_state_dict, saved))
                    continue
                links = _links(trainer, optimizer)
                parameter_map, locate = (
                    _parameter_map(trainer, checkpoint.metadata),
                    source.locator(links) if source else None,
                )
                load = OptimizerLoad(links, parameter_map, saved, strict, locate)
                if source:
                    check_masters(load)
                steps.append(load.apply)
                if streams := rng.read_rng(saved.get(_RNG, {})):
                    steps.append(partial(rng.restore_rng, streams))
                elif saved.get(_RNG):
                    rank_zero_info("lightning_ckpt: the parallel layout is new, so Megatron's RNG tracker starts anew.")

    on_every_rank(io._team(trainer.world_size), checkpoint.path, read)
    for step in steps:
        step()
    for link in find_optimizers(trainer.optimizers[len(checkpoint["optimizer_states"]) :]):
        if inner_of(link) is not None:  # one that was built before the load has masters of the old weights
            link.reload_model_params()
    afresh: dict[str, list[Any]] = {
        "optimizer_states": trainer.optimizers,
        "lr_schedulers": trainer.lr_scheduler_configs,
    }
    for key in (key for key, live in afresh.items() if len(checkpoint.get(key, ())) < len(live)):
        rank_zero_warn(f"{checkpoint.path} lacks {key}, so those start afresh. on_load_checkpoint can supply them.")
    return None


def _set_up(trainer: Trainer, io: SafeCheckpointIO, *arguments: Any) -> None:
    """Outside `fit`, DDPStrategy would overwrite the shards that each rank has just loaded with rank 0's."""
    module, ignored = trainer.lightning_module, "_ddp_params_and_buffers_to_ignore"
    with ExitStack() as undo:
        if trainer.state.fn != TrainerFn.FITTING and trainer.ckpt_path and models_of(trainer):
            before = getattr(module, ignored, ())
            undo.callback(setattr, module, ignored, before)
            setattr(module, ignored, [name for name, _ in (*module.named_parameters(), *module.named_buffers())])
        type(trainer.strategy).setup(trainer.strategy, *arguments)


@contextmanager
def reading(checkpoint: Deferred, what: str) -> Iterator[None]:
    try:
        with _fitting(checkpoint.path, what):
            yield
    finally:
        for source in {value.source for _, value in leaves(checkpoint) if isinstance(value, StoredTensor)}:
            source.close()


@contextmanager
def _fitting(path: StoragePath, what: str) -> Iterator[None]:
    try:
        yield
    except (CorruptCheckpointError, StoreError):
        raise
    except CheckpointError as error:
        raise misfit(path, what, error) from error


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "setup": _set_up,
    "lightning_module_state_dict": weights,
    "optimizer_state": optimizer_state,
    "load_model_state_dict": _load_weights,
    "load_optimizer_state_dict": load_optimizers,
}
