"""Fills a live module in place, one weight at a time. A rank reads only the part of a weight that it holds."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, peft, transformers, wrappers
from lightning_ckpt.adapters.megatron.model import as_holder, find_models
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.contents import Contents, open_contents
from lightning_ckpt.engine.coordinator import LOCAL, Coordinator, connect
from lightning_ckpt.engine.row_reads import RowReads
from lightning_ckpt.engine.verification import again_if_replaced
from lightning_ckpt.errors import CheckpointError, ReplacedError, some_of
from lightning_ckpt.formats.keys import FROZEN, plain_name
from lightning_ckpt.options import EngineOptions
from lightning_ckpt.shard import Shard, StoredTensor, cut
from lightning_ckpt.state import frozen
from lightning_ckpt.state.exact_state import forget_derived, loading_weights
from lightning_ckpt.state.weights import unset
from lightning_ckpt.state.weights.matching import Match, Matcher, group_by_weight
from lightning_ckpt.state.weights.megatron import load_megatron_weights
from lightning_ckpt.storage import StoragePath, locate

_log = logging.getLogger("lightning_ckpt")
# A quantized weight may have been rounded by another rule than ours, so it may have this many times our rounding error.
_ROUNDING_TOLERANCE = 2
_all_ranks = LOCAL  # This coordinator is kept between calls, because creating it is a collective operation.


class LoadedWeights(NamedTuple):
    """What `load_weights` could not match, as `load_state_dict` reports it.

    Attributes:
        missing_keys: The module's weights that the file lacks.
        unexpected_keys: The file's tensors that have no place in the module.
        unset_keys: The module's tensors that are still on the meta device.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]
    unset_keys: list[str]


def load_weights(
    module: nn.Module, path: str | os.PathLike[str], *, strip_prefix: str = "", strict: bool = True
) -> LoadedWeights:
    """Fills a module in place from the weights in a checkpoint, a safetensors file or a Hugging Face directory.

    The module may be sharded, quantized, wrapped by peft, or on the meta device. If it is sharded, all ranks must call
    this together. If the weights are clearly for one part of the module, they go there.

    Args:
        module: The module to fill. Its dtypes and its tied weights stay as they are.
        path: A path or a URL.
        strip_prefix: Takes only the weights whose names start with this, and drops it from those names.
        strict: Whether a weight that is missing, extra or left unset is an error. Otherwise a warning names it.

    Raises:
        CheckpointError: If the weights do not fit, in which case the module is unchanged. It is also raised if damage
            is found while the weights are read, and the message then says that the module is partly overwritten.
    """
    global _all_ranks
    if not isinstance(holder := as_holder(module), nn.Module):
        raise TypeError(f"load_weights takes a torch.nn.Module and then a path, not a {type(module).__name__}.")
    coordinator = LOCAL
    if find_models(holder) or any(map(dtensor.is_dtensor, _entries_of(_unwrapped(holder)).values())):
        coordinator = _all_ranks = connect(EngineOptions().timeout, _all_ranks)
    return load_weights_together(holder, locate(path), coordinator, strip_prefix=strip_prefix, strict=strict)


def load_weights_together(
    module: nn.Module, path: StoragePath, coordinator: Coordinator, *, strip_prefix: str = "", strict: bool = True
) -> LoadedWeights:
    """Does what `load_weights` does. All ranks of the coordinator call this together, and fail together."""

    def load_once() -> LoadedWeights:
        return _Load(_unwrapped(module), path, strip_prefix, strict, coordinator.open("weights", path)).run()

    strip_prefix = plain_name(strip_prefix.removesuffix(".") + ".") if strip_prefix else ""
    if find_models(module):
        load_megatron_weights(module, path, coordinator, strip_prefix=strip_prefix, strict=strict)
        return LoadedWeights([], [], [])
    if FullyShardedDataParallel.fsdp_modules(module):
        raise CheckpointError(
            f"FullyShardedDataParallel has flattened the module's weights. Load {path} before it wraps the module."
        )
    return again_if_replaced(load_once)


def _unwrapped(module: nn.Module) -> nn.Module:
    """Removes the wrappers of DDP and Fabric, which do not appear in the weights' names."""
    inner: nn.Module = vars(module)["_modules"].get("_forward_module", module)
    return inner.module if isinstance(inner, DistributedDataParallel) else inner


