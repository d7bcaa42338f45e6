"""Ports on loopback for a process group's store. The tests use this too, so it imports nothing else from here."""

import random
import socket
from contextlib import suppress


def free_port(among: range = range(15000, 20000)) -> int:
    """Returns a port below the range that the kernel hands out, so that no connection takes it before it is used."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port := random.SystemRandom().choice(among)))
            return port
