"""The names and ids that every kind of storage uses."""

import re
import secrets

MANIFEST = "manifest.json"  # A directory is committed once this file exists in it.
SAVE_ID = re.compile(r"[0-9a-f]{16}")
SPARE_PREFIX = ".spare-"  # This prefix and an id name a directory that holds a spare copy of a checkpoint.

# After this many seconds, unfinished work counts as dead even if no lock can prove it. Object stores have no locks, and
# on some network filesystems a machine cannot see the locks of other machines.
SURELY_DEAD = 24 * 3600


def new_id() -> str:
    """Returns a fresh save id. It does not come from `random`, which users seed and which saving must not advance."""
    return secrets.token_hex(8)
