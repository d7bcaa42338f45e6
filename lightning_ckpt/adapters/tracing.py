"""Records how a function renames, slices and joins tensors, as a `Recipe` that can be replayed without the function.

The function runs on meta tensors, and must only rearrange values. Everything here is rank-local and runs in the
caller's thread.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ckpt.formats.conversions import Recipe

Tensors = dict[str, torch.Tensor]

_aten = torch.ops.aten


class UntraceableError(Exception):
    """The traced function does more than rearrange values. The message names what it does, such as an operator."""


def trace(convert: Callable[[Tensors], Tensors], like: Mapping[str, Any]) -> Recipe:
    """Runs `convert` on meta tensors with the names, shapes and dtypes in `like`, and returns the recipe for it.

    Raises:
        UntraceableError: `convert` does more than rearrange the values.
    """
    tracer = _Tracer()
    inputs = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in like.items()}
    for name, tensor in inputs.items():
        tracer.register(tensor, name)
    with tracer:
        outputs = convert(dict(inputs))
    changed = {name: tracer.node_of(tensor) for name, tensor in outputs.items() if tensor is not inputs.get(name)}
    return {"nodes": tracer.nodes, "outputs": changed}


class _Tracer(TorchDispatchMode):
    """Adds a node to the recipe for each operation that makes a new storage.

    A view gets a node only when it is used, because torch keeps track of its strides until then.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[list[Any]] = []
        # For each storage: the row-major tensor that fills it, and the position of that tensor's node. An input has its
        # name in place of the position until it first needs a node.
        self._origins: dict[StorageWeakRef, tuple[torch.Tensor, int | str]] = {}

    def register(self, tensor: torch.Tensor, origin: int | str) -> torch.Tensor:
        """Notes the node or the input that a new row-major tensor's values come from, and returns the tensor."""
        self._origins[StorageWeakRef(tensor.untyped_storage())] = tensor, origin
        return tensor

    def node_of(self, tensor: torch.Tensor) -> int:
        """Returns the position of a node that has this tensor's values."""
        if (known := self._origins.get(StorageWeakRef(tensor.untyped_storage()))) is None:
            raise UntraceableError("a tensor that is not one of the weights")
        base, origin = known
        if tensor.dtype != base.dtype:
            raise UntraceableError("a view in another dtype")
        if isinstance(origin, str):
            origin = self._add("weight", origin)
            self.register(base, origin)
        if tensor.shape == base.shape and tensor.is_contiguous():
            return origin
        return self._add("view", origin, list(tensor.shape), list(tensor.stride()), tensor.storage_offset())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (_aten.cat.default, _aten.stack.default):
            return self._join(list(args[0]), args[1] if len(args) > 1 else 0, is_stack=func is _aten.stack.default)
        if func is _aten.clone.default:
            return self.register(args[0].new_empty(args[0].shape), self.node_of(args[0]))
        if not (func.is_view or func in (_aten._unsafe_view.default, _aten.unsafe_split.Tensor)):
            raise UntraceableError(str(func))
        return func(*args, **kwargs or {})

    def _join(self, parts: list[torch.Tensor], dim: int, *, is_stack: bool) -> torch.Tensor:
        parts = [part.unsqueeze(dim) for part in parts] if is_stack else parts
        shape, dim = list(parts[0].shape), dim % parts[0].ndim
        shape[dim] = sum(part.shape[dim] for part in parts)
        return self.register(parts[0].new_empty(shape), self._add("cat", dim, list(map(self.node_of, parts))))

    def _add(self, *node: Any) -> int:
        self.nodes.append(list(node))
        return len(self.nodes) - 1
