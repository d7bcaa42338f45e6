"""Where a snapshot does not fit, the save streams."""

import logging
import re
import resource
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import lightning_ckpt
from lightning_ckpt.engine import memory
from lightning_ckpt.options import parse_size
from tests.engine.test_ranks import spread
from tests.support.compare import assert_same
from tests.support.engine import buffer_of, load, new_engine, save
from tests.support.faults import on_new_file
from tests.support.files import data_directory
from tests.support.ranks import reuse_ranks, run_ranks


@pytest.mark.sampled(at_least=1)
def test_a_streamed_save_writes_the_same_bytes_blocks_and_says_so_once(tmp_path, layout, caplog):
    large = torch.rand(3, 2500, 2000)
    state = {"large": large, "turned": large.clone().transpose(0, 2), "gaps": large[:, ::2], "empty": torch.ones(0, 2)}
    state |= {"scalar": torch.tensor(3), "conjugate": torch.rand(5, dtype=torch.complex64).conj()}
    engine, threads = new_engine(layout=layout, max_host_memory=1 << 20), set()
    with on_new_file(lambda: threads.add(threading.current_thread())), caplog.at_level(logging.WARNING):
        for _ in range(2):
            save(engine, state, tmp_path / "streamed.ckpt", background=True)
            assert (engine.is_busy, (tmp_path / "streamed.ckpt").exists()) == (False, True)
    assert threading.main_thread() in threads  # The commit runs in another thread, so that it can time out.
    assert caplog.text.count("max_host_memory allows 0.00105 GB, so saves stream") == 1

    def content(path):
        return {f.name: f.read_bytes() for f in data_directory(path).iterdir()} if path.is_dir() else path.read_bytes()

    save(new_engine(layout=layout), state, tmp_path / "buffered.ckpt")
    assert content(tmp_path / "streamed.ckpt") == content(tmp_path / "buffered.ckpt")
    assert_same(lightning_ckpt.load(tmp_path / "streamed.ckpt"), state)


def save_without_room(root, layout, mode):
    state = {"weight": torch.ones(5_000, 10_000).t()}
    mapped = int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (128 << 20), resource.RLIM_INFINITY))
    save(new_engine(layout=layout, mode=mode), state, root / "a.ckpt", background=True)


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("mode", ["thread", "spawn"])
def test_200_megabytes_are_saved_by_a_process_that_can_map_only_128_more(tmp_path, layout, mode):
    run_ranks(1, save_without_room, tmp_path, layout, mode)
    weight = lightning_ckpt.load(tmp_path / "a.ckpt")["weight"]
    assert (weight.shape, weight.min(), weight.max()) == ((10_000, 5_000), 1, 1)


def holds_a_buffer(root, limit, free):
    memory.free_memory = lambda: {"host": free}
    engine = new_engine(max_host_memory=limit)
    save(engine, {"weight": spread(torch.arange(2e6))}, root / "a.ckpt", background=True)  # 4 MB a rank
    assert_same(load(engine, root / "a.ckpt"), {"weight": torch.arange(2e6)})
    return buffer_of(engine) is not None


@pytest.mark.sampled(at_least=2)
@pytest.mark.parametrize(
    ("limit", "free", "fits"), [(6e6, 1e9, False), (9e6, 0, True), (None, 9e6, False), (None, 12e6, True)]
)
def test_the_ranks_of_a_host_share_its_memory(tmp_path, limit, free, fits):
    assert run_ranks(2, holds_a_buffer, tmp_path, limit, free) == [fits, fits]


VERSION_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": "5000\n",
    "sys/fs/cgroup/job/memory.current": "4000\n",
    "sys/fs/cgroup/job/memory.stat": "anon 3500\nactive_file 200\ninactive_file 300\n",
}
VERSION_1 = {  # inside a container, which sees its own group as the root
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "3000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "2500\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 100\n",
}


@pytest.mark.parametrize(("files", "free"), [({}, 8192), (VERSION_2, 1500), (VERSION_1, 600)])
def test_free_memory_is_the_least_that_the_host_and_any_cgroup_allow(tmp_path, files, free):
    for name, content in {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 8 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert min(memory.free_memory(tmp_path).values()) == free


def holds_a_buffer_in_a_pod(root, pod_of_rank):
    pod = root / pod_of_rank[torch.distributed.get_rank()]
    with mock.patch.object(memory, "free_memory", partial(memory.free_memory, pod)):
        save(engine := new_engine(), {"weight": spread(torch.arange(2e6))}, root / "a.ckpt", background=True)
    engine.wait()
    return buffer_of(engine) is not None


def test_pods_on_one_host_each_have_their_own_limit_and_share_the_hosts(tmp_path):
    for pod, host_kilobytes in (("a", 99_000), ("b", 99_000), ("c", 6_000)):  # Each has room for one rank's 4 MB.
        files = {"proc/self/cgroup": "0::/\n", "proc/meminfo": f"MemAvailable: {host_kilobytes} kB\n"}
        files |= {f"sys/fs/cgroup/memory.{n}": text for n, text in (("max", "6000000"), ("current", "0"), ("stat", ""))}
        for name, content in files.items():
            (tmp_path / pod / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / pod / name).write_text(content)
    for pods, fits in (("ab", True), ("aa", False), ("ac", False)):
        assert reuse_ranks(2, holds_a_buffer_in_a_pod, tmp_path, pods) == [fits, fits], pods


@pytest.mark.parametrize(("text", "size"), [("8GB", 8e9), ("8 GiB", 8 << 30), ("1.5g", 1.5e9), ("100", 100), (0, 0)])
def test_sizes_are_taken_as_people_type_them(text, size):
    assert parse_size(text) == size
