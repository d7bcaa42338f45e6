"""Us and our peers behind one face."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.utils._pytree import tree_leaves, tree_map_only

import lightning_ckpt
from benchmarks import disk
from benchmarks.harness import DEVICE, has
from benchmarks.states import flattened
from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.engine.loader import load_checkpoint
from lightning_ckpt.engine.requests import LoadRequest, Read

OPTIONAL_PEERS = {
    "safetensors": "safetensors",
    "TorchSnapshot": "torchsnapshot",
    "torch_checkpointing": "torch_checkpointing",
}
MANY_TENSORS = 2_000  # Two peers need another set-up for a state with more tensors than this.

Load = Callable[[], object]


class Subject:
    """One way to save and load. All ranks call its methods together."""

    def wait_until_started(self) -> None:
        """Is called before a fit, which is too short to hide the start of a writer process that imports torch."""

    def prepare(self, get_state: Callable[[], dict]) -> None:
        """Is called some steps before a fit's first save."""

    def save(self, state: dict, path: Path) -> None:
        """Returns when the next forward pass may begin."""
        raise NotImplementedError

    def wait_for_copy(self) -> None:
        """Returns when the optimizer may change the state."""

    def finish(self, path: Path) -> None:
        """Returns when all is synced."""
        disk.sync(path)

    def loader(self, path: Path, state: dict) -> Load:
        """Returns a function that loads the checkpoint into new tensors, which are sharded as the state's are."""
        raise NotImplementedError


def new_tensors_like(state: dict) -> dict:
    return tree_map_only(torch.Tensor, torch.empty_like, state)


class Ours(Subject):
    def __init__(self, **options: object) -> None:
        self.io = SafeCheckpointIO(**options)

    def save(self, state: dict, path: Path) -> None:
        self.io.save_checkpoint(state, path, {"background": True})

    def finish(self, path: Path) -> None:
        self.io.wait()

    def loader(self, path: Path, state: dict) -> Load:
        live = {key[1:]: tensor for key, tensor in flattened(state).items() if hasattr(tensor, "device_mesh")}
        if not live:
            return partial(lightning_ckpt.load, path, map_location=DEVICE)
        request = LoadRequest(
            path=path, map_location=DEVICE, target=lambda info: live.get(info.key, Read.WHOLE), reads_own_shards=True
        )
        return lambda: load_checkpoint(request).state


class LightningSync(Subject):
    def __init__(self) -> None:
        self._io = TorchCheckpointIO()

    def save(self, state: dict, path: Path) -> None:
        self._io.save_checkpoint(state, path)

    def loader(self, path: Path, state: dict) -> Load:
        return partial(self._io.load_checkpoint, path, map_location=DEVICE)


class LightningAsync(LightningSync):
    def __init__(self) -> None:
        self._io = AsyncCheckpointIO(TorchCheckpointIO())

    def finish(self, path: Path) -> None:
        self._io.teardown()
        super().finish(path)


class TorchSave(Subject):
    def save(self, state: dict, path: Path) -> None:
        torch.save(state, path)

    def loader(self, path: Path, state: dict) -> Load:
        return partial(torch.load, path, map_location=DEVICE)


class Safetensors(Subject):
    """Its default load maps the file, and so reads nothing. Here it reads, or maps and then copies."""

    def __init__(self, *, maps: bool = False) -> None:
        import safetensors.torch

        self._library, self._maps = safetensors.torch, maps

    def save(self, state: dict, path: Path) -> None:
        self._library.save_file(flattened(state), path)

    def loader(self, path: Path, state: dict) -> Load:
        if self._maps:
            return lambda: {key: value.to(DEVICE, copy=True) for key, value in self._library.load_file(path).items()}
        return partial(self._library.load_file, path, DEVICE, backend="pread")


class Dcp(Subject):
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

    def loader(self, path: Path, state: dict) -> Load:
        def load() -> dict:
            dcp.load(loaded := new_tensors_like(state), checkpoint_id=path)
            return loaded

        return load


