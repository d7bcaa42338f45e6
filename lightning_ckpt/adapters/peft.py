"""Support for peft's adapters, if the program has imported it. All of it is rank-local.

Peft puts a *tuner layer* in the place of each layer that it adapts, and keeps that layer as its `base_layer`.
"""

import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_ckpt.adapters.transformers import own_class
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.formats.model_record import REFUSAL

ADAPTER_PREFIX = "base_model.model."  # The names in an adapter's file start with it.

_LORA_MODULE = "peft.tuners.lora.layer"
_MERGEABLE = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")
_INDEPENDENT_OF_BASE = (True, False, "gaussian", "orthogonal", "eva")  # These are values of `init_lora_weights`.


def _class(module_name: str, class_name: str) -> Any:
    """Returns one of peft's classes for `isinstance`, or an empty tuple if peft has not been imported."""
    return getattr(sys.modules.get(module_name), class_name, ())


def adapted_models(module: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Yields each model that has adapters, after the prefix of its weights' names and before that of its base's.

    It is a PeftModel, or a model into which adapters were injected, which is then its own base.
    """
    if "peft" not in sys.modules:
        return
    taken: tuple[str, ...] = ()
    for path, found in module.named_modules():
        prefix = f"{path}." if path else ""
        is_wrapper = isinstance(found, _class("peft.peft_model", "PeftModel"))
        if (is_wrapper or _has_injected_adapters(found)) and not prefix.startswith(taken):
            taken += (prefix,)
            base = found.get_base_model() if is_wrapper else found
            inner_path = next(inner_path for inner_path, inner in found.named_modules() if inner is base)
            yield plain_name(prefix), found, plain_name(prefix + (f"{inner_path}." if inner_path else ""))


def _has_injected_adapters(module: nn.Module) -> bool:
    """A program may keep its own settings under the name that peft uses, so the name alone does not tell."""
    configs = vars(module).get("peft_config")
    if not (configs and isinstance(configs, dict)):
        return False
    return all(isinstance(config, _class("peft.config", "PeftConfig")) for config in configs.values())


def tuner_layers(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields each tuner layer, and each wrapper with a trained copy of a layer, after the prefix of its weights."""
    kinds = _class("peft.tuners.tuners_utils", "BaseTunerLayer"), _class("peft.utils.other", "AuxiliaryTrainingWrapper")
    for path, layer in module.named_modules() if "peft" in sys.modules else ():
        if isinstance(layer, kinds):
            yield plain_name(f"{path}."), layer


def adapter_prefixes(module: nn.Module) -> tuple[str, ...]:
    """Returns the prefixes of the weights that peft has added, and that a pretrained model's files therefore lack."""
    return tuple(
        f"{prefix}{attribute}."
        for prefix, layer in tuner_layers(module)
        for attribute in (*layer.adapter_layer_names, *layer.other_param_names)
        if attribute not in ("modules_to_save", "token_adapter")
    )


def replaced_heads(module: nn.Module) -> tuple[str, ...]:
    """Returns the prefixes of the frozen originals of `modules_to_save`, except for embeddings and `lm_head`.

    Peft keeps such an original of a task's new head, which starts at random and which the forward pass never uses.
    """
    return tuple(
        f"{prefix}original_module."
        for prefix, layer in tuner_layers(module)
        if isinstance(layer, _class("peft.utils.other", "ModulesToSaveWrapper"))
        and not isinstance(layer.original_module, nn.Embedding)
        and not f".{prefix}".endswith(".lm_head.")
    )


def layers_derived_from_base(module: nn.Module) -> Iterator[str]:
    """Yields the prefix of each layer whose adapter was computed from the base's weights when peft added it."""
    for prefix, model, _ in adapted_models(module):
        for path, layer in tuner_layers(model):
            is_lora = isinstance(layer, _class(_LORA_MODULE, "LoraLayer"))
            configs = [config for name, config in model.peft_config.items() if is_lora and name in layer.r]
            if isinstance(layer, _class("peft.tuners.trainable_tokens.layer", "TrainableTokensLayer")) or any(
                config.use_dora or config.init_lora_weights not in _INDEPENDENT_OF_BASE for config in configs
            ):
                yield prefix + path


def initializers(module: nn.Module) -> Iterator[tuple[str, nn.Module, Callable[[], None]]]:
    """Yields the prefix of each LoRA layer's weights, the layer, and what gives its adapters their first values.

    Schemes that start from the base's weights, such as PiSSA, leave the values unset.
    """

    def initialize(layer: Any, configs: Mapping[str, Any]) -> None:
        for name, config in configs.items():
            if config.init_lora_weights in (True, "gaussian") and name in (*layer.lora_A, *layer.lora_embedding_A):
                layer.reset_lora_parameters(name, config.init_lora_weights)

    for prefix, model, _ in adapted_models(module):
        for path, layer in tuner_layers(model):
            if isinstance(layer, _class(_LORA_MODULE, "LoraLayer")):
                yield prefix + path, layer, partial(initialize, layer, model.peft_config)


def describe_merge(model: Any, layers: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns how to fold the adapters that are active now into the base's weights. docs/format.md has the fields.

    Args:
        layers: What `tuner_layers` gives for the model's base.
    """
    for name, config in model.peft_config.items():
        if config.is_prompt_learning:
            return {REFUSAL: f"its adapter {name!r} is a {config.peft_type.value} prompt, which no weight can take in"}
    prefixes_by_description: dict[str, list[str]] = {}  # Most layers are alike, so each description is stored once.
    for prefix, layer in layers:
        prefixes_by_description.setdefault(json.dumps(_describe_layer(layer)), []).append(prefix)
    return {"layers": prefixes_by_description}


def _describe_layer(layer: Any) -> dict[str, Any]:
    kind = next(kind for kind in type(layer).__mro__ if not kind.__module__.startswith("torch.distributed."))
    active = [] if layer.disable_adapters else layer.active_adapters
    if kind.__name__ == "ModulesToSaveWrapper":
        return {"kind": "copy", "adapter": next((name for name in active if name in layer.modules_to_save), None)}
    if kind.__module__ != _LORA_MODULE or kind.__name__ not in _MERGEABLE or getattr(layer.base_layer, "groups", 1) > 1:
        return {REFUSAL: f"a {kind.__module__}.{kind.__name__}"}
    # Once a program has merged a layer, peft runs only the base layer.
    scaling = {name: float(layer.scaling[name]) for name in active if name in layer.scaling and not layer.merged}
    variants = [type(layer.lora_variant[name]).__name__ for name in scaling if name in layer.lora_variant]
    if variants and (variants != ["DoraLinearVariant"] or len(scaling) > 1):
        return {REFUSAL: f"a LoRA layer with a {variants[0]}" + " among several adapters" * (len(scaling) > 1)}
    description = {"kind": kind.__name__, "scaling": scaling, "dora": bool(variants)}
    if kind.__name__ == "ParamWrapper":
        is_swapped = getattr(layer, "_did_swap_in_out_features", False)
        return description | {
            "parameter": layer.parameter_name,
            "experts": layer.num_experts,
            "transposed": not is_swapped and layer.num_experts > 1,
        }
    return description | {"transposed": kind.__name__ == "Embedding" or bool(getattr(layer, "fan_in_fan_out", False))}


def active_adapters(model: Any) -> list[str]:
    """Returns the names of the adapters that the model's forward pass uses."""
    names = (name for _, layer in tuner_layers(model) for name in layer.active_adapters)
    return list(dict.fromkeys(model.active_adapters if _is_wrapper(model) else names))


def _is_wrapper(model: object) -> bool:
    return isinstance(model, _class("peft.peft_model", "PeftModel"))


def adapter_config(model: Any, adapter: str) -> str:
    """Returns the text of an adapter's adapter_config.json."""
    fields = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    if fields.get("task_type") is None and _is_wrapper(model):  # AutoPeftModel then goes by the base's class.
        kind = own_class(model.get_base_model())
        fields["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return json.dumps(fields, indent=2, sort_keys=True, default=lambda value: sorted(value))  # Some are sets.


def names_in_adapter_file(model: Any, adapter: str, weights: Mapping[str, Any]) -> dict[str, str] | None:
    """Returns which of these weights of the model each tensor in an adapter's file is, or None if one is computed."""
    if model.peft_config[adapter].is_prompt_learning:  # Peft would run the encoder, which may be sharded.
        own = [name for name in weights if name.startswith(f"prompt_encoder.{adapter}.")]
        if own != [f"prompt_encoder.{adapter}.embedding.weight"] or any(tuner_layers(model)):
            return None
        return {"prompt_embeddings": own[0]}
    stand_ins = {name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in weights.items()}
    name_by_id = {id(tensor): name for name, tensor in stand_ins.items()}
    settings = vars(model.peft_config[adapter])
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        undo.callback(settings.update, dict(settings))  # For AdaLoRA, peft rewrites a setting that training reads.
        # Left to decide on the embeddings, peft would ask the Hub for the base's config.
        chosen = sys.modules["peft"].get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=False)
    if not all(id(tensor) in name_by_id for tensor in chosen.values()):
        return None
    prefix = "" if _is_wrapper(model) else ADAPTER_PREFIX
    return {prefix + name: name_by_id[id(tensor)] for name, tensor in chosen.items()}
