"""Hold up or break a save from outside, at the system calls that Python audits."""

import os
import sys
import threading
from contextlib import contextmanager

_listeners = []
sys.addaudithook(lambda event, arguments: [listener(event, arguments) for listener in _listeners])


@contextmanager
def listening(listener):
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def on_new_file(action):
    """Calls `action` whenever a save is about to create a file."""

    def listener(event, arguments):
        if event == "open" and "/.tmp-" in str(arguments[0]) and arguments[2] & os.O_CREAT:
            action()

    return listening(listener)


@contextmanager
def held_writer():
    """Background saves write nothing until the event that this yields is set."""
    release = threading.Event()

    def hold():
        if threading.current_thread() is not threading.main_thread():
            assert release.wait(60), "the training thread is waiting for a save that should be in the background"

    with on_new_file(hold):
        try:
            yield release
        finally:
            release.set()
