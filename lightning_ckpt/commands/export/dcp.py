"""Directories of torch.distributed.checkpoint's: as Lightning lays them out, and as Megatron does."""

import json
from itertools import takewhile
from typing import Any

from lightning_ckpt.adapters.megatron.sharding import is_weight
from lightning_ckpt.commands.export.ckpt import make_ordinary
from lightning_ckpt.commands.export.weights import cast, choose
from lightning_ckpt.engine.contents import Contents, Item
from lightning_ckpt.formats.dcp.directory import DCP_METADATA, LIGHTNINGS_REST
from lightning_ckpt.formats.dcp.writer import write_dcp
from lightning_ckpt.formats.inert import as_dict
from lightning_ckpt.formats.torch_zip.inert_archive import encode_archive, write_archive
from lightning_ckpt.shard import Address, StoredTensor
from lightning_ckpt.storage import StoragePath, write_file

_COMMON, _BACKENDS = "common.pt", "metadata.json"
_OWN_NAMES = ("embedding", "encoder", "decoder")  # with which Megatron's keys start
FILES = ("*.distcp", DCP_METADATA, LIGHTNINGS_REST, _COMMON, _BACKENDS)


def write(contents: Contents, out: StoragePath) -> list[str]:
    notes = make_ordinary(contents, "dcp")
    rest = dict(contents.state) if isinstance(contents.state, dict) else {"state": contents.state}
    if "state_dict" in rest:
        sharded = {"state_dict": rest.pop("state_dict")}
        sharded |= {f"optimizer_{number}": own for number, own in enumerate(rest.pop("optimizer_states", ()))}
    else:
        sharded = {key: rest.pop(key) for key in list(rest) if _holds(rest[key], StoredTensor)}
    write_archive(out / LIGHTNINGS_REST, rest)
    values: dict[Address, StoredTensor | bytes] = {}
    _flatten(sharded, (), values)
    write_dcp(out, values)
    return notes


def _holds(value: object, kinds: Any) -> bool:
    value = as_dict(value)
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, kinds) or any(_holds(child, kinds) for child in inside)


def _flatten(value: Any, address: Address, values: dict[Address, StoredTensor | bytes]) -> None:
    """As `dcp.load` does it: a list of nothing but plain values is one value."""
    value = as_dict(value)
    if isinstance(value, dict) or (isinstance(value, list) and _holds(value, StoredTensor | dict)):
        for step, child in ((str(k), v) for k, v in value.items()) if isinstance(value, dict) else enumerate(value):
            _flatten(child, (*address, step), values)
    else:
        values[address] = value if isinstance(value, StoredTensor) else bytes(encode_archive(value))


def write_megatron(
    contents: Contents, out: StoragePath, key: str | None, strip_prefix: str | None, dtype: str | None
) -> list[str]:
    def models_prefix(root: str, named: dict[str, Item]) -> str:
        paths = [name.split(".")[:-1] for name, item in named.items() if item.key in contents.scattered]
        shared = takewhile(lambda steps: len(set(steps)) == 1 and steps[0] not in _OWN_NAMES, zip(*paths, strict=False))
        return "".join(f"{steps[0]}." for steps in shared)

    weights = choose(contents, key, strip_prefix, models_prefix)
    values: dict[Address, StoredTensor | bytes] = {}
    for name, item in weights.items.items():
        if item.key in contents.scattered and (not is_weight(name) or "/shard_" in name):  # a ShardedObject
            values[name,] = item.tensor.whole().numpy().tobytes() or bytes(encode_archive([None]))
        else:
            values[name,] = cast(name, item.tensor, dtype)
    common = {"iteration": contents.get("global_step"), "content_metadata": contents.get("content_metadata")}
    write_archive(out / _COMMON, {key: value for key, value in common.items() if value is not None})
    write_dcp(out, values)
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    write_file(out / _BACKENDS, json.dumps(backends | {f"{name}_version": 1 for name in backends}).encode())
    return weights.notes
