"""Rebuilds one of Megatron's sharded state dicts from stored global tensors.

`sharding.py` goes the other way, and describes the leaves. Everything here is rank-local and runs in the caller's
thread.
"""

import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from lightning_ckpt.adapters import wrappers
from lightning_ckpt.adapters.megatron.sharding import (
    CODES,
    Part,
    codes_prefix_of,
    cut_like_leaf,
    is_kind,
    is_weight,
    part_of,
    shards_of_leaf,
    whole,
    with_data,
    wrapper_in,
)
from lightning_ckpt.adapters.objects import decode_object
from lightning_ckpt.shard import OverlappingReads, StoredTensor


class _Unmerged(NamedTuple):
    """The pieces of a factory's tensor while they are being read, and the function that joins them."""

    merge: Callable[[Any], Any]
    pieces: Any


class _Ready(NamedTuple):
    """A finished object in a tree that is being read. This marks it as a leaf, even if it is a dict or a list."""

    value: Any


def _merged(tree: Any) -> Any:
    """Joins the pieces of each factory in a tree whose reads have finished, and returns the tree.

    The tree is changed in place, so that the pieces are freed as soon as they have been joined.
    """
    if isinstance(tree, _Ready):
        return tree.value
    if isinstance(tree, _Unmerged):
        return tree.merge(_merged(tree.pieces))
    if isinstance(tree, dict | list):
        for name in tree if isinstance(tree, dict) else range(len(tree)):
            tree[name] = _merged(tree[name])
    return tree


class ShardedStateReader:
    """Reads what a sharded state dict describes into new CPU tensors, and leaves the model as it is.

    Args:
        saved: The checkpoint's global tensors by key.
        weights_only: What `torch.load` gets for pickled objects and for wrappers' recipes.

    Attributes:
        used: The keys that `rebuild` has found in the checkpoint so far.
        missing: The keys that `rebuild` has looked for and not found.
    """

    def __init__(self, saved: Mapping[str, StoredTensor], weights_only: bool | None) -> None:
        self._saved, self._weights_only = saved, weights_only
        self._code_names: dict[str, list[str]] = {}
        self._reads = OverlappingReads()
        self.used: set[str] = set()
        self.missing: set[str] = set()

    def rebuild(self, tree: Any, prefix: str, path: str = "") -> Any:
        """Returns the tree with each leaf replaced by its saved value, ready for `load_state_dict`.

        A leaf that the checkpoint lacks keeps its live value, and is noted in `missing`.

        Args:
            tree: A live sharded state dict, or any subtree or leaf of one.
            prefix: What the checkpoint has before each key.
            path: The dotted path of `tree`. A leaf that carries no key is stored under its path.
        """
        started = self._start(tree, prefix, path)
        self._reads.finish()
        return _merged(started)

    def _start(self, tree: Any, prefix: str, path: str = "") -> Any:
        """Does what `rebuild` does, except that tensors are still being read, and factories have yet to merge them."""
        parent = f"{path}." if path else ""
        if isinstance(tree, dict):
            return {name: self._start(child, prefix, f"{parent}{name}") for name, child in tree.items()}
        if isinstance(tree, list):
            return [self._start(child, prefix, f"{parent}{index}") for index, child in enumerate(tree)]
        if (wrapper := wrapper_in(tree)) is not None:
            return self._read_wrapper(tree, live=wrapper, prefix=prefix, path=path)
        if is_kind(tree, "ShardedTensorFactory"):
            return _Unmerged(tree.merge_fn, self._start(tree.build(), prefix))
        if is_kind(tree, "LocalNonpersistentObject"):
            return _Ready(tree.unwrap())
        if is_kind(tree, "ShardedTensor"):
            return self._read_tensor(part_of(tree, prefix), live=tree.data, leaf=tree)
        if isinstance(tree, torch.Tensor):
            return self._read_tensor(whole(prefix + path, tree), live=tree, leaf=None)
        key, live = (tree.unique_key, tree.data) if is_kind(tree, "ShardedObject") else (path, tree)
        # A layer with nothing to keep has an `_extra_state` of None, which a checkpoint need not hold.
        if live is None and prefix + key not in self._saved:
            return None
        stored = self._look_up(prefix + key)
        return _Ready(live if stored is None else decode_object(stored, self._weights_only))

    def unused(self) -> list[str]:
        """Returns the keys of the checkpoint's weights that `rebuild` has not asked for on this rank."""
        return [key for key in self._saved.keys() - self.used if is_weight(key)]

    def _read_wrapper(self, leaf: Any, live: Any, prefix: str, path: str) -> Any:
        """Rebuilds a wrapper from its codes if they were saved on this layout, and otherwise reads its plain values."""
        stand_in = torch.empty(live.shape, device="meta")
        parts = [part for part, _ in cut_like_leaf(leaf, prefix, path, stand_in)]
        codes_prefix = codes_prefix_of(parts)
        if not self._code_names:
            self._code_names = _code_names_by_prefix(self._saved)
        if codes_prefix in self._code_names:
            self.used.update(part.key for part in parts)
            # If `weights_only` refuses the recipe, the values can still be read.
            with suppress(pickle.UnpicklingError):
                codes = {name: self._saved[codes_prefix + name].whole() for name in self._code_names[codes_prefix]}
                return wrappers.put_together(codes, self._weights_only)
        if not all(self._look_up(part.key) for part in parts):
            return live
        return self._start(with_data(leaf, stand_in), prefix, path)

    def _read_tensor(self, part: Part, live: torch.Tensor, leaf: Any) -> torch.Tensor:
        stored = self._look_up(part.key)
        if stored is None:
            return live
        part.check(stored)
        # A vocabulary may be padded further than the saved one, and the rows that are not read must be zeros.
        allocate = torch.zeros if part.padded else torch.empty
        values = allocate(live.shape, dtype=stored.dtype, device="cpu")
        self._reads.start(stored, shards_of_leaf(leaf, part, values))
        return values

    def _look_up(self, key: str) -> StoredTensor | None:
        """Returns the saved tensor or None, and notes the key as used or as missing."""
        if key in self._saved:
            self.used.add(key)
        else:
            self.missing.add(key)
        return self._saved.get(key)


def _code_names_by_prefix(saved: Mapping[str, StoredTensor]) -> dict[str, list[str]]:
    """Returns the names of each saved wrapper's inner tensors, by its `codes_prefix`."""
    names: dict[str, list[str]] = {}
    for key in saved:
        if CODES in key:
            owner, slash, name = key.rpartition("/")
            names.setdefault(owner + slash, []).append(name)
    return names
