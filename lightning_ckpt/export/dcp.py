"""Exports a checkpoint as a directory of `torch.distributed.checkpoint`, as Lightning or as Megatron lays it out."""

import json
from functools import partial
from typing import Any

from lightning_ckpt.adapters.megatron.sharding import is_weight, model_prefix
from lightning_ckpt.engine.contents import Contents, Item
from lightning_ckpt.export.base import LeftOutWeights
from lightning_ckpt.export.ckpt import make_ordinary
from lightning_ckpt.export.output import Output
from lightning_ckpt.export.weights import Weights, cast, choose
from lightning_ckpt.formats.dcp.directory import LIGHTNINGS_REST, MEGATRONS_REST
from lightning_ckpt.formats.dcp.metadata import DCP_METADATA
from lightning_ckpt.formats.dcp.writer import write_dcp
from lightning_ckpt.formats.inert import as_dict
from lightning_ckpt.formats.torch_zip.inert_archive import encode_archive, write_archive
from lightning_ckpt.shard import Address, StoredTensor
from lightning_ckpt.storage import StoragePath, write_file

_BACKENDS = "metadata.json"  # Tells Megatron which format the directory has.
_RUN_CONFIG = "run_config.yaml"  # Megatron-Bridge builds the model from it, before it loads the weights.

# Glob patterns for the files of either kind of directory.
_FILES = ("*.distcp", DCP_METADATA, LIGHTNINGS_REST, MEGATRONS_REST, _BACKENDS, _RUN_CONFIG)


def prepare(contents: Contents, left_out: LeftOutWeights) -> Output:
    """Prepares the directory that Lightning's sharded strategies would have saved.

    The weights and the optimizers go into DCP's files, and the rest of the state into a torch.save file.
    """
    left_out.put_back()
    left_out.find(item.tensor for item in contents.items().values())
    return Output(notes=make_ordinary(contents, "dcp"), write=partial(_write, contents), files=_FILES)


def _write(contents: Contents, out: StoragePath) -> None:
    rest = dict(contents.state) if isinstance(contents.state, dict) else {"state": contents.state}
    sharded = {}
    if "state_dict" in rest:  # A Trainer's state.
        sharded["state_dict"] = rest.pop("state_dict")
        for number, optimizer in enumerate(rest.pop("optimizer_states", ())):
            sharded[f"optimizer_{number}"] = optimizer
    else:  # A Fabric's state, whose keys the user has chosen.
        for key in list(rest):
            if _holds(rest[key], StoredTensor):
                sharded[key] = rest.pop(key)
    write_archive(out / LIGHTNINGS_REST, rest)
    values: dict[Address, StoredTensor | bytes] = {}
    _flatten(sharded, (), values)
    write_dcp(out, values)


def _holds(value: object, kinds: Any) -> bool:
    """Returns whether a value, or anything in its nested dicts and lists, is an instance of `kinds`."""
    value = as_dict(value)
    if isinstance(value, kinds):
        return True
    if isinstance(value, dict):
        return any(_holds(child, kinds) for child in value.values())
    if isinstance(value, list):
        return any(_holds(child, kinds) for child in value)
    return False


def _flatten(value: Any, address: Address, values: dict[Address, StoredTensor | bytes]) -> None:
    """Adds the leaves of a value to `values`, under the addresses at which `dcp.load` will look for them.

    `dcp.load` treats a list that holds neither a tensor nor a dict as a single leaf.
    """
    value = as_dict(value)
    if isinstance(value, dict):
        for key, child in value.items():
            _flatten(child, (*address, str(key)), values)
    elif isinstance(value, list) and _holds(value, StoredTensor | dict):
        for position, child in enumerate(value):
            _flatten(child, (*address, position), values)
    elif isinstance(value, StoredTensor):
        values[address] = value
    else:
        values[address] = bytes(encode_archive(value))


def prepare_megatron(
    contents: Contents,
    left_out: LeftOutWeights,
    key: str | None = None,
    strip_prefix: str | None = None,
    dtype: str | None = None,
) -> Output:
    """Prepares the weights in Megatron's `torch_dist` format.

    Args:
        contents: The checkpoint.
        left_out: The frozen weights that the checkpoint leaves out.
        key: The key at the state's root that holds the weights. With None it is guessed.
        strip_prefix: Only weights with this prefix are taken, and the prefix is dropped. By default it is the attribute
            path of the Megatron model.
        dtype: The name of the dtype to cast floating-point weights to, if any.
    """
    left_out.put_back()
    weights = choose(contents, key, strip_prefix, partial(_model_prefix, contents))
    left_out.find(item.tensor for item in weights.items.values())
    return Output(write=partial(_write_megatron, contents, weights, dtype), files=_FILES, notes=weights.notes)


def _write_megatron(contents: Contents, weights: Weights, dtype: str | None, out: StoragePath) -> None:
    values: dict[Address, StoredTensor | bytes] = {}
    for name, item in weights.items.items():
        is_sharded_object = item.key in contents.scattered and (not is_weight(name) or "/shard_" in name)
        if is_sharded_object:
            # An object's tensor holds the bytes of torch.save([value]), or no bytes if the value is None.
            values[(name,)] = item.tensor.whole().numpy().tobytes() or bytes(encode_archive([None]))
        else:
            values[(name,)] = cast(name, item.tensor, dtype)

    common = {"iteration": contents.get("global_step"), "content_metadata": contents.get("content_metadata")}
    write_archive(out / MEGATRONS_REST, {field: value for field, value in common.items() if value is not None})
    write_dcp(out, values)
    if (run_config := contents.path / _RUN_CONFIG).is_file():
        write_file(out / _RUN_CONFIG, run_config.read_bytes())
    backends = {
        "sharded_backend": "torch_dist",
        "common_backend": "torch",
        "sharded_backend_version": 1,
        "common_backend_version": 1,
    }
    write_file(out / _BACKENDS, json.dumps(backends).encode())


def _model_prefix(contents: Contents, root: str, named: dict[str, Item]) -> str:
    """Returns the Megatron model's attribute path."""
    return model_prefix([name for name, item in named.items() if item.key in contents.scattered])
