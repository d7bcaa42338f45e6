"""Takes wrapper tensors apart, puts them together, and copies into them without loss.

A *wrapper* is a tensor subclass that keeps its data in inner tensors, its *parts*: for a quantized tensor, the codes
and scales. A checkpoint stores the parts as plain tensors, along with a pickled *recipe* that says how to rebuild the
wrapper from them. An `Adapter` says how to do all this for one class. docs/quantized.md gives the user's view.

Everything here is rank-local and runs in the caller's thread. That is the training thread, except where a function
says otherwise.
"""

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

# The recipe's bytes are stored among the parts, under this name.
RECIPE = "recipe"

_registered: dict[type, Adapter] = {}


def register_adapter(
    kind: type,
    *,
    dequantize: Callable[[Any], torch.Tensor],
    requantize: Callable[[Any, torch.Tensor], object] = copy_values,
) -> None:
    """Makes checkpoints store a tensor class's weights in high precision, so that anyone can read and reshard them.

    The registration holds for this process only, so make it on every rank.

    Args:
        kind: A subclass of `torch.Tensor`. The adapter also serves its subclasses.
        dequantize: `dequantize(tensor)` returns the tensor's values as a plain tensor.
        requantize: `requantize(tensor, values)` sets the tensor in place. The default is the class's own `copy_`.

    Raises:
        TypeError: `kind` is not a subclass of `torch.Tensor`, or is `Tensor` or `Parameter` itself.
    """
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)) or kind in (torch.Tensor, torch.nn.Parameter):
        raise TypeError(f"register_adapter({kind!r}) is not valid. Pass a subclass of torch.Tensor.")
    flatten = flatten_by_protocol if hasattr(kind, "__tensor_flatten__") else None
    _registered[kind] = Adapter(dequantize=dequantize, requantize=requantize, flatten=flatten)
    adapter_for.cache_clear()


@functools.cache
def adapter_for(kind: type) -> Adapter | None:
    """Returns the adapter for a class, or None if it is not a wrapper. The user's registered adapters come first."""
    for base in kind.__mro__:
        if base in _registered:
            return _registered[base]
    # Transformer Engine's Storage classes are not tensors, so this check must come before the check for a tensor.
    if adapter := transformer_engine.adapter_for(kind):
        return adapter
    # DTensor and NestedTensor have a `__tensor_flatten__` too, but are not saved as wrappers.
    if not issubclass(kind, torch.Tensor) or kind.__name__ in ("DTensor", "NestedTensor"):
        return None
    if adapter := torchao.adapter_for(kind):
        return adapter
    return Adapter() if hasattr(kind, "__tensor_flatten__") else None


def adapter_of(value: object) -> Adapter | None:
    """Returns the adapter for a value's class, or None if the value is not a wrapper."""
    cls: type = type(value)
    return adapter_for(cls)


def is_quantized(value: object) -> bool:
    """Returns whether the value is a wrapper that we can dequantize."""
    adapter = adapter_of(value)
    return adapter is not None and adapter.dequantize is not None


def shape_and_dtype(value: Any) -> tuple[Shape, torch.dtype]:
    """Returns the shape and dtype of a tensor, or of one of Transformer Engine's Storage objects."""
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype
    shape, dtype = transformer_engine.shape_and_dtype(value)
    return tuple(shape), dtype


@torch.no_grad()
def values_of(value: Any) -> torch.Tensor:
    """Returns a quantized tensor's values in float32, or the high-precision tensor inside a training wrapper.

    Any other tensor is returned as it is.
    """
    value = torchao.unwrap(value)
    adapter = adapter_of(value)
    if adapter is None or adapter.dequantize is None:
        tensor: torch.Tensor = value
        return tensor
    # A caller's autocast region must not round the values.
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        values = adapter.dequantize(value).detach().float()
        shape, _ = shape_and_dtype(value)
        return values.reshape(shape)


def lazy_values(wrapper: Any) -> LazyTensor:
    """Returns a `LazyTensor` that dequantizes the wrapper when its values are needed."""
    parts = parts_of(wrapper).values()
    # Tied weights may be separate wrappers around the same memory, so the parts identify a wrapper if it has any.
    source: object = id(wrapper)
    if parts:
        source = (type(wrapper), *((part.data_ptr(), part.shape, part.stride()) for part in parts))
    shape, _ = shape_and_dtype(wrapper)
    return LazyTensor.of(
        shape, compute=functools.partial(values_of, wrapper), source=source, kind=type(wrapper).__name__
    )


def parts_of(wrapper: Any) -> dict[str, torch.Tensor]:
    """Returns aliases of a wrapper's plain inner tensors, or an empty dict for a value that cannot be flattened.

    Where wrappers are nested, their parts' names are joined by dots.
    """
    parts, _ = _flatten(wrapper)
    return parts


def take_apart(wrapper: Any) -> dict[str, torch.Tensor]:
    """Returns a wrapper's parts, and its pickled recipe as a uint8 tensor under the name `RECIPE`.

    The result is empty for a class that cannot be flattened. `put_together` is the inverse.
    """
    parts, recipe = _flatten(wrapper)
    if not parts:
        return {}
    stream = io.BytesIO()
    torch.save(recipe, stream)
    return {**parts, RECIPE: torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)}


