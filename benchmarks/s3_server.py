"""moto's S3 server on loopback, fit for timing, with a log of the bytes that it sends and a network's pace to order.

The tests' server would not do: moto reads a whole object to answer each ranged request, which would count against any
client that reads in parts. Here it keeps the last object that it has read. An order of [seconds, bytes a second] gives
each request that latency, and carries its body and its answer at that rate.
"""

import functools
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support import s3
from tests.support.orders import Orders

_SETTINGS = ("AWS_", "NO_GCE_CHECK", "GCSFS_", "STORAGE_EMULATOR_HOST", "HF_HUB_DISABLE_TELEMETRY", "no_proxy")


def can_serve() -> bool:
    """Says so if not."""
    from benchmarks.harness import has  # The server itself does without torch.

    return all(has(library, "what needs S3") for library in ("s3fs", "boto3", "moto", "flask", "flask_cors"))


def environment() -> dict[str, str]:
    """Returns what points a rank's client at the server. Ranks do not inherit it, as they come from a fork server."""
    return {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}


@contextmanager
def serving(directory: Path) -> Iterator[s3.Bucket]:
    """Yields a new bucket, and points this process's clients at it."""
    s3.point_clients_at_loopback()
    s3._client.cache_clear()  # An earlier part's client has that part's port.
    (directory / "fault.json").write_text("null")
    command = [sys.executable, "-m", __spec__.name, os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2], directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            if server.stdout.readline() != b"ready\n":
                raise RuntimeError("the S3 server has not started")
            yield s3.Bucket.make(directory)
        finally:
            server.kill()


def serve(port: int, directory: Path) -> None:
    os.environ["MOTO_S3_DEFAULT_KEY_BUFFER_SIZE"] = str(1 << 40)  # Objects stay in memory, off the disk.
    from moto.moto_server.werkzeug_app import create_backend_app
    from moto.s3.models import FakeKey
    from werkzeug.serving import make_server

    read = functools.lru_cache(maxsize=1)(lambda key, _size: key._value_buffer._file.getvalue())
    FakeKey.value = FakeKey.value.getter(lambda key: read(key, key.contentsize))
    moto, lock, orders = create_backend_app("s3"), threading.Lock(), Orders(directory)

    def application(request: dict, respond: Callable) -> list[bytes]:
        start, pace = time.monotonic(), orders.fault_for(request["PATH_INFO"])
        with lock:  # moto's backend is not thread-safe.
            answer = list(moto(request, respond))
        sent = sum(map(len, answer))
        if pace:
            latency, rate = pace
            carried = sent + int(request.get("CONTENT_LENGTH") or 0)
            time.sleep(max(0, start + latency + carried / rate - time.monotonic()))
        orders.log(sent=sent)
        return answer

    logging.getLogger("werkzeug").disabled = True
    server = make_server("127.0.0.1", port, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()  # It ends with the benchmark.


if __name__ == "__main__":
    serve(int(sys.argv[1]), Path(sys.argv[2]))
