"""Support for the models and tokenizers of transformers, if the program has imported transformers.

From version 5 on, transformers renames and fuses some tensors between disk and memory, such as the experts of an MoE.
This module traces the code that does so. The resulting recipe can be replayed later without transformers, and on just a
part of a tensor. Everything here is rank-local and runs in the caller's thread.
"""

import copy
import json
import re
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from lightning_ckpt.adapters.tracing import Tensors, trace
from lightning_ckpt.formats.conversions import Recipe
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.formats.model_record import CONFIG, GENERATION_CONFIG

# The base classes of the objects that prepare a model's input, by module. The processor comes first, because a
# processor holds objects of the other classes.
_PREPROCESSORS = {
    "transformers.processing_utils": "ProcessorMixin",
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase",
    "transformers.image_processing_base": "ImageProcessingMixin",
    "transformers.feature_extraction_utils": "FeatureExtractionMixin",
}
# Older files hold these buffers, which transformers now computes.
_FORMER_WEIGHTS = r"rotary_emb\.inv_freq$|(^|\.)position_ids$"
_NO_CONVERSION: Recipe = {"nodes": [], "outputs": {}}


def is_pretrained(module: object) -> bool:
    """Returns whether the module is a `PreTrainedModel` of transformers."""
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    kind = getattr(sys.modules.get(module_name), class_name, None)
    return kind is not None and isinstance(value, kind)


def outermost_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the prefix of the weights' names, and the model, for each transformers model that is inside no other."""
    if is_pretrained(module):
        yield prefix, module
    elif "transformers.modeling_utils" in sys.modules:
        for name, child in module.named_children():
            yield from outermost_models(child, f"{prefix}{name}.")


def config_files(model: Any) -> dict[str, str]:
    """Returns the texts of the model's config files, by their names."""
    config = json.loads(model.config.to_json_string()) | {"architectures": [original_class(model).__name__]}
    files = {CONFIG: json.dumps(config, indent=2)}
    if getattr(model, "generation_config", None) is not None:
        files[GENERATION_CONFIG] = model.generation_config.to_json_string()
    return files


def ties_of(model: Any) -> dict[str, str]:
    """Maps the name of each weight that the config ties to another weight to the name of that other weight."""
    if hasattr(model, "all_tied_weights_keys"):
        return dict(model.all_tied_weights_keys or {})
    # Version 4 lists no pairs, and ties only the output embeddings to the input ones.
    if not getattr(model.config, "tie_word_embeddings", False) or (head := model.get_output_embeddings()) is None:
        return {}
    names = {id(part): plain_name(f"{path}.weight") for path, part in model.named_modules()}
    return {names[id(head)]: names[id(model.get_input_embeddings())]}


def pretrained_directory(model: Any) -> Path | None:
    """Returns the local directory that the model or its config was read from, or None. It never contacts the Hub."""
    with suppress(ValueError, OSError):  # The name may be neither a path nor a valid name on the Hub.
        if name := str(model.name_or_path):
            if (Path(name) / CONFIG).is_file():
                return Path(name)
            revision = getattr(model.config, "_commit_hash", None)
            cached = import_module("huggingface_hub").try_to_load_from_cache(name, CONFIG, revision=revision)
            if isinstance(cached, str):
                return Path(cached).parent
    return None


def _resized_vocabulary(model: Any) -> int | None:
    """Returns the size of the model's vocabulary if it is known to differ from the pretrained size, or else None."""
    with suppress(ValueError, OSError, LookupError, AttributeError, TypeError):
        if (directory := pretrained_directory(model)) is not None:
            config = json.loads((directory / CONFIG).read_bytes())
            size = int(model.config.get_text_config().vocab_size)
            return None if size == (config.get("text_config") or config)["vocab_size"] else size
    return None


def resized_weights(model: Any, weights: Mapping[str, Any]) -> list[str]:
    """Returns the names of the weights that `resize_token_embeddings` has replaced, judging by their shapes."""
    size = _resized_vocabulary(model)
    return [name for name, value in weights.items() if size is not None and size in getattr(value, "shape", ())]


def may_be_missing(model: Any, name: str) -> bool:
    """Returns whether `from_pretrained` would accept a file that lacks this weight without a warning."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def may_be_extra(model: Any, name: str) -> bool:
    """Returns whether `from_pretrained` would ignore this weight without a warning, if the model lacks it."""
    patterns = (_FORMER_WEIGHTS, *(model._keys_to_ignore_on_load_unexpected or ()))
    return any(re.search(pattern, name) for pattern in patterns)


def initialize(model: Any, module: nn.Module) -> None:
    """Initializes one of a model's modules, as `from_pretrained` does for weights that its files lack."""
    model._init_weights(module)


