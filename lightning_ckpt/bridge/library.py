"""Looks up the names that we use from Megatron-Bridge, which the package never imports by itself.

Everything here is rank-local. Only the training thread calls it.
"""

import functools
import importlib
import sys
from typing import Any

from lightning_ckpt.errors import moved

RERUN_CLASSES = ("Call", "Caller", "RerunDiagnostic", "RerunMode", "RerunState")  # The rerun state is made of these.
_LOGGER_HOOKS = ("on_save_checkpoint_success", "on_load_checkpoint_success")
# These are the names that we rely on, by their module under `megatron`.
_REQUIRED_NAMES = {
    "bridge.training.callbacks": ("CallbackContext", "should_fire"),
    "bridge.training.checkpointing": (
        "DATALOADER_STATE_SUBDIR",
        "DefaultCheckpointManager",
        "maybe_save_dataloader_state",
        "save_tokenizer_assets",
    ),
    "bridge.training.fault_tolerance": ("on_checkpoint_loaded", "on_checkpointing_end", "on_checkpointing_start"),
    "bridge.training.utils.checkpoint_utils": ("checkpoint_exists", "is_hf_checkpoint_dir"),
    "bridge.training.utils.comet_utils": _LOGGER_HOOKS,
    "bridge.training.utils.log_utils": ("append_to_progress_log",),
    "bridge.training.utils.mlflow_utils": _LOGGER_HOOKS,
    "bridge.training.utils.wandb_utils": _LOGGER_HOOKS,
    "bridge.utils.common_utils": ("is_last_rank", "print_rank_0"),
    "core.num_microbatches_calculator": ("update_num_microbatches",),
    "core.rerun_state_machine": (*RERUN_CLASSES, "get_rerun_state_machine"),
    "core.utils": ("unwrap_model",),
}


def is_recipe(value: object) -> bool:
    """Returns whether it is Bridge's `ConfigContainer`, without importing Bridge."""
    container = getattr(sys.modules.get("megatron.bridge.training.config"), "ConfigContainer", None)
    return container is not None and isinstance(value, container)


def bridge(module: str) -> Any:
    """Returns `megatron.bridge.<module>`."""
    return importlib.import_module(f"megatron.bridge.{module}")


def core(module: str) -> Any:
    """Returns `megatron.core.<module>`."""
    return importlib.import_module(f"megatron.core.{module}")


@functools.cache
def check_names() -> None:
    """Raises a `CheckpointError` at start-up if a name has gone, which would otherwise fail the first save."""
    for module, names in _REQUIRED_NAMES.items():
        for name in names:
            try:
                getattr(importlib.import_module(f"megatron.{module}"), name)
            except (ImportError, AttributeError) as error:
                raise moved(f"megatron-{module.partition('.')[0]}", f"megatron.{module}.{name} is gone") from error
