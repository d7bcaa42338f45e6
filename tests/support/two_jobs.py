"""Interleaves the requests of two jobs to one store, in a chosen order."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from lightning_ckpt.storage.remote.retries import Retries


class _Job:
    def __init__(self, work, pauses_at):
        self.work, self.pauses_at, self.requests = work, pauses_at, 0
        self.has_stopped, self.may_go_on = threading.Event(), threading.Event()

    def run(self):
        threading.current_thread().job = self
        try:
            self.work()
        finally:
            self.has_stopped.set()

    def wait_for_turn(self):
        self.requests += 1
        if self.pauses_at is not None and self.requests > self.pauses_at:
            self.has_stopped.set()
            self.may_go_on.wait()


def interleave(first, second, first_pauses_at=None, second_pauses_at=None):
    """Runs `first` up to one of its requests, `second` up to one of its own, the rest of `first`, and then the rest.

    Returns how many requests each has made, in any of its threads.
    """
    jobs = _Job(first, first_pauses_at), _Job(second, second_pauses_at)
    attempt, start = Retries.attempt, threading.Thread.start

    def start_in_the_same_job(thread):
        thread.job = getattr(threading.current_thread(), "job", None)
        start(thread)

    def attempt_in_turn(*arguments):
        if job := getattr(threading.current_thread(), "job", None):
            job.wait_for_turn()
        return attempt(*arguments)

    with (
        mock.patch.object(Retries, "attempt", attempt_in_turn),
        mock.patch.object(threading.Thread, "start", start_in_the_same_job),
        ThreadPoolExecutor(2) as pool,
    ):
        try:
            runs = []
            for job in jobs:
                runs.append(pool.submit(job.run))
                job.has_stopped.wait()
            for job, run in zip(jobs, runs, strict=True):
                job.may_go_on.set()
                run.result()
        finally:
            for job in jobs:
                job.may_go_on.set()
    return [job.requests for job in jobs]
