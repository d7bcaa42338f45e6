"""Hold up or break a save from outside, at the system calls that Python audits."""

import logging
import os
import re
import sys
import threading
from contextlib import contextmanager

# The check at start-up saves inside a second hidden directory.
_DATA_FILE = re.compile(r"^(?!.*/\.tmp-.*/\.tmp-).*/\.tmp-\w{16}/\w{16}/\D")
DISK_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.listdir", "os.scandir")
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
    """Calls `action` whenever a save is about to create a file of data."""

    def listener(event, arguments):
        if event == "open" and _DATA_FILE.search(str(arguments[0])) and arguments[2] & os.O_CREAT:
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


@contextmanager
def logged(level, name="lightning_ckpt"):
    """A logger's lines from this level up."""
    lines, handler, logger = [], logging.Handler(level), logging.getLogger(name)
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
