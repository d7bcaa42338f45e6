"""Folds peft's LoRA adapters into the weights that they adapt, as `merge_and_unload` would."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import name_in_base
from lightning_ckpt.formats.model_record import REFUSAL
from lightning_ckpt.shard import Shard, StoredTensor

Tensors = Mapping[str, StoredTensor]
_ADAPTER_STEPS = ("base_layer", "modules_to_save", "lora_A", "lora_B", "lora_embedding_A")


class UnmergeableError(CheckpointError):
    """An adapter cannot be folded into the weights. Its message is a clause that says why."""


def merged(tensors: Tensors, adapters: Mapping[str, Any] | None, *, widens: bool) -> dict[str, StoredTensor]:
    """Returns a model's weights with its adapters folded in, under the names that they have without peft.

    Nothing is read yet.

    Args:
        tensors: The model's weights, including those of its adapters.
        adapters: What the checkpoint records about the adapters, or None if it records nothing.
        widens: Whether a merged weight stays in at least float32, because the caller is going to cast it anyway.
    """
    if adapters is None:
        if name := next((name for name in tensors if not set(name.split(".")).isdisjoint(_ADAPTER_STEPS)), None):
            raise UnmergeableError(
                f"{name!r} belongs to an adapter, and the checkpoint does not record how to merge that. Load it into "
                "the model, and save it again with the plugin"
            )
        return dict(tensors)
    layers = mergeable_layers(adapters)
    result = {name_in_base(name): tensor for name, tensor in tensors.items() if not _is_added(name, layers)}
    # An export may cut a merged weight into hundreds of experts, and must not compute the weight again for each.
    compute = lru_cache(maxsize=1)(_Merged.compute)

    def change(name: str, how: Callable[[torch.Tensor], torch.Tensor]) -> None:
        if (base := result.get(name)) is None or not base.dtype.is_floating_point or base.dtype.itemsize == 1:
            raise UnmergeableError(f"an adapter changes {name!r}, which is missing or holds quantized codes")
        dtype = torch.promote_types(base.dtype, torch.float32) if widens else base.dtype
        result[name] = StoredTensor(_Merged(base, how, dtype, compute), "", dtype, base.shape, quantized=base.quantized)

    for prefix, layer in layers.items():
        if layer["kind"] == "copy":
            copy = f"{prefix}modules_to_save.{layer['adapter']}."
            result |= {name_in_base(name): tensor for name, tensor in tensors.items() if name.startswith(copy)}
        for adapter, scaling in layer.get("scaling", {}).items():
            parts = _parts_of(tensors, prefix, adapter, is_embedding=layer["kind"] == "Embedding")
            change(name_in_base(prefix) + layer.get("parameter", "weight"), partial(_add_update, layer, scaling, parts))
            if "bias" in parts:
                change(f"{name_in_base(prefix)}bias", partial(_add_bias, scaling, parts["bias"]))
    return result


def mergeable_layers(adapters: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the description of each of peft's layers by its prefix, or raises if one cannot be merged."""
    if REFUSAL in adapters:
        raise UnmergeableError(f"{adapters[REFUSAL]}. Export it with --to peft")
    layers = described_layers(adapters)
    for prefix, layer in layers.items():
        if REFUSAL in layer:
            raise UnmergeableError(
                f"{prefix[:-1]!r} is {layer[REFUSAL]}, which only peft can merge. Export it with --to peft"
            )
    return layers


def described_layers(adapters: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the description of each of peft's layers, by the prefix of its weights."""
    groups = adapters.get("layers", {})
    return {prefix: layer for text, prefixes in groups.items() for layer in [json.loads(text)] for prefix in prefixes}


def is_used_from_base(name: str, layers: Mapping[str, Any]) -> bool:
    """Returns whether a weight belongs to the base model, and its layer has not been replaced by a trained copy."""
    prefix, wrapper, _ = name.rpartition("original_module.")
    is_replaced = wrapper and layers.get(prefix, {}).get("adapter") is not None
    return not (is_replaced or _is_added(name, layers))


def _is_added(name: str, layers: Mapping[str, Any]) -> bool:
    """Returns whether peft added this weight: it lies in one of peft's layers, but not in the wrapped layer."""
    ends = (position + 1 for position, character in enumerate(name) if character == ".")
    wrapped = ("base_layer.", "original_module.", "token_adapter.")
    return any(name[:end] in layers and not name[end:].startswith(wrapped) for end in ends)


def _parts_of(tensors: Tensors, prefix: str, adapter: str, *, is_embedding: bool) -> dict[str, StoredTensor]:
    """Returns one adapter's tensors in one layer: the factors "A" and "B", and any "bias" and "magnitude"."""
    factor = f"{prefix}lora_embedding_%s.{adapter}" if is_embedding else f"{prefix}lora_%s.{adapter}.weight"
    names = {
        "A": factor % "A",
        "B": factor % "B",
        "bias": f"{prefix}lora_B.{adapter}.bias",
        "magnitude": f"{prefix}lora_magnitude_vector.{adapter}.weight",
    }
    if not {names["A"], names["B"]} <= tensors.keys():
        raise UnmergeableError(f"it lacks {names['A']!r} or {names['B']!r}, which a hook may have dropped")
    return {role: tensors[name] for role, name in names.items() if name in tensors}


def _add_update(layer: Mapping[str, Any], scaling: float, parts: Tensors, weight: torch.Tensor) -> torch.Tensor:
    """Adds the scaled product of an adapter's factors to `weight` in place, and returns `weight`."""
    down, up = (parts[role].whole().to(weight.dtype) for role in "AB")
    if (experts := layer.get("experts", 1)) > 1:  # Each expert has separate factors, which lie side by side.
        update = torch.einsum("ore,eri->eoi", up.view(len(up), -1, experts), down.view(experts, -1, down.shape[-1]))
    else:  # A convolution's first factor has the whole kernel, and its second has a kernel of size one.
        update = up.flatten(1) @ down.flatten(1)
    oriented = weight.mT if layer["transposed"] else weight  # This view has the outputs before the inputs.
    oriented += update.mul_(scaling).view(oriented.shape)
    if layer["dora"]:
        oriented *= (parts["magnitude"].whole().to(weight.dtype) / torch.linalg.norm(oriented, dim=1)).view(-1, 1)
    return weight


def _add_bias(scaling: float, update: StoredTensor, bias: torch.Tensor) -> torch.Tensor:
    return bias + update.whole().to(bias.dtype) * scaling


@dataclass(eq=False)
class _Merged:
    """The `Source` of a weight with one adapter merged into it. The merge is computed in at least float32."""

    base: StoredTensor
    change: Callable[[torch.Tensor], torch.Tensor]
    dtype: torch.dtype
    compute_once: Callable[["_Merged"], torch.Tensor]

    def compute(self) -> torch.Tensor:
        """Reads the base weight, and returns the whole merged weight."""
        return self.change(self.base.whole().to(torch.promote_types(self.base.dtype, torch.float32))).to(self.dtype)

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills the shards."""
        Shard((0,) * len(self.base.shape), self.compute_once(self)).copy_to(shards)

    def close(self) -> None:
        """Does nothing, since this source holds no file open."""
