"""Modules with wrapped weights, and a look at the bits inside those."""

import warnings

import lightning as L
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_ckpt import SafeCheckpointIO
from tests.support.training import Net, every_epoch, make_strategy, make_trainer


def insides(value):
    """This rank's bits, through every wrapper, with the wrappers' names."""
    if isinstance(value, DTensor):
        return insides(value._local_tensor)
    if hasattr(value, "__tensor_flatten__"):
        return {type(value).__name__: {name: insides(getattr(value, name)) for name in value.__tensor_flatten__()[0]}}
    if hasattr(value, "num_tensors"):
        return {type(value).__name__: insides([value.rowwise_data, value.scale_inv])}
    if hasattr(value, "get_metadata"):  # It is from an older Transformer Engine.
        parts = {name: part for name, part in value.get_metadata().items() if isinstance(part, torch.Tensor)}
        return {type(value).__name__: insides(parts)}
    if isinstance(value, dict):
        return {key: insides(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(insides, value))
    if isinstance(value, torch.Tensor) and value.itemsize == 1:
        return value.view(torch.uint8).clone()  # plain pickle cannot load float8
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def as_rows(local, rows, replicated=False):
    """A DTensor of which this is the rank's block of rows."""
    mesh, shape = init_device_mesh("cpu", (dist.get_world_size(),)), torch.Size([rows, *local.shape[1:]])
    spec = DTensor.from_local(
        torch.empty(local.shape, dtype=local.dtype),
        mesh,
        [Replicate() if replicated else Shard(0)],
        shape=shape,
        stride=(shape[1], 1),
    )._spec
    return DTensor(local, spec, requires_grad=False)


class WithBase(Net):
    """Trains beside a frozen base, as LoRA does. `make(shape, seed)` builds a rank's part of the base."""

    def __init__(self, make, seed=0):
        super().__init__(seed=seed)
        self._log_hyperparams = False
        self.hparams.pop("make")
        self.make = make

    def configure_model(self):
        super().configure_model()
        sharded = self.device_mesh is not None
        rows, seed = (
            256 // (self.trainer.world_size if sharded else 1),
            self.hparams.seed + sharded * 10 * self.global_rank,
        )
        local = self.make((rows, 128), seed)
        self.base = torch.nn.Parameter(as_rows(local, 256) if sharded else local, requires_grad=False)
        self.tied = self.base


class Look(L.Callback):
    def __init__(self, look):
        self.look, self.seen = look, {"losses": []}

    def on_train_start(self, trainer, module):
        self.seen["start"] = self.look(trainer, module)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.seen["losses"].append(outputs["loss"].item())

    def on_train_end(self, trainer, module):
        self.seen["end"] = self.look(trainer, module)


def fit_and_look(
    root, module, look, strategy, resume=None, layout="auto", epochs=2, callbacks=(), saves=True, **options
):
    watch, plugins = Look(look), [SafeCheckpointIO(layout=layout)] if layout else None
    saving = every_epoch(root / "resumed" if resume else root, save_top_k=-saves)
    trainer = make_trainer(
        root, *callbacks, watch, saving, epochs=epochs, strategy=make_strategy(strategy), plugins=plugins
    )
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("default")
        trainer.fit(module, ckpt_path=resume, **options)
    return {**watch.seen, "requantized": sum("requantized" in str(warning.message) for warning in heard)}


def fit_with_base(root, make, values, strategy, resume=None, **options):
    def look(trainer, module):
        local = getattr(module.base, "_local_tensor", module.base)
        return {"insides": insides(local), "values": values(local).detach().clone()}

    return fit_and_look(root, WithBase(make, seed=1 if resume else 0), look, strategy, resume, **options)
