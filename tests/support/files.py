"""Look at checkpoints, and damage them, as an outsider would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lightning_ckpt

ROOT = Path(__file__).parents[2]


def save(state, path, **options):
    lightning_ckpt.SafeCheckpointIO(**options).save_checkpoint(state, path)
    return path


def names(directory):
    return sorted(os.listdir(directory))


def data_directory(checkpoint):
    return checkpoint / json.loads((checkpoint / "manifest.json").read_text())["save_id"]


def stored_tensors(checkpoint):
    """Each safetensors file's tensors, read by the safetensors library."""
    import safetensors.torch  # here, since the tests for a GPU must run without it

    return {file.name: safetensors.torch.load_file(file) for file in data_directory(checkpoint).glob("*.safetensors")}


def flip_bit(file, position, bit=0):
    with open(file, "r+b") as stream:
        stream.seek(position)
        byte = stream.read(1)[0]
        stream.seek(position)
        stream.write(bytes([byte ^ (1 << bit)]))


def flip_bit_in(file, tensor):
    """Flips a bit where the file holds this tensor's values."""
    flip_bit(file, file.read_bytes().index(tensor.contiguous().numpy().tobytes()))


def damage(checkpoint):
    """Cuts the last rank's weights short, or its state if it has none."""
    file = max(data_directory(checkpoint).glob("*.safetensors")) if checkpoint.is_dir() else checkpoint
    times = file.stat()
    os.truncate(file, times.st_size - 9)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))


def run_python(*arguments, cwd=ROOT, check=True, under=()):
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*under, sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
