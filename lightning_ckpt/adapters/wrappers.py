"""Tensors that wrap others: take them apart, put them together, and copy into them without loss."""

import dataclasses
import enum
import functools
import io
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from lightning_ckpt.adapters import dtensor, torchao, transformer_engine
from lightning_ckpt.adapters.adapter import Adapter, Parts, copy_values, flatten_by_protocol
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import LazyTensor, Shape

RECIPE = "recipe"  # the part that says how the others make up a wrapper

_registered: dict[type, Adapter] = {}


def register_adapter(
    kind: type,
    *,
    dequantize: Callable[[Any], torch.Tensor],
    requantize: Callable[[Any, torch.Tensor], object] = copy_values,
) -> None:
    """Have weights of this tensor class stored in high precision, so that anyone can read and reshard them.

    `dequantize(tensor)` returns its values as a plain tensor. `requantize(tensor, values)` sets it in place.
    """
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)) or kind in (torch.Tensor, torch.nn.Parameter):
        raise TypeError(f"register_adapter({kind!r}) is not valid. Pass a subclass of torch.Tensor.")
    flatten = flatten_by_protocol if hasattr(kind, "__tensor_flatten__") else None
    _registered[kind] = Adapter(dequantize, requantize, flatten)
    adapter_for.cache_clear()


@functools.cache
def adapter_for(kind: type) -> Adapter | None:
    """None for plain tensors, and for all that is not a wrapper."""
    known = next((_registered[base] for base in kind.__mro__ if base in _registered), None)
    known = known or transformer_engine.adapter_for(kind)
    if known or not issubclass(kind, torch.Tensor) or kind.__name__ in ("DTensor", "NestedTensor"):
        return known
    return torchao.adapter_for(kind) or (Adapter() if hasattr(kind, "__tensor_flatten__") else None)


def adapter_of(value: object) -> Adapter | None:
    kind: type = type(value)
    return adapter_for(kind)


def is_quantized(value: object) -> bool:
    """Whether it is a wrapper whose values we can get."""
    adapter = adapter_of(value)
    return adapter is not None and adapter.dequantize is not None


def shape_and_dtype(value: Any) -> tuple[Shape, torch.dtype]:
    is_tensor = isinstance(value, torch.Tensor)
    shape, dtype = (value.shape, value.dtype) if is_tensor else transformer_engine.shape_and_dtype(value)
    return tuple(shape), dtype


@torch.no_grad()
def values_of(value: Any) -> torch.Tensor:
    """A quantized tensor's values in float32. Any other tensor is returned as it is."""
    value = torchao.unwrap(value)
    adapter = adapter_of(value)
    if adapter is None or adapter.dequantize is None:
        tensor: torch.Tensor = value
        return tensor
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        return adapter.dequantize(value).detach().float().reshape(shape_and_dtype(value)[0])


def lazy_values(wrapper: Any) -> LazyTensor:
    parts = _flatten(wrapper)[0].values()
    source = (
        (type(wrapper), *((part.data_ptr(), part.shape, part.stride()) for part in parts)) if parts else id(wrapper)
    )
    return LazyTensor.of(
        shape_and_dtype(wrapper)[0], functools.partial(values_of, wrapper), source, type(wrapper).__name__
    )


def parts_of(wrapper: Any) -> dict[str, torch.Tensor]:
    """Its plain inner tensors, with nested names joined by dots."""
    return _flatten(wrapper)[0]


def take_apart(wrapper: Any) -> dict[str, torch.Tensor]:
    """Its parts and its recipe, or nothing for a class that cannot be flattened."""
    parts, recipe = _flatten(wrapper)
    if not parts:
        return {}
    stream = io.BytesIO()
    torch.save(recipe, stream)
    return {**parts, RECIPE: torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)}


def _flatten(wrapper: Any) -> tuple[dict[str, torch.Tensor], Any]:
    adapter = adapter_of(wrapper)
    if adapter is None or adapter.flatten is None:
        return {}, None
    inner, context = adapter.flatten(wrapper)
    parts, recipes = {}, {}
    for name, part in inner.items():
        nested, recipe = _flatten(part)
        parts.update({f"{name}.{own}": value for own, value in nested.items()} or {name: part.detach()})
        recipes[name] = recipe if nested else list(torch.empty_like(part, device="meta").stride())
    stride = wrapper.stride() if isinstance(wrapper, torch.Tensor) else None
    return parts, (type(wrapper), context, shape_and_dtype(wrapper)[0], stride, recipes)


def put_together(parts: Parts, weights_only: bool | None) -> Any:
    """The recipe is unpickled under `weights_only`, with what `_may_build` lets through besides."""
    data = parts[RECIPE].cpu().numpy().tobytes()
    with torch.serialization.safe_globals(_allowed(data, weights_only)[0]):
        recipe = torch.load(io.BytesIO(data), map_location=parts[RECIPE].device, weights_only=weights_only)
    return _unflatten(parts, recipe, "")


