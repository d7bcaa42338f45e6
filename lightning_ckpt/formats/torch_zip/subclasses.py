"""Extracts the values of tensor subclasses from a `torch.save` file, where that needs none of their code."""

from typing import Any

from lightning_ckpt.formats import inert

# Each of torchao's training wrappers keeps its high-precision values in this attribute.
_TRAINING_WRAPPERS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
    "Int8MixedPrecisionTrainingLinearWeight": "_data",
    "BitNetTrainingLinearWeight": "_data",
}


def values_attribute(module: str, name: str) -> str | None:
    """Returns the attribute in which a training wrapper keeps its values, or None for any other class.

    It takes the class's module and name, so it also serves for a pickle whose classes have not been imported.
    """
    return _TRAINING_WRAPPERS.get(name) if module.startswith("torchao.") else None


def _rebuild_subclass(rebuild: Any, kind: Any, arguments: tuple[Any, ...], state: Any) -> object:
    """Takes the place of the function with which torch.save stores a tensor that has its own class or attributes."""
    if (attribute := values_attribute(kind.module, kind.name)) is not None:
        attributes = state[0] if isinstance(state, tuple) else state
        return attributes[attribute]
    if not inert.is_foreign_class(rebuild):  # An ordinary dense tensor underneath, of which only the values are kept.
        return rebuild(*arguments)
    # Only its class knows its values, so the call is recorded as it is.
    return inert.foreign("torch._tensor", "_rebuild_from_type_v2")(rebuild, kind, arguments, state)


# Known functions for an inert parse. They turn a tensor subclass into a `StoredTensor` of its values, where possible.
AS_VALUES = {"torch._tensor._rebuild_from_type_v2": _rebuild_subclass}
