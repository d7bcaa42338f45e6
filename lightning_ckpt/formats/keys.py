"""The keys that this package adds to a saved state, and how tensors are named. Both layouts share them."""

import re

WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"  # These are Lightning's keys at the root of a state.
WEIGHTS_PREFIX = f"{WEIGHTS}."

# At the root of a state.
WRAPPED = "lightning_ckpt_wrapped"  # The table of wrapper tensors.
RANKS = "lightning_ckpt_ranks"  # A list with each rank's resume record, as bytes.
# In a checkpoint, it says where the overlays are. In an overlay, it describes what the overlay holds.
OVERLAYS = "lightning_ckpt_overlays"
# Only in a loaded state: the addresses of the tensors that came from this rank's overlay.
OWN_TENSORS = "lightning_ckpt_own"
CONFIGS = "lightning_ckpt_configs"  # The record of each transformers or peft model, by the prefix of its weights.
FROZEN = "lightning_ckpt_frozen"  # Describes the frozen weights that were left out, by their names.

# The first key of a rank's record if a Checkpointer or a Fabric saved it. It holds the plain values that differ from
# rank 0's.
OWN_VALUES = "lightning_ckpt_values"

# In an optimizer's state, where it is keyed by parameter name.
# Lists the fields that the optimizer keeps as plain tensors in the shape of the rank's shard.
RANK_LOCAL = "rank_local"
BY_RANK = "by_rank"  # The other plain fields of each rank, as one pickled object.
OTHER_STATE = "other_state"  # What the optimizer keeps under keys that are not parameters.

_MODULE_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PEFT_WRAPPERS = re.compile(r"(?<![^.])(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\.")


def display_name(key: str) -> str:
    """Returns a tensor's key as errors show it: a weight goes by its name in the model."""
    return key.removeprefix(WEIGHTS_PREFIX)


def plain_name(name: str) -> str:
    """Returns a weight's name without the wrappers of torch.compile, activation checkpointing and FSDP1."""
    return _MODULE_WRAPPERS.sub("", name)


def name_in_base(name: str) -> str:
    """Returns the name that a weight had before peft wrapped its layer, or copied it."""
    return _PEFT_WRAPPERS.sub("", name)
