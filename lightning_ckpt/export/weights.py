"""Chooses which weights to export, and under which names and dtype, and writes them as safetensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from lightning_ckpt.adapters.megatron.sharding import CODES
from lightning_ckpt.adapters.peft import ADAPTER_PREFIX
from lightning_ckpt.engine.contents import Contents, Item
from lightning_ckpt.engine.split import key_of
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats import parsing
from lightning_ckpt.formats.file_layout import stream_file
from lightning_ckpt.formats.keys import CONFIGS, plain_name
from lightning_ckpt.formats.safetensors_layout import DTYPES, SafetensorsLayout
from lightning_ckpt.formats.torch_zip.inert_archive import pieces_of
from lightning_ckpt.shard import Shard, StoredTensor
from lightning_ckpt.storage import StoragePath


@dataclass
class Weights:
    """The weights that an export takes from a checkpoint.

    Attributes:
        items: The weights, by their names in the export.
        prefix: What precedes those names in the checkpoint's keys, such as "state_dict.model.".
        others: The keys of the tensors that lie under the same root key, but lack the prefix.
        notes: What to tell the user about the choice.
    """

    items: dict[str, Item]
    prefix: str
    others: list[str]
    notes: list[str]


def choose(
    contents: Contents, key: str | None, prefix: str | None, default: Callable[[str, dict[str, Item]], str]
) -> Weights:
    """Picks the weights to export, and names them. It raises if there are none, or if some cannot be dequantized.

    Args:
        contents: The checkpoint.
        key: The key at the state's root that holds the weights. With "" all tensors are taken, and with None the key is
            guessed.
        prefix: Only the weights whose names have this prefix are taken, and the prefix is dropped from their names.
        default: Finds the prefix if `prefix` is None. Its first argument is the key followed by a dot, or "" if there
            is no key. Its second argument has the tensors under that key, by name.
    """
    all_items = list(contents.items().values())
    key = _resolve_key(contents, all_items, key)
    if key is None:
        root, under_key = "", all_items
    else:
        root = f"{key}."
        under_key = [item for item in all_items if len(item.address) > 1 and str(item.address[0]) == key]
    # Megatron's quantized weights are stored both as values and as each rank's codes. Only the values are exported.
    named = {plain_name(key_of(item.address)).removeprefix(root): item for item in under_key if CODES not in item.key}

    if prefix is None:
        prefix = default(root, named)
    elif prefix:
        prefix = plain_name(prefix.removesuffix(".") + ".")
    items = {name.removeprefix(prefix): item for name, item in named.items() if name.startswith(prefix)}
    if not items:
        starts = sorted({name.partition(".")[0] for name in named})[:8]
        raise CheckpointError(f"No weight in {contents.path} starts with {prefix!r}. They start with {starts}.")
    contents.refuse_parts(items.values())

    notes = []
    if prefix:
        notes.append(f"Took the weights under {prefix!r}, without that prefix.")
    left_out = [name for name in named if not name.startswith(prefix)]
    if left_out:
        notes.append(f"Left out {len(left_out)} other tensors, such as {left_out[0]!r}.")
    return Weights(
        items=items,
        prefix=root + prefix,
        others=[root + name for name in left_out],
        notes=notes + notes_on_quantized(items.values()),
    )


def choose_model(contents: Contents, key: str | None, prefix: str | None) -> tuple[Weights, Mapping[str, Any]]:
    """Calls `choose` for a transformers or peft model, and also returns the model's record, which may be empty."""
    with reading_record(contents):
        records = dict(contents.get(CONFIGS, {}))

    def only_model(root: str, named: dict[str, Item]) -> str:
        prefixes = [recorded.removeprefix(root) for recorded in records if recorded.startswith(root)]
        if len(prefixes) > 1:
            raise CheckpointError(
                f"{contents.path} holds several transformers models. Give --strip-prefix one of {prefixes}."
            )
        return prefixes[0] if prefixes else ""

    weights = choose(contents, key, prefix, only_model)
    for inner in (ADAPTER_PREFIX, "base_model."):  # The prefix may lead to a PeftModel, and not to the model in it.
        if prefix and weights.prefix not in records and weights.prefix + inner in records:
            weights = choose(contents, key, f"{prefix.removesuffix('.')}.{inner}", only_model)
    return weights, records.get(weights.prefix, {})


