"""moto's S3 server on loopback, with listings in pages of two, a log of its requests, and faults to order.

python tests/support/s3_server.py PORT DIRECTORY
"""

import logging
import os
import socket
import sys
import threading
import time
from pathlib import Path

os.environ["MOTO_S3_DEFAULT_MAX_KEYS"] = "2"

from moto.moto_server.werkzeug_app import create_backend_app
from orders import Orders
from werkzeug.serving import make_server

PORT, DIRECTORY = int(sys.argv[1]), Path(sys.argv[2])
moto, lock, orders = create_backend_app("s3"), threading.Lock(), Orders(DIRECTORY)
ERROR = b"<Error><Code>%s</Code><Message>as ordered</Message></Error>"


def application(environment, respond):
    request = f"{environment['REQUEST_METHOD']} {environment['PATH_INFO']}?{environment['QUERY_STRING']}"
    fault, start = orders.fault_for(request), time.monotonic()
    if fault in ("busy", "deny"):
        environment["wsgi.input"].read(int(environment.get("CONTENT_LENGTH") or 0))
        respond("503 Slow Down" if fault == "busy" else "403 Forbidden", [])
        error = ERROR % (b"SlowDown" if fault == "busy" else b"AccessDenied")
        answer = [] if request.startswith("HEAD") else [error]  # A body would break the client's parser.
    elif fault == "vanish":
        answer = []
    else:
        time.sleep(0.3 if fault == "slow" else 0)
        with lock:  # moto's backend is not thread-safe
            answer = list(moto(environment, respond))
    entry = {"request": request, "range": environment.get("HTTP_RANGE"), "start": start, "end": time.monotonic()}
    orders.log(**entry, sent=sum(map(len, answer)))
    if fault in ("vanish", "lose answer"):
        environment["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionResetError
    return answer


logging.getLogger("werkzeug").disabled = True
server = make_server("127.0.0.1", PORT, application, threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()  # so that it ends with the tests
