"""The order of fsync, rename and deletion, from strace."""

import re
import shutil
import subprocess

import pytest

from tests.support.files import run_python

PROGRAM = """
import sys, torch, lightning_ckpt
for mode in ("thread", "spawn"):
    for layout in ("file", "shards"):
        io, root = lightning_ckpt.SafeCheckpointIO(mode=mode, layout=layout), f"{sys.argv[1]}/{mode}-{layout}"
        for name in ("old", "new", "new"):
            state = {"state_dict": {"weight": torch.ones(5000)}, "moment": torch.ones(3)}
            io.save_checkpoint(state, f"{root}/{name}.ckpt", {"background": True})
        io.remove_checkpoint(f"{root}/old.ckpt")
        io.teardown()
"""
CALLS = "openat,mkdir,write,pwrite64,fsync,rename,renameat,renameat2,unlink"


def calls_in(trace, root):
    """The name and the paths under `root` of each call, at the moment when it returned."""
    started = {}
    for line in trace.splitlines():
        thread, text = line.split(maxsplit=1)
        if text.endswith("<unfinished ...>"):
            started[thread] = text
            continue
        text = started.pop(thread) + text if text.startswith("<...") else text
        paths = re.findall(rf'["<]({re.escape(str(root))}[^">]*)', text)
        name = text.partition("(")[0]
        if paths and "= -1" not in text and (name != "openat" or "O_CREAT" in text):
            yield name, paths


def parent(path):
    return path.rpartition("/")[0]


def test_nothing_gets_its_name_before_it_is_synced_and_nothing_is_deleted_before_that_name_is(tmp_path):
    strace = ["strace", "-f", "-y", "-qq", "--seccomp-bpf", "-s0", f"-etrace={CALLS}", f"-o{tmp_path}/trace"]
    if not shutil.which("strace") or subprocess.run([*strace, "true"], capture_output=True).returncode:
        pytest.skip("needs strace, and the right to trace")
    run_python("-c", PROGRAM, tmp_path / "run", under=strace)
    dirty, unsynced_names, commits, deletions = set(), set(), 0, 0
    for name, (path, *others) in calls_in((tmp_path / "trace").read_text(), tmp_path / "run"):
        if name in ("openat", "mkdir"):
            dirty.add(parent(path))
        elif name in ("write", "pwrite64"):
            assert "/.tmp-" in path
            dirty.add(path)
        elif name == "fsync":
            dirty.discard(path)
            unsynced_names.discard(path)
        elif name.startswith("rename") and "/.tmp-" not in others[-1]:
            assert not [inside for inside in dirty if f"{inside}/".startswith(f"{path}/")], path
            assert not unsynced_names, path  # the data must be in place before the manifest that names it
            unsynced_names.add(parent(others[-1]))
            commits += others[-1].endswith((".ckpt", "manifest.json"))
        elif "/.tmp-" not in path:  # a checkpoint, or the old data in one, is being deleted
            assert not unsynced_names, path
            deletions += 1
    assert (commits, deletions, unsynced_names) == (12, 6, set())
