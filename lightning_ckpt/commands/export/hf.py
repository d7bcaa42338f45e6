"""Consolidated safetensors with an index, as `from_pretrained` reads them."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import partial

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

_INDEX, _CONFIG, _GENERATION = "model.safetensors.index.json", "config.json", "generation_config.json"
FILES = ("model-*-of-*.safetensors", _INDEX, _CONFIG, _GENERATION)
_MAX_SHARD_SIZE = 5 * 10**9


def write(
    contents: Contents,
    out: StoragePath,
    key: str | None,
    strip_prefix: str | None,
    dtype: str | None,
    max_shard_size: int | None,
) -> list[str]:
    weights = choose(contents, key, strip_prefix, partial(_models_prefix, contents))
    files = contents.get(CONFIGS, {}).get(weights.prefix, {})
    config = json.loads(files.get(_CONFIG, "{}"))
    kept = {item.key for item in weights.items.values()}
    tensors = {
        name: cast(name, item.tensor, dtype)
        for name, item in weights.items.items()
        # transformers ties this one again. Of any other tie it may know nothing, so both copies are written.
        if is_weight(name)
        and not (config.get("tie_word_embeddings") and name == "lm_head.weight" and item.same_as in kept)
    }
    groups = _share_out(tensors, max_shard_size or _MAX_SHARD_SIZE)
    homes: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        _write_shard(out / (file := f"model-{number:05d}-of-{len(groups):05d}.safetensors"), group)
        homes.update(dict.fromkeys(group, file))
    if config:
        sizes: Counter[torch.dtype] = Counter()
        for tensor in (tensor for tensor in tensors.values() if tensor.dtype.is_floating_point):
            sizes[tensor.dtype] += tensor.nbytes
        for field in {"dtype", *config.keys() & {"torch_dtype"}} if sizes else ():
            config[field] = dtype_name(sizes.most_common(1)[0][0])
        write_file(out / _CONFIG, json.dumps(config, indent=2).encode())
    if _GENERATION in files:
        write_file(out / _GENERATION, files[_GENERATION].encode())
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": homes}
    write_file(out / _INDEX, json.dumps(index, indent=2).encode())
    if contents.scattered:
        return [*weights.notes, "The weights have Megatron's names and shapes, which transformers does not read."]
    return weights.notes + list(_caveats(list(tensors), bool(config)))


def _caveats(names: list[str], has_config: bool) -> Iterator[str]:
    """`from_pretrained` starts a weight at random if it does not find its name, and only warns."""
    if not has_config:
        yield "The checkpoint has no transformers config for these weights. Put the model's config.json beside them."
        if len(starts := {name.partition(".")[0] for name in names}) == 1 < len(names):
            start = starts.pop()
            yield f"All names start with {start!r}. If that is your module's attribute, add --strip-prefix {start}."
    if adapter := next((name for name in names if ".lora_" in name or ".base_layer." in name), None):
        yield f"{adapter!r} belongs to an adapter, which from_pretrained will not find. Merge it before you save."


def _models_prefix(contents: Contents, root: str, named: dict[str, Item]) -> str:
    prefixes = [prefix.removeprefix(root) for prefix in contents.get(CONFIGS, ()) if prefix.startswith(root)]
    if len(prefixes) > 1:
        raise CheckpointError(
            f"{contents.path} holds several transformers models. Give --strip-prefix one of {prefixes}."
        )
    return prefixes[0] if prefixes else ""


def _share_out(tensors: dict[str, StoredTensor], limit: int) -> list[dict[str, StoredTensor]]:
    groups: list[dict[str, StoredTensor]] = []
    room = -1
    for name, tensor in tensors.items():
        if str(tensor.dtype) not in DTYPES:
            raise CheckpointError(f"{name!r} is {tensor.dtype}, which safetensors lacks. Export it with --to ckpt.")
        if tensor.nbytes > room:
            groups.append({})
            room = limit
        groups[-1][name], room = tensor, room - tensor.nbytes
    return groups


def _write_shard(path: StoragePath, tensors: dict[str, StoredTensor]) -> None:
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # which aligns them all
    outlines = [torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="meta") for name in names]
    file_layout = SafetensorsLayout(list(zip(names, outlines, strict=True)))
    stream_file(path, file_layout, lambda position: pieces_of(tensors[names[position]]))