def _flatten(wrapper: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """Returns a wrapper's plain parts and its recipe, or `({}, None)` for a value that cannot be flattened.

    The recipe is `(class, context, shape, stride, inner recipes)`. An inner recipe is a list of strides for a plain
    part, and a recipe again for a nested wrapper. Recipes are pickled into checkpoints, so they must stay plain tuples.
    """
    adapter = adapter_of(wrapper)
    if adapter is None or adapter.flatten is None:
        return {}, None
    inner_tensors, context = adapter.flatten(wrapper)
    parts, inner_recipes = {}, {}
    for name, inner in inner_tensors.items():
        nested_parts, nested_recipe = _flatten(inner)
        if nested_parts:
            parts.update({f"{name}.{nested_name}": part for nested_name, part in nested_parts.items()})
            inner_recipes[name] = nested_recipe
        else:
            parts[name] = inner.detach()
            inner_recipes[name] = list(torch.empty_like(inner, device="meta").stride())
    stride = wrapper.stride() if isinstance(wrapper, torch.Tensor) else None
    shape, _ = shape_and_dtype(wrapper)
    return parts, (type(wrapper), context, shape, stride, inner_recipes)


def put_together(parts: Parts, weights_only: bool | None) -> Any:
    """Rebuilds a wrapper from what `take_apart` returned.

    The recipe is unpickled by `torch.load` under `weights_only`. Besides torch's safe globals, that accepts the classes
    that `_may_unpickle` allows, and raises `pickle.UnpicklingError` for any other.
    """
    pickled_recipe = parts[RECIPE].cpu().numpy().tobytes()
    allowed, _ = _allowed_and_refused(pickled_recipe, weights_only)
    with torch.serialization.safe_globals(allowed):
        recipe = torch.load(io.BytesIO(pickled_recipe), map_location=parts[RECIPE].device, weights_only=weights_only)
    return _unflatten(parts, recipe, prefix="")


def recipes_of(tensors: Iterable[Any]) -> list[torch.Tensor]:
    """Returns one pickled recipe for each class of wrapper among the tensors that cannot be dequantized.

    Such a wrapper has no values to fall back on if a load refuses its recipe, so a save checks them with `refused_in`.
    """
    sample_by_class = {type(local): local for local in map(local_of, tensors) if not is_quantized(local)}
    return [parts[RECIPE] for parts in map(take_apart, sample_by_class.values()) if parts]


def refused_in(recipe: torch.Tensor) -> list[str]:
    """Returns the globals in a pickled recipe that a default load would refuse. It may run off the training thread."""
    _, refused = _allowed_and_refused(recipe.numpy().tobytes(), weights_only=None)
    return refused


def _allowed_and_refused(pickled_recipe: bytes, weights_only: bool | None) -> tuple[list[Any], list[str]]:
    """Returns the classes that we allow, and the names that we refuse, among a recipe's globals that torch refuses."""
    if weights_only is False:
        return [], []
    allowed, refused = [], []
    for name in torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(pickled_recipe)):
        module_name, _, attribute = name.rpartition(".")
        # A name from a checkpoint must not cause an import, not even through a module's `__getattr__`.
        cls = getattr(sys.modules.get(module_name), "__dict__", {}).get(attribute)
        if isinstance(cls, type) and _may_unpickle(cls, weights_only):
            allowed.append(cls)
        else:
            refused.append(name)
    return allowed, refused


def _may_unpickle(cls: type, weights_only: bool | None) -> bool:
    """Returns whether a restricted load may build a class that the program has already imported.

    From torchao and Transformer Engine, wrappers and the classes that hold their settings are allowed. From other
    libraries only wrappers are allowed, and under an explicit `weights_only=True` only registered wrappers.
    """
    if not _is_from_known_library(cls):
        return adapter_for(cls) is not None and (weights_only is None or cls in _registered)
    is_settings = dataclasses.is_dataclass(cls) or issubclass(cls, enum.Enum | tuple)
    return is_settings or transformer_engine.is_quantizer(cls) or adapter_for(cls) is not None


def _is_from_known_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in (torchao.LIBRARY, transformer_engine.LIBRARY)


def _unflatten(parts: Parts, recipe: Any, prefix: str) -> Any:
    """Builds the wrapper that a recipe describes, from the parts whose names start with `prefix`."""
    cls, context, shape, stride, inner_recipes = recipe
    inner_tensors = {}
    for name, inner_recipe in inner_recipes.items():
        if isinstance(inner_recipe, list):
            inner_tensors[name] = _with_stride(parts[prefix + name], stride=inner_recipe)
        else:
            inner_tensors[name] = _unflatten(parts, inner_recipe, prefix=f"{prefix}{name}.")
    adapter = adapter_for(cls)
    if adapter is None:
        raise CheckpointError(f"{cls.__name__} is no longer a wrapper tensor. Use the library that saved it.")
    return adapter.unflatten(cls, inner_tensors, context, shape, stride)


