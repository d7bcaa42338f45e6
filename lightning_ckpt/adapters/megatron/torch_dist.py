"""Reads one of Megatron's `torch_dist` checkpoints, and presents it with the keys and structure of our checkpoints.

The usual loading code can then load it. Everything here is rank-local and runs in the caller's thread.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters.megatron.model import Model
from lightning_ckpt.adapters.megatron.optimizer import MASTER, SHARDED
from lightning_ckpt.adapters.megatron.optimizer_loading import Locate, OptimizerLoad, weights_of
from lightning_ckpt.adapters.megatron.sharding import Part, collect
from lightning_ckpt.adapters.megatron.slots import Slot, is_distributed, range_map
from lightning_ckpt.adapters.objects import decode_object
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.dcp.directory import MEGATRONS_REST, DcpDirectory
from lightning_ckpt.shard import Box, ScatteredTensor, StoredTensor

_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)?optimizer\.|(rng_state|rerun_state_machine_state|common_state)/")
# Optimizer state that has its weight's global shape is stored under such a key.
_MODEL_SPACE = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(?P<field>\w+)\.(?P<weight>.+)")
# `dp_reshardable` state has one flat tensor for each field of each gradient bucket.
_BUCKET_SPACE = re.compile(
    r"(?:chained_(?P<optimizer>\d+)\.)?optimizer\.distributed\.dp_group_idx_(?P<group>\d+)"
    r"\.gbuf_idx_(?P<buffer>\d+)\..*\.bucket_idx_(?P<bucket>\d+)\.(?P<field>\w+)"
)
# A distributed optimizer's parameter groups and loss scale may be pickled objects under such a key.
_SETTINGS = re.compile(r"(?:chained_\d+\.)?optimizer\.distributed\.dp_group_idx_0\.(?P<name>optimizer|grad_scaler)/.*")


def is_torch_dist(path: Path) -> bool:
    """Returns whether a directory has both Megatron's metadata file and that of `torch.distributed.checkpoint`."""
    return (path / "metadata.json").is_file() and (path / ".metadata").is_file()


