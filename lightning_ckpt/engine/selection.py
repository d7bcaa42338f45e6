"""Reads only those values of a checkpoint whose dotted keys match some patterns. It involves no other rank."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from lightning_ckpt.engine.contents import Opaque, open_contents
from lightning_ckpt.engine.rank_local.sections import MISSING, children_of, value_at
from lightning_ckpt.engine.split import key_of
from lightning_ckpt.errors import CheckpointError, some_of
from lightning_ckpt.formats import inert
from lightning_ckpt.formats.keys import FROZEN, plain_name
from lightning_ckpt.shard import Address, StoredTensor
from lightning_ckpt.storage import StoragePath

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype)


def checked_patterns(keys: object) -> list[str]:
    """Returns the value of `load`'s option as a list, or raises if it is not valid."""
    patterns = [keys] if isinstance(keys, str) or not isinstance(keys, Iterable) else list(keys)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"keys={keys!r} is not valid. Give one or more patterns, such as ['state_dict.head.*'].")
    return patterns  # type: ignore[return-value]


def load_matching(
    path: StoragePath,
    patterns: list[str],
    *,
    relocate: Callable[[torch.Tensor], torch.Tensor],
    load_all: Callable[[], Any],
) -> Any:
    """Returns the state with nothing but the values that match, and the containers that lead to them.

    Args:
        relocate: Moves a tensor that has been read to where it belongs.
        load_all: Loads the whole checkpoint. It is called only if a match is an object that cannot be built without its
            class.
    """
    with open_contents(path) as contents:
        selection = _Selection(patterns, relocate, load_all)
        # This pass reads nothing, so that a pattern without a match is reported before any tensor is read.
        selection.pick(contents.state, (), lambda address, value: value)
        if unmatched := [pattern for pattern in patterns if pattern not in selection.matched]:
            left_out = " It leaves out frozen weights." if contents.get(FROZEN) else ""
            raise CheckpointError(
                f"No key of {path} matches {some_of(unmatched)}.{left_out} Its keys are such as "
                f"{some_of(list(contents.items()), 3)}, and `lightning-ckpt inspect --tensors` lists them."
            )
        return selection.pick(contents.state, (), selection.read)


class _Selection:
    """Picks the matching values out of a checkpoint's state, and reads them. It is used for one load.

    Attributes:
        matched: The patterns that have matched so far.
    """

    def __init__(
        self, patterns: list[str], relocate: Callable[[torch.Tensor], torch.Tensor], load_all: Callable[[], Any]
    ) -> None:
        self._patterns, self._relocate, self._load_all = patterns, relocate, load_all
        self.matched: set[str] = set()
        self._tensors: dict[object, torch.Tensor] = {}  # By their identity, so that tied ones stay tied.
        self._everything: Any = MISSING

    def pick(
        self,
        value: Any,
        address: Address,
        take: Callable[[Address, Any], Any],
        outer: tuple[int, ...] = (),
        is_wanted: bool = False,
    ) -> Any:
        """Returns a copy of `value` with only the leaves that match or lie inside a match, or `MISSING` if none does.

        Each such leaf is replaced by `take(address, leaf)`. The last two arguments are for the recursion: `outer` has
        the ids of the containers around the value, and `is_wanted` says whether one of those has matched.
        """
        key = key_of(address)
        names = {key, plain_name(key)} if address else ()
        # A key may contain brackets, which are special in a glob, so a pattern also matches a key that equals it.
        matches = {
            pattern for pattern in self._patterns for name in names if name == pattern or fnmatchcase(name, pattern)
        }
        self.matched |= matches
        is_wanted = is_wanted or bool(matches)
        value = value if is_wanted else inert.as_dict(value)
        if not isinstance(value, dict | list | tuple) or isinstance(value, Opaque) or id(value) in outer:
            return take(address, value) if is_wanted else MISSING
        picked = [
            self.pick(child, (*address, step), take, (*outer, id(value)), is_wanted)
            for step, child in children_of(value)
        ]
        if not is_wanted and all(child is MISSING for child in picked):
            return MISSING
        if isinstance(value, dict):
            return type(value)((name, child) for name, child in zip(value, picked, strict=True) if child is not MISSING)
        return type(value)(None if child is MISSING else child for child in picked)  # The positions stay as they were.

    def read(self, address: Address, value: Any) -> Any:
        """Returns the real value for a leaf of the inert state."""
        if isinstance(value, _PLAIN):
            return value
        if not isinstance(value, StoredTensor):
            if self._everything is MISSING:
                self._everything = self._load_all()
            return value_at(self._everything, address)
        if value.identity not in self._tensors:
            self._tensors[value.identity] = self._relocate(value.whole(value.stride))
        tensor = self._tensors[value.identity].detach()
        return (
            torch.nn.Parameter(tensor, value.requires_grad)
            if value.is_parameter
            else tensor.requires_grad_(value.requires_grad)
        )
