"""Filesystems that a test mounts for itself. It skips where that is not allowed."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from tests.support import bucket_mount_server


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


@contextmanager
def mounted_bucket(kind, directory):
    """Mounts the directory "bucket" beside this one, through the real rclone or as one of the server's `KINDS`."""
    bucket, log = directory.with_name("bucket"), directory.with_suffix(".log")
    bucket.mkdir(exist_ok=True)
    directory.mkdir(exist_ok=True)
    if kind == "rclone":
        command = ["rclone", "mount", "--config=", bucket, directory]
    elif kind == "rclone with a write cache":
        cache = ["--vfs-cache-mode=writes", "--vfs-write-back=1s", f"--cache-dir={directory.with_suffix('.cache')}"]
        command = ["rclone", "mount", "--config=", *cache, bucket, directory]
    else:
        command = [sys.executable, bucket_mount_server.__file__, kind, bucket, directory]
    if shutil.which(command[0]) is None:
        pytest.skip(f"it needs {command[0]}")
    with open(log, "w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        while not os.path.ismount(directory):
            if server.poll() is not None:
                pytest.skip(f"it needs FUSE, libfuse2 and the right to mount: {log.read_text().strip()[-200:]}")
            time.sleep(0.01)
        yield directory
    finally:
        server.terminate()  # It unmounts as it ends.
        server.wait()