class TorchDist:
    """An open `torch_dist` checkpoint. Like Megatron's own load, it unpickles without restriction.

    Args:
        path: The checkpoint's directory.
        models: The models that the checkpoint will be loaded into. Its keys are renamed to match their keys.

    Attributes:
        common: The state that was not sharded, such as the iteration and the scheduler's state.
        metadata: The options with which Megatron built the saved sharded state dict, or None.
    """

    def __init__(self, path: Path, models: Sequence[Model]) -> None:
        directory = DcpDirectory(path)
        self._stored = directory.stored()
        if (path / MEGATRONS_REST).exists():
            self.common: dict[str, Any] = directory.load_file(MEGATRONS_REST)
        else:
            self.common = decode_object(self._stored["common_state/shard_0_1"], weights_only=False)
        self.metadata = self.common.get("content_metadata")
        self._live_prefix, self._saved_prefix = self._find_prefixes(models)

    def _find_prefixes(self, models: Sequence[Model]) -> tuple[str, str]:
        """Returns the prefix before Megatron's names in our keys, and that in the checkpoint's, such as `module.`.

        With several models we cannot tell which was saved, so both prefixes are empty and no key is renamed.
        """
        if len({model.prefix for model in models}) > 1:
            return "", ""
        live: dict[str, ScatteredTensor] = {}
        collect(models[0].sharded_state_dict(self.metadata), prefix="", state=live)
        weight_keys = [key for key in self._stored if not _NOT_WEIGHTS.match(key)]
        for name in live:
            candidates = [key.removesuffix(name) for key in weight_keys if f".{key}".endswith(f".{name}")]
            if candidates:
                return models[0].prefix, min(candidates, key=len)
        return models[0].prefix, ""

    def _renamed(self, key: str) -> str:
        if not key.startswith(self._saved_prefix):
            return key
        return self._live_prefix + key.removeprefix(self._saved_prefix)

    def weights(self) -> dict[str, StoredTensor]:
        """Returns the models' tensors and objects under our keys, without reading them."""
        return {self._renamed(key): value for key, value in self._stored.items() if not _NOT_WEIGHTS.match(key)}

    def optimizer_state(self) -> dict[str, Any] | None:
        """Returns the optimizer's state in the form that `OptimizerLoad` takes, or None if there is none.

        Raises:
            CheckpointError: There is optimizer state, but in a format that we do not read.
        """
        fields: dict[str, dict[str, StoredTensor]] = {}
        settings = [self.common]
        for key, stored in sorted(self._stored.items()):
            if match := _MODEL_SPACE.fullmatch(key):
                field, name = match["field"], self._renamed(match["weight"])
            elif match := _BUCKET_SPACE.fullmatch(key):
                field = match["field"]
                name = _bucket_key(
                    optimizer=int(match["optimizer"] or 0),
                    group=int(match["group"]),
                    buffer=int(match["buffer"]),
                    bucket=int(match["bucket"]),
                )
            else:
                if match := _SETTINGS.fullmatch(key):
                    settings.append({match["name"]: decode_object(stored, weights_only=False)})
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
        grad_scaler = next(_find(settings, "grad_scaler"), None)
        state: dict[str, Any] = {"param_groups": groups, SHARDED: fields, "grad_scaler": grad_scaler}
        steps = [*_find(settings, "common_step"), *(group["step"] for group in groups if "step" in group)]
        if steps:
            state["step"] = torch.tensor(int(max(steps)))
        return state

    def locator(self, optimizers: Sequence[Any]) -> Locate | None:
        """Returns a function that finds a slot in `dp_reshardable` state, or None if the state is of another kind.

        That state mirrors the gradient buckets of the run that saved it, so this run must have the same buckets.

        Args:
            optimizers: The live optimizers, in the order of their chain.
        """
        if not any(map(_BUCKET_SPACE.fullmatch, self._stored)):
            return None

        def locate(optimizer: Any, slot: Slot) -> list[Part]:
            if not is_distributed(optimizer):
                raise CheckpointError("its dp_reshardable optimizer state needs use_distributed_optimizer")
            buffer, _, bucket = optimizer.model_param_gbuf_map[slot.parameter]
            key = _bucket_key(
                optimizer=optimizers.index(optimizer),
                group=optimizer.data_parallel_group_idx,
                buffer=buffer,
                bucket=bucket,
            )
            start_in_bucket = range_map(optimizer, slot.parameter)["gbuf_world_in_bucket"].start
            box = Box(offset=(start_in_bucket,), shape=(slot.stepped.numel(),))
            bucket_size = optimizer.buffers[buffer].buckets[bucket].numel_unpadded
            return [Part(key=key, shape=(bucket_size,), box=box, start=slot.start)]

        return locate


def check_masters(load: OptimizerLoad) -> None:
    """Raises a `CheckpointError` unless the master weights that were read round to the model's weights.

    The masters do not match if this run has other buckets than the saved run, or if the checkpoint was wrong when it
    was saved. The model's weights must have been loaded already. Quantized weights and int16 remainders are not
    checked.
    """
    for slot, tensors in itertools.chain.from_iterable(load.slots):
        master = tensors.get(MASTER)
        if master is not None and master.dtype == torch.float32 and adapters.is_plain(slot.parameter):
            weights = weights_of(slot).cpu()
            if not torch.equal(master.to(weights.dtype), weights):
                raise CheckpointError(
                    f"its masters of {slot.parts[0].key!r} do not match its weights. Either it was saved with stale "
                    "weights or damaged masters, or as dp_reshardable with other buckets than this run's"
                )


def _bucket_key(optimizer: int, group: int, buffer: int, bucket: int) -> str:
    """Returns our key for one bucket's state. It is written in words, because errors show it to the user."""
    return f"dp_reshardable bucket {bucket} of buffer {buffer}, model-parallel rank {group}, optimizer {optimizer}"


def _find(tree: object, name: str) -> Iterator[Any]:
    """Yields every value under the key `name`, at any depth of nested dicts and lists."""
    if not isinstance(tree, dict | list):
        return
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    for key, child in children:
        if key == name:
            yield child
        else:
            yield from _find(child, name)
