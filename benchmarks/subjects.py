"""Us and our peers behind one face. `save` returns when training may go on, and `finish` when all is synced."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from benchmarks.harness import DEVICE
from benchmarks.states import flattened
from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.engine.loader import load_checkpoint
from lightning_ckpt.engine.requests import LoadRequest, Read


class Blocking:
    def __init__(self, save: Callable[[dict, Path], object], load: Callable[[Path], object] | None = None) -> None:
        self.save, self._load = save, load

    def finish(self, path: Path) -> None:
        with path.open("rb") as file:
            os.fsync(file.fileno())

    def loader(self, path: Path, state: dict) -> Callable[[], object] | None:
        return self._load and (lambda: self._load(path))

    def close(self) -> None:
        pass


class LightningAsync(Blocking):
    def __init__(self) -> None:
        self._io = AsyncCheckpointIO(TorchCheckpointIO())
        super().__init__(self._io.save_checkpoint)

    def finish(self, path: Path) -> None:
        self._io.teardown()
        super().finish(path)


class Dcp(Blocking):
    """Its writer syncs by itself. The asynchronous kinds reuse one stager, and all cache their plans."""

    def __init__(self, kind: AsyncCheckpointerType | None) -> None:
        self._kind, self._planner, self._stager = kind, dcp.DefaultSavePlanner(enable_plan_caching=True), None
        self._group = dist.new_group(backend="gloo")
        for name, cache in vars(dcp.SavePlanner).items():  # they are the class's, and hold another subject's plans
            if name.startswith("_cached"):
                cache.clear()

    def save(self, state: dict, path: Path) -> None:
        if self._kind is not None and self._stager is None:
            shares, pins = self._kind == AsyncCheckpointerType.PROCESS, torch.cuda.is_available()
            self._stager = DefaultStager(StagingOptions(pins, shares, False, pins))
        options = {"checkpoint_id": path, "planner": self._planner, "process_group": self._group}
        if self._kind is None:
            dcp.save(state, **options)
        else:
            self._pending = dcp.async_save(
                state, async_checkpointer_type=self._kind, async_stager=self._stager, **options
            )

    def finish(self, path: Path) -> None:
        if self._kind is not None:
            getattr(self._pending, "upload_completion", self._pending).result()

    def loader(self, path: Path, state: dict) -> Callable[[], object] | None:
        def load() -> None:
            """Into new tensors, as the others do."""
            dcp.load(torch.utils._pytree.tree_map(torch.empty_like, state), checkpoint_id=path)

        return None if self._kind else load

    def close(self) -> None:
        if self._stager:
            self._stager.close()


class Ours(Blocking):
    def __init__(self, **options: object) -> None:
        self.io = SafeCheckpointIO(**options)
        super().__init__(lambda state, path: self.io.save_checkpoint(state, path, {"background": True}))

    def finish(self, path: Path) -> None:
        self.io.wait()

    def loader(self, path: Path, state: dict) -> Callable[[], object] | None:
        live = {key[1:]: tensor for key, tensor in flattened(state).items() if hasattr(tensor, "device_mesh")}
        request = LoadRequest(path=path, map_location=DEVICE, target=lambda info: live.get(info.key, Read.WHOLE))
        return lambda: load_checkpoint(request).state

    def close(self) -> None:
        self.io.teardown()


def save_safetensors(state: dict, path: Path) -> None:
    import safetensors.torch

    safetensors.torch.save_file(flattened(state), path)


def subjects(sharded: bool) -> dict[str, Callable[[], Blocking]]:
    ours = {
        f"ours, {layout}, {mode}": lambda layout=layout, mode=mode: Ours(layout=layout, mode=mode)
        for layout in (["shards"] if sharded else ["file", "shards"])
        for mode in ("thread", "spawn")
    }
    stock = TorchCheckpointIO()
    whole = {
        "TorchCheckpointIO": lambda: Blocking(
            stock.save_checkpoint, partial(stock.load_checkpoint, map_location=DEVICE)
        ),
        "AsyncCheckpointIO": LightningAsync,
        "torch.save": lambda: Blocking(torch.save),
        **({"safetensors": lambda: Blocking(save_safetensors)} if find_spec("safetensors") else {}),
    }
    return {
        **ours,
        **({} if sharded else whole),
        "dcp.save": lambda: Dcp(None),
        "dcp.async_save, thread": lambda: Dcp(AsyncCheckpointerType.THREAD),
        "dcp.async_save, process": lambda: Dcp(AsyncCheckpointerType.PROCESS),
    }
