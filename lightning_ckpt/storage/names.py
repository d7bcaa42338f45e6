"""The names and ids that every kind of storage uses."""

import re
import secrets

MANIFEST = "manifest.json"  # The file whose arrival commits a directory.
SAVE_ID = re.compile(r"[0-9a-f]{16}")
SPARE_PREFIX = ".spare-"  # With an id after it, it names a directory that holds a spare copy of a checkpoint.

# After this many seconds, unfinished work counts as dead even if no lock can prove it. Stores have no locks, and some
# network filesystems keep each machine's locks to that machine.
SURELY_DEAD = 24 * 3600


def new_id() -> str:
    """Returns a fresh save id. It does not come from `random`, which users seed and which saving must not advance."""
    return secrets.token_hex(8)
