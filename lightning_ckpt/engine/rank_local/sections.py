"""Cuts a state into sections, and walks the dicts, lists and tuples in them. Nothing here talks to other ranks."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lightning_ckpt.shard import Address

NESTED = ("callbacks", "optimizer_states")  # Every entry under these keys is a separate section.
MISSING: Any = object()

_CONTAINERS = (dict, list, tuple)
_HOLD_NO_TENSOR = frozenset((type(None), bool, int, float, str, bytes))


def sections_of(state: Mapping[Any, Any]) -> dict[Address, Any]:
    """Returns a state's sections by their addresses."""
    sections: dict[Address, Any] = {}
    for key, value in state.items():
        if key in NESTED and isinstance(value, dict | list):
            sections.update(((key, step), child) for step, child in children_of(value))
        else:
            sections[(step_for(key),)] = value
    return sections


def step_for(key: object) -> str | int:
    """Converts a dict key to a step of an address. Addresses travel as JSON, so an unusual key becomes a string."""
    return key if type(key) is str or type(key) is int else str(key)


def children_of(container: Any) -> Iterator[tuple[str | int, Any]]:
    """Yields the (step, value) of each entry of a dict, a list or a tuple."""
    if isinstance(container, dict):
        return zip(map(step_for, container), container.values(), strict=True)
    return enumerate(container)


def leaves_of(tree: Any, address: Address) -> dict[Address, Any]:
    """Returns the tensors in a tree, and the other objects that may hold one, by address. The tree is at `address`."""
    leaves: dict[Address, Any] = {}
    if type(tree) not in _HOLD_NO_TENSOR:
        _add_leaves(tree, address, leaves, ancestors=set())
    return leaves


def _add_leaves(value: Any, address: Address, leaves: dict[Address, Any], ancestors: set[int]) -> None:
    if not isinstance(value, _CONTAINERS):
        leaves[address] = value
    elif id(value) not in ancestors:  # A container may hold itself.
        ancestors.add(id(value))
        for step, child in children_of(value):
            # Most children are tensors, and a recursive call per tensor would double the cost.
            if type(child) is torch.Tensor:
                leaves[(*address, step)] = child
            elif type(child) not in _HOLD_NO_TENSOR:
                _add_leaves(child, (*address, step), leaves, ancestors)
        ancestors.remove(id(value))


def value_at(tree: Any, address: Address) -> Any:
    """Returns the value at an address, or `MISSING`."""
    for step in address:
        if isinstance(tree, dict) and step in tree:
            tree = tree[step]
        elif isinstance(tree, _CONTAINERS):
            tree = next((child for child_step, child in children_of(tree) if child_step == step), MISSING)
        else:
            return MISSING
    return tree


def edited(
    tree: Any, address: Address, edit: Callable[[Address, Any], Any], ancestors: frozenset[int] = frozenset()
) -> Any:
    """Returns the tree with every value replaced by the result of `edit`. Only containers that change are copied.

    `edit` is called on a container first, and on its entries only if it returned that same container. An entry for
    which it returns `MISSING` is left out. `ancestors` is for the recursion only.
    """
    if (replacement := edit(address, tree)) is not tree or not isinstance(tree, _CONTAINERS) or id(tree) in ancestors:
        return replacement
    ancestors |= {id(tree)}
    old = list(tree.values() if isinstance(tree, dict) else tree)
    new = [edited(child, (*address, step), edit, ancestors) for step, child in children_of(tree)]
    if all(before is after for before, after in zip(old, new, strict=True)):
        return tree
    if not isinstance(tree, dict):
        kept = [child for child in new if child is not MISSING]
        return tuple.__new__(type(tree), kept) if isinstance(tree, tuple) else kept  # A named tuple keeps its type.
    result = copy.copy(tree)
    for key, child in zip(tree, new, strict=True):
        if child is MISSING:
            del result[key]
        else:
            result[key] = child
    return result
