"""Choose the weights to export, and their names and dtype."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from lightning_ckpt.adapters.megatron.sharding import CODES
from lightning_ckpt.engine.contents import Contents, Item
from lightning_ckpt.engine.split import key_of
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import CONFIGS, plain_name
from lightning_ckpt.shard import Shard, StoredTensor


@dataclass
class Weights:
    items: dict[str, Item]  # by their names in the export
    prefix: str  # what the checkpoint's keys have before those
    notes: list[str]


def choose(
    contents: Contents, key: str | None, prefix: str | None, default: Callable[[str, dict[str, Item]], str]
) -> Weights:
    """`default` finds the prefix to strip, given what leads to the weights and those by their names."""
    everything = list(contents.items().values())
    roots = list(dict.fromkeys(str(item.address[0]) for item in everything if len(item.address) > 1))
    likely = ["state_dict", *(path.partition(".")[0] for path in contents.get(CONFIGS, ())), "model"]
    is_bare = key == "" or (key is None and not roots and bool(everything))  # a state_dict by itself
    key = None if is_bare else next((root for root in likely if root in roots), None) if key is None else key
    if key not in roots and not is_bare:
        raise CheckpointError(
            f"{contents.path} has no weights under {key or 'state_dict'!r}. Give --key one of {roots}, or '' for all."
        )
    root = "" if key is None else f"{key}."
    chosen = [item for item in everything if key is None or (str(item.address[0]) == key and len(item.address) > 1)]
    named = {plain_name(key_of(item.address)).removeprefix(root): item for item in chosen if CODES not in item.key}
    prefix = default(root, named) if prefix is None else prefix and plain_name(prefix.removesuffix(".") + ".")
    items = {name.removeprefix(prefix): item for name, item in named.items() if name.startswith(prefix)}
    if not items:
        starts = sorted({name.partition(".")[0] for name in named})[:8]
        raise CheckpointError(f"No weight in {contents.path} starts with {prefix!r}. They start with {starts}.")
    refuse_parts(contents, items.values())
    notes = [f"Took the weights under {prefix!r}, without that prefix."] if prefix else []
    if left := [name for name in named if not name.startswith(prefix)]:
        notes.append(f"Left out {len(left)} other tensors, such as {left[0]!r}.")
    return Weights(items, root + prefix, notes + dequantized(items.values()))


def refuse_parts(contents: Contents, items: Iterable[Item]) -> None:
    for item in (item for item in items if item.part_of):
        raise CheckpointError(
            f"{item.key!r} in {contents.path} is part of a {item.part_of}, whose values only its class can give. Load "
            "it in your program, and save it with the plugin; see lightning_ckpt.register_adapter for your own classes."
        )


def dequantized(items: Iterable[Item]) -> list[str]:
    kinds = [item.tensor.quantized for item in items if item.tensor.quantized]
    return [f"{len(kinds)} tensors were quantized, such as a {kinds[0]}, and come as their values."] if kinds else []


def cast(name: str, tensor: StoredTensor, dtype: str | None) -> StoredTensor:
    """FP8 codes stay as they are, since they mean nothing without their scales."""
    wanted = getattr(torch, dtype) if dtype and tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1 else None
    source = tensor.source if wanted in (None, tensor.dtype) else _Cast(name, tensor)
    return replace(tensor, source=source, dtype=wanted or tensor.dtype, stride=None)


@dataclass(eq=False)
class _Cast:
    name: str
    tensor: StoredTensor

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        whole = Shard((0,) * len(self.tensor.shape), self.tensor.whole())
        whole.copy_to(shards)
        for shard in shards:
            if _is_infinite(shard.values) and int(shard.values.isinf().sum()) > int(
                whole.within(shard.box).isinf().sum()
            ):
                raise CheckpointError(
                    f"{self.name!r} has values too large for {shard.values.dtype}. Use another --dtype."
                )

    def close(self) -> None:
        pass


def _is_infinite(values: torch.Tensor) -> bool:
    """Or NaN, anywhere. It takes no memory."""
    return not all(bound.isfinite() for bound in torch.aminmax(values))
