"""Our uploads against obstore's and the fsspec clients' own, to a real server of each kind, over a slowed network.

Each subject uploads the same bytes from memory. `make bench-stores` installs the servers and the clients.
"""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import fsspec

from benchmarks.harness import on_ranks, print_table
from lightning_ckpt.storage import Url, buffered_file
from lightning_ckpt.storage.remote.parallel import REQUESTS
from lightning_ckpt.storage.remote.upload import PART_SIZE
from tests.support import s3, store_servers
from tests.support.store_servers import Store

SIZE, ROUNDS = 256 << 20, 3
LATENCY = 0.05  # Each request waits this many seconds.
RATE = 20e6  # Each connection carries this many bytes a second.

Upload = Callable[[str, memoryview], object]  # Takes a key in the store's bucket, and the bytes.


def ours(store: Store) -> Upload:
    def upload(key: str, body: memoryview) -> None:
        with buffered_file(Url(store / key), body, threads=1) as file:
            file.finish(b"")

    return upload


def fsspec_file(store: Store) -> Upload:
    """This is how Lightning writes to Azure."""

    def upload(key: str, body: memoryview) -> None:
        with fsspec.open(store / key, "wb") as file:
            file.write(body)

    return upload


def fsspec_pipe(store: Store) -> Upload:
    """This is how Lightning writes to S3 and GCS. s3fs and adlfs send parts in parallel here, and gcsfs cannot."""
    fs = store.fs
    options = {"s3": {"chunksize": PART_SIZE, "max_concurrency": REQUESTS}, "abfs": {"max_concurrency": REQUESTS}}
    # They take only `bytes`. Those are the view's own here, so this flatters them by one copy of a snapshot.
    return lambda key, body: fs.pipe_file(f"{store.root}/{key}", body.obj, **options.get(store.protocol, {}))


def obstore_put(store: Store) -> Upload:
    from obstore.store import AzureStore, S3Store

    plain_http = {"allow_http": True}
    if store.protocol == "s3":
        keys = {"access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-1"}
        client = S3Store(store.root, endpoint=store.endpoint, client_options=plain_http, **keys)
    else:
        keys = {"account_name": "dummy", "account_key": store_servers.AZURE_KEY}
        client = AzureStore(store.root, endpoint=f"{store.endpoint}/dummy", client_options=plain_http, **keys)
    return lambda key, body: client.put(key, body, chunk_size=PART_SIZE, max_concurrency=REQUESTS)


SUBJECTS = {"ours": ours, "obstore": obstore_put, "fsspec's pipe_file": fsspec_pipe, "fsspec's open": fsspec_file}


def measure(store: Store, subject: str, environment: dict[str, str]) -> list[float]:
    """Returns the seconds, the client's CPU seconds and the extra memory of one upload, in a fresh process."""
    os.environ.clear()
    os.environ.update(environment)
    body = memoryview(os.urandom(1 << 20) * (SIZE >> 20))
    with store.configured():
        upload = SUBJECTS[subject](store)
        upload("a", memoryview(b"This connects."))
        with store.requests([LATENCY, RATE]):
            Path("/proc/self/clear_refs").write_text("5")  # This resets the peak. Sampling it would cost CPU time.
            before = time.perf_counter(), time.process_time(), _peak_memory()
            upload("a", body)
            after = time.perf_counter(), time.process_time(), _peak_memory()
    assert store.fs.size(f"{store.root}/a") == SIZE
    store.fs.rm_file(f"{store.root}/a")
    return [end - start for start, end in zip(before, after, strict=True)]


def _peak_memory() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def compare(store: Store) -> list[list[object]]:
    # obstore sends parts to GCS by the XML API, which the emulator lacks.
    subjects = [subject for subject in SUBJECTS if (store.protocol, subject) != ("gs", "obstore")]
    results = defaultdict(list)
    for _ in range(ROUNDS):  # The subjects take turns, so that a busy spell hits them all.
        for subject in subjects:
            results[subject].append(on_ranks(1, measure, store, subject, dict(os.environ)))
    medians = {subject: list(map(statistics.median, zip(*rounds, strict=True))) for subject, rounds in results.items()}
    our_seconds, our_cpu, _ = medians["ours"]
    rows = []
    for subject, (seconds, cpu, memory) in medians.items():
        times = [result[0] / our_seconds for result in results[subject]]
        spread = f"{min(times):.2f} to {max(times):.2f}"
        rows.append([store.protocol, subject, seconds / our_seconds, spread, cpu / our_cpu, memory / SIZE])
    return rows


def run(directory: Path) -> None:
    if not store_servers.PROGRAMS:
        print("\nThe uploads are left out, since they need the servers that `make bench-stores` installs.")
        return
    s3.point_clients_at_loopback()
    for protocol in store_servers.CLOUDS:
        (directory / protocol).mkdir()
        with store_servers.serving(protocol, directory / protocol) as server:
            rows = compare(server.new_bucket())
        header = ["Store", "Upload", "Time / ours", "Its range", "CPU time / ours", "Extra memory / file"]
        print_table(f"One upload of {SIZE >> 20} MiB.", header, rows)
