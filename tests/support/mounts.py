"""Filesystems that a test mounts for itself. It skips where that is not allowed."""

import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def mounted(directory, *arguments):
    """Runs `mount` with these arguments and the directory, which it makes."""
    directory.mkdir(exist_ok=True)
    result = subprocess.run(["mount", *map(str, arguments), directory], capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"it needs the right to mount: {result.stderr.strip()}")
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)
