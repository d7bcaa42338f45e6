"""Gathers bytes from every rank on rank 0, such as resume records or overlays, for a file that rank 0 writes alone."""

import base64
from collections.abc import Callable

from lightning_ckpt.engine.channel import Channel


def gather_rank_states(channel: Channel, rank_state: Callable[[], bytes | None]) -> list[bytes | None]:
    """Returns every rank's state on rank 0. The list is empty on the other ranks, and if no rank has any.

    All ranks call this together, in the training thread.
    """

    def encode() -> str | None:
        content = rank_state()
        return base64.b64encode(content).decode() if content else None

    texts = channel.gather("gather", encode)
    return [base64.b64decode(text) if text else None for text in texts] if any(texts) else []
