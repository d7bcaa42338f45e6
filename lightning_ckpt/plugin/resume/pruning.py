"""Restores the masks of Lightning's ModelPruning. It is rank-local and runs in the training thread.

Torch prunes `weight` by renaming it to `weight_orig`, adding a buffer `weight_mask`, and computing `weight` from the
two before each forward pass. A new model has neither, and by default ModelPruning saves only their product.
"""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelPruning
from torch.nn.utils import prune

from lightning_ckpt.plugin.resume import budget
from lightning_ckpt.plugin.resume.callbacks import of_class
from lightning_ckpt.plugin.resume.report import Report

# The empty suffix is the masked weight. It dates from before the last optimizer step, so it cannot be computed again,
# and ModelPruning ranks the weights by it when it next prunes.
_SUFFIXES = ("_orig", "_mask", "")


def capture(trainer: Any) -> dict[str, Any] | None:
    """Returns what a resume needs to continue pruning.

    The result is None without ModelPruning, and an empty dict if the tensors are too large for a record.
    """
    if not of_class(trainer, ModelPruning):
        return None
    pruned = {
        f"{path}.{name}".lstrip("."): [getattr(module, name + suffix).detach() for suffix in _SUFFIXES]
        for path, module in trainer.lightning_module.named_modules()
        for name in _pruned_names(module)
    }
    # On one device, the lottery ticket's first reset makes the kept weights share the memory of the live ones.
    tickets = [None if kept.data_ptr() == live.data_ptr() else kept.detach() for kept, live in _tickets(trainer)]
    tensors = [tensor for parts in (*pruned.values(), tickets) for tensor in parts if tensor is not None]
    if not budget.fits(tensors, trainer.world_size):
        return {}
    return {
        "pruned": {key: list(map(budget.copy_of, parts)) for key, parts in pruned.items()},
        "tickets": [None if ticket is None else budget.copy_of(ticket) for ticket in tickets],
    }


def _pruned_names(module: torch.nn.Module) -> list[str]:
    names = [name.removesuffix("_orig") for name, _ in module.named_parameters(recurse=False) if name.endswith("_orig")]
    return [name for name in names if hasattr(module, f"{name}_mask")]


def _tickets(trainer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields (initial weight, live weight) for each weight that is kept for the lottery ticket hypothesis."""
    for callback in of_class(trainer, ModelPruning):
        for layer in (callback._original_layers or {}).values():
            for index, name in layer["names"]:
                module = callback._parameters_to_prune[index][0]
                yield getattr(layer["data"], name), getattr(module, f"{name}_orig", getattr(module, name))


def take_masks(trainer: Any, weights: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Takes the masks out of a state dict that was saved with `make_pruning_permanent=False`, and returns them.

    What is left loads into the unpruned model. Pruning that model first would reorder its parameters, which would
    then get each other's optimizer state.
    """
    if not of_class(trainer, ModelPruning):
        return {}
    unpruned = [key for key, _ in trainer.lightning_module.named_parameters() if key not in weights]
    keys = [key.removesuffix("_orig") for key in weights if key.endswith("_orig")]
    masks = {key: weights.pop(f"{key}_mask") for key in keys if key in unpruned and f"{key}_mask" in weights}
    weights.update({key: weights.pop(f"{key}_orig") for key in masks})
    return masks


def restore(trainer: Any, saved: dict[str, Any] | None, masks: dict[str, torch.Tensor], report: Report) -> None:
    """Prunes the model as it was at the save.

    Args:
        saved: What `capture` returned.
        masks: What `take_masks` returned.
    """
    if not of_class(trainer, ModelPruning) or (saved is None and not masks):
        return
    if not saved:
        for key, mask in masks.items():
            _prune(trainer.lightning_module, key, mask)
        report.add("the model is too large for the checkpoint to keep all of the state of ModelPruning")
        return
    with torch.no_grad():
        for key, (original, mask, product) in saved["pruned"].items():
            module, name = _prune(trainer.lightning_module, key, mask)
            live = getattr(module, f"{name}_orig")
            # WeightAveraging or a hook may have put other weights into the checkpoint than the model had.
            live.copy_(torch.where(mask.to(live.device) == 0, original.to(live.device), live))
            setattr(module, name, product.to(live.device))
    for (kept, live), ticket in zip(_tickets(trainer), saved["tickets"], strict=False):
        kept.data = live.data if ticket is None else ticket.to(kept.device)


def _prune(root: torch.nn.Module, key: str, mask: torch.Tensor) -> tuple[torch.nn.Module, str]:
    path, _, name = key.rpartition(".")
    module = root.get_submodule(path)
    if name not in _pruned_names(module):
        prune.custom_from_mask(module, name, mask.to(getattr(module, name).device))
    return module, name
