"""Signal handlers that are held back during a save."""

import signal
from contextlib import ExitStack

import pytest

from lightning_ckpt.engine.signals import handlers_deferred

NUMBERS = [signal.SIGUSR2, signal.SIGTERM, signal.SIGUSR1]


@pytest.mark.parametrize("depth", [1, 2])
def test_they_run_in_the_order_of_their_signals_even_if_one_raises(depth):
    heard = []

    def handler(number, frame):
        heard.append(number)
        if number == signal.SIGTERM:
            raise SystemExit

    with ExitStack() as put_back:
        for number in NUMBERS:
            put_back.callback(signal.signal, number, signal.signal(number, handler))
        with pytest.raises(SystemExit), ExitStack() as saves:  # noqa: PT012
            for _ in range(depth):
                saves.enter_context(handlers_deferred())
            for number in NUMBERS:
                signal.raise_signal(number)
            heard.append("the save has ended")
        assert heard == ["the save has ended", *NUMBERS]
        assert set(map(signal.getsignal, NUMBERS)) == {handler}
