"""Look at the writer processes that this one has started."""

import time
from contextlib import suppress

import psutil


def writers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * ("writer_process" in " ".join(child.cmdline()))
    return found


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
