"""Present one of Megatron's own `torch_dist` checkpoints under our names."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters.megatron.model import Model
from lightning_ckpt.adapters.megatron.optimizer import MASTER, SHARDED, Locate, OptimizerLoad, weights_of
from lightning_ckpt.adapters.megatron.sharding import Part, collect, decode_object
from lightning_ckpt.adapters.megatron.slots import Slot, is_distributed, range_map
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.dcp.directory import DcpDirectory
from lightning_ckpt.shard import Box, ScatteredTensor, StoredTensor

_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)?optimizer\.|(rng_state|rerun_state_machine_state|common_state)/")
_MODEL_SPACE = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.+)")
_BUCKET_SPACE = re.compile(
    r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.gbuf_idx_(\d+)\..*\.bucket_idx_(\d+)\.(\w+)"
)
_SETTINGS = re.compile(r"(?:chained_\d+\.)?optimizer\.distributed\.dp_group_idx_0\.(optimizer|grad_scaler)/.*")


def is_torch_dist(path: Path) -> bool:
    return (path / "metadata.json").is_file() and (path / ".metadata").is_file()


class TorchDist:
    """`common` is what was not sharded. Like Megatron's own load, this unpickles without restriction."""

    def __init__(self, path: Path, models: Sequence[Model]) -> None:
        directory = DcpDirectory(path)
        self._stored = directory.stored()
        if (path / "common.pt").exists():
            self.common: dict[str, Any] = directory.load_file("common.pt")
        else:
            self.common = decode_object(self._stored["common_state/shard_0_1"], False)
        self.metadata = self.common.get("content_metadata")
        self._ours, self._theirs = self._prefixes(models)

    def _prefixes(self, models: Sequence[Model]) -> tuple[str, str]:
        """What our keys and the checkpoint's put before Megatron's own names, such as NeMo's "module."."""
        if len({model.prefix for model in models}) > 1:
            return "", ""
        live: dict[str, ScatteredTensor] = {}
        collect(models[0].sharded_state_dict(self.metadata), "", live)
        weights = [key for key in self._stored if not _NOT_WEIGHTS.match(key)]
        for name in live:
            if found := [key.removesuffix(name) for key in weights if f".{key}".endswith(f".{name}")]:
                return models[0].prefix, min(found, key=len)
        return models[0].prefix, ""

    def _renamed(self, key: str) -> str:
        return self._ours + key.removeprefix(self._theirs) if key.startswith(self._theirs) else key

    def weights(self) -> dict[str, StoredTensor]:
        return {self._renamed(key): value for key, value in self._stored.items() if not _NOT_WEIGHTS.match(key)}

    def optimizer_state(self) -> dict[str, Any] | None:
        fields: dict[str, dict[str, StoredTensor]] = {}
        settings = [self.common]
        for key, stored in sorted(self._stored.items()):
            if match := _MODEL_SPACE.fullmatch(key):
                field, name = match[1], self._renamed(match[2])
            elif match := _BUCKET_SPACE.fullmatch(key):
                field, name = match[5], _bucket_key(*(int(number or 0) for number in match.groups()[:4]))
            else:
                if match := _SETTINGS.fullmatch(key):
                    settings.append({match[1]: decode_object(stored, False)})
                continue
            fields.setdefault(MASTER if field in ("param", "master_param") else field, {})[name] = stored
        groups = [group for found in _find(settings, "param_groups") for group in found]
        if not groups:
            return None
        if not fields:
            raise CheckpointError(
                "its optimizer state is in a format that lightning_ckpt does not read. "
                "Save it with the distrib_optim_sharding_type dp_reshardable"
            )
        state = {"param_groups": groups, SHARDED: fields, "grad_scaler": next(_find(settings, "grad_scaler"), None)}
        steps = [*_find(settings, "common_step"), *(group["step"] for group in groups if "step" in group)]
        return {**state, "step": torch.tensor(int(max(steps)))} if steps else state

    def locator(self, optimizers: Sequence[Any]) -> Locate | None:
        """Finds a slot in `dp_reshardable` state, which mirrors the buckets of the run that saved it."""
        if not any(map(_BUCKET_SPACE.fullmatch, self._stored)):
            return None

        def locate(optimizer: Any, slot: Slot) -> list[Part]:
            if not is_distributed(optimizer):
                raise CheckpointError("its dp_reshardable optimizer state needs use_distributed_optimizer")
            buffer, _, bucket = optimizer.model_param_gbuf_map[slot.parameter]
            key = _bucket_key(optimizers.index(optimizer), optimizer.data_parallel_group_idx, buffer, bucket)
            box = Box((range_map(optimizer, slot.parameter)["gbuf_world_in_bucket"].start,), (slot.stepped.numel(),))
            return [Part(key, (optimizer.buffers[buffer].buckets[bucket].numel_unpadded,), box, slot.start)]

        return locate


def check_masters(load: OptimizerLoad) -> None:
    """Masters round to the weights, unless the buckets have moved or the checkpoint was wrong when it was saved."""
    for slot, tensors in (pair for slots in load.slots for pair in slots):
        master = tensors.get(MASTER)
        if master is not None and master.dtype == torch.float32 and adapters.is_plain(slot.parameter):
            weights = weights_of(slot).cpu()
            if not torch.equal(master.to(weights.dtype), weights):
                raise CheckpointError(
                    f"its masters of {slot.parts[0].key!r} do not match its weights. Either it was saved with stale "
                    "weights or damaged masters, or as dp_reshardable with other buckets than this run's"
                )


def _bucket_key(optimizer: int, group: int, buffer: int, bucket: int) -> str:
    return f"dp_reshardable bucket {bucket} of buffer {buffer}, model-parallel rank {group}, optimizer {optimizer}"


def _find(tree: object, name: str) -> Iterator[Any]:
    if isinstance(tree, dict | list):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from [child] if key == name else _find(child, name)
