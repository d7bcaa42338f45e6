"""Support for peft's adapters, if the program has imported peft.

Peft replaces each layer that it adapts with a *tuner layer*, which keeps the original layer as its `base_layer`. The
*base* is the model that the adapters were added to. Everything here is rank-local and runs in the caller's thread.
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

from lightning_ckpt.adapters.transformers import original_class
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.formats.model_record import REFUSAL

ADAPTER_PREFIX = "base_model.model."  # The names of the tensors in an adapter's file start with this.

_LORA_MODULE = "peft.tuners.lora.layer"
_MERGEABLE = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")
# With these values of `init_lora_weights`, an adapter's initial values do not depend on the base's weights.
_INDEPENDENT_OF_BASE = (True, False, "gaussian", "orthogonal", "eva")


def _class(module_name: str, class_name: str) -> Any:
    """Returns one of peft's classes for `isinstance`, or an empty tuple if peft has not been imported."""
    return getattr(sys.modules.get(module_name), class_name, ())


def adapted_models(module: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Yields `(prefix, model, base prefix)` for each outermost model in `module` that has adapters.

    The prefixes are what the names of the model's weights, and of its base's weights, start with. The model is either a
    PeftModel, or a model into which adapters were injected. The latter is its own base.
    """
    if "peft" not in sys.modules:
        return
    outer_prefixes: tuple[str, ...] = ()
    for path, found in module.named_modules():
        prefix = f"{path}." if path else ""
        is_wrapper = _is_wrapper(found)
        if (is_wrapper or _has_injected_adapters(found)) and not prefix.startswith(outer_prefixes):
            outer_prefixes += (prefix,)
            base = found.get_base_model() if is_wrapper else found
            inner_path = next(inner_path for inner_path, inner in found.named_modules() if inner is base)
            yield plain_name(prefix), found, plain_name(prefix + (f"{inner_path}." if inner_path else ""))


def _has_injected_adapters(module: nn.Module) -> bool:
    """Returns whether peft has injected adapters into this module, without wrapping it in a PeftModel."""
    # A program may keep unrelated settings in an attribute called `peft_config`, so the types are checked too.
    configs = vars(module).get("peft_config")
    if not (configs and isinstance(configs, dict)):
        return False
    return all(isinstance(config, _class("peft.config", "PeftConfig")) for config in configs.values())


def tuner_layers(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the prefix of the weights, and the layer, for each of peft's layers in `module`.

    These are the tuner layers, and the wrappers that hold a trained copy of a layer, as for `modules_to_save`.
    """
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

    Such an original is usually the new head for a task. It starts at random, so no pretrained file has its values, and
    the forward pass never uses it.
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
    """Yields `(prefix of its weights, layer, function)` for each LoRA layer. The function initializes its adapters.

    The function skips adapters whose scheme starts from the base's weights, such as PiSSA, so their values stay unset.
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
        model: A model that `adapted_models` has yielded.
        layers: What `tuner_layers` gives for the model's base.
    """
    for name, config in model.peft_config.items():
        if config.is_prompt_learning:
            return {REFUSAL: f"its adapter {name!r} is a {config.peft_type.value} prompt, which cannot be merged"}
    prefixes_by_description: dict[str, list[str]] = {}  # Most layers are alike, so each description is stored once.
    for prefix, layer in layers:
        prefixes_by_description.setdefault(json.dumps(_describe_layer(layer)), []).append(prefix)
    return {"layers": prefixes_by_description}


def _describe_layer(layer: Any) -> dict[str, Any]:
    """Returns how to merge one of peft's layers, or why it cannot be merged."""
    # FSDP2 replaces a layer's class with a subclass, which is skipped here.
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
    """Returns whether the model is a PeftModel, as opposed to a model into which adapters were injected."""
    return isinstance(model, _class("peft.peft_model", "PeftModel"))


def adapter_config(model: Any, adapter: str) -> str:
    """Returns the text of an adapter's adapter_config.json."""
    fields = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    # Without a task type, AutoPeftModel needs the class of the base in order to build the model.
    if fields.get("task_type") is None and _is_wrapper(model):
        kind = original_class(model.get_base_model())
        fields["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    # Some fields are sets, which JSON lacks.
    return json.dumps(fields, indent=2, sort_keys=True, default=lambda value: sorted(value))


def names_in_adapter_file(model: Any, adapter: str, weights: Mapping[str, Any]) -> dict[str, str] | None:
    """Maps the name of each tensor in an adapter's file to the name of the weight in `weights` that it equals.

    The result is None if peft computes some tensor as it saves the file, so that no weight equals that tensor.
    """
    # For a prompt, peft's own function would run the prompt encoder, which may be sharded.
    if model.peft_config[adapter].is_prompt_learning:
        encoder_weights = [name for name in weights if name.startswith(f"prompt_encoder.{adapter}.")]
        if encoder_weights != [f"prompt_encoder.{adapter}.embedding.weight"] or any(tuner_layers(model)):
            return None
        return {"prompt_embeddings": encoder_weights[0]}
    stand_ins = {name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in weights.items()}
    name_by_id = {id(tensor): name for name, tensor in stand_ins.items()}
    settings = vars(model.peft_config[adapter])
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        undo.callback(settings.update, dict(settings))  # For AdaLoRA, peft rewrites a setting that training reads.
        # By default, peft would fetch the base's config from the Hub to decide whether to save the embeddings.
        chosen = sys.modules["peft"].get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=False)
    if not all(id(tensor) in name_by_id for tensor in chosen.values()):
        return None
    prefix = "" if _is_wrapper(model) else ADAPTER_PREFIX
    return {prefix + name: name_by_id[id(tensor)] for name, tensor in chosen.items()}
