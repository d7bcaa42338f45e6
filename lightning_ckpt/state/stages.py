"""Picks one rank's pipeline stage out of a state that holds all stages."""

from collections.abc import Iterable
from typing import Any

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.formats.keys import plain_name


def keep_own_stage(
    state_dicts: Iterable[dict[str, Any]], optimizers: Iterable[dict[str, Any]], live_names: set[str], channel: Channel
) -> None:
    """Drops, in place, the weights that only other ranks' models have, and their optimizer state.

    A weight that no rank has stays, so that a strict load names it. All ranks call this together.
    """
    on_any_rank = channel.agree("stages", lambda: list(live_names), lambda names: list(set().union(*names)))
    elsewhere = set(on_any_rank) - live_names
    for weights in state_dicts:
        for name in [name for name in weights if plain_name(name) in elsewhere]:
            del weights[name]
    for optimizer in optimizers:
        optimizer["state"] = {name: fields for name, fields in optimizer["state"].items() if name not in elsewhere}
        for group in optimizer["param_groups"]:
            group["params"] = [name for name in group["params"] if name not in elsewhere]
