"""The keys that this package adds to a saved state, and how tensors are named. Both layouts share them."""

import re

WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"  # These are Lightning's keys at the root of a state.
WEIGHTS_PREFIX = f"{WEIGHTS}."

# At the root of a state.
WRAPPED = "lightning_ckpt_wrapped"  # the table of wrapper tensors
RANKS = "lightning_ckpt_ranks"  # a list with each rank's own state, as bytes
OVERLAYS = "lightning_ckpt_overlays"  # says where the ranks' overlays are, and in an overlay what that holds
OWN_TENSORS = "lightning_ckpt_own"  # only in a loaded state: the addresses of the tensors from this rank's overlay
CONFIGS = "lightning_ckpt_configs"  # the record of each transformers or peft model, by the prefix of its weights
FROZEN = "lightning_ckpt_frozen"  # describes the weights that have been left out, by their names

# The first key of a rank's own state, if a Checkpointer or a Fabric has saved it.
OWN_VALUES = "lightning_ckpt_values"

# In an optimizer's state, where it is keyed by parameter name.
RANK_LOCAL = "rank_local"  # lists the fields that the optimizer keeps as plain tensors in a shard's shape
BY_RANK = "by_rank"  # each rank's other plain fields, as one pickled object
OTHER_STATE = "other_state"  # what the optimizer keeps under keys that are not parameters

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