class TorchSnapshot(Subject):
    """Calls `async_take`, and then syncs on a thread, since the library never does.

    On the CPU it copies only the tensors that it packs into slabs, and writes the others from live memory while
    training changes them. So those are cloned first. Slabs are slower than clones, and pay only with many tensors.
    """

    def __init__(self) -> None:
        import torchsnapshot

        self._library, self._syncer = torchsnapshot, ThreadPoolExecutor(1)
        self._group = dist.new_group(backend="gloo")

    def save(self, state: dict, path: Path) -> None:
        packs = DEVICE == "cuda" or len(tree_leaves(state)) > MANY_TENSORS
        os.environ["TORCHSNAPSHOT_DISABLE_BATCHING"] = str(not packs)
        smallest_unpacked = self._library.knobs.get_slab_size_threshold_bytes() if packs else 0

        def clone_if_unpacked(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if tensor.is_cpu and tensor.nbytes >= smallest_unpacked else tensor

        state = tree_map_only(torch.Tensor, clone_if_unpacked, state)
        pending = self._library.Snapshot.async_take(str(path), {"state": self._library.StateDict(state)}, self._group)

        def wait_and_sync() -> None:
            pending.wait()
            disk.sync(path)

        self._synced = self._syncer.submit(wait_and_sync)

    def finish(self, path: Path) -> None:
        self._synced.result()

    def loader(self, path: Path, state: dict) -> Load:
        def load() -> dict:
            loaded = self._library.StateDict(new_tensors_like(state))
            self._library.Snapshot(str(path), self._group).restore({"state": loaded})
            return loaded.data

        return load


class TorchCheckpointing(Subject):
    """Meta's torch_checkpointing. A thread copies into reused shared memory, and a process writes and syncs.

    Its direct writes are not aligned, which ext4 refuses, so it writes through the page cache.
    """

    def __init__(self) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = CheckpointManager.Config(
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
            pre_finalize_callback=disk.sync_before_commit,
        )
        config.save.writer_config.file_write_max_threads = 2  # The weights and the optimizer have a file each.
        self._manager = config.build()

    def wait_until_started(self) -> None:
        self._manager._saver._checkpoint_process.wait_for_init()

    def prepare(self, get_state: Callable[[], dict]) -> None:
        self._manager.prewarm_staging(get_state())

    def save(self, state: dict, path: Path) -> None:
        if len(tree_leaves(state)) > MANY_TENSORS:  # By default, each shared tensor takes a file descriptor.
            torch.multiprocessing.set_sharing_strategy("file_system")
        self._written = self._manager.save(str(path), state)

    def wait_for_copy(self) -> None:
        with self._manager.lock():
            pass

    def finish(self, path: Path) -> None:
        self._written.result()

    def loader(self, path: Path, state: dict) -> Load:
        return partial(self._manager.load, str(path), dict.fromkeys(state), map_location=DEVICE)


def is_installed(key: str) -> bool:
    library = OPTIONAL_PEERS.get(key.partition(",")[0])
    return library is None or find_spec(library) is not None


def say_which_peers_are_missing() -> None:
    for name, library in OPTIONAL_PEERS.items():
        has(library, f"{name} in every table")


def subjects(sharded: bool) -> dict[str, Callable[[], Subject]]:
    """Returns a maker for each subject that is installed, and that can save such a state."""
    ours = {
        f"ours, {layout}, {mode}": partial(Ours, layout=layout, mode=mode)
        for layout in (["shards"] if sharded else ["file", "shards"])
        for mode in ("thread", "spawn")
    }
    whole = {
        "TorchCheckpointIO": LightningSync,
        "AsyncCheckpointIO": LightningAsync,
        "torch.save": TorchSave,
        "safetensors": Safetensors,
    }
    everyone = {
        **ours,
        **({} if sharded else whole),
        "dcp.save": partial(Dcp, None),
        "dcp.async_save, thread": partial(Dcp, AsyncCheckpointerType.THREAD),
        "dcp.async_save, process": partial(Dcp, AsyncCheckpointerType.PROCESS),
        "TorchSnapshot": TorchSnapshot,
        "torch_checkpointing": TorchCheckpointing,
    }
    return {key: make for key, make in everyone.items() if is_installed(key)}
