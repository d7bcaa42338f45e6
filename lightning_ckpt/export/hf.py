"""Exports a model as the directory that `save_pretrained` of transformers would write, with its adapters merged."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from lightning_ckpt.adapters.megatron.sharding import is_weight
from lightning_ckpt.engine.contents import Contents
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.export import companions, lora
from lightning_ckpt.export.base import LeftOutWeights
from lightning_ckpt.export.output import Output, top_names, write_files
from lightning_ckpt.export.weights import cast, check_safetensors_has, choose_model, reading_record, write_safetensors
from lightning_ckpt.formats import model_record as fields
from lightning_ckpt.formats.content_hash import hash_of
from lightning_ckpt.formats.conversions import converted
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.storage import StoragePath

Tensors = dict[str, StoredTensor]

_INDEX = "model.safetensors.index.json"
_DEFAULT_SHARD_SIZE = 5 * 10**9

# Glob patterns for the files of an export, except the tokenizer's.
FILES = ("model-*-of-*.safetensors", _INDEX, fields.CONFIG, fields.GENERATION_CONFIG)


def prepare(
    contents: Contents,
    left_out: LeftOutWeights,
    key: str | None = None,
    strip_prefix: str | None = None,
    dtype: str | None = None,
    max_shard_size: int = _DEFAULT_SHARD_SIZE,
) -> Output:
    """Prepares the weights, their index, and any config and tokenizer that the checkpoint has.

    Args:
        contents: The checkpoint.
        left_out: The frozen weights that the checkpoint leaves out.
        key: The key at the state's root that holds the weights. With None it is guessed.
        strip_prefix: Only weights with this prefix are taken, and the prefix is dropped. By default it is the attribute
            path of the checkpoint's transformers model.
        dtype: The name of the dtype to cast floating-point weights to, if any.
        max_shard_size: How many bytes of tensors one file may hold. A larger tensor gets a file to itself.
    """
    left_out.put_back()
    weights, record = choose_model(contents, key, strip_prefix)
    stored = {name: item.tensor for name, item in weights.items.items() if is_weight(name)}
    with reading_record(contents):
        files = companions.config_files(contents, record)
        config = json.loads(files.get(fields.CONFIG, "{}"))
        tensors = _merged(contents, record, stored, widens=dtype is not None)
        ties = _ties(record, tensors, config)
        tokenizer, notes = companions.tokenizer_files(contents, record, left_out.base)
    left_out.find(stored.values())
    if not all(_are_equal(tensors[name], tensors[other]) for name, other in ties.items()):
        # Two tied weights differ, because an adapter changes only one of them or the program has untied them.
        _untie(config)
        ties = {}
    with reading_record(contents):
        tensors = _as_on_disk(record, tensors, dropped=ties)
    tensors = {name: cast(name, tensor, dtype) for name, tensor in tensors.items()}
    check_safetensors_has(tensors)
    if config:
        _describe_dtypes(config, tensors)
        files[fields.CONFIG] = json.dumps(config, indent=2).encode()
    files |= tokenizer
    if fields.ADAPTERS in record:
        notes.append("Merged the adapters into the weights.")
    if contents.scattered:
        notes.append("The weights have Megatron's names and shapes, which transformers does not read.")
    elif not config:
        notes += _notes_without_config(list(tensors))
    write = partial(_write, _group_into_shards(tensors, max_shard_size), files)
    return Output(write=write, files=(*FILES, *top_names(files)), notes=[*weights.notes, *notes])


def _merged(contents: Contents, record: Mapping[str, Any], stored: Tensors, *, widens: bool) -> Tensors:
    try:
        if fields.REFUSAL in record:
            raise lora.UnmergeableError(f"{record[fields.REFUSAL]}. Load it into the model, and call save_pretrained")
        return lora.merged(stored, record.get(fields.ADAPTERS), widens=widens)
    except lora.UnmergeableError as error:
        raise CheckpointError(f"{contents.path} cannot be exported as one model: {error}.") from None


def _ties(record: Mapping[str, Any], tensors: Tensors, config: Mapping[str, Any]) -> dict[str, str]:
    """Maps each weight that `from_pretrained` would tie to another weight under this config to that other weight."""
    if fields.TIES in record:
        return {name: other for name, other in record[fields.TIES].items() if name in tensors and other in tensors}
    # Earlier releases recorded no ties, so look for a weight that shares its stored tensor with the head.
    head = tensors.get("lm_head.weight") if config.get("tie_word_embeddings") else None
    same = [name for name, tensor in tensors.items() if head and tensor.identity == head.identity]
    return {"lm_head.weight": same[0]} if len(same) > 1 else {}


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Returns whether two stored tensors have the same dtype, shape and values."""
    if first.identity == second.identity:
        return True
    # A strategy that gathers the weights stores tied weights separately, so their values must be compared.
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return hash_of(first.whole()) == hash_of(second.whole())


def _as_on_disk(record: Mapping[str, Any], tensors: Tensors, *, dropped: Iterable[str]) -> Tensors:
    """Renames and splits the weights as `save_pretrained` does. `dropped` has the in-memory names to leave out."""
    recipe = fields.unpack_json(record[fields.TO_DISK]) if fields.TO_DISK in record else {"nodes": [], "outputs": {}}
    nodes = recipe["nodes"]
    renamed = {nodes[node][1]: name for name, node in recipe["outputs"].items() if nodes[node][0] == "weight"}
    on_disk = converted(tensors, recipe)
    for name in dropped:
        on_disk.pop(renamed.get(name, name), None)
    return on_disk


def _untie(config: dict[str, Any]) -> None:
    config["tie_word_embeddings"] = False
    for part in config.values():
        if isinstance(part, dict) and part.get("tie_word_embeddings"):
            _untie(part)


def _describe_dtypes(config: dict[str, Any], tensors: Tensors) -> None:
    """Sets the config's dtype to the floating-point dtype of most of the bytes, since transformers loads in it."""
    if any(tensor.quantized for tensor in tensors.values()):  # Quantized weights are exported dequantized.
        config.pop("quantization_config", None)
    bytes_by_dtype: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            bytes_by_dtype[tensor.dtype] += tensor.nbytes
    for main_dtype, _ in bytes_by_dtype.most_common(1):
        config["dtype"] = str(main_dtype).removeprefix("torch.")
        if "torch_dtype" in config:  # The field's name in older releases of transformers.
            config["torch_dtype"] = config["dtype"]


def _notes_without_config(names: list[str]) -> Iterator[str]:
    """Yields notes on why `from_pretrained` may not find these weights.

    It would then only warn, and initialize the weights at random.
    """
    yield "The checkpoint has no transformers config for these weights. Put the model's config.json beside them."
    starts = {name.partition(".")[0] for name in names}
    if len(starts) == 1 and len(names) > 1:
        start = starts.pop()
        yield f"All names start with {start!r}. If that is your module's attribute, add --strip-prefix {start}."


def _group_into_shards(tensors: Tensors, limit: int) -> list[Tensors]:
    """Divides the tensors, in order, into groups of at most `limit` bytes. A larger tensor makes a group by itself."""
    shards: list[Tensors] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or tensor.nbytes > room:
            shards.append({})
            room = limit
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards


def _write(shards: list[Tensors], files: dict[str, bytes], out: StoragePath) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(out / file_name, shard)
        weight_map.update(dict.fromkeys(shard, file_name))
    total_size = sum(tensor.nbytes for shard in shards for tensor in shard.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_files(out, files | {_INDEX: json.dumps(index, indent=2).encode()})  # In a store, the index must come last.