def recipes_of(tensors: Iterable[Any]) -> list[torch.Tensor]:
    """One for each class of wrapper that has no values to fall back on."""
    samples = {type(local): local for local in map(local_of, tensors) if not is_quantized(local)}
    return [parts[RECIPE] for parts in map(take_apart, samples.values()) if parts]


def refused_in(recipe: torch.Tensor) -> list[str]:
    """The names in a recipe that a load with default options would refuse."""
    return _allowed(recipe.numpy().tobytes(), None)[1]


def _allowed(recipe: bytes, weights_only: bool | None) -> tuple[list[Any], list[str]]:
    allowed, refused = [], []
    for name in (
        () if weights_only is False else torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(recipe))
    ):
        module, _, attribute = name.rpartition(".")
        kind = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        if isinstance(kind, type) and _may_build(kind, weights_only):
            allowed.append(kind)
        else:
            refused.append(name)
    return allowed, refused


def _may_build(kind: type, weights_only: bool | None) -> bool:
    """Wrappers that the program has imported, and the plain settings of those from libraries that we know."""
    if not _is_from_known_library(kind):
        return adapter_for(kind) is not None and (weights_only is None or kind in _registered)
    is_settings = dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum | tuple)
    return is_settings or transformer_engine.is_quantizer(kind) or adapter_for(kind) is not None


def _is_from_known_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in (torchao.LIBRARY, transformer_engine.LIBRARY)


def _unflatten(parts: Parts, recipe: Any, prefix: str) -> Any:
    kind, context, shape, stride, recipes = recipe
    inner = {
        name: _restrided(parts[prefix + name], own)
        if isinstance(own, list)
        else _unflatten(parts, own, f"{prefix}{name}.")
        for name, own in recipes.items()
    }
    adapter = adapter_for(kind)
    if adapter is None:
        raise CheckpointError(f"{kind.__name__} is no longer a wrapper tensor. Use the library that saved it.")
    return adapter.unflatten(kind, inner, context, shape, stride)


def _restrided(part: torch.Tensor, stride: list[int]) -> torch.Tensor:
    """Some wrappers tell from their parts' strides whether they are transposed."""
    return part if list(part.stride()) == stride else part.new_empty_strided(part.shape, stride).copy_(part)


@torch.no_grad()
def copy_exactly(target: Any, source: Any) -> None:
    """`copy_`, but codes and scales are taken over wherever they mean the same in the target."""
    if dtensor.is_dtensor(target) and dtensor.is_dtensor(source) and target.placements == source.placements:
        target, source = dtensor.local_tensor(target), dtensor.local_tensor(source)
    target, source = torchao.unwrap(target), torchao.unwrap(source)
    adapter = adapter_of(target)
    if adapter is None:
        target.copy_(values_of(source))
        return
    own, (saved, recipe) = parts_of(target), _flatten(source)
    if type(target) is type(source) and own and all(_is_alike(part, saved.get(name)) for name, part in own.items()):
        for name, part in own.items():
            part.copy_(saved[name])
        if not _is_from_known_library(type(target)):  # its other attributes may carry state
            vars(target).update({k: v for k, v in vars(source).items() if not isinstance(v, torch.Tensor)})
        if adapter.dequantize is None:
            return
        if source.device != target.device:
            source = _unflatten({name: part.to(target.device) for name, part in saved.items()}, recipe, "")
        if torch.equal(*(values_of(side).contiguous().view(torch.int32) for side in (target, source))):
            return
    if adapter.dequantize is None:
        target.copy_(values_of(source))
    elif target.numel():
        try:
            adapter.requantize(target, values_of(source).to(target.device, torch.float32))
        except (AttributeError, ValueError, TypeError, NotImplementedError) as error:
            raise CheckpointError(
                f"a {type(target).__name__} cannot be set from plain values ({error!r}). Load before you quantize, or "
                "tell lightning_ckpt.register_adapter how"
            ) from error
        if own and not (dist.is_available() and dist.is_initialized() and dist.get_rank()):
            warnings.warn(
                "lightning_ckpt: some tensors were saved with another sharding or quantization, so they are "
                "requantized from their values. They may differ from the saved ones by a rounding step.",
                stacklevel=1,
            )


def _is_alike(part: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and (part.shape, part.dtype) == (other.shape, other.dtype)


class ExactCopies(torch.overrides.TorchFunctionMode):
    """Within it, `load_state_dict` fills wrappers by `copy_exactly`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1 and any(adapter_of(local_of(side)) for side in args[:2]):
            copy_exactly(*args[:2])
            return args[0]
        return func(*args, **kwargs or {})


def local_of(tensor: Any) -> Any:
    """This rank's part of a DTensor, or else the tensor, without a training wrapper."""
    return torchao.unwrap(dtensor.local_tensor(tensor) if dtensor.is_dtensor(tensor) else tensor)
