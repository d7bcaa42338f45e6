"""What makes `plugins=[SafeCheckpointIO()]` enough. Every Trainer calls this, so it imports nothing up front."""

import sys


def equip_new_trainer() -> list[object]:
    """Is our callback factory. It equips a Trainer that has our IO or our callback, and touches no other."""
    if "lightning_ckpt.plugin.io" not in sys.modules:
        return []
    from lightning_ckpt.plugin.attach import equip_trainer_on_stack

    return equip_trainer_on_stack()
