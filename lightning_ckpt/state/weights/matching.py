"""Finds which stored tensor belongs in which of a module's weights. Nothing here reads values, or talks to ranks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lightning_ckpt.adapters import peft, transformers
from lightning_ckpt.adapters.tracing import UntraceableError
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.conversions import converted
from lightning_ckpt.formats.keys import name_in_base, plain_name
from lightning_ckpt.shard import StoredTensor

Stored = Mapping[str, StoredTensor]


@dataclass(kw_only=True)
class Match:
    """How a file's tensors fit one part of a module.

    Attributes:
        prefix: The prefix of that part's names in the module.
        sources: The stored tensor for every live weight that the file holds, by the weight's name in the module.
        extra: The names of the stored tensors that have no place.
        missing: The names of that part's weights that the file should have had.
    """

    prefix: str
    sources: dict[str, StoredTensor] = field(default_factory=dict)
    extra: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)


class Matcher:
    """Matches one file with one module.

    Args:
        live: The entries of the module's state dict, by their plain names.
        is_bare: Whether the file holds only weights. Only such a file can use the names that transformers gives weights
            on disk.
    """

    def __init__(
        self, module: nn.Module, live: Mapping[str, Any], stored: Stored, *, is_bare: bool, path: object
    ) -> None:
        self._live, self._stored, self._is_bare, self._path = live, stored, is_bare, path
        self._models = {plain_name(prefix): model for prefix, model in transformers.outermost_models(module)}
        self._added = peft.adapter_prefixes(module)
        self._adapters = {name for _, model, _ in peft.adapted_models(module) for name in model.peft_config}
        self._buffers = {plain_name(name) for name, _ in module.named_buffers(remove_duplicate=False)}

    def best_match(self) -> Match:
        """Returns the match with the whole module, or else with the single submodule that the file is clearly for."""
        whole = self._match("")
        if not whole.extra:
            return whole
        parts = [self._match(prefix) for prefix in sorted({*self._models, *self._likely_prefixes()} - {""})]
        # Most of the file must fit, since a few names such as "weight" and "bias" would fit by chance.
        parts = [part for part in parts if len(part.extra) < min(len(whole.extra), len(part.sources))]
        best = [part for part in parts if len(part.extra) == min(len(other.extra) for other in parts)]
        # A transformers model and the base model inside it do not count as two candidates, so keep the outer model.
        best = [
            part
            for part in best
            if not any(other is not part and part.prefix.startswith(other.prefix) for other in best)
        ]
        if len(best) > 1:
            raise CheckpointError(
                f"{self._path} fits several parts of the module, {[part.prefix[:-1] for part in best]}. Call "
                "lightning_ckpt.load_weights with the part that it is for."
            )
        return best[0] if best else whole

    def _likely_prefixes(self) -> list[str]:
        """Returns the prefixes under which most of the stored names occur in the module."""
        votes: Counter[str] = Counter()
        for name in self._live:
            for spelling in self._spellings(name):
                starts = [position + 1 for position, character in enumerate(spelling) if character == "."]
                votes.update(spelling[:start] for start in starts if spelling[start:] in self._stored)
        return [prefix for prefix, count in votes.items() if 2 * count > len(self._stored)]

    def _spellings(self, name: str) -> Iterator[str]:
        """Yields the names that a live weight may have in a file: its live name, and its names without peft."""
        yield name
        if name.startswith(self._added):  # The keys in an adapter's file do not include the adapter's name.
            unnamed = ".".join(step for step in name.split(".") if step not in self._adapters)
            yield from {unnamed, unnamed.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")}
        elif self._adapters and name_in_base(name) != name:
            yield name_in_base(name)

    def _match(self, prefix: str) -> Match:
        model, match = self._models.get(prefix), Match(prefix=prefix)
        spellings = {
            name: [spelling.removeprefix(prefix) for spelling in self._spellings(name)]
            for name in self._live
            if name.startswith(prefix)
        }
        stored = self._stored
        if model is not None and self._is_bare:
            stored = self._as_in_memory(
                model, {spelling for candidates in spellings.values() for spelling in candidates}
            )
        ties, used = transformers.ties_of(model) if model is not None else {}, set()
        for name, candidates in spellings.items():
            # A file has only one of two tied weights, and `to_empty` may have untied the live weights.
            with_ties = (*candidates, *filter(None, map(ties.get, candidates)))
            if found := next((spelling for spelling in with_ties if spelling in stored), None):
                match.sources[name] = stored[found]
                used.add(found)
        has_adapter = any(name.startswith(self._added) for name in match.sources)
        filled = {id(self._live[name]) for name in match.sources}
        match.missing = [
            name
            for name, candidates in spellings.items()
            if name not in match.sources
            and not (isinstance(self._live[name], torch.Tensor) and id(self._live[name]) in filled)
            and (has_adapter or not name.startswith(self._added))
            and not (model is not None and transformers.may_be_missing(model, candidates[-1]))
        ]
        match.extra = [
            name
            for name in stored
            if name not in used
            and not (model is not None and (prefix + name in self._buffers or transformers.may_be_extra(model, name)))
        ]
        return match

    def _as_in_memory(self, model: nn.Module, live_names: Collection[str]) -> Stored:
        try:
            return converted(self._stored, transformers.recipe_from_disk(model, self._stored, live_names))
        except UntraceableError as error:
            raise CheckpointError(
                f"transformers computes some weights of {type(model).__name__} as it loads them (with {error}), so "
                f"they cannot be read in parts. Load {self._path} with from_pretrained."
            ) from error
        except (ValueError, RuntimeError, LookupError) as error:
            raise CheckpointError(
                f"{self._path} does not fit {type(model).__name__}: its tensors cannot be fused as the model needs "
                f"({error}). Check that the config belongs to these weights."
            ) from error


def group_by_weight(live: Mapping[str, Any], sources: Stored) -> list[tuple[str, torch.Tensor, list[StoredTensor]]]:
    """Returns, for every distinct live tensor, its first name, the tensor, and the stored tensors matched to it."""
    names_by_id: dict[int, list[str]] = defaultdict(list)
    for name in sources:
        names_by_id[id(live[name])].append(name)
    return [
        (names[0], live[names[0]], list({sources[name].identity: sources[name] for name in names}.values()))
        for names in names_by_id.values()
    ]
