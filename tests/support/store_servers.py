"""Starts a real server of each kind of store on loopback. `make test-stores` installs them.

Each cloud's server stands behind store_proxy.py, which logs requests, and adds faults and latency to order.
"""

import base64
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import fsspec

from tests.support.s3 import Faults

PROGRAMS = os.environ.get("STORE_SERVERS")  # The directory that holds seaweedfs/ and azurite/.
CLOUDS = ("s3", "abfs", "gs")
AZURE_KEY = base64.b64encode(b"dummy").decode()


@dataclass
class Store(Faults):
    """A place in a running store, which clients find only through fsspec's configuration."""

    protocol: str
    endpoint: str
    options: dict
    root: str = ""

    def __truediv__(self, key):
        host = self.endpoint if self.protocol == "sftp" else ""
        return f"{self.protocol}://{host}{self.root}/{key}"

    def configured(self, **options):
        return mock.patch.dict(fsspec.config.conf, {self.protocol: self.options | options})

    @property
    def fs(self):
        """A client that owes nothing to the package."""
        with self.configured():
            fs, _ = fsspec.url_to_fs(self / "")
        fs.invalidate_cache()
        return fs

    def new_bucket(self):
        store = replace(self, root=f"{'/' * (self.protocol == 'sftp')}test-{secrets.token_hex(4)}")
        store.fs.mkdir(store.root)
        return store

    def objects(self, prefix=""):
        paths = (path.removeprefix(f"{self.root}/") for path in self.fs.find(self.root))
        return sorted(path.removeprefix(prefix) for path in paths if path.startswith(prefix))

    def names(self, prefix=""):
        return sorted({path.partition("/")[0] for path in self.objects(prefix)})

    def read(self, key):
        return self.fs.cat_file(f"{self.root}/{key}")


@contextmanager
def serving(protocol, directory):
    (directory / "fault.json").write_text("null")
    (data := directory / "data").mkdir()
    port, behind, *spare = _free_ports(9)
    endpoint = f"http://127.0.0.1:{port}"
    with ExitStack() as servers:

        def start(*command, listens_on, **environment):
            servers.enter_context(_running(command, listens_on, directory, environment))

        if protocol == "sftp":
            start(sys.executable, Path(__file__).with_name("sftp_server.py"), port, directory, listens_on=port)
            options = {"username": "dummy", "password": "dummy", "look_for_keys": False, "allow_agent": False}
            yield Store(directory, protocol, f"127.0.0.1:{port}", options)
            return
        if protocol == "s3":
            start(*_seaweedfs(data, behind, spare), listens_on=behind)
            options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
        elif protocol == "abfs":
            program = Path(PROGRAMS, "azurite/node_modules/.bin/azurite-blob").absolute()
            flags = "--disableTelemetry", "--skipApiVersionCheck", "--silent", "--blobHost", "127.0.0.1"
            accounts = f"dummy:{AZURE_KEY}"
            start(program, *flags, "--blobPort", behind, "-l", data, listens_on=behind, AZURITE_ACCOUNTS=accounts)
            account = f"DefaultEndpointsProtocol=http;AccountName=dummy;AccountKey={AZURE_KEY}"
            options = {"connection_string": f"{account};BlobEndpoint={endpoint}/dummy;"}
        else:
            arguments = "start", "--host=127.0.0.1", f"--port={behind}", "--in-memory", "--quiet"
            start(sys.executable, "-m", "gcp_storage_emulator", *arguments, listens_on=behind)
            options = {"endpoint_url": endpoint, "token": "anon", "project": "dummy"}
        start(sys.executable, Path(__file__).with_name("store_proxy.py"), port, behind, directory, listens_on=port)
        yield Store(directory, protocol, endpoint, options)


def _seaweedfs(data, s3_port, spare_ports):
    identity = {"name": "dummy", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}
    (config := data.parent / "identities.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    ports = [f"-{name}={port}" for name, port in zip([*names, "s3.port.grpc"], spare_ports, strict=True)]
    return [
        *(Path(PROGRAMS, "seaweedfs/bin/weed").absolute(), "server", "-ip=127.0.0.1", f"-dir={data}", *ports),
        *("-s3", f"-s3.port={s3_port}", f"-s3.config={config}", "-s3.port.iceberg=0", "-master.telemetry=false"),
        *("-volume.max=2000", "-master.volumeSizeLimitMB=1024", "-master.electionTimeout=1s"),
    ]


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def _running(command, port, directory, environment):
    log = directory / f"{port}.log"
    with open(log, "w") as output:
        options = {"cwd": directory, "stdout": output, "stderr": output, "env": os.environ | environment}
        server = subprocess.Popen(list(map(str, command)), **options)
    try:
        deadline = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield
    finally:
        server.kill()
        server.wait()