def _with_stride(part: torch.Tensor, stride: list[int]) -> torch.Tensor:
    """Gives a part its saved strides back, because some wrappers use the strides to tell if they are transposed."""
    return part if list(part.stride()) == stride else part.new_empty_strided(part.shape, stride).copy_(part)


@torch.no_grad()
def copy_exactly(target: Any, source: Any) -> None:
    """Does what `target.copy_(source)` is meant to do, but without rounding wherever that can be avoided.

    Between two wrappers of the same class and layout, the parts are copied as they are. The target is requantized from
    the source's values if the wrappers differ in class or layout, or if the copied parts dequantize to other values in
    the target than in the source.

    Raises:
        CheckpointError: The target has to be requantized, and its class cannot be set from plain values.
    """
    if dtensor.is_dtensor(target) and dtensor.is_dtensor(source) and target.placements == source.placements:
        target, source = dtensor.local_tensor(target), dtensor.local_tensor(source)
    target, source = torchao.unwrap(target), torchao.unwrap(source)
    adapter, target_parts = adapter_of(target), parts_of(target)
    if is_quantized(source):  # Dequantizing may take a CUDA kernel, and a load leaves the source on the CPU.
        source = _moved(source, next(iter(target_parts.values()), target).device)
    if adapter is None:
        target.copy_(values_of(source))
        return
    source_parts = parts_of(source)
    if type(target) is type(source) and _parts_fit(target_parts, source_parts):
        for name, part in target_parts.items():
            part.copy_(source_parts[name])
        if not _is_from_known_library(type(target)):
            # An unknown class may keep some of its state, such as a scale, in attributes that are not tensors.
            attributes = {name: value for name, value in vars(source).items() if not isinstance(value, torch.Tensor)}
            vars(target).update(attributes)
        if adapter.dequantize is None:
            return
        # The same codes may mean other values under the target's settings, so both sides are dequantized to check.
        if torch.equal(_value_bits(target), _value_bits(source)):
            return
    if adapter.dequantize is None:
        target.copy_(values_of(source))
    elif target.numel():
        requantize(target, values_of(source))
        if target_parts and _is_rank_zero():
            warnings.warn(
                "lightning_ckpt: some tensors were saved with another sharding or quantization, so they are "
                "requantized from their values. They may differ from the saved ones by a rounding step.",
                stacklevel=1,
            )


def requantize(target: Any, values: torch.Tensor) -> None:
    """Sets a quantized tensor in place from plain values, or raises a `CheckpointError` if its class cannot do that."""
    adapter = adapter_of(target)
    assert adapter is not None
    try:
        adapter.requantize(target, values.to(target.device, torch.float32))
    except (AttributeError, ValueError, TypeError, NotImplementedError) as error:
        raise CheckpointError(
            f"a {type(target).__name__} cannot be set from plain values ({error!r}). Load before you quantize, or "
            "give lightning_ckpt.register_adapter a requantize function for the class."
        ) from error


def rounded_like(wrapper: Any, values: torch.Tensor) -> torch.Tensor | None:
    """Returns the float32 values that a quantized tensor would have if it were set to these. It stays as it is.

    The result is None for a class that cannot be flattened or dequantized.
    """
    parts, recipe = _flatten(wrapper)
    if not (parts and is_quantized(wrapper)):
        return None
    requantize(trial := _unflatten({name: part.clone() for name, part in parts.items()}, recipe, prefix=""), values)
    return values_of(trial)


def _moved(wrapper: Any, device: torch.device) -> Any:
    """Returns the wrapper with its parts on this device. The wrapper's `to` might dequantize, or miss some part."""
    parts, recipe = _flatten(wrapper)
    if all(part.device == device for part in parts.values()):
        return wrapper
    return _unflatten({name: part.to(device) for name, part in parts.items()}, recipe, prefix="")


def _parts_fit(target_parts: Parts, source_parts: Parts) -> bool:
    """Returns whether the target has parts, and the source has each of them with the same shape and dtype."""
    for name, part in target_parts.items():
        source_part = source_parts.get(name)
        if source_part is None or (part.shape, part.dtype) != (source_part.shape, source_part.dtype):
            return False
    return bool(target_parts)


def _value_bits(wrapper: Any) -> torch.Tensor:
    """Returns the bits of a quantized tensor's float32 values. Unlike the values, they compare equal for a NaN."""
    return values_of(wrapper).contiguous().view(torch.int32)


def _is_rank_zero() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


class ExactCopies(torch.overrides.TorchFunctionMode):
    """A context in which `Tensor.copy_` to or from a wrapper goes through `copy_exactly`.

    `load_state_dict` fills parameters with `copy_`, so within this context it keeps their codes and scales.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1:
            target, source = args[:2]
            if adapter_of(local_of(target)) or adapter_of(local_of(source)):
                copy_exactly(target, source)
                return target
        return func(*args, **(kwargs or {}))


def local_of(tensor: Any) -> Any:
    """Returns this rank's part of a DTensor, or else the tensor itself, with any torchao training wrapper removed."""
    return torchao.unwrap(dtensor.local_tensor(tensor) if dtensor.is_dtensor(tensor) else tensor)
