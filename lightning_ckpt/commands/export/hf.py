"""Exports the weights as safetensors files with an index, which `from_pretrained` of transformers reads."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from lightning_ckpt.adapters.megatron.sharding import is_weight
from lightning_ckpt.commands.export.weights import cast, choose
from lightning_ckpt.commands.report import dtype_name
from lightning_ckpt.engine.contents import Contents, Item
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.file_layout import stream_file
from lightning_ckpt.formats.keys import CONFIGS
from lightning_ckpt.formats.safetensors_layout import DTYPES, SafetensorsLayout
from lightning_ckpt.formats.torch_zip.inert_archive import pieces_of
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.storage import StoragePath, write_file

_INDEX = "model.safetensors.index.json"
_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_DEFAULT_SHARD_SIZE = 5 * 10**9

# Glob patterns for the files of such a directory.
FILES = ("model-*-of-*.safetensors", _INDEX, _CONFIG, _GENERATION_CONFIG)


def write(
    contents: Contents,
    out: StoragePath,
    key: str | None,
    strip_prefix: str | None,
    dtype: str | None,
    max_shard_size: int | None,
) -> list[str]:
    """Writes the weights, their index and any config files that the checkpoint has, and returns notes for the user.

    Args:
        contents: The checkpoint.
        out: The directory to write in.
        key: The key at the state's root that holds the weights. With None it is guessed.
        strip_prefix: Only weights with this prefix are taken, and it is dropped. By default it is the attribute path of
            the checkpoint's transformers model.
        dtype: The name of the dtype to cast floating-point weights to, if any.
        max_shard_size: How many bytes of tensors one file may hold. A larger tensor gets a file to itself.
    """
    weights = choose(contents, key, strip_prefix, partial(_model_prefix, contents))
    config_files = contents.get(CONFIGS, {}).get(weights.prefix, {})
    config = json.loads(config_files.get(_CONFIG, "{}"))

    chosen_keys = {item.key for item in weights.items.values()}
    tensors = {}
    for name, item in weights.items.items():
        # transformers ties this one again. Of any other tie it may know nothing, so both copies are written.
        is_tied_head = config.get("tie_word_embeddings") and name == "lm_head.weight" and item.same_as in chosen_keys
        if is_weight(name) and not is_tied_head:
            tensors[name] = cast(name, item.tensor, dtype)

    shards = _group_into_shards(tensors, max_shard_size or _DEFAULT_SHARD_SIZE)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_shard(out / file_name, shard)
        weight_map.update(dict.fromkeys(shard, file_name))

    if config:
        _set_dtype(config, tensors)
        write_file(out / _CONFIG, json.dumps(config, indent=2).encode())
    if _GENERATION_CONFIG in config_files:
        write_file(out / _GENERATION_CONFIG, config_files[_GENERATION_CONFIG].encode())
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_file(out / _INDEX, json.dumps(index, indent=2).encode())

    if contents.scattered:
        return [*weights.notes, "The weights have Megatron's names and shapes, which transformers does not read."]
    return [*weights.notes, *_caveats(list(tensors), has_config=bool(config))]


def _set_dtype(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> None:
    """Makes the config name the floating-point dtype that most of the bytes have, since transformers loads in that."""
    bytes_by_dtype: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.is_floating_point:
            bytes_by_dtype[tensor.dtype] += tensor.nbytes
    if not bytes_by_dtype:
        return
    main_dtype, _ = bytes_by_dtype.most_common(1)[0]
    config["dtype"] = dtype_name(main_dtype)
    if "torch_dtype" in config:  # The field's name in older releases of transformers.
        config["torch_dtype"] = dtype_name(main_dtype)


def _caveats(names: list[str], has_config: bool) -> Iterator[str]:
    """Yields notes on why `from_pretrained` may not find these weights.

    They matter because it initializes a weight at random if it does not find its name, and only warns.
    """
    if not has_config:
        yield "The checkpoint has no transformers config for these weights. Put the model's config.json beside them."
        starts = {name.partition(".")[0] for name in names}
        if len(starts) == 1 and len(names) > 1:
            start = starts.pop()
            yield f"All names start with {start!r}. If that is your module's attribute, add --strip-prefix {start}."
    adapter = next((name for name in names if ".lora_" in name or ".base_layer." in name), None)
    if adapter:
        yield f"{adapter!r} belongs to an adapter, which from_pretrained will not find. Merge it before you save."


def _model_prefix(contents: Contents, root: str, named: dict[str, Item]) -> str:
    """Returns the attribute path of the transformers model under `root`. It is empty if the checkpoint names none."""
    prefixes = [prefix.removeprefix(root) for prefix in contents.get(CONFIGS, ()) if prefix.startswith(root)]
    if len(prefixes) > 1:
        raise CheckpointError(
            f"{contents.path} holds several transformers models. Give --strip-prefix one of {prefixes}."
        )
    return prefixes[0] if prefixes else ""


def _group_into_shards(tensors: dict[str, StoredTensor], limit: int) -> list[dict[str, StoredTensor]]:
    """Divides the tensors, in order, into groups of at most `limit` bytes. A larger tensor makes a group by itself."""
    shards: list[dict[str, StoredTensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if str(tensor.dtype) not in DTYPES:
            raise CheckpointError(f"{name!r} is {tensor.dtype}, which safetensors lacks. Export it with --to ckpt.")
        if not shards or tensor.nbytes > room:
            shards.append({})
            room = limit
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards


def _write_shard(path: StoragePath, tensors: dict[str, StoredTensor]) -> None:
    """Writes one safetensors file, reading one tensor at a time."""
    # The format allows no gaps, so only putting the widest dtypes first keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    meta_tensors = [
        (name, torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="meta")) for name in names
    ]
    stream_file(path, SafetensorsLayout(meta_tensors), lambda position: pieces_of(tensors[names[position]]))
