"""For how long a failing request is made again. The errors are a real server's, and only the clock is not real."""

import logging
from types import SimpleNamespace

import pytest

from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.errors import StoreError
from lightning_ckpt.storage import Url
from lightning_ckpt.storage.remote import retries
from tests.support.faults import logged


class Clock:
    """Stands in for the time, and for the event that a retry waits on. Each pause takes a minute, and no real time."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds
        return False


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(retries, "time", clock := Clock())
    monkeypatch.setattr(retries, "threading", SimpleNamespace(Event=lambda: clock))
    monkeypatch.setattr(retries, "pauses", lambda: iter(lambda: 60.0, None))
    monkeypatch.setattr(retries, "_timeout", 120.0)
    return clock


@pytest.fixture
def url(bucket, monkeypatch):
    """An object in a store of which nothing is remembered."""
    bucket.write("a", b"a")
    url = Url(bucket / "a")
    monkeypatch.setattr(url.client, "retries", retries.Retries())
    return url


def test_a_busy_store_is_waited_for_until_the_timeout_of_the_plugin(bucket, url, clock):
    SafeCheckpointIO(timeout=300).save_checkpoint({}, bucket / "first.ckpt")
    with bucket.requests("busy", "GET", times=5), logged(logging.WARNING) as warnings:
        assert url.read_bytes() == b"a"
    assert clock.now == 300
    assert f"the store fails to read {url}" in warnings[0]
    with bucket.requests("busy", "GET"), pytest.raises(StoreError, match="in 6 attempts over 300 seconds"):
        url.read_bytes()


def test_the_requests_after_a_timeout_do_not_each_wait_again(bucket, url, clock):
    for pause, attempts in ((0, 3), (1, 1), (60, 3)):
        clock.now += pause
        with bucket.requests("busy", "GET") as log, pytest.raises(StoreError, match="as ordered"):
            url.read_bytes()
        assert len(log) == attempts


def test_a_refusal_is_final(bucket, url, clock):
    with bucket.requests("deny", "GET") as log, pytest.raises(StoreError, match="credentials"):
        url.read_bytes()
    assert (len(log), clock.now) == (1, 0)


@pytest.mark.parametrize(("has_answered", "seconds"), [(True, 120), (False, 0)])
def test_a_store_out_of_reach_is_waited_for_only_if_it_has_ever_answered(bucket, url, clock, has_answered, seconds):
    if has_answered:
        url.exists()
    with bucket.requests("vanish", "GET"), pytest.raises(StoreError, match="endpoint"):
        url.read_bytes()
    assert clock.now == seconds