def _entries_of(module: nn.Module) -> dict[str, Any]:
    """Returns the state dict by plain names, with the parameter objects themselves. This makes FSDP2 reshard them."""
    return {plain_name(name): value for name, value in module.state_dict(keep_vars=True).items()}


class _Load:
    """Runs this rank's part of a load. Weights that do not fit are refused before the module changes."""

    _match: Match
    _rows: RowReads
    _left_out: frozen.LeftOut

    def __init__(self, module: nn.Module, path: StoragePath, strip_prefix: str, strict: bool, channel: Channel) -> None:
        self._module, self._path, self._strict, self._channel = module, path, strict, channel
        self._strip_prefix = strip_prefix
        self._live = _entries_of(module)

    def run(self) -> LoadedWeights:
        """Runs all steps of the load. All ranks call this together."""
        channel = self._channel
        with ExitStack() as open_files:
            channel.all_ok("open", lambda: self._plan(open_files.enter_context(open_contents(self._path))))
            # Each pipeline stage has only its own layers, so a tensor is extra only if no rank has a place for it.
            extra = channel.agree("match", lambda: self._match.extra, _in_all)
            channel.all_ok("match", partial(self._refuse_misfit, extra))
            if self._left_out:
                frozen.check_base(self._path, self._left_out, self._live, channel)
            first_values, left_unset = self._prepare_unset()
            with self._failure_is_final():
                channel.all_ok("load", partial(self._fill, first_values))
                self._rows.check(channel)
        result = LoadedWeights(self._match.missing, extra, left_unset)
        if any(result):
            self._say(_log.warning, f"{self._path} has been loaded, but {_differences(result)}.")
        return result

    def _plan(self, contents: Contents) -> None:
        self._rows = RowReads(contents.reader)
        key = contents.weights_key()
        root = f"{key}." if key else ""
        items = {plain_name(item.key): item for item in contents.items().values()}
        # A prefix may also select weights elsewhere in the state, such as a moving average of the weights.
        prefixes = (root + self._strip_prefix, self._strip_prefix)
        prefix = next((start for start in prefixes if any(name.startswith(start) for name in items)), prefixes[0])
        contents.refuse_parts([item for name, item in items.items() if name.startswith(prefix)])
        if contents.scattered:
            raise CheckpointError(f"{self._path} holds a Megatron model, and the module is none. Build one to load it.")
        if contents.unplaced_weights:
            self._say(_log.warning, f"some weights in {self._path} differ by rank, and the lowest rank's are taken.")
        through = self._rows.through if self._channel.size > 1 else lambda tensor: tensor
        stored = {
            name.removeprefix(prefix): through(item.tensor) for name, item in items.items() if name.startswith(prefix)
        }
        left_out = {f"{root}{name}": entry for name, entry in contents.get(FROZEN, {}).items()}
        self._match = match = Matcher(self._module, self._live, stored, is_bare=not root, path=self._path).best_match()
        self._left_out = {
            match.prefix + name.removeprefix(prefix): entry
            for name, entry in left_out.items()
            if name.startswith(prefix)
        }
        match.missing = [name for name in match.missing if name not in self._left_out]
        match.extra += [name.removeprefix(match.prefix) for name in self._left_out if name not in self._live]
        if not (match.sources or self._live.keys() & self._left_out.keys()) and self._live:
            names = list(stored) or [name.removeprefix(root) for name in items]
            raise CheckpointError(
                f"No weight in {self._path} has a place in the module. It has {some_of(names, 3)}, and the module has "
                f"{some_of(list(self._live), 3)}. {_advice_on_prefix(names, self._live)}"
            )

    def _refuse_misfit(self, extra: list[str]) -> None:
        for name, stored in self._match.sources.items():
            live = self._live[name]
            if not isinstance(live, torch.Tensor) or name.endswith("_extra_state"):
                continue
            if tuple(live.shape) != stored.shape:
                problem = f"{name!r} has the shape {list(stored.shape)} there, and {list(live.shape)} in the module"
                raise CheckpointError(f"{self._path} does not fit the module: {problem}. Check the model's config.")
            if stored.dtype != live.dtype and _kind_of(stored.dtype) != _kind_of(live.dtype):
                raise CheckpointError(
                    f"{name!r} in {self._path} is {stored.dtype}, and cannot be cast to {live.dtype}, since codes mean "
                    "nothing without their scales. Load weights that are not quantized."
                )
        if self._strict and (self._match.missing or extra):
            raise self._strict_error(LoadedWeights(self._match.missing, extra, []))
        if outdated := self._weight_under_a_derived_adapter():
            problem = (
                f"peft has computed an adapter from the present values of {outdated!r}, as it does for DoRA and PiSSA, "
                f"and {self._path} has other values. Load it before peft wraps the model"
            )
            if self._strict:
                raise CheckpointError(f"{problem}, or give strict=False and load the adapter too.")
            self._say(_log.warning, f"{problem}, or load the adapter too.")

    def _weight_under_a_derived_adapter(self) -> str | None:
        """Returns the name of a weight that the load would change, and whose adapter would then no longer fit it."""
        sources, added = self._match.sources, peft.adapter_prefixes(self._module)
        if any(name.startswith(added) for name in sources):
            return None
        layers = tuple(peft.layers_derived_from_base(self._module))
        for name, stored in sources.items():
            live = self._live[name]
            if name.startswith(layers) and not unset.is_meta(live) and not _holds(live, stored):
                return name
        return None

    def _prepare_unset(self) -> tuple[dict[str, torch.Tensor], list[str]]:
        """Returns initial values for the tensors that the file does not fill, and the names of those that stay unset.

        All ranks call this together.
        """
        tensors, sources = unset.tensors_of(self._module), self._match.sources
        filled = {id(self._live[name]) for name in sources}
        on_meta = {name: value for name, value in tensors.items() if unset.is_meta(value) and id(value) not in filled}
        # After `to_empty`, nothing shows that a transformers model's non-persistent buffers are unset. They are
        # therefore computed from the config, as in `from_pretrained`.
        models = tuple(plain_name(prefix) for prefix, _ in transformers.outermost_models(self._module))
        computed = {
            name: value
            for name, value in tensors.items()
            if name not in self._live and name.startswith(models) and name.startswith(self._match.prefix)
        }
        needs_seed = any(isinstance(value, nn.Parameter) for value in on_meta.values())
        seed = self._channel.agree("seed", lambda: int(torch.randint(2**62, ())) if needs_seed else 0, max)

        def prepare() -> tuple[dict[str, torch.Tensor], list[str]]:
            values = unset.first_values(self._module, on_meta | computed, seed)
            if (left_unset := [name for name in on_meta if name not in values]) and self._strict:
                raise self._strict_error(LoadedWeights([], [], left_unset))
            return values, left_unset

        values, left_unset = self._channel.all_ok("initialize", prepare)
        if stale := [name for name in values if name not in on_meta and not _holds(tensors[name], values[name])]:
            self._say(_log.warning, f"{some_of(stale)} did not follow from the config, and have been computed anew.")
        if drawn := [name for name in values if isinstance(on_meta.get(name), nn.Parameter)]:
            self._say(_log.info, f"{self._path} has no values for {some_of(drawn, 3)}, which have been initialized.")
        return {name: values[name] for name in values if name in on_meta or name in stale}, left_unset

    @torch.no_grad()
    def _fill(self, first_values: dict[str, torch.Tensor]) -> None:
        sources = {**self._match.sources, **{name: StoredTensor.of(values) for name, values in first_values.items()}}
        unset.materialize(self._module, set(sources))
        tensors = unset.tensors_of(self._module)
        tensor_sources = {name: stored for name, stored in sources.items() if name in tensors}
        for name, live, (stored, *tied) in group_by_weight(tensors, tensor_sources):
            _read_into(name, live, stored)
            if not all(_are_equal_in(live, stored, other) for other in tied):
                raise CheckpointError(f"The module ties {name!r} to a weight that has other values there. Untie them.")
        # The module's `load_state_dict` loads the remaining entries, such as extra state.
        if others := {name: stored.whole() for name, stored in sources.items() if name not in tensors}:
            with loading_weights(self._module):
                self._module.load_state_dict(others, strict=False)
        forget_derived(self._module)

    @contextmanager
    def _failure_is_final(self) -> Iterator[None]:
        try:
            yield
        except ReplacedError:  # The next attempt overwrites all weights again.
            raise
        except CheckpointError as error:
            advice = f"The module is partly overwritten from {self._path}, so do not use it before another load."
            raise type(error)(f"{error} {advice}") from error.__cause__

    def _strict_error(self, result: LoadedWeights) -> CheckpointError:
        return CheckpointError(
            f"{self._path} does not fit the module: {_differences(result)}. To load the rest, call "
            "lightning_ckpt.load_weights with strict=False."
        )

    def _say(self, log: Callable[..., None], message: str) -> None:
        if self._channel.rank == 0:
            log("lightning_ckpt: %s", message)


