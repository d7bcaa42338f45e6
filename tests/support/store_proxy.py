"""Passes HTTP requests on to a store's server on loopback, with a log of them, and faults to order.

    python tests/support/store_proxy.py PORT PORT_OF_THE_SERVER DIRECTORY

Besides s3_server.py's faults, "pending" makes Azure's copies seem unfinished. An order of [seconds, bytes a second]
gives each request that latency, and takes its body at that rate.
"""

import asyncio
import sys
import time
from pathlib import Path
from urllib.parse import unquote

import aiohttp
import yarl
from aiohttp import web
from orders import Orders

PORT, BEHIND, orders = int(sys.argv[1]), int(sys.argv[2]), Orders(Path(sys.argv[3]))
OF_ONE_CONNECTION = {"connection", "keep-alive", "transfer-encoding", "expect"}
ERROR = b"<Error><Code>%s</Code><Message>as ordered</Message></Error>"
REFUSALS = {"busy": (503, b"SlowDown"), "deny": (403, b"AccessDenied")}


def end_to_end(headers):
    return [(name, value) for name, value in headers.items() if name.lower() not in OF_ONE_CONNECTION]


async def read_slowly(request, latency, rate):
    body, start = bytearray(), time.monotonic()
    async for chunk in request.content.iter_any():
        body += chunk
        if (ahead := start + len(body) / rate - time.monotonic()) > 0.02:
            await asyncio.sleep(ahead)
    await asyncio.sleep(latency)
    return body


async def handle(request):
    line, start = f"{request.method} {unquote(request.raw_path)}", time.monotonic()
    fault = orders.fault_for(line)
    body = await (read_slowly(request, *fault) if isinstance(fault, list) else request.read())
    if fault == "slow":
        await asyncio.sleep(0.3)
    if fault in ("busy", "deny"):
        answer = web.Response(status=REFUSALS[fault][0], body=ERROR % REFUSALS[fault][1], content_type="text/xml")
    else:
        url = yarl.URL(f"http://127.0.0.1:{BEHIND}{request.raw_path}", encoded=True)
        options = {"headers": end_to_end(request.headers), "data": body or None, "allow_redirects": False}
        async with request.app[SESSION].request(request.method, url, **options) as real:
            answer = web.Response(status=real.status, headers=end_to_end(real.headers), body=await real.read())
        if fault == "pending":
            answer.headers["x-ms-copy-status"] = "pending"
    sizes = {"received": len(body), "sent": len(answer.body or b"")}
    orders.log(request=line, start=start, end=time.monotonic(), **sizes)
    if fault == "lose answer":
        request.transport.abort()
    return answer


async def open_session(application):
    signed = ("Content-Type", "Accept", "Accept-Encoding", "User-Agent")  # A header of our own would break a signature.
    async with aiohttp.ClientSession(auto_decompress=False, skip_auto_headers=signed) as application[SESSION]:
        yield


SESSION = web.AppKey("session", aiohttp.ClientSession)
application = web.Application(client_max_size=1 << 32)
application.cleanup_ctx.append(open_session)
application.router.add_route("*", "/{path:.*}", handle)
web.run_app(application, host="127.0.0.1", port=PORT, access_log=None)