def reading_record(contents: Contents) -> AbstractContextManager[None]:
    """Returns a context that turns a failure to use the model's record into an error that names the checkpoint."""
    return parsing(
        CheckpointError(
            f"{contents.path} has a record of its model that does not fit its weights, so it has been edited. Load it "
            "into the model, and save it again."
        )
    )


def _resolve_key(contents: Contents, all_items: list[Item], key: str | None) -> str | None:
    """Returns the key at the state's root that holds the weights, or None if the whole state is to be taken."""
    if key == "":
        return None
    # The keys at the root that have tensors somewhere inside their values, in order.
    roots = list(dict.fromkeys(str(item.address[0]) for item in all_items if len(item.address) > 1))
    if key is None:
        if all_items and not roots:  # The file is a state_dict by itself.
            return None
        key = contents.weights_key()
    if key not in roots:
        raise CheckpointError(
            f"{contents.path} has no weights under {key or 'state_dict'!r}. Give --key one of {roots}, or '' for all."
        )
    return key


def check_safetensors_has(tensors: Mapping[str, StoredTensor]) -> None:
    """Raises if the safetensors format lacks the dtype of any of these tensors."""
    for name, tensor in tensors.items():
        if str(tensor.dtype) not in DTYPES:
            raise CheckpointError(f"{name!r} is {tensor.dtype}, which safetensors lacks. Export it with --to ckpt.")


def write_safetensors(path: StoragePath, tensors: Mapping[str, StoredTensor]) -> None:
    """Writes one safetensors file, reading one tensor at a time."""
    # The format allows no gaps, so only putting the widest dtypes first keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    meta_tensors = [
        (name, torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="meta")) for name in names
    ]
    stream_file(path, SafetensorsLayout(meta_tensors), lambda position: pieces_of(tensors[names[position]]))


def notes_on_quantized(items: Iterable[Item]) -> list[str]:
    """Returns a note for the user if any of these tensors were quantized, and otherwise an empty list."""
    kinds = [item.tensor.quantized for item in items if item.tensor.quantized]
    if not kinds:
        return []
    return [f"{len(kinds)} tensors were quantized, such as a {kinds[0]}, and are exported as their values."]


def cast(name: str, tensor: StoredTensor, dtype: str | None) -> StoredTensor:
    """Returns the tensor as it will be exported: in row-major order, and cast to `dtype`. Nothing is read yet.

    Only floating-point tensors with more than one byte per value are cast. FP8 codes stay as they are, since they mean
    nothing without their scales.

    Args:
        name: Names the tensor in the error that a read raises if its values overflow the new dtype.
        tensor: The tensor.
        dtype: Torch's name for the new dtype, or None to keep the tensor's dtype.
    """
    can_cast = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
    new_dtype = getattr(torch, dtype) if dtype and can_cast else tensor.dtype
    source = tensor.source if new_dtype == tensor.dtype else _Cast(name, tensor)
    return replace(tensor, source=source, dtype=new_dtype, stride=None)


@dataclass(eq=False)
class _Cast:
    """The `Source` of a tensor that has the values of `tensor` in another dtype."""

    name: str
    tensor: StoredTensor

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills the shards, which have the new dtype, and raises if the cast has made a finite value infinite."""
        original = Shard((0,) * len(self.tensor.shape), self.tensor.whole())
        original.copy_to(shards)
        for shard in shards:
            if _is_finite(shard.values):
                continue
            # Infinities that the original has too, such as those of a mask, do not count as an overflow.
            if _count_infinities(shard.values) > _count_infinities(original.within(shard.box)):
                raise CheckpointError(
                    f"{self.name!r} has values too large for {shard.values.dtype}. Use another --dtype."
                )

    def close(self) -> None:
        """Does nothing, since this source holds no file open."""


def _is_finite(values: torch.Tensor) -> bool:
    """Returns whether all values are finite. Unlike `isfinite().all()`, it allocates no mask of the tensor's size."""
    return all(bound.isfinite() for bound in torch.aminmax(values))


def _count_infinities(values: torch.Tensor) -> int:
    return int(values.isinf().sum())
