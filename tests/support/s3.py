"""Start the S3 server, and look into it with a client that owes nothing to the package."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock


def point_clients_at_loopback():
    """Before any client or rank exists, so that none can look elsewhere for a store or for credentials."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{probe.getsockname()[1]}"
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        del os.environ[name]
    os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1", AWS_CONFIG_FILE=os.devnull)
    # These keep the other clients from probing for a cloud's metadata server, and from reporting their use.
    os.environ.update(NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="true", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
    os.environ.update(STORAGE_EMULATOR_HOST=endpoint, HF_HUB_DISABLE_TELEMETRY="1")
    os.environ["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"


@contextmanager
def serving(directory):
    (directory / "fault.json").write_text("null")
    command = [sys.executable, Path(__file__).with_name("s3_server.py"), os.environ["AWS_ENDPOINT_URL"].split(":")[2]]
    with subprocess.Popen([*command, directory], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline() == b"ready\n"
            yield directory
        finally:
            server.kill()


@cache
def _client():
    import boto3

    return boto3.client("s3")


def three_quick_attempts():
    """Returns a patch under which a failing request is retried twice at once, and not until the timeout."""
    from lightning_ckpt.storage.remote import retries

    return mock.patch.object(retries, "pauses", side_effect=lambda: iter((0.01, 0.01)))


@dataclass
class Faults:
    """Orders faults from a test server, and reads its log, through the files in that server's directory."""

    server: Path

    def order(self, fault=None, match="", times=10**9):
        order = fault and {"id": secrets.token_hex(4), "fault": fault, "match": match, "times": times}
        (self.server / "next.json").write_text(json.dumps(order))
        os.replace(self.server / "next.json", self.server / "fault.json")

    @contextmanager
    def requests(self, fault=None, match="", times=10**9):
        """Yields a list that holds the block's requests once it has ended. The fault hits those that match."""
        (self.server / "log.jsonl").write_text("")
        self.order(fault, match, times)
        log = []
        try:
            yield log
        finally:
            self.order()
            log += map(json.loads, (self.server / "log.jsonl").read_text().splitlines())


@dataclass
class Bucket(Faults):
    name: str

    @staticmethod
    def make(server):
        bucket = Bucket(server, f"test-{secrets.token_hex(4)}")
        bucket.client.create_bucket(Bucket=bucket.name)
        return bucket

    @property
    def client(self):
        return _client()

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def objects(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix, MaxKeys=1000)
        return [entry["Key"].removeprefix(prefix) for page in pages for entry in page.get("Contents", [])]

    def names(self, prefix=""):
        return sorted({key.partition("/")[0] for key in self.objects(prefix)})

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def damage(self, key):
        key = max((own for own in self.objects() if own.startswith(key) and "/weights-" in own), default=key)
        self.write(key, self.read(key)[:-9])

    def unfinished_uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
