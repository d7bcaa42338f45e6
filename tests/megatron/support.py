"""Train the example GPT, and see its state without the plugin's help."""

import dataclasses
import gc
import pickle
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import torch
import torch.distributed as dist

from examples.megatron_gpt import GPT, MegatronStrategy
from lightning_ckpt import SafeCheckpointIO
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.training import every_epoch, make_trainer

# isort: split
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

if not torch.cuda.is_available():
    # Torch formats the whole stack for each call that it puts off until CUDA starts, which was a quarter of a fit.
    torch.cuda.traceback = SimpleNamespace(format_stack=list)


def sync(module):
    for chunk in module.chunks:
        if chunk.remove_forward_pre_hook_handles:
            chunk.disable_forward_pre_hook(param_sync=True)
            chunk.enable_forward_pre_hook()


def optimizer_tensors(module):
    """For each parameter, its master and moments in its own shape: NaN outside this rank's range."""
    result = {}
    for optimizer in module.optimizer.chained_optimizers:
        for parameter in (p for chunk in module.chunks for p in chunk.parameters()):
            if parameter in getattr(optimizer, "model_param_gbuf_map", ()):
                if optimizer.config.optimizer_cpu_offload and not optimizer.optimizer.state:
                    continue  # its masters are listed from the first step on
                tensors = optimizer._get_main_param_and_optimizer_states(parameter)
                start = optimizer._get_model_param_range_map(parameter)["param"].start
            elif (master := getattr(parameter, "main_param", parameter)) in optimizer.state:
                tensors, start = {"param": master, **optimizer.state[master]}, 0
            else:
                continue
            for field, tensor in tensors.items():
                if field != "step":
                    values = torch.full((parameter.numel(),), torch.nan)
                    values[start : start + tensor.numel()] = tensor.detach().flatten()
                    result.setdefault(parameter, {})[field] = values.view(parameter.shape)
    return result


def region_of(tensor):
    stacked, offsets = tensor.prepend_axis_num, tensor.global_offset
    spans = zip(offsets[stacked:], tensor.local_shape, strict=True)
    return (*offsets[:stacked], *(slice(start, start + size) for start, size in spans))


def global_state(module):
    """Whole weights, masters and moments, placed by Megatron's own offsets. Every rank must agree on every value."""
    pieces, extra = [], optimizer_tensors(module)
    for chunk in module.chunks:
        for leaf in nested_values(chunk.module.sharded_state_dict()):
            if isinstance(leaf, ShardedTensor | ShardedTensorFactory):
                for field, data in {"weight": leaf.data.detach().float(), **extra.get(leaf.data, {})}.items():
                    if isinstance(leaf, ShardedTensor):
                        built = [dataclasses.replace(leaf, data=data, dtype=data.dtype)]
                    else:
                        built = nested_values([dataclasses.replace(leaf, data=data).build()])
                    # Arrays are pickled many times faster than tensors.
                    pieces += [(f"{field}:{t.key}", t.global_shape, region_of(t), t.data.numpy()) for t in built]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, pieces)
    state = {}
    for key, shape, region, array in (piece for pieces in everyone for piece in pieces):
        data = torch.from_numpy(array)
        view = state.setdefault(key, torch.full(shape, torch.nan))[region]
        assert (view.isnan() | data.isnan() | (view == data)).all(), f"the ranks disagree on {key}"
        view.copy_(torch.where(data.isnan(), view, data))
    assert not any(tensor.isnan().any() for tensor in state.values())
    return state


def steps_of(module):
    return {int(s["step"]) for o in module.optimizer.chained_optimizers for s in o.state.values() if "step" in s}


class Watch(L.Callback):
    """`compare=False` is for models whose state `global_state` cannot see."""

    def __init__(self, compare):
        self.compare, self.seen = compare, SimpleNamespace(losses=[], end=None)

    def on_train_start(self, trainer, module):
        if self.compare:
            self.seen.start, self.seen.first_steps = global_state(module), steps_of(module)
        self.seen.first_global_step = trainer.global_step

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.seen.losses.append(outputs["loss"].item())

    def on_train_end(self, trainer, module):
        if self.compare:
            sync(module)
            self.seen.end = global_state(module)


def _fit(
    root,
    steps,
    resume=None,
    plugin=True,
    every=3,
    module=GPT,
    callbacks=(),
    strict=True,
    compare=True,
    on_device=None,
    **hyperparameters,
):
    watch, model = Watch(compare), module(seed=7 if resume else 0, **hyperparameters)
    model.strict_loading = strict
    saving = [every_epoch(root, filename="{step}", every_n_train_steps=every)] if every else []
    options = {"plugins": [SafeCheckpointIO()] if plugin else None, "enable_checkpointing": bool(saving)}
    options |= on_device or {}
    trainer = make_trainer(root, watch, *callbacks, *saving, strategy=MegatronStrategy(), max_steps=steps, **options)
    trainer.fit(model, ckpt_path=resume)
    return watch.seen


def _failure(root, steps, **options):
    try:
        _fit(root, steps, **options)
    except RuntimeError as error:
        return error
    raise AssertionError("nothing was raised")


def leave_no_groups():
    """Each run makes dozens of process groups, whose threads would otherwise pile up in a rank that is reused."""
    dist.barrier()
    parallel_state.destroy_model_parallel()
    for group in set(dist.distributed_c10d._world.pg_map) - {dist.group.WORLD}:
        dist.destroy_process_group(group)
    gc.collect()


def _fit_and_clean_up(root, steps, **options):
    seen = _fit(root, steps, **options)
    leave_no_groups()
    return seen


def fit(ranks, root, steps, **options):
    """What the last rank saw. It is on the last pipeline stage, where the losses are. Saves 3.ckpt, 6.ckpt, ...

    The ranks are reused, unless the module or a callback has `patches_its_process = True`.
    """
    parts = options.get("module"), *options.get("callbacks", ())
    fresh = any(getattr(part, "patches_its_process", False) for part in parts)
    return (run_ranks if fresh else reuse_ranks)(ranks, _fit_and_clean_up, root, steps, **options)[-1]


_finished_runs = {}


def fit_once(ranks, root, steps, **options):
    """Like `fit`, for runs that many tests start from. It trains only once, and gives each test a copy of the files."""
    key = pickle.dumps((ranks, steps, sorted(options.items())))
    if key not in _finished_runs:
        directory = tempfile.TemporaryDirectory()
        _finished_runs[key] = directory, fit(ranks, Path(directory.name), steps, **options)
    directory, seen = _finished_runs[key]
    shutil.copytree(directory.name, root, dirs_exist_ok=True)
    return seen


def failures(ranks, root, steps, **options):
    return run_ranks(ranks, _failure, root, steps, **options)
