"""Adds a record of each transformers or peft model to a checkpoint, so that an export needs none of the model's code.

This code runs while training waits for a save, so slow results are cached between saves. A failure here must not make
the save fail. The failure is noted in the record instead, and a later export refuses to run.
"""

import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_ckpt.adapters import peft, transformers
from lightning_ckpt.formats import model_record as fields
from lightning_ckpt.formats.conversions import converted
from lightning_ckpt.formats.keys import CONFIGS, name_in_base, plain_name
from lightning_ckpt.formats.model_record import REFUSAL, pack, pack_json
from lightning_ckpt.shard import StoredTensor

Record = dict[str, Any]

# The cached results for every module, as (signature, result) pairs keyed by purpose.
_kept: weakref.WeakKeyDictionary[nn.Module, dict[object, tuple[object, Any]]] = weakref.WeakKeyDictionary()


def add_records(checkpoint: dict[str, Any], modules: Mapping[Any, nn.Module], *, needs_base: bool = False) -> None:
    """Adds the records to a checkpoint that still has all its weights.

    Args:
        modules: The modules, by the keys under which the checkpoint holds their weights.
        needs_base: Whether the tokenizer's vocabulary is left out, like the frozen weights, for the base model to
            supply.
    """
    records: dict[str, Record] = {}
    for key, module in modules.items():
        if isinstance(weights := checkpoint.get(key), Mapping):
            module_records = records_of(module, weights, needs_base=needs_base)
            records |= {f"{key}.{prefix}": record for prefix, record in module_records.items()}
    if records:
        checkpoint[CONFIGS] = records


def records_of(module: nn.Module, weights: Mapping[str, Any], *, needs_base: bool) -> dict[str, Record]:
    """Returns a record for every model in a module with these weights, keyed by the prefix of the model's weights."""
    records: dict[str, Record] = {}
    for path, model in transformers.outermost_models(module):
        record = records[plain_name(path)] = _attempt(transformers.config_files, model)
        record |= _keep(model, "conversions", _shapes(weights), _conversions, model, weights, plain_name(path))
    for prefix, model, base_prefix in peft.adapted_models(module):
        record = records.setdefault(base_prefix, {})
        layers = list(peft.tuner_layers(model.get_base_model() if base_prefix != prefix else model))
        record[fields.ADAPTERS] = _attempt(peft.describe_merge, model, layers)
        record[fields.ADAPTER_FILES] = _attempt(_adapter_files, model, weights, prefix, base_prefix)
    if records and (preprocessors := transformers.preprocessors_in(module)):
        signature = list(map(transformers.signature_of_preprocessor, preprocessors))
        tokenizer = _keep(module, ("tokenizer", needs_base), signature, _tokenizer, preprocessors, needs_base)
        records = {prefix: record | tokenizer for prefix, record in records.items()}
    return records


def prepare_records(module: nn.Module, *, needs_base: bool) -> None:
    """Fills the cache ahead of the first save, to shorten its stall. It runs none of the module's state dict hooks."""
    weights: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    for path, part in module.named_modules(remove_duplicate=False):
        for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False):
            if name not in part._non_persistent_buffers_set:
                weights[f"{path}.{name}".removeprefix(".")] = buffer
    records_of(module, weights, needs_base=needs_base)


def _attempt(describe: Callable[..., Record], *arguments: object) -> Record:
    try:
        return describe(*arguments)
    except Exception as error:
        return {REFUSAL: f"describing it failed with {type(error).__name__}: {error}"}


def _keep(
    owner: nn.Module, purpose: object, signature: object, describe: Callable[..., Record], *arguments: object
) -> Record:
    """Returns what `describe` returns, and calls it only if the signature has changed."""
    kept = _kept.setdefault(owner, {})
    if purpose not in kept or kept[purpose][0] != signature:
        kept[purpose] = signature, _attempt(describe, *arguments)
    return dict(kept[purpose][1])


def _shapes(weights: Mapping[str, Any]) -> dict[str, object]:
    return {name: value.shape for name, value in _tensors_under(weights, "").items()}


def _tensors_under(weights: Mapping[str, Any], prefix: str) -> dict[str, torch.Tensor]:
    named = ((plain_name(str(name)), value) for name, value in weights.items() if isinstance(value, torch.Tensor))
    return {name.removeprefix(prefix): value for name, value in named if name.startswith(prefix)}


def _conversions(model: nn.Module, weights: Mapping[str, Any], prefix: str) -> Record:
    added = peft.adapter_prefixes(model)
    tensors = {
        name_in_base(name) if added else name: StoredTensor.of(
            torch.empty(value.shape, dtype=value.dtype, device="meta")
        )
        for name, value in _tensors_under(weights, prefix).items()
        if not name.startswith(added)
    }
    record: Record = {fields.TIES: transformers.ties_of(model)}
    if (to_disk := transformers.recipe_to_disk(model, tensors))["outputs"]:
        from_disk = transformers.recipe_from_disk(model, converted(tensors, to_disk), tensors)
        record |= {fields.TO_DISK: pack_json(to_disk), fields.FROM_DISK: pack_json(from_disk)}
    return record


def _adapter_files(model: nn.Module, weights: Mapping[str, Any], prefix: str, base_prefix: str) -> Record:
    if len(active := peft.active_adapters(model)) != 1:
        return {REFUSAL: f"an adapter's directory holds one adapter, and {active} are active"}

    def names() -> Record:
        tensors = _tensors_under(weights, prefix)
        if (found := peft.names_in_adapter_file(model, active[0], tensors)) is None:
            return {REFUSAL: f"peft computes some tensors of the adapter {active[0]!r} as it saves them"}
        bases = (base for _, base in transformers.outermost_models(model))
        resized = [name for base in bases for name in transformers.resized_weights(base, tensors)]
        return {"names": pack_json(found), "base": base_prefix.removeprefix(prefix), "resized": resized}

    added = peft.adapter_prefixes(model)
    named = ((plain_name(name), value) for name, value in model.named_parameters())
    config = peft.adapter_config(model, active[0])
    trained = [name for name, value in named if value.requires_grad]
    for path, part in model.named_modules():
        if vars(part).get("track_running_stats"):  # A batch norm learns without gradients.
            trained += [plain_name(f"{path}.{name}") for name, _ in part.named_buffers(recurse=False)]
    return _keep(model, "adapter", (active, config, _shapes(weights)), names) | {
        "config": config,
        "merged": any(getattr(layer, "merged_adapters", None) for _, layer in peft.tuner_layers(model)),
        "trained": [name for name in trained if not name.startswith(added)],
    }


def _tokenizer(preprocessors: list[Any], needs_base: bool) -> Record:
    try:
        files = transformers.files_of_preprocessors(preprocessors)
        files, in_base = fields.without_vocabulary(files) if needs_base else (files, {})
    except Exception as error:
        logging.getLogger("lightning_ckpt").warning("lightning_ckpt: exports will lack the tokenizer: %r", error)
        return {}
    return {
        fields.TOKENIZER: {name: pack(content) for name, content in files.items()},
        fields.TOKENIZER_IN_BASE: in_base,
    }
