"""The steps that Megatron models need in a Trainer, beyond what their backend does. They run in the training thread."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ckpt.adapters.megatron import hooks, offloading
from lightning_ckpt.adapters.megatron.slots import find_optimizers
from lightning_ckpt.adapters.megatron.structure import Structure
from lightning_ckpt.adapters.megatron.torch_dist import TorchDist, is_torch_dist
from lightning_ckpt.engine.coordinator import LOCAL
from lightning_ckpt.engine.requests import LoadRequest
from lightning_ckpt.engine.verification import reading
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin.binding import TrainerBinding
from lightning_ckpt.plugin.compat import weights_only_or_default
from lightning_ckpt.plugin.released_pickles import stand_ins_for
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.state import megatron_loading
from lightning_ckpt.state.megatron import MegatronBackend, read_scattered_lazily
from lightning_ckpt.state.megatron_loading import LazyCheckpoint, fitting
from lightning_ckpt.storage import locate

__getattr__ = stand_ins_for(__name__)

_IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"


def has_models(binding: TrainerBinding) -> bool:
    """Returns whether the Trainer's module holds a Megatron model."""
    backend = binding.backend()
    return isinstance(backend, MegatronBackend) and bool(backend.models)


def backend_of(binding: TrainerBinding) -> MegatronBackend:
    """Returns the backend of a Trainer that is known to run Megatron."""
    backend = binding.backend()
    if not isinstance(backend, MegatronBackend):
        raise CheckpointError("This checkpoint is for a Megatron model, and the LightningModule holds none.")
    return backend


def check_optimizers(binding: TrainerBinding) -> None:
    """Reports problems with Megatron's optimizers now, and not at the first save. All ranks call this together."""
    trainer, backend = binding.trainer, binding.backend()
    if not isinstance(backend, MegatronBackend):
        return
    if backend.models:
        with offloading.resident(backend.ddp_chunks(), "describe"):
            _check_sharding(binding, backend)
        if custom := Structure(backend.models).custom_code:
            binding.say_once("shards", f"every save describes Megatron's shards anew, since {custom} may change them.")
    needs_megatron_optimizer = any(chunk.ddp_config.use_distributed_optimizer for chunk in backend.ddp_chunks())
    if needs_megatron_optimizer and not find_optimizers(trainer.optimizers):
        rank_zero_warn(
            "lightning_ckpt finds no Megatron optimizer, so checkpoints will lack its state. "
            "Return it from configure_optimizers, in an attribute of a torch.optim.Optimizer."
        )


def _check_sharding(binding: TrainerBinding, backend: MegatronBackend) -> None:
    """Agrees on which weights are frozen, and raises if some optimizer state cannot be sharded as its weight is."""
    channel = binding.coordinator().open("frozen weights", binding.trainer.default_root_dir)
    binding.frozen_keys = backend.frozen_keys = backend.agree_on_frozen_keys(channel)
    for optimizer in binding.trainer.optimizers:
        backend.collect_optimizer(optimizer, default=dict, coordinator=LOCAL)


@contextmanager
def sparing_loaded_shards(binding: TrainerBinding) -> Iterator[None]:
    """Keeps `strategy.setup` from overwriting each rank's loaded shards with rank 0's, as it would outside `fit`."""
    trainer, module = binding.trainer, binding.trainer.lightning_module
    with ExitStack() as undo:
        if trainer.state.fn != TrainerFn.FITTING and trainer.ckpt_path and has_models(binding):
            undo.callback(setattr, module, _IGNORED_BY_DDP, getattr(module, _IGNORED_BY_DDP, ()))
            names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
            setattr(module, _IGNORED_BY_DDP, names)
            hooks.skip_next_gather(backend_of(binding).ddp_chunks())
        yield