def _in_all(lists: list[list[str]]) -> list[str]:
    common = set(lists[0]).intersection(*lists)
    return [name for name in lists[0] if name in common]


def _differences(result: LoadedWeights) -> str:
    forms = "it lacks {}", "the module has no place for {}", "nothing sets {}, on the meta device"
    return "; ".join(form.format(some_of(names)) for form, names in zip(forms, result, strict=True) if names)


def _advice_on_prefix(stored_names: list[str], live: Mapping[str, Any]) -> str:
    for name in stored_names[:100]:
        for wanted in live:
            if name.endswith(f".{wanted}"):
                return f"Give strip_prefix={name.removesuffix(wanted)!r}."
    return "Check the path and strip_prefix."


def _kind_of(dtype: torch.dtype) -> object:
    """Returns a key that is equal for dtypes between which weights may be cast. One-byte dtypes hold codes."""
    return dtype if dtype.itemsize == 1 else (dtype.is_floating_point, dtype.is_complex)


def _shards_over(name: str, live: torch.Tensor, local: torch.Tensor) -> list[Shard]:
    """Cuts a plain tensor that has the shape of this rank's part of a live weight into that weight's shards."""
    region = dtensor.region_of(live, name) if dtensor.is_dtensor(live) else [[range(size)] for size in live.shape]
    return [] if region is None else cut(region, local)


