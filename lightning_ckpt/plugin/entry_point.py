"""The entry point that makes `plugins=[SafeCheckpointIO()]` enough to turn the plugin on.

Every Trainer calls it, even in a program that does not use the plugin, so it imports nothing up front.
"""

import sys


def equip_new_trainer() -> list[object]:
    """The callback factory. It equips a Trainer that has our IO or our callback, and leaves any other alone.

    Lightning calls it from `Trainer.__init__` on each rank. It waits for no other rank.
    """
    if "lightning_ckpt.plugin.io" not in sys.modules:
        return []
    from lightning_ckpt.plugin.attach import equip_trainer_on_stack

    return equip_trainer_on_stack()