def recipe_to_disk(model: Any, weights: Mapping[str, Any]) -> Recipe:
    """Returns the recipe that turns these weights of the model into the tensors that `save_pretrained` would write."""
    if (loading := _loading_module()) is None:
        return _NO_CONVERSION
    with _with_original_classes(model):
        return trace(lambda tensors: loading.revert_weight_conversion(model, tensors), weights)


def recipe_from_disk(model: Any, on_disk: Mapping[str, Any], live_names: Collection[str]) -> Recipe:
    """Returns the recipe that turns these tensors of a file into the model's weights, as `from_pretrained` would.

    A tensor that has no place in the model keeps its name.
    """
    live, prefix = dict.fromkeys(live_names, True), f"{model.base_model_prefix}."
    if (loading := _loading_module()) is None:  # Version 4 only adds or drops the base model's prefix.

        def live_name(name: str) -> str:
            return next(filter(live.get, (name, prefix + name, name.removeprefix(prefix))), name)

        return trace(lambda tensors: {live_name(name): tensor for name, tensor in tensors.items()}, on_disk)

    with _with_original_classes(model):
        transforms = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
        return trace(lambda tensors: _as_loaded(loading, model, transforms, tensors, live), on_disk)


def _as_loaded(loading: Any, model: Any, transforms: list[Any], tensors: Tensors, live: dict[str, bool]) -> Tensors:
    """Renames and fuses a file's tensors with the transforms of transformers, as `from_pretrained` does."""
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    loaded: Tensors = {}
    fusions: dict[str, Any] = {}  # The converters in use, by the name of the first weight that each one makes.
    for name in sorted(tensors, key=loading.dot_natural_key):  # Expert 10 must come after expert 9.
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, live)
        if target not in live:
            loaded[name] = tensors[name]
        elif pattern is None:
            loaded[target] = tensors[name]
        else:
            if target not in fusions:
                fusions[target] = copy.deepcopy(by_pattern[pattern])
            fusions[target].add_tensor(target, name, pattern, tensors[name])
    for target, fusion in fusions.items():
        for name, value in fusion.convert(target, model=model, config=model.config).items():
            loaded[name] = value[0] if isinstance(value, list) else value
    return loaded


def _loading_module() -> Any:
    """Returns the module in which transformers converts weights, or None for version 4, which has no such module."""
    name = "transformers.core_model_loading"
    return import_module(name) if name in sys.modules or find_spec(name) else None


def original_class(model: object) -> type:
    """Returns the class that the model had before FSDP2, if it was applied, replaced that class with a subclass."""
    return next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))


@contextmanager
def _with_original_classes(model: nn.Module) -> Iterator[None]:
    """A context in which a sharded model and its submodels have their original classes back.

    Transformers looks the conversions up by class name, and would not find them under the names of FSDP2's subclasses.
    """
    with ExitStack() as undo:
        for part in filter(is_pretrained, model.modules()):
            undo.callback(setattr, part, "__class__", type(part))
            part.__class__ = original_class(part)
        yield


def preprocessors_in(holder: object) -> list[Any]:
    """Returns the processor among an object's attributes, or else its tokenizer and its image or audio processor.

    If the object holds several of one kind, only an attribute called "tokenizer" or "processor" is taken, because the
    others may belong to another model.
    """
    found: list[Any] = []
    for module_name, class_name in _PREPROCESSORS.items():
        named = {name: value for name, value in vars(holder).items() if _is_instance(value, module_name, class_name)}
        if len(set(map(id, named.values()))) > 1:
            named = {name: value for name, value in named.items() if name in ("tokenizer", "processor")}
        found += list(named.values())[:1]
        if found and class_name == "ProcessorMixin":
            break
    return found


def signature_of_preprocessor(preprocessor: Any) -> object:
    """Returns a value that changes when a program adds tokens, sets a special token, or sets the chat template."""
    tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
    if not _is_instance(tokenizer, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        return id(preprocessor)
    try:
        sides = tokenizer.padding_side, tokenizer.truncation_side
        settings = tokenizer.special_tokens_map, sides, tokenizer.model_max_length
        templates = tokenizer.chat_template, getattr(preprocessor, "chat_template", None)
        return id(preprocessor), len(tokenizer.added_tokens_decoder), repr((settings, templates))
    except Exception:  # Some tokenizers, such as Mistral's own, implement only a part of their base class.
        return id(preprocessor)


def files_of_preprocessors(preprocessors: Collection[Any]) -> dict[str, bytes]:
    """Returns the contents of the files that the preprocessors' `save_pretrained` writes, by relative path."""
    with tempfile.TemporaryDirectory(prefix="lightning_ckpt-") as directory:
        for preprocessor in preprocessors:
            preprocessor.save_pretrained(directory)
        files = sorted(filter(Path.is_file, Path(directory).rglob("*")))
        return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}