def _read_local_part(name: str, live: torch.Tensor, stored: StoredTensor) -> torch.Tensor:
    """Reads this rank's part of a weight into new memory."""
    values = torch.empty(wrappers.local_of(live).shape, dtype=stored.dtype, device="cpu")
    stored.read(_shards_over(name, live, values))
    return values


def _read_into(name: str, live: torch.Tensor, stored: StoredTensor) -> None:
    local = wrappers.local_of(live)
    if not local.numel():
        return
    if (adapter := wrappers.adapter_of(local)) is not None:
        values = _read_local_part(name, live, stored).to(local.device)
        # `copy_exactly` warns that the values may be off by a rounding step.
        if adapter.dequantize is None or stored.quantized:
            wrappers.copy_exactly(local, values)
        else:
            wrappers.requantize(local, values)
    elif local.dtype == stored.dtype:
        stored.read(_shards_over(name, live, adapters.plain_values(local.detach(), name)))
    else:
        local.copy_(values := _read_local_part(name, live, stored))
        if local.dtype == torch.float16 and local.isinf().sum() > values.isinf().sum().to(local.device):
            raise CheckpointError(f"{name!r} has values that are too large for float16. Use bfloat16.")


@torch.no_grad()
def _holds(live: torch.Tensor, values: StoredTensor | torch.Tensor) -> bool:
    """Returns whether this rank's part of a live weight has these values, as nearly as its format allows.

    A wrapper whose rounding we cannot try out is assumed to have them.
    """
    local = wrappers.local_of(live)
    if wrappers.adapter_of(local) is None:
        return torch.equal(local, _read_local_part("", live, StoredTensor.of(values)).to(local.device, local.dtype))
    expected = _read_local_part("", live, StoredTensor.of(values)).to(local.device, torch.float32)
    if not local.numel() or (rounded := wrappers.rounded_like(local, expected)) is None:
        return True
    # torchao's FP8 turns a row of zeros into NaNs.
    live_error, rounding_error = (
        torch.dist(own.nan_to_num(), expected) for own in (wrappers.values_of(local), rounded)
    )
    return bool(live_error <= _ROUNDING_TOLERANCE * rounding_error)


def _are_equal_in(live: torch.Tensor, first: StoredTensor, second: StoredTensor) -> bool:
    """Returns whether two stored tensors agree in this rank's part of a live weight, which holds the first by now."""
    if wrappers.adapter_of(wrappers.local_of(live)) is None:
        return _holds(live, second)
    return torch.equal(*(_read_local_part("", live, stored).to(live.dtype) for stored in (first, second)))
