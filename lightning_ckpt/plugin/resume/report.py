"""The one warning that says in what ways a resume is not exact."""

import logging
import warnings
from itertools import chain

from lightning.pytorch.utilities import rank_zero_warn

from lightning_ckpt.engine.channel import Channel

_log = logging.getLogger("lightning_ckpt")
_MOST_NAMES = 4


class Report:
    """Collects the differences between a resumed run and the saved one. Only the training thread uses it.

    Most differences are found before the first batch, and `publish` puts those of all ranks into one warning. A
    difference that is found later gives a warning if there has been none yet, and is logged otherwise.
    """

    def __init__(self) -> None:
        self._differences: list[str] = []
        self._is_published = False
        self._has_warned = False

    def add(self, difference: str) -> None:
        """Notes a difference that this rank has found, as a clause for the warning."""
        if difference in self._differences:
            return
        self._differences.append(difference)
        if self._has_warned:
            _log.info(_message([difference]))
        elif self._is_published:
            self._has_warned = True
            # This rank warns by itself, since rank 0 may never find this difference.
            warnings.warn(_message([difference]), stacklevel=1)

    def publish(self, channel: Channel) -> None:
        """Gives one warning on rank 0 with the differences that any rank has found. All ranks call this together."""
        self._differences = channel.agree(
            "resume", lambda: self._differences, lambda by_rank: list(dict.fromkeys(chain(*by_rank))), usual=[]
        )
        self._is_published, self._has_warned = True, bool(self._differences)
        if self._differences:
            rank_zero_warn(_message(self._differences))


def listed(names: list[str]) -> str:
    """Returns the first few names, for use in a difference."""
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _message(differences: list[str]) -> str:
    return f"lightning_ckpt: this resume is not exact: {'; '.join(differences)}."