def read_checkpoint(
    binding: TrainerBinding, backend: MegatronBackend, checkpoint_path: Any, weights_only: bool | None = None
) -> dict[str, Any]:
    """Reads all of a checkpoint except its sharded tensors. All ranks call this together."""
    strategy, coordinator = binding.strategy, binding.coordinator()
    path, weights_only = locate(strategy.broadcast(checkpoint_path)), weights_only_or_default(strategy, weights_only)
    binding.engine.wait()
    if isinstance(path, Path) and strategy.broadcast(is_torch_dist(path)):
        with reading(path, coordinator) as channel:
            return channel.all_ok("load", partial(_import_torch_dist, binding.trainer, backend, path, weights_only))
    request = LoadRequest(
        path=path,
        coordinator=coordinator,
        role=backend.role(resumes_training=binding.trainer.state.fn == TrainerFn.FITTING),
        weights_only=weights_only,
        target=read_scattered_lazily,
    )
    state = binding.engine.load(request).state
    if not any(isinstance(value, StoredTensor) for value in state.get("state_dict", {}).values()):
        return state  # This is an ordinary Lightning checkpoint with whole tensors, which the module loads as usual.
    return LazyCheckpoint(state, path=path, weights_only=weights_only)


def restore_weights(binding: TrainerBinding, checkpoint: LazyCheckpoint, strict: bool) -> None:
    """Reads the weights into the model. All ranks call this together."""
    megatron_loading.load_weights(backend_of(binding), checkpoint, strict=strict, coordinator=binding.coordinator())


def restore_optimizers(binding: TrainerBinding, checkpoint: LazyCheckpoint) -> None:
    """Reads the state into the optimizers, and warns if any is missing. All ranks call this together."""
    trainer = binding.trainer
    megatron_loading.load_optimizers(
        backend_of(binding),
        checkpoint,
        strict=trainer.lightning_module.strict_loading,
        coordinator=binding.coordinator(),
    )
    live_counts = {"optimizer_states": len(trainer.optimizers), "lr_schedulers": len(trainer.lr_scheduler_configs)}
    for key, count in live_counts.items():
        if len(checkpoint.get(key, ())) < count:
            rank_zero_warn(f"{checkpoint.path} lacks {key}, so those start afresh. on_load_checkpoint can supply them.")


def _import_torch_dist(
    trainer: Trainer, backend: MegatronBackend, path: Path, weights_only: bool | None
) -> LazyCheckpoint:
    """Presents a `torch_dist` checkpoint of Megatron's as a Lightning checkpoint.

    Its other entries are kept, so that `on_load_checkpoint` can use them.
    """
    if weights_only:
        raise CheckpointError(f"{path} is Megatron's own format, which is pickled. Drop weights_only if you trust it.")
    source = TorchDist(path, backend.models)
    checkpoint = LazyCheckpoint(source.common, path=path, weights_only=False, torch_dist=source)
    checkpoint["state_dict"] = source.weights()
    with fitting(path, "the optimizers"):
        optimizer = source.optimizer_state()
    checkpoint["optimizer_states"] = [optimizer] if optimizer else []
    if "loops" not in checkpoint:
        step = int(checkpoint.get("iteration", checkpoint.get("global_step", 0)))
        checkpoint.update(loops=_loops_at(trainer, step), global_step=step, epoch=0)
    checkpoint.setdefault("pytorch-lightning_version", lightning.__version__)
    checkpoint.setdefault("lr_schedulers", [])
    return checkpoint


def _loops_at(trainer: Trainer, step: int) -> dict[str, Any]:
    """Returns the state that the Trainer's loops would have after `step` optimizer steps."""
    names = ("fit_loop", "validate_loop", "test_loop", "predict_loop")
    loops = {name: getattr(trainer, name).state_dict() for name in names}
    fit_loop = loops["fit_loop"]
    fit_loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    for progress in (
        fit_loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"],
        fit_loop["epoch_loop.manual_optimization.optim_step_progress"],
    ):
        progress["total"].update(ready=step, completed=step)
    return loops
